//! Work on large keys, for compute threads. Each such key is pinned to one of them.

use std::sync::Arc;

use super::key::{Key, Spares};
use super::policy::Policy;
use super::request::Work;
use crate::protocol::{Outbox, StoreId};

/// Keys of at least this many bytes are worth the hand-off.
const MIN_BYTES: usize = 256 << 10;

/// Work on one key. It owns the key until it is given back.
pub struct ComputeTask {
    /// The thread that must run it.
    pub thread: usize,
    pub(super) store: StoreId,
    pub(super) slot: usize,
    pub(super) key: Key,
    pub(super) work: Vec<Work>,
    pub(super) policy: Arc<Policy>,
    pub(super) replies: Outbox,
}

impl ComputeTask {
    pub fn run(&mut self) {
        let spares = &mut Spares::default();
        self.work.drain(..).for_each(|work| self.key.handle(work, &self.policy, spares, &mut self.replies));
    }
}

/// What a server has for its compute threads to do.
#[derive(Default)]
pub struct ComputeQueue {
    /// The bytes pinned to each thread.
    pub loads: Vec<usize>,
    pub ready: Vec<ComputeTask>,
    /// How many keys are with the threads, or on their way there.
    pub away: usize,
    /// Whether a command waits for them all to come back. Meanwhile no more are handed out.
    pub is_draining: bool,
    /// For the keys that the event loop handles itself.
    pub spares: Spares,
}

impl ComputeQueue {
    /// The thread for a new key of this size, if it should have one. That is added to its store's `pinned`.
    pub fn pin(&mut self, bytes: usize, pinned: &mut Vec<(usize, usize)>) -> Option<u8> {
        let lightest = self.loads.iter_mut().enumerate().min_by_key(|(_, load)| **load);
        let (thread, load) = lightest.filter(|_| bytes >= MIN_BYTES)?;
        *load += bytes;
        pinned.push((thread, bytes));
        thread.try_into().ok()
    }

    /// Forgets the keys of a store that has been freed.
    pub fn unpin(&mut self, pinned: &[(usize, usize)]) {
        pinned.iter().for_each(|&(thread, bytes)| self.loads[thread] -= bytes);
    }
}
