//! Binary captures: what a node writes while its job runs, so that formatting can wait for the merge.
//!
//! The profiler appends one block from the `encoder` for each flush. The timeline reads the file through
//! `json`, which has the `decoder`'s records formatted by `chrome`, as the node would have done.
//! `docs/trace-format.md` describes the bytes.

mod decoder;
mod encoder;
mod json;
#[cfg(test)]
mod tests;

pub use self::encoder::Encoder;
pub use self::json::JsonStream;
use super::{MarkerScope, Operation, Side};

const MAGIC: &[u8; 8] = b"\x89KVSCAP\n";
/// The version of the binary captures that this build writes.
const VERSION: u32 = 1;
/// A file begins with those two, and the id of its process.
pub const HEADER_BYTES: usize = MAGIC.len() + 8;
/// A block begins with the length of its contents and their checksum.
pub const BLOCK_HEADER_BYTES: usize = 8;

// The first byte of each record.
const LABEL: u8 = 0;
const THREAD: u8 = 1;
const SPAN: u8 = 2;
const COUNTER: u8 = 3;
const MARKER: u8 = 4;
/// A request's first byte also has a bit for each of its seven later times that was measured.
const REQUEST: u8 = 0x80;

// Each is written as its place in its list.
const SCOPES: [MarkerScope; 3] = [MarkerScope::Global, MarkerScope::Process, MarkerScope::Thread];
const OPERATIONS: [Operation; 4] = [Operation::Init, Operation::Push, Operation::Pull, Operation::PushPull];
const SIDES: [Side; 3] = [Side::Worker, Side::Server, Side::Local];

/// What the next record's numbers are differences from. Each block starts from zero.
#[derive(Default)]
struct Previous {
    start: u64,
    id: u64,
    round: u64,
}

/// How a node writes a capture.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CaptureFormat {
    /// Chrome trace JSON.
    Json,
    /// Records that a merge formats.
    Binary,
}

impl CaptureFormat {
    /// The format of a file that begins with these bytes.
    pub fn of(start: &[u8]) -> Self {
        if start.starts_with(MAGIC) { Self::Binary } else { Self::Json }
    }

    /// How such a file's name ends, without the dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Binary => "kvcap",
        }
    }
}
