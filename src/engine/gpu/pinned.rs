//! Page-locked memory, for mirrors and pinned arrays. It lies in the arena, so a server on this host uses it in place.
//!
//! Locking costs about a millisecond for each megabyte, so a mirror's block is kept for the next. Past the limit,
//! blocks are not locked and their copies are slower. Waiting for a locked one could deadlock a job whose workers
//! push their keys in different orders.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::base::size_class;
use crate::cuda::{Gpu, PageLock};
use crate::engine::Allocator;
use crate::shm::{Block, MIN_SHARED_BYTES};

/// A spare block that this many mirrors have passed over is of a size that nobody asks for any more. A time would
/// not do, because a step may take any.
const MAX_IDLE_USES: usize = 4096;

#[derive(Default)]
pub struct PinnedPool {
    limit: AtomicUsize,
    locked_bytes: Arc<AtomicUsize>,
    uses: AtomicUsize,
    /// By size class, with the count of uses when each came back.
    spare: Mutex<FxHashMap<usize, Vec<(usize, Pages)>>>,
}

/// A block's pages, counted while they are locked.
pub struct Locked {
    _lock: PageLock,
    _reservation: Reservation,
}

/// Some bytes of the limit.
struct Reservation(usize, Arc<AtomicUsize>);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Relaxed);
    }
}

struct Pages {
    block: Arc<Block>,
    locked: Option<Locked>,
    /// Whether the driver has refused to lock them.
    is_refused: bool,
}

impl PinnedPool {
    /// Sets the most bytes to lock. What is locked already stays so.
    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
    }

    /// Locks a block, unless that would pass the limit. Returns `Err` if the driver refuses.
    pub(in crate::engine) fn lock(
        &self,
        block: &Arc<Block>,
        gpu: &'static Gpu,
    ) -> Result<Option<Locked>, ()> {
        self.drop_spares(MAX_IDLE_USES);
        let len = block.memory().len();
        let add = |locked: usize| Some(locked + len).filter(|&sum| sum <= self.limit.load(Relaxed));
        if self.locked_bytes.fetch_update(Relaxed, Relaxed, add).is_err() {
            return Ok(None);
        }
        let reservation = Reservation(len, self.locked_bytes.clone());
        let lock = PageLock::new(gpu, block.clone());
        let lock =
            lock.map_err(|error| log::info!("{len} bytes are not page-locked, and so copy slowly: {error}"))?;
        Ok(Some(Locked { _lock: lock, _reservation: reservation }))
    }

    /// Room for a mirror of `len` bytes, unless it is too small to be worth a block or the arena is full.
    pub(super) fn stage(
        self: &Arc<Self>,
        len: usize,
        gpu: &'static Gpu,
        allocator: &Allocator,
    ) -> Option<MirrorBlock> {
        if len < MIN_SHARED_BYTES {
            return None;
        }
        self.uses.fetch_add(1, Relaxed);
        let class = size_class(len);
        let spare = std::iter::from_fn(|| self.spare.lock().get_mut(&class)?.pop());
        let spare = spare.map(|(_, pages)| pages).find(|pages| pages.block.is_usable());
        let new = || Some(Pages { block: allocator.block(class)?, locked: None, is_refused: false });
        let mut pages = spare.or_else(new)?;
        if pages.locked.is_none() && !pages.is_refused {
            let locked = self.lock(&pages.block, gpu);
            pages.is_refused = locked.is_err();
            pages.locked = locked.unwrap_or(None);
        }
        Some(MirrorBlock { pages: Some(pages), len, home: self.clone() })
    }

    /// Frees the blocks that no mirror is using.
    pub fn trim(&self) {
        self.drop_spares(0);
    }

    /// Unlocking may wait for the GPU, so only callers do it, and with no lock held.
    fn drop_spares(&self, idle_uses: usize) {
        let uses = self.uses.load(Relaxed);
        let mut idle = Vec::new();
        self.spare.lock().retain(|_, spares| {
            idle.extend(spares.extract_if(.., |(since, _)| uses.saturating_sub(*since) >= idle_uses));
            !spares.is_empty()
        });
    }
}

/// A mirror's memory. It goes back to its pool when dropped.
pub struct MirrorBlock {
    pages: Option<Pages>,
    len: usize,
    home: Arc<PinnedPool>,
}

impl MirrorBlock {
    pub fn memory(&self) -> NonNull<[u8]> {
        let pages = self.pages.as_ref().expect("the pages leave only in drop");
        NonNull::slice_from_raw_parts(pages.block.memory().cast(), self.len)
    }
}

impl Drop for MirrorBlock {
    fn drop(&mut self) {
        let spare = self.pages.take().map(|pages| (self.home.uses.load(Relaxed), pages));
        self.home.spare.lock().entry(size_class(self.len)).or_default().extend(spare);
    }
}
