//! The memory behind an array and its views, and the tickets that order access to it.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::SeqCst, fence};

use parking_lot::Mutex;

use super::Engine;
use super::deleters::Deferred;
use super::fault::Fault;
use super::gpu::{Copier, GpuMemory, Mirror, MirrorBlock};
use crate::base::{Buffer, Result};
use crate::cuda::Gpu;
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
    Arena { block: Arc<Block>, _page_lock: Option<Deferred> },
    Mirror { _block: Box<MirrorBlock> },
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
            Some(block) => Ok(Self::in_arena(block, None)),
            None => Buffer::zeroed(len).map(Self::from),
        }
    }

    /// Zeros that are page-locked, if the limit and the driver allow.
    pub fn pinned(engine: &Engine, gpu: &'static Gpu, len: usize) -> Result<Self> {
        let Some(block) = (len > 0).then(|| engine.allocator.block(len)).flatten() else {
            return Self::zeroed(engine, len);
        };
        let locked = engine.gpus.pinned.lock(&block, gpu).unwrap_or(None);
        Ok(Self::in_arena(block, locked.map(|locked| Deferred::new(Box::new(locked)))))
    }

    fn in_arena(block: Arc<Block>, page_lock: Option<Deferred>) -> Self {
        Self { bytes: Elements(block.memory()), owner: Owner::Arena { block, _page_lock: page_lock } }
    }
}

impl From<MirrorBlock> for Memory {
    fn from(block: MirrorBlock) -> Self {
        Self { bytes: Elements(block.memory()), owner: Owner::Mirror { _block: Box::new(block) } }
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
    Gpu(Box<GpuMemory>),
}

impl Body {
    fn memory(&self) -> NonNull<[u8]> {
        match self {
            Body::Dense(dense) => dense.bytes.0,
            Body::Sparse(_) | Body::Gpu(_) => {
                NonNull::slice_from_raw_parts(NonNull::<u64>::dangling().cast(), 0)
            }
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
    pub mirror: Option<Box<Mirror>>,
    pub is_on_gpu: bool,
}

impl Storage {
    pub fn new(engine: &Arc<Engine>, body: Body) -> Arc<Self> {
        Self::with_mirror(engine, body, None)
    }

    pub fn with_mirror(engine: &Arc<Engine>, body: Body, mirror: Option<Box<Mirror>>) -> Arc<Self> {
        let body = Arc::new(body);
        let storage = Self {
            engine: engine.clone(),
            readers: Windows(Arc::new(body.clone())),
            writers: Windows(Arc::new(body.clone())),
            elements: Elements(body.memory()),
            is_on_gpu: matches!(*body, Body::Gpu(_)),
            body,
            mirror,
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

    /// The copier whose copies may be waiting for a turn here.
    #[inline]
    pub fn copier(&self) -> Option<&Copier> {
        match self.is_on_gpu.then(|| &*self.body) {
            Some(Body::Gpu(memory)) => Some(&memory.copier),
            _ => self.mirror.as_ref().map(|mirror| &*mirror.copier),
        }
    }

    /// Notes that the program may now reach the memory without a call.
    pub fn expose(&self) {
        if let Body::Dense(Memory { owner: Owner::Arena { block, .. }, .. }) = &*self.body {
            block.expose();
        }
    }

    /// Takes back the buffer that this was made from, unless a window is still open on it. The storage
    /// must not be used again.
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        let Body::Dense(Memory { owner: Owner::Heap(buffer), .. }) = &*self.body else { return None };
        (self.readers.is_closed() && self.writers.is_closed()).then(|| std::mem::take(&mut *buffer.lock()))
    }

    /// The dense elements. Empty for row-sparse storage, and for that on a GPU.
    pub fn memory(&self) -> NonNull<[u8]> {
        self.elements.0
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.engine.count_memory(-(self.memory().len() as i64));
    }
}
