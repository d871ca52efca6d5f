//! The worker's state machine.
//!
//! The [`Worker`] finds a key in its store's `directory`, and queues an `operation` behind the key's earlier
//! ones. `operations` starts it when its arrays come free: it sends each shard's server a request with a
//! source and a sink, and ends when all have answered. How those bytes travel is for `routing` to choose.
//! Requests for growing tables are `exchanges`, which have no arrays to wait for.

mod calls;
mod completions;
mod deadlock;
mod directory;
mod exchange;
mod exchanges;
mod finite;
mod fusion;
mod held;
mod ids;
mod labels;
mod machine;
mod operation;
mod operations;
mod pauses;
mod payload;
mod progress;
mod pushes;
mod relay_lanes;
mod shard_request;
mod transfer;

pub use calls::CallId;
pub use directory::KeyLocation;
pub use exchange::{Exchange, Failure, Outcome};
pub use machine::Worker;
pub use transfer::Transfer;
