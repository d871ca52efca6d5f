//! The growing tables of one store on a server.
//!
//! A request names many tables, so they are worked on together, on a compute thread of their own. The `queue` stays
//! with the event loop and hands that thread its work. `rounds` waits for every worker's step, and answers. The `set`
//! holds the tables and carries out lookups, updates and commands; a local store uses it directly.

mod copy;
mod queue;
mod request;
mod rounds;
mod set;

pub use queue::{TableQueue, TableTask};
pub use request::ReadRequest;
pub use rounds::TableWork;
pub use set::TableSet;
