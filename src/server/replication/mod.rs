//! Chain replication of shards (van Renesse and Schneider, 2004), for jobs that survive losses.
//!
//! The [`Replicas`] are the copies that the view gives this server. A `replica` that owns its shard serves workers, and
//! logs each change. Its `chain` passes the log on, and holds every answer back until all later copies have what came
//! before it. Those `apply` the changes. A new copy is first sent a `snapshot`, a part at a time between them.

mod apply;
mod chain;
mod commands;
mod replica;
mod replicas;
mod snapshot;

pub use replicas::Replicas;
