//! What every other module needs: errors, the clock, buffers and settings.

mod buffer;
pub mod clock;
mod draft;
mod error;
pub mod logging;
mod region;
pub mod settings;
pub mod shared;
mod write_signals;

pub use buffer::{Buffer, Pool, roomy_vec};
pub use draft::draft_for;
pub use error::{Context, Error, Result};
pub(crate) use error::{bail, ensure, error};
pub use region::{Bytes, BytesMut};
pub use write_signals::WriteSignalGuard;
