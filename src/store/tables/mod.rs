//! A store's growing tables, as its program uses them.
//!
//! The `client` knows each table by name. A `lookup` asks every server for its rows and pools them, and its backward
//! pass leaves a gradient with each table, which a `step` sends. The `servers` are a job's, or a local store's own.

mod client;
mod lookup;
mod message;
mod optimizer;
mod own_server;
mod rows;
mod servers;
mod state;
mod step;

pub use self::client::Tables;
pub use self::lookup::Lookup;
pub use self::own_server::OwnServer;
pub use self::servers::Servers;
pub use self::state::Table;
