//! Follows who is in a job that survives losses while `traces` records it, so that replacements are recorded too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::protocol::view::View;
use crate::protocol::{Address, NodeId};

/// A node to ask for its trace.
pub struct Target {
    pub name: String,
    pub address: Address,
    /// Set once the job has gone on without it, so that nobody waits for its answer.
    pub is_gone: Arc<AtomicBool>,
}

impl From<(String, Address)> for Target {
    fn from((name, address): (String, Address)) -> Self {
        Self { name, address, is_gone: Arc::default() }
    }
}

pub struct Targets {
    scheduler: Address,
    /// When the scheduler of the last view started.
    scheduler_started_ms: Option<u64>,
    members: BTreeMap<NodeId, Arc<AtomicBool>>,
    /// How many views have had other nodes than the one before, with the first.
    changes: usize,
}

impl Targets {
    pub fn new(scheduler: Address) -> Self {
        Self { scheduler, scheduler_started_ms: None, members: BTreeMap::new(), changes: 0 }
    }

    /// Returns the nodes that were not in the last view.
    pub fn follow(&mut self, view: &View) -> Vec<Target> {
        let mut newcomers = Vec::new();
        if self.scheduler_started_ms.replace(view.scheduler_started_ms) != Some(view.scheduler_started_ms) {
            newcomers.push(Target::from((NodeId::SCHEDULER.to_string(), self.scheduler.clone())));
        }
        let gone = self.members.extract_if(.., |&id, _| view.node(id).is_none());
        let gone = gone.map(|(_, is_gone)| is_gone.store(true, Ordering::Relaxed)).count();
        for node in &view.nodes {
            self.members.entry(node.id).or_insert_with(|| {
                let target = Target::from((node.id.to_string(), node.address.clone()));
                let is_gone = target.is_gone.clone();
                newcomers.push(target);
                is_gone
            });
        }
        self.changes += usize::from(gone + newcomers.len() > 0);
        newcomers
    }

    pub fn has_changed(&self) -> bool {
        self.changes > 1
    }
}
