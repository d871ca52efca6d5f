//! Where a reply's bytes go.

use std::ops::Range;

use super::chunk::{CACHED_BYTES, CHUNK_BYTES, Chunk, Source};
use super::pieces::PIECE_BYTES;
use crate::base::{Buffer, Bytes, BytesMut};
use crate::shm::PeerRange;

/// The destination of a pulled value.
#[derive(Debug, Default)]
pub enum Sink {
    /// Back along the link, in one message.
    #[default]
    Inline,
    /// Back along the link, in as many messages as it takes. A server that asks another is handed each.
    Chunked,
    /// Back along the link, in a batch of replies.
    Batched,
    /// Into a worker's own memory.
    Memory(BytesMut),
    /// Into a worker's arena, as a server sees it. The worker may want to hear of each piece.
    Shared { range: PeerRange, in_pieces: bool },
}

impl Sink {
    /// Whether a value of `total` bytes is copied into it at once, with no message to carry it.
    pub fn is_memory_for(&self, total: usize) -> bool {
        matches!(self, Sink::Shared { range, .. } if range.len() == total)
    }

    /// The shortest range of a value of `total` bytes that can be written at a time.
    pub fn granularity(&self, total: usize) -> usize {
        match self {
            Sink::Chunked => CHUNK_BYTES,
            _ if self.is_memory_for(total) => CACHED_BYTES,
            _ => total,
        }
    }

    /// Takes the next range of a value. Returns what a message must now carry, if anything.
    ///
    /// Memory of another size than the value is left alone, and the messages tell its owner the size.
    pub fn write(&mut self, offset: usize, total: usize, bytes: &Bytes) -> Option<Chunk> {
        match self {
            Sink::Shared { range, in_pieces } if range.len() == total => {
                range.write(offset, bytes);
                let end = offset + bytes.len();
                let ends_piece = *in_pieces && end / PIECE_BYTES > offset / PIECE_BYTES;
                (end == total || ends_piece).then(|| Chunk { offset: end, ..Chunk::delivered(total) })
            }
            _ => Some(Chunk { offset, total, bytes: Source::Borrowed(bytes.clone()) }),
        }
    }

    /// A worker's sink for one attempt at a request. This one must be left alone, and have only one at a time.
    pub fn stand_in(&self) -> Self {
        let Sink::Memory(memory) = self else { return Sink::Inline };
        // SAFETY: only the stand-in is written, and the link of one attempt is closed before the next is made.
        Sink::Memory(unsafe { memory.alias(0..memory.len()) })
    }

    /// A range of a worker's own memory that has been written, and will not be again.
    pub fn written(&self, range: Range<usize>) -> Option<Bytes> {
        let Sink::Memory(memory) = self else { return None };
        // SAFETY: a reply's ranges come in order, and each is written once.
        (range.end <= memory.len()).then(|| unsafe { memory.alias(range) }.freeze())
    }

    /// Where a socket can put `len` bytes of a value of `total`, from `offset` on, with no further copy.
    pub fn read_target(&self, offset: usize, len: usize, total: usize) -> Option<ReadTarget> {
        let Sink::Memory(memory) = self else { return None };
        // SAFETY: a link fills one target at a time, and the sink is written only between its messages.
        (memory.len() == total).then(|| ReadTarget::InPlace(unsafe { memory.alias(offset..offset + len) }))
    }
}

/// The memory that the bytes of an arriving message are read into.
#[derive(Debug)]
pub enum ReadTarget {
    Buffer(Buffer),
    InPlace(BytesMut),
}

impl Default for ReadTarget {
    fn default() -> Self {
        ReadTarget::Buffer(Buffer::default())
    }
}

impl ReadTarget {
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            ReadTarget::Buffer(bytes) => bytes,
            ReadTarget::InPlace(bytes) => bytes,
        }
    }

    /// The bytes, once they have all arrived.
    pub fn filled(self) -> Source {
        match self {
            ReadTarget::Buffer(bytes) => Source::Owned(bytes),
            ReadTarget::InPlace(bytes) => Source::Borrowed(bytes.freeze()),
        }
    }
}
