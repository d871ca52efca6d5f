//! Begins a node's summary when it joins its job, and completes it for an observer with what only the node knows.

use prost::Message;

use super::clock_sync::round_trips;
use crate::base::clock::monotonic_ns;
use crate::base::settings::{Role, Settings};
use crate::net::Reactor;
use crate::profiler::Profiler;
use crate::protocol::NodeId;
use crate::protocol::view::View;
use crate::routing::Router;
use crate::trace::summary::{Summary, rounds, steps};

/// `shares` are the servers' by rank, or empty if they are even.
pub fn begin(settings: &Settings, id: NodeId, shares: &[f64]) {
    match id.role() {
        Role::Worker if settings.keeps_summary => steps::begin(settings.workers),
        Role::Server if settings.keeps_summary => rounds::begin(
            settings.workers,
            settings.servers,
            shares.get(id.rank() as usize).copied().unwrap_or(1.0),
        ),
        _ => {}
    }
}

/// The encoded summary. `last_event` is when the node last learnt of a loss or a recovery, on the monotonic clock.
pub fn encode(
    router: &Router<Reactor>,
    profiler: &Profiler,
    view: Option<&View>,
    last_event: Option<u64>,
    unix_ms: u64,
) -> Vec<u8> {
    let now = monotonic_ns();
    let id = router.table().id.unwrap_or(NodeId::SCHEDULER);
    let mut summary = match id.role() {
        Role::Worker => steps::summarize(now),
        Role::Server => rounds::summarize(),
        Role::Scheduler => Summary::default(),
    };
    summary.taken_at = now.saturating_add_signed(profiler.clock_offset(now));
    summary.unix_ms = unix_ms;
    summary.last_event_age = last_event.map(|at| now.saturating_sub(at));
    summary.round_trips =
        round_trips(id, router).map(|(rank, time)| (rank, time.as_nanos() as u64)).collect();
    if let Some(view) = view.filter(|_| id.role() == Role::Server) {
        summary.share = view.shards_owned_by(id) as f64;
    }
    summary.encode_to_vec()
}
