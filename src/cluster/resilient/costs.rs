//! The scheduler's account of when each event happened and what it cost, for `kvscope status`.
//!
//! No view is made for these figures. They travel with the next that is made anyway, and so outlast a restart.

use std::collections::BTreeMap;
use std::time::Duration;

use super::contacts::Contacts;
use crate::protocol::NodeId;
use crate::protocol::view::{EventKind, View};

#[derive(Default)]
pub struct Costs {
    /// When the scheduler started, as time since 1970.
    pub started: Duration,
    /// When each server began the copy of a shard that it is building.
    builds: BTreeMap<(NodeId, u32), Duration>,
}

impl Costs {
    /// Completes a view that is about to be sent.
    pub fn stamp(&mut self, now: Duration, view: &mut View, contacts: &Contacts) {
        view.scheduler_started_ms = self.started.as_millis() as u64;
        add_pauses(view, contacts);
        for event in view.history.iter_mut().filter(|event| event.epoch == view.epoch) {
            event.times.unix_ms = (self.started + now).as_millis() as u64;
            let shard = event.shard().filter(|_| event.kind == EventKind::Copied);
            let began = shard.and_then(|shard| self.builds.remove(&(event.node, shard)));
            event.times.build = began.map(|began| now - began);
        }
        let builds = view.builds().map(|build| (build, self.builds.get(&build).copied().unwrap_or(now)));
        self.builds = builds.collect();
    }
}

/// Gives each event the longest pause that a worker has told of.
pub fn add_pauses(view: &mut View, contacts: &Contacts) {
    for pause in contacts.members().flat_map(|(_, contact)| &contact.status.pauses) {
        if let Some(event) = view.history.iter_mut().find(|event| event.number == pause.event) {
            event.times.pause = event.times.pause.max(Some(pause.length));
        }
    }
}
