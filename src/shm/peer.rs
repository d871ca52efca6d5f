//! A server's view of a worker's arena.
//!
//! The worker keeps off a range between its request and the reply. One that does not can only change
//! numbers: a server never takes a length or an index from this memory.

use std::fmt;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::mapping::{Mapping, Segment};
use super::ring::Rings;
use crate::base::limits::memory_limit;
use crate::base::{Context, Error, ErrorKind, Result, ensure, error};

/// The most that is written between two looks at the fence.
const WRITE_BYTES: usize = 256 << 10;

/// How many bytes of arenas this process has mapped.
static MAPPED_BYTES: AtomicU64 = AtomicU64::new(0);

/// All of an arena, as long as it was at one time.
struct View {
    mapping: Mapping,
    rings: Arc<Rings>,
}

impl View {
    fn new(segment: &Segment, len: usize, rings: Arc<Rings>) -> Result<Self> {
        // The rest of a limited address space is left for the values, which cannot do without it.
        let fits = memory_limit().is_none_or(|limit| MAPPED_BYTES.load(Relaxed) + len as u64 <= limit / 4);
        ensure!(fits, "that would take over a quarter of this process's limit (ulimit -v)");
        let mapping = segment.map(0, len).context(|| "mmap")?;
        MAPPED_BYTES.fetch_add(len as u64, Relaxed);
        Ok(Self { mapping, rings })
    }
}

impl Drop for View {
    fn drop(&mut self) {
        MAPPED_BYTES.fetch_sub(self.mapping.memory().len() as u64, Relaxed);
    }
}

/// The arena of the worker at the far end of some rings.
#[derive(Clone)]
pub struct PeerArena {
    segment: Arc<Segment>,
    rings: Arc<Rings>,
    view: Option<Arc<View>>,
}

impl PeerArena {
    pub fn new(segment: Segment, rings: Arc<Rings>) -> Self {
        Self { segment: Arc::new(segment), rings, view: None }
    }

    /// The `len` bytes at `offset`. If they cannot be mapped, the error says to try again without them.
    pub fn range(&mut self, offset: u64, len: u64) -> Result<PeerRange> {
        if let Some(range) = self.mapped(offset, len) {
            return Ok(range);
        }
        let size = self.segment.len().context(|| "cannot measure its shared memory")?;
        if offset.saturating_add(len) <= size as u64 {
            self.view = None;
            let view = View::new(&self.segment, size, self.rings.clone());
            let view = view.context(|| format!("cannot map its {size} bytes of shared memory"));
            self.view = Some(Arc::new(view.map_err(|error| error.with_kind(ErrorKind::TryAgain))?));
        }
        self.mapped(offset, len).ok_or_else(|| {
            error!("{len} bytes at offset {offset} lie outside its {size} bytes of shared memory")
        })
    }

    fn mapped(&self, offset: u64, len: u64) -> Option<PeerRange> {
        let view = self.view.as_ref()?;
        let memory = view.mapping.part(offset.try_into().ok()?, len.try_into().ok()?)?;
        Some(PeerRange { memory, view: view.clone() })
    }
}

/// The error for memory that a worker no longer lends.
pub fn revoked() -> Error {
    error!("it has left the job, and taken its memory back").with_kind(ErrorKind::JobFailed)
}

/// Some bytes of a worker's arena.
pub struct PeerRange {
    memory: NonNull<[u8]>,
    view: Arc<View>,
}

// SAFETY: the view keeps the memory mapped, for any thread.
unsafe impl Send for PeerRange {}

impl PeerRange {
    /// Some of it, if they are in it.
    pub fn part(&self, range: Range<usize>) -> Option<Self> {
        Some(Self { memory: NonNull::from(self.get(range)?), view: self.view.clone() })
    }

    /// Whether the worker has taken its memory back, so that what was just read may be anything.
    pub fn is_revoked(&self) -> bool {
        self.view.rings.fence().is_closed()
    }

    /// Lets `write` fill all of it, unless the worker has taken it back. It must not read what it has written.
    pub fn fill(&mut self, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let mut outcome = None;
        // SAFETY: the range is mapped, and a server has finished reading a source before it writes a target.
        self.view.rings.fence().pass(|| outcome = Some(write(unsafe { self.memory.as_mut() })));
        outcome.unwrap_or_else(|| Err(revoked()))
    }

    /// Copies the server's own `bytes` to `offset`, as long as the worker allows it.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is mapped, and a server has finished reading a source before it writes a target.
        let target = &mut unsafe { self.memory.as_mut() }[offset..][..bytes.len()];
        for (to, from) in target.chunks_mut(WRITE_BYTES).zip(bytes.chunks(WRITE_BYTES)) {
            self.view.rings.fence().pass(|| to.copy_from_slice(from));
        }
    }
}

impl Deref for PeerRange {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, and any bits are valid bytes.
        unsafe { self.memory.as_ref() }
    }
}

impl fmt::Debug for PeerRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerRange({} bytes)", self.memory.len())
    }
}
