//! The memory behind an array and its views, and the tickets that order access to it.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::SeqCst, fence};

use parking_lot::Mutex;

use super::Engine;
use super::deleters::Deferred;
use super::fault::Fault;
use crate::base::{Buffer, Result};
use crate::shm::Block;
use crate::tensor::Rows;

/// Tells one storage from every other that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StorageId(usize);

/// The elements of a dense array.
pub struct Memory {
    bytes: Elements,
    owner: Owner,
}

struct Elements(NonNull<[u8]>);

enum Owner {
    Heap(Mutex<Buffer>),
    Arena(Arc<Block>),
    Program { _deleter: Deferred },
}

// SAFETY: the owner keeps the bytes valid on any thread, and claims order all access.
unsafe impl Send for Elements {}
// SAFETY: as above.
unsafe impl Sync for Elements {}

impl Memory {
    /// Uses the program's `bytes` until `owner` is dropped.
    ///
    /// # Safety
    /// `bytes` must stay valid for reads and writes while `owner` lives.
    pub unsafe fn borrowed(bytes: NonNull<[u8]>, owner: Box<dyn Any + Send + Sync>) -> Self {
        Self { bytes: Elements(bytes), owner: Owner::Program { _deleter: Deferred::new(owner) } }
    }

    pub(super) fn zeroed(engine: &Engine, len: usize) -> Result<Self> {
        match engine.allocator.shareable(len) {
            Some(block) => Ok(Self { bytes: Elements(block.memory()), owner: Owner::Arena(block) }),
            None => Buffer::zeroed(len).map(Self::from),
        }
    }
}

impl From<Buffer> for Memory {
    fn from(mut buffer: Buffer) -> Self {
        // A buffer's bytes stay put when it moves, and nothing else can reach them from here on.
        Self { bytes: Elements(NonNull::from(&mut *buffer)), owner: Owner::Heap(Mutex::new(buffer)) }
    }
}

pub(super) enum Body {
    Dense(Memory),
    /// Replaced as a whole by each write, so that readers can keep what they took.
    Sparse(Mutex<Arc<Rows>>),
}

impl Body {
    fn memory(&self) -> NonNull<[u8]> {
        match self {
            Body::Dense(dense) => dense.bytes.0,
            Body::Sparse(_) => NonNull::slice_from_raw_parts(NonNull::<u64>::dangling().cast(), 0),
        }
    }
}

/// How many reads and writes have been issued, or have finished.
#[derive(Default)]
pub(super) struct Tally {
    pub reads: AtomicU64,
    pub writes: AtomicU64,
}

impl Tally {
    pub fn of(&self, write: bool) -> &AtomicU64 {
        if write { &self.writes } else { &self.reads }
    }

    pub fn total(&self) -> u64 {
        self.reads.load(SeqCst) + self.writes.load(SeqCst)
    }
}

/// Counts the windows of one kind onto a storage. Each keeps the memory alive, and none allocates.
#[expect(clippy::redundant_allocation, reason = "the outer count is that of the windows")]
pub(super) struct Windows(Arc<Arc<Body>>);

impl Windows {
    pub fn open(&self) -> Arc<impl Send + Sync + use<>> {
        self.0.clone()
    }

    pub fn is_closed(&self) -> bool {
        // The fence pairs with the release in the last window's drop.
        (Arc::strong_count(&self.0) == 1).then(|| fence(Acquire)).is_some()
    }
}

pub(super) struct Storage {
    pub engine: Arc<Engine>,
    pub body: Arc<Body>,
    /// Where the body's elements are. Every request asks, and this saves it a cache miss.
    elements: Elements,
    pub readers: Windows,
    pub writers: Windows,
    pub issued: Tally,
    pub finished: Tally,
    /// The failure of the last operation that should have written here.
    pub fault: Mutex<Option<Fault>>,
}

impl Storage {
    pub fn new(engine: &Arc<Engine>, body: Body) -> Arc<Self> {
        let body = Arc::new(body);
        let storage = Self {
            engine: engine.clone(),
            readers: Windows(Arc::new(body.clone())),
            writers: Windows(Arc::new(body.clone())),
            elements: Elements(body.memory()),
            body,
            issued: Tally::default(),
            finished: Tally::default(),
            fault: Mutex::new(None),
        };
        engine.count_memory(storage.memory().len() as i64);
        Arc::new(storage)
    }

    pub fn id(&self) -> StorageId {
        StorageId(std::ptr::from_ref(self).addr())
    }

    /// Notes that the program may now reach the memory without a call.
    pub fn expose(&self) {
        if let Body::Dense(Memory { owner: Owner::Arena(block), .. }) = &*self.body {
            block.expose();
        }
    }

    /// Takes back the buffer that this was made from, unless a window is still open on it. The storage
    /// must not be used again.
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        let Body::Dense(Memory { owner: Owner::Heap(buffer), .. }) = &*self.body else { return None };
        (self.readers.is_closed() && self.writers.is_closed()).then(|| std::mem::take(&mut *buffer.lock()))
    }

    /// The dense elements. Empty for row-sparse storage.
    pub fn memory(&self) -> NonNull<[u8]> {
        self.elements.0
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.engine.count_memory(-(self.memory().len() as i64));
    }
}
