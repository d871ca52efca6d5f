//! Puts what a node learns from its views into its traces: the job's events, the pauses and rebuilds that they cause, and
//! which job and scheduler it belongs to. Only a job that survives losses has this.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::clock::{Anchor, Ticks};
use crate::base::settings::Role;
use crate::profiler::Profiler;
use crate::protocol::view::{EventKind, JobEvent, View};
use crate::protocol::{Machine, NodeId};
use crate::trace::flight::OpenRound;
use crate::trace::recovery::{
    EVENT_CATEGORY, EventName, PAUSE_CATEGORY, REBUILD_CATEGORY, SHARDS_GAUGE, WORKERS_GAUGE,
};
use crate::trace::{Event, Label, MarkerScope, NODE_CATEGORY, Name, NameRef, marks, recorder};

const GAUGE_PERIOD: Duration = Duration::from_millis(100);

pub struct RecoveryRecorder {
    /// The moment from which the node's times count, in monotonic nanoseconds, and a reading of the clocks near it.
    started_ns: u64,
    anchor: Anchor,
    /// The epoch of the last view that it has looked at, and the job and the scheduler that made it.
    epoch: u64,
    source: (u64, u64),
    /// The event of the last pause that it has looked at.
    paused_for: u64,
    /// By shard: when this server began the copies that it is building.
    builds: BTreeMap<u32, Duration>,
    next_gauge: Duration,
    /// When it last learnt of an event, in monotonic nanoseconds.
    pub last_event_ns: Option<u64>,
}

impl RecoveryRecorder {
    pub fn new(started_ns: u64) -> Self {
        Self {
            started_ns,
            anchor: recorder::anchor(),
            epoch: 0,
            source: (0, 0),
            paused_for: 0,
            builds: BTreeMap::new(),
            next_gauge: Duration::ZERO,
            last_event_ns: None,
        }
    }

    pub fn advance(&mut self, now: Duration, own: NodeId, machine: &impl Machine, profiler: &Profiler) {
        let Some(view) = machine.view() else { return };
        if self.epoch != view.epoch {
            let source = (view.job, view.scheduler_started_ms);
            if std::mem::replace(&mut self.source, source) != source {
                profiler.note_scheduler(view.job, view.scheduler_started_ms);
            }
            self.follow_view(now, own, view);
        }
        for pause in machine.pauses() {
            if pause.event > self.paused_for {
                self.paused_for = pause.event;
                if let Some(event) = view.history.iter().find(|event| event.number == pause.event) {
                    let name = event.name().of_pause();
                    self.record_span(PAUSE_CATEGORY, &name, pause.start, pause.start + pause.length);
                }
            }
        }
        if now >= self.next_gauge && recorder::is_recording() {
            self.next_gauge = now + GAUGE_PERIOD;
            record_gauge(own, view);
        }
    }

    fn follow_view(&mut self, now: Duration, own: NodeId, view: &View) {
        let seen = std::mem::replace(&mut self.epoch, view.epoch);
        // What its first view holds from earlier ones happened before its time.
        let is_new =
            |event: &&JobEvent| if seen == 0 { event.epoch == view.epoch } else { event.epoch > seen };
        if view.history.iter().any(|event| is_new(&event)) {
            self.last_event_ns = Some(self.started_ns + now.as_nanos() as u64);
        }
        for event in view.history.iter().filter(is_new) {
            record_marker(&event.name());
            let shard = event.shard().filter(|_| event.kind == EventKind::Copied && event.node == own);
            if let Some(began) = shard.and_then(|shard| self.builds.remove(&shard)) {
                self.record_span(REBUILD_CATEGORY, &event.name().of_rebuild(), began, now);
            }
        }
        let shards = view.builds().filter(|&(server, _)| server == own).map(|(_, shard)| shard);
        self.builds = shards.map(|shard| (shard, self.builds.get(&shard).copied().unwrap_or(now))).collect();
        self.next_gauge = now;
    }

    /// The span may have begun before the capture did, as when someone profiles a job because it stands still.
    fn record_span(&self, category: &str, name: &str, start: Duration, end: Duration) {
        let now = recorder::anchor();
        let elapsed_ns = now.monotonic_ns.saturating_sub(self.anchor.monotonic_ns).max(1);
        let ticks_per_ns = now.ticks.saturating_sub(self.anchor.ticks) as f64 / elapsed_ns as f64;
        let ticks = |time: Duration| -> Ticks {
            let ago_ns = now.monotonic_ns.saturating_sub(self.started_ns + time.as_nanos() as u64);
            now.ticks.saturating_sub((ago_ns as f64 * ticks_per_ns) as u64)
        };
        marks::record_span(category, name, ticks(start), ticks(end));
    }
}

fn record_marker(event: &EventName) {
    if recorder::is_recording() {
        let name = NameRef::new(Label { category: EVENT_CATEGORY.into(), text: event.to_string().into() });
        recorder::record(Event::Marker {
            name: name.name(),
            at: recorder::now(),
            scope: MarkerScope::Process,
        });
    }
}

fn record_gauge(own: NodeId, view: &View) {
    let (name, count) = match own.role() {
        Role::Server => (SHARDS_GAUGE, view.shards_owned_by(own)),
        Role::Worker => (WORKERS_GAUGE, view.active_workers().count()),
        Role::Scheduler => return,
    };
    let name = Name::new(NODE_CATEGORY, name);
    recorder::record(Event::Counter { name, at: recorder::now(), value: count as i64 });
}

/// A worker's rounds wait for shards, which it names like servers. This puts their owners in their place.
pub fn name_owners(rounds: &mut [OpenRound], view: &View) {
    let owner = |shard| (NodeId::server(shard).to_string(), view.owner(shard).server.to_string());
    let owners: BTreeMap<String, String> = (0..view.shape.shards).map(owner).collect();
    for OpenRound { waiting_for, .. } in rounds {
        *waiting_for = waiting_for.iter().map(|shard| owners.get(shard).unwrap_or(shard).clone()).collect();
        waiting_for.sort();
        waiting_for.dedup();
    }
}
