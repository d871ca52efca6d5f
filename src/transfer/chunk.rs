//! A range of a shard's bytes, and where those bytes lie.

use std::ops::Deref;

use crate::base::{Buffer, Bytes, Pool, Result, ensure};
use crate::shm::{PeerRange, revoked};

/// A large value goes in messages of this size, so that others can come between. It is part of the protocol.
pub const CHUNK_BYTES: usize = 256 << 10;
/// The most bytes of one key on one server.
pub const MAX_SHARD_BYTES: usize = 32 << 30;
/// This much of every worker's memory stays in a core's own cache while it is summed and written back.
pub(super) const CACHED_BYTES: usize = 32 << 10;

/// Bytes to read.
#[derive(Debug)]
pub enum Source {
    /// In a buffer that the reader may keep and change.
    Owned(Buffer),
    /// In an array or a stored value of this process.
    Borrowed(Bytes),
    /// In a worker's arena, as a server sees it.
    Shared(PeerRange),
}

impl Default for Source {
    fn default() -> Self {
        Source::Owned(Buffer::default())
    }
}

impl Deref for Source {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Source::Owned(bytes) => bytes,
            Source::Borrowed(bytes) => bytes,
            Source::Shared(bytes) => bytes,
        }
    }
}

impl Source {
    /// The bytes in a buffer, which are copied unless they are in one already.
    pub fn into_buffer(self, pool: &Pool) -> Result<Buffer> {
        if let Source::Owned(buffer) = self { Ok(buffer) } else { pool.copy_of(&self) }
    }

    /// Fails if the bytes may have changed while they were being read.
    pub fn check_intact(&self) -> Result<()> {
        let is_revoked = matches!(self, Source::Shared(range) if range.is_revoked());
        if is_revoked { Err(revoked()) } else { Ok(()) }
    }
}

/// The bytes from `offset` on, of a value of `total` bytes. A value that goes whole is one chunk.
#[derive(Debug, Default)]
pub struct Chunk {
    pub offset: usize,
    pub total: usize,
    pub bytes: Source,
}

impl Chunk {
    pub fn whole(bytes: Source) -> Self {
        Self { offset: 0, total: bytes.len(), bytes }
    }

    /// The same bytes again, which are not copied unless they are owned.
    pub fn duplicate(&self) -> Self {
        let bytes = match &self.bytes {
            Source::Borrowed(bytes) => Source::Borrowed(bytes.clone()),
            own if own.is_empty() => Source::default(),
            own => Source::Borrowed(own.to_vec().into()),
        };
        Self { bytes, ..*self }
    }

    /// The end of a value whose bytes are all in their sink already.
    pub fn delivered(total: usize) -> Self {
        Self { offset: total, total, bytes: Source::default() }
    }

    /// Whether it is [`delivered`](Self::delivered), or says so of the bytes before its offset.
    pub fn is_delivered(&self) -> bool {
        self.bytes.is_empty() && self.total > 0
    }

    pub fn end(&self) -> usize {
        self.offset + self.bytes.len()
    }

    pub fn is_last(&self) -> bool {
        self.end() == self.total
    }

    pub fn is_whole(&self) -> bool {
        self.bytes.len() == self.total
    }

    /// Checks that this comes next, after `received` bytes of a value of `total`.
    pub fn check_follows(&self, received: usize, total: usize) -> Result<()> {
        ensure!((self.offset, self.total) == (received, total), "its chunks are out of order");
        Ok(())
    }

    /// The shortest range that is worth handling at a time, in the value that this begins.
    pub(super) fn granularity(&self) -> usize {
        if matches!(self.bytes, Source::Shared(_)) { CACHED_BYTES } else { self.bytes.len() }
    }

    /// Where the value begins, if it lies in a worker's arena.
    pub(super) fn shared_at(&self) -> Option<usize> {
        matches!(self.bytes, Source::Shared(_)).then(|| self.bytes.as_ptr().addr().wrapping_sub(self.offset))
    }

    /// If this is too long for one message: the chunks to send in its place.
    pub fn split(&self) -> Option<impl Iterator<Item = Self> + use<>> {
        let (&Self { offset, total, bytes: Source::Borrowed(ref bytes) }, true) =
            (self, self.bytes.len() > CHUNK_BYTES)
        else {
            return None;
        };
        let bytes = bytes.clone();
        Some((0..bytes.len()).step_by(CHUNK_BYTES).map(move |at| {
            let part = bytes.clone().slice(at..bytes.len().min(at + CHUNK_BYTES));
            Self { offset: offset + at, total, bytes: Source::Borrowed(part) }
        }))
    }
}
