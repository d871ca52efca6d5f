//! The host array that stands in for one on a GPU, and how much of it has been copied.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use super::Copier;
use crate::base::{Bytes, Error, Result};
use crate::engine::{Array, Claim};

/// An array of over this many bytes is copied in pieces, so that its operation overlaps its copies.
pub(super) const PIECE_BYTES: usize = 4 << 20;
const WHOLE: usize = usize::MAX;

/// What a mirror's storage has beyond an ordinary one's.
pub struct Mirror {
    pub(in crate::engine) copier: Arc<Copier>,
    /// How many bytes the latest copy into it has brought, or [`WHOLE`]. It changes only under the lock below.
    filled: Arc<AtomicUsize>,
    download: Mutex<Download>,
}

#[derive(Default)]
struct Download {
    /// Why the mirror does not hold its array's values.
    failure: Option<Error>,
    /// Whether an operation has begun to send them before they were all here.
    is_followed: bool,
}

impl Mirror {
    pub(super) fn new(copier: Arc<Copier>) -> Self {
        Self { copier, filled: Arc::new(WHOLE.into()), download: Mutex::default() }
    }

    pub(in crate::engine) fn is_filling(&self) -> bool {
        self.filled.load(SeqCst) != WHOLE && self.download.lock().failure.is_none()
    }

    /// Notes how far a copy into it has come.
    pub(super) fn note_filled(&self, bytes: usize) {
        let mut download = self.download.lock();
        download.failure = None;
        self.filled.store(bytes, SeqCst);
    }

    /// Notes how a copy into it has ended. Fails if that has failed and some of it has been sent.
    pub(super) fn end_download(&self, outcome: Result<()>) -> Result<()> {
        let mut download = self.download.lock();
        if outcome.is_ok() {
            self.filled.store(WHOLE, SeqCst);
        }
        download.failure = outcome.clone().err();
        if std::mem::take(&mut download.is_followed) { outcome } else { Ok(()) }
    }
}

impl Array {
    pub(super) fn mirror(&self) -> Option<&Mirror> {
        self.storage.mirror.as_deref()
    }
}

impl Claim {
    /// Fails if this is a mirror that lacks its array's values.
    #[inline]
    pub fn check_downloaded(&self) -> Result<()> {
        self.array().mirror().and_then(|mirror| mirror.download.lock().failure.clone()).map_or(Ok(()), Err)
    }

    /// If this is a mirror that is still being filled: what says how many of its bytes are there.
    pub fn follow_download(&self) -> Option<impl Fn() -> usize + Send + Sync + use<>> {
        let mirror = self.array().mirror()?;
        let mut download = mirror.download.lock();
        let filled = mirror.filled.clone();
        let is_filling = filled.load(SeqCst) != WHOLE && download.failure.is_none();
        download.is_followed |= is_filling;
        is_filling.then_some(move || filled.load(SeqCst))
    }

    /// If this is a large mirror: what takes the pieces that have been written, to copy them at once.
    pub fn early_upload(&self) -> Option<impl Fn(usize, Bytes) + Send + Sync + use<>> {
        let (array, storage) = (self.array(), self.array().storage_id());
        let copier = array.mirror().filter(|_| array.layout().bytes() > PIECE_BYTES)?.copier.clone();
        Some(move |offset, bytes| copier.upload_early(storage, offset, bytes))
    }
}
