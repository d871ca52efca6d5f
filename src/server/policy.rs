//! What all the keys of one store go by.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::value::Rule;
use crate::base::Pool;
use crate::protocol::compression::TwoBit;
use crate::protocol::{NodeId, Topology};
use crate::trace::Probe;

/// How pushes are treated. Each change makes a new one, so that work in progress keeps its own.
#[derive(Clone)]
pub struct Policy {
    pub workers: u32,
    pub is_synchronous: bool,
    pub is_deterministic: bool,
    pub compression: Option<TwoBit>,
    /// For the keys that have none of their own.
    pub rule: Rule,
    /// A worker that will join no more rounds.
    pub departed: Option<NodeId>,
    pub topology: Arc<Topology>,
    pub queued: QueuedBytes,
    pub pool: Pool,
    pub probe: &'static dyn Probe,
}

/// How many bytes of each worker's messages wait on this server. Clones share the counts.
#[derive(Clone)]
pub struct QueuedBytes(Arc<[AtomicUsize]>);

/// One message's part of a [`QueuedBytes`], until it is dropped.
pub struct Reservation {
    queued: QueuedBytes,
    rank: u32,
    bytes: usize,
}

impl QueuedBytes {
    /// A worker with more than this waiting is slowed down.
    const LIMIT: usize = 256 << 20;
    /// About what a waiting message takes besides its values.
    const OVERHEAD: usize = 512;

    pub fn new(workers: u32) -> Self {
        Self((0..workers).map(|_| AtomicUsize::new(0)).collect())
    }

    /// Only workers are counted.
    pub fn reserve(&self, from: NodeId, bytes: usize) -> Option<Box<Reservation>> {
        let rank = from.worker_rank()?;
        let bytes = bytes + Self::OVERHEAD;
        self.0[rank as usize].fetch_add(bytes, Relaxed);
        Some(Box::new(Reservation { queued: self.clone(), rank, bytes }))
    }

    pub fn is_full(&self, rank: u32) -> bool {
        self.0.get(rank as usize).is_some_and(|bytes| bytes.load(Relaxed) > Self::LIMIT)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queued.0[self.rank as usize].fetch_sub(self.bytes, Relaxed);
    }
}
