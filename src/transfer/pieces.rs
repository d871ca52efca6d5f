//! A request whose memory a GPU fills while its values are being sent, or empties while its reply is arriving.

use std::fmt;
use std::sync::Arc;

use super::chunk::CHUNK_BYTES;
use crate::base::Bytes;

/// Lent memory is announced, and its reply handed on, in pieces of this size.
pub const PIECE_BYTES: usize = 4 << 20;

/// Says how many bytes of an array, from its start, hold their values.
pub type Filled = Arc<dyn Fn() -> usize + Send + Sync>;
/// Takes bytes of an array that have their new values, and their offset.
pub type Deliver = Arc<dyn Fn(usize, Bytes) + Send + Sync>;

/// How one shard's request follows the copies of its arrays.
#[derive(Clone)]
pub struct Pieces {
    /// Where the shard begins in the arrays.
    pub start: usize,
    pub filled: Option<Filled>,
    pub deliver: Option<Deliver>,
}

impl Pieces {
    /// How much of a source of `total` bytes can be sent by now, in whole chunks.
    pub fn sendable(&self, total: usize) -> usize {
        let filled = self.filled.as_ref().map_or(total, |filled| filled().saturating_sub(self.start));
        if filled >= total { total } else { filled / CHUNK_BYTES * CHUNK_BYTES }
    }
}

impl fmt::Debug for Pieces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pieces(from byte {})", self.start)
    }
}
