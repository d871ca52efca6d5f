//! Makes a worker's records of its requests mean the same as other nodes', in a job that survives losses.
//!
//! The worker itself addresses shards, whichever servers own them, and counts its pushes from when it joined.

use crate::base::clock::Ticks;
use crate::protocol::NodeId;
use crate::protocol::view::View;
use crate::trace::{Name, Probe, Request};

/// A probe that corrects the records of keys' requests, and passes them on.
pub struct RequestLabels {
    probe: &'static dyn Probe,
    /// The rank of each shard's owner. Empty in other jobs.
    owners: Vec<u32>,
    /// The steps that the job had made before this worker's first. Each is taken to have had one round.
    missed_steps: u64,
}

impl RequestLabels {
    pub fn new(probe: &'static dyn Probe) -> Self {
        Self { probe, owners: Vec::new(), missed_steps: 0 }
    }

    pub fn follow(&mut self, view: &View, own: Option<NodeId>) {
        self.owners = (0..view.shape.shards).map(|shard| view.owner(shard).server.rank()).collect();
        if own.and_then(|id| view.node(id)).is_some_and(|node| node.admission == Some(view.admissions)) {
            self.missed_steps = view.admitted_at;
        }
    }

    /// The rank of the server that answers for a shard.
    pub fn owner(&self, shard: u32) -> u32 {
        self.owners.get(shard as usize).copied().unwrap_or(shard)
    }
}

impl Probe for RequestLabels {
    fn now(&self) -> Ticks {
        self.probe.now()
    }

    fn record(&self, request: &Request) {
        let round = request.round + if request.is_async { 0 } else { self.missed_steps };
        self.probe.record(&Request { peer: self.owner(request.peer), round, ..*request });
    }

    fn name(&self, key: &str) -> Name {
        self.probe.name(key)
    }
}
