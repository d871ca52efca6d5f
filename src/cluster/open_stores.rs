//! Which stores each worker has open. The scheduler and every server keep this from what the workers say.
//!
//! A worker joins with store 0 open. One with no store open is *idle*: it may create another, and it may
//! also exit, which makes it *gone* and is no failure.

use std::collections::BTreeSet;

use crate::base::{Result, ensure};
use crate::protocol::{NodeId, StoreId};

/// The most stores that a worker may have at once.
pub const MAX_OPEN_STORES: usize = 1024;

#[derive(Clone)]
struct WorkerStores {
    created: StoreId,
    open: BTreeSet<StoreId>,
    is_gone: bool,
}

impl WorkerStores {
    fn has_left(&self, store: StoreId) -> bool {
        self.is_gone || (store < self.created && !self.open.contains(&store))
    }
}

/// By rank.
pub struct OpenStores(Vec<WorkerStores>);

impl OpenStores {
    pub fn new(workers: u32) -> Self {
        Self(vec![WorkerStores { created: 1, open: [0].into(), is_gone: false }; workers as usize])
    }

    fn of(&self, node: NodeId) -> Option<&WorkerStores> {
        self.0.get(node.worker_rank()? as usize)
    }

    fn of_mut(&mut self, node: NodeId) -> Option<&mut WorkerStores> {
        self.0.get_mut(node.worker_rank()? as usize)
    }

    pub fn open(&mut self, node: NodeId, store: StoreId) -> Result<()> {
        let Some(worker) = self.of_mut(node) else { return Ok(()) };
        ensure!(store == worker.created && store < StoreId::MAX, "it opened store {store} out of turn");
        ensure!(worker.open.len() < MAX_OPEN_STORES, "it opened over {MAX_OPEN_STORES} stores");
        worker.created += 1;
        worker.open.insert(store);
        Ok(())
    }

    pub fn leave(&mut self, node: NodeId, store: StoreId) {
        if let Some(worker) = self.of_mut(node) {
            worker.open.remove(&store);
        }
    }

    /// Notes that a node's link has ended. Returns whether it was an idle worker, which is free to go.
    pub fn let_go(&mut self, node: NodeId) -> bool {
        self.of_mut(node)
            .filter(|worker| worker.open.is_empty())
            .map(|worker| worker.is_gone = true)
            .is_some()
    }

    /// How many stores a node has created. Every node knows store 0.
    pub fn created(&self, node: NodeId) -> StoreId {
        self.of(node).map_or(1, |worker| worker.created)
    }

    pub fn is_idle(&self, node: NodeId) -> bool {
        self.of(node).is_some_and(|worker| worker.open.is_empty())
    }

    pub fn is_gone(&self, node: NodeId) -> bool {
        self.of(node).is_some_and(|worker| worker.is_gone)
    }

    /// Whether a worker will never use this store again.
    pub fn has_left(&self, node: NodeId, store: StoreId) -> bool {
        self.of(node).is_some_and(|worker| worker.has_left(store))
    }

    /// The workers that will never use this store again.
    pub fn leavers(&self, store: StoreId) -> impl Iterator<Item = NodeId> {
        (0..)
            .zip(&self.0)
            .filter(move |(_, worker)| worker.has_left(store))
            .map(|(rank, _)| NodeId::worker(rank))
    }

    pub fn are_all_idle(&self) -> bool {
        self.0.iter().all(|worker| worker.open.is_empty())
    }

    pub fn are_all_gone(&self) -> bool {
        self.0.iter().all(|worker| worker.is_gone)
    }
}
