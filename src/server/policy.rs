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
    /// Whether each sum is divided by the number of its contributors.
    pub is_averaged: bool,
    /// Whether the job survives losses, so that a request may come twice.
    pub is_resilient: bool,
    /// Whether the shard has another copy, which must be told of each change.
    pub is_logged: bool,
    /// Whom rounds wait for, if workers may come and go.
    pub participants: Option<Arc<Participants>>,
    pub topology: Arc<Topology>,
    pub queued: QueuedBytes,
    pub pool: Pool,
    pub probe: &'static dyn Probe,
}

#[derive(Default, PartialEq)]
pub struct Participants {
    /// In ascending order.
    pub workers: Vec<NodeId>,
    /// Whether no round may end, because the job is below its minimum.
    pub are_too_few: bool,
}

impl Policy {
    /// The workers that a round waits for.
    pub fn expected(&self) -> impl Iterator<Item = NodeId> {
        let all = (0..self.workers).filter(|_| self.participants.is_none()).map(NodeId::worker);
        all.chain(self.participants.iter().flat_map(|participants| &participants.workers).copied())
    }

    pub fn expects(&self, worker: NodeId) -> bool {
        self.participants
            .as_ref()
            .is_none_or(|participants| participants.workers.binary_search(&worker.without_lane()).is_ok())
    }

    /// Whether a synchronous round can end that has `count` contributors, among them every worker for which `has` holds.
    #[inline]
    pub fn is_full(&self, count: u32, has: impl Fn(NodeId) -> bool) -> bool {
        match self.participants.as_deref() {
            None => count >= self.workers,
            Some(Participants { workers, are_too_few }) => {
                !are_too_few && count as usize >= workers.len() && workers.iter().copied().all(has)
            }
        }
    }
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
