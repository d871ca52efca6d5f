//! Lets another thread read a trace file while it is being written.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::{Context, Result};

/// A trace file as of its last write. Its body only ever grows.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub file: Option<Arc<File>>,
    pub body_len: u64,
    pub ending: Vec<u8>,
}

/// The latest [`Snapshot`] of one trace file.
#[derive(Clone, Default)]
pub struct LiveTrace(Arc<Mutex<Snapshot>>);

impl LiveTrace {
    pub(super) fn publish(&self, snapshot: Snapshot) {
        *self.0.lock() = snapshot;
    }

    pub(super) fn is(&self, other: &LiveTrace) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Up to `limit` bytes of the body from `offset` on, and if that is all of it, the ending too.
    pub fn read(&self, offset: u64, limit: usize) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
        let Snapshot { file, body_len, ending } = self.0.lock().clone();
        let left = body_len.saturating_sub(offset);
        let mut body = vec![0; left.min(limit as u64) as usize];
        file.map_or(Ok(()), |file| file.read_exact_at(&mut body, offset))
            .context(|| "cannot read the trace")?;
        Ok((body, (left <= limit as u64).then_some(ending)))
    }
}
