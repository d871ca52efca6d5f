//! The server's state machine, and the stored values that a local store shares with it.
//!
//! A request goes from the [`Server`] to its `shard` of the `store`, and from there to its `key`. The key lets it into the
//! open `round`, which adds up the pushes (`sum`), updates the [`Value`] and answers (`reply`). None of
//! these knows how the bytes travelled. A store's growing `tables` have rounds of their own. What would hold up
//! the event loop leaves as a task, for `crate::node` to run.
//!
//! In a job that survives losses, `replication` stands between the server and its shards.

mod batch_totals;
mod checkpoint;
mod commands;
mod compute;
mod dedup;
mod finite;
mod host;
mod key;
mod machine;
mod node;
mod optimizers;
mod ownership;
mod policy;
mod relay;
mod relayed_probes;
mod replication;
mod reply;
mod request;
mod round;
mod shard;
mod store;
mod sum;
mod tables;
mod threads;
mod value;

pub use checkpoint::CheckpointSession;
pub use compute::ComputeTask;
#[cfg(any(test, fuzzing))]
pub use host::BareHost;
pub use host::Host;
pub use machine::{ProfilerTask, Server};
pub use optimizers::{RuleChange, StoredValues};
pub use ownership::{Ownership, ProfilerAction};
pub use tables::{ReadRequest, TableSet};
pub use value::{Rule, Update, Updater, Value};
