//! Windows onto memory that something else owns, so that sockets read and write arrays in place.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use super::buffer::Buffer;

/// Whatever keeps a window's memory alive and reserved.
type Owner = Arc<dyn Send + Sync>;

/// A shared, read-only window.
#[derive(Clone)]
pub struct Bytes {
    memory: NonNull<[u8]>,
    _owner: Owner,
}

/// An exclusive, writable window.
pub struct BytesMut(Bytes);

// SAFETY: a window is a slice plus a thread-safe owner, and its constructors guarantee what the
// slice's lifetime would.
unsafe impl Send for Bytes {}
// SAFETY: as above; a shared reference only allows reading.
unsafe impl Sync for Bytes {}

impl Bytes {
    /// A window onto `memory`.
    ///
    /// # Safety
    /// While `owner` lives, `memory` must be valid, and nothing may write it during a borrow of
    /// the window.
    pub unsafe fn lent(memory: NonNull<[u8]>, owner: Owner) -> Self {
        Self { memory, _owner: owner }
    }

    /// A window onto bytes that `owner` holds.
    pub fn within<T: Send + Sync + 'static>(owner: Arc<T>, bytes: impl FnOnce(&T) -> &[u8]) -> Self {
        // The borrow lasts as long as a shared reference to the owner could, and we keep one.
        Self { memory: NonNull::from(bytes(&owner)), _owner: owner }
    }

    /// The part of this window in `range`.
    pub fn slice(mut self, range: Range<usize>) -> Self {
        self.memory = NonNull::from(&self[range]);
        self
    }
}

impl From<Arc<Buffer>> for Bytes {
    fn from(buffer: Arc<Buffer>) -> Self {
        Self::within(buffer, |buffer| buffer)
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self::within(Arc::new(bytes), |bytes| bytes)
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Arc::new(buffer).into()
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the constructors' contract, and `self` holds the owner.
        unsafe { self.memory.as_ref() }
    }
}

impl BytesMut {
    /// A window onto `memory`.
    ///
    /// # Safety
    /// While `owner` lives, `memory` must be valid for writing, and nothing else may touch it
    /// during a borrow of the window.
    pub unsafe fn lent(memory: NonNull<[u8]>, owner: Owner) -> Self {
        Self(Bytes { memory, _owner: owner })
    }

    /// A second window onto part of this one.
    ///
    /// # Safety
    /// That part must not be borrowed through both at once.
    pub unsafe fn alias(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.0.memory.len());
        // SAFETY: the range was just checked to lie inside the window.
        let start = unsafe { self.0.memory.cast::<u8>().add(range.start) };
        Self(Bytes {
            memory: NonNull::slice_from_raw_parts(start, range.len()),
            _owner: self.0._owner.clone(),
        })
    }

    /// Gives up the right to write.
    pub fn freeze(self) -> Bytes {
        self.0
    }
}

impl Deref for BytesMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for BytesMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the contract of `lent`, and `self` holds the owner.
        unsafe { self.0.memory.as_mut() }
    }
}

/// An owner of bytes.
///
/// # Safety
/// The bytes must stay where they are when it moves, and be reachable only through it.
pub unsafe trait Unmoving: DerefMut<Target = [u8]> + Send + Sync + 'static {}

// SAFETY: its bytes are on the heap, and its own.
unsafe impl Unmoving for Buffer {}

/// A buffer that is filled through several windows, one after the other from its start.
pub struct SplitBuffer<B = Buffer> {
    rest: BytesMut,
    buffer: Arc<B>,
}

impl<B: Unmoving> SplitBuffer<B> {
    pub fn new(mut buffer: B) -> Self {
        let memory = NonNull::from(&mut *buffer);
        let buffer = Arc::new(buffer);
        // SAFETY: the bytes stay put when the buffer moves, and `join` hands it out only after the last window.
        Self { rest: unsafe { BytesMut::lent(memory, buffer.clone()) }, buffer }
    }

    /// A window onto the next `len` bytes.
    pub fn split_off(&mut self, len: usize) -> BytesMut {
        // SAFETY: the two do not overlap, and they take the place of the window that they come from.
        let [first, rest] =
            [0..len, len..self.rest.0.memory.len()].map(|range| unsafe { self.rest.alias(range) });
        self.rest = rest;
        first
    }

    /// The buffer, unless a window is still open.
    pub fn join(self) -> Option<B> {
        drop(self.rest);
        Arc::into_inner(self.buffer)
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({} bytes)", self.len())
    }
}

impl fmt::Debug for BytesMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BytesMut({} bytes)", self.len())
    }
}
