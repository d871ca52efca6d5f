//! Saving a store to one file on the caller's machine, and loading it. The other end of each step is a
//! `server::CheckpointSession`. Growing `tables` lie beside that file. `docs/checkpoints.md` describes the format.

mod atomic_file;
mod client;
mod differences;
mod export;
mod file;
mod load;
mod names;
mod save;
mod tables;

pub use self::client::CheckpointClient;
pub use self::differences::Differences;
pub use self::export::export;
