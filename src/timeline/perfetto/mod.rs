//! A timeline in Perfetto's protobuf format, a `.pftrace`.
//!
//! `events` takes what `merge` writes, and says it in Perfetto's `messages`, with the `interner`'s numbers
//! for texts. What comes out of order waits in the `sorter`. `packets` compresses it all into the file.

mod events;
mod interner;
mod messages;
mod packets;
mod sorter;

use std::path::Path;

pub use self::events::PerfettoWriter;

/// Whether a timeline with this name is written in Perfetto's format.
pub fn is_pftrace(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "pftrace")
}
