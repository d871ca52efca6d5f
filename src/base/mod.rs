//! What every other module needs: errors, the clock, buffers, the process's limits and settings.

mod buffer;
mod bytes;
pub mod clock;
mod error;
mod exclusive;
mod free_memory;
mod helper_threads;
mod host;
pub mod json;
pub mod limits;
pub mod logging;
pub mod settings;
mod temporary;
mod write_signals;

pub use buffer::{Buffer, FreeLists, Pool, roomy_vec, size_class};
pub use bytes::{Bytes, BytesMut, SplitBuffer, Unmoving};
pub use error::{Context, Error, ErrorKind, Result};
pub(crate) use error::{bail, ensure, error};
pub use exclusive::Exclusive;
pub use helper_threads::HelperThreads;
pub use host::host_name;
pub use temporary::temporary_beside;
pub use write_signals::WriteSignalGuard;

/// A table or a queue that has grown past this many entries gives its memory back when it is empty.
pub const KEPT_CAPACITY: usize = 16 << 10;
