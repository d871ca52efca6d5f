//! Saving a store to one file on the caller's machine, and loading it. The other end of each step is a
//! `server::CheckpointSession`. `docs/checkpoints.md` describes the format.

mod atomic_file;
mod client;
mod file;
mod load;
mod names;
mod save;

pub use self::client::CheckpointClient;
