//! What `status` shows of a job that survives losses. These types are a public format, which the view is not.

use std::time::Duration;

use serde::Serialize;

use crate::protocol::Status;
use crate::protocol::view::{JobEvent, NodeState, ShardCopies, View};
use crate::trace::recovery::EventName;

/// Where a job's shards are, and what has happened to it.
#[derive(Serialize)]
pub struct ResilienceStatus {
    /// Grows whenever a node comes or goes, or a copy moves.
    pub epoch: u64,
    /// How many copies each shard should have.
    pub replicas: u32,
    /// The fewest workers that it goes on with, if it is elastic.
    pub min_workers: Option<u32>,
    /// Whether it waits for more workers.
    pub below_minimum: bool,
    /// Whether a restarted scheduler still waits for some members, so that the rest may be out of date.
    pub scheduler_rebuilding: bool,
    /// The workers that have freed their stores and exited.
    pub finished_workers: Vec<String>,
    /// Every shard, in order.
    pub shards: Vec<ShardStatus>,
    /// The latest events, oldest first.
    pub events: Vec<EventStatus>,
}

/// The servers that hold one shard.
#[derive(Serialize)]
pub struct ShardStatus {
    /// Its number.
    pub shard: u32,
    /// The server that answers the workers.
    pub owner: String,
    /// The servers that have all of it, the owner first.
    pub copies: Vec<String>,
    /// The servers that are building a copy.
    pub building: Vec<String>,
}

/// A loss, or a step of a recovery.
#[derive(Serialize)]
pub struct EventStatus {
    /// Events are numbered from 1.
    pub number: u64,
    /// The epoch that it began.
    pub epoch: u64,
    /// Such as `lost` or `took_over`.
    pub kind: String,
    /// The node that it happened to.
    pub node: String,
    /// The shard that was copied or taken over.
    pub shard: Option<u32>,
    /// What happened, in words.
    pub text: String,
    /// By the scheduler's clock.
    pub seconds_ago: f64,
    /// The longest that it held a worker up, once one has gone on.
    pub pause_ms: Option<f64>,
    /// How long a copy took to build.
    pub rebuild_ms: Option<f64>,
}

impl ResilienceStatus {
    /// None unless it is the scheduler of such a job.
    pub(super) fn of(scheduler: &Status) -> Option<Self> {
        let view = scheduler.view.as_ref()?;
        Some(Self {
            scheduler_rebuilding: scheduler.is_rebuilding,
            epoch: view.epoch,
            replicas: view.shape.replicas,
            min_workers: view.shape.min_workers,
            below_minimum: view.is_short(),
            finished_workers: view.finished.iter().map(|rank| format!("worker{rank}")).collect(),
            shards: (0..).zip(&view.shards).map(|(shard, chain)| ShardStatus::of(shard, chain)).collect(),
            events: view.history.iter().map(|event| EventStatus::of(event, scheduler.unix_ms)).collect(),
        })
    }

    /// The shards that have fewer whole copies than they should.
    pub fn short_shards(&self) -> impl Iterator<Item = &ShardStatus> {
        self.shards.iter().filter(|shard| shard.copies.len() < self.replicas as usize)
    }
}

impl ShardStatus {
    fn of(shard: u32, chain: &ShardCopies) -> Self {
        let servers = |is_built| -> Vec<String> {
            let copies = chain.copies.iter().filter(|copy| copy.is_built == is_built);
            copies.map(|copy| copy.server.to_string()).collect()
        };
        let copies = servers(true);
        Self { shard, owner: copies.first().cloned().unwrap_or_default(), copies, building: servers(false) }
    }
}

impl EventStatus {
    fn of(event: &JobEvent, now_ms: u64) -> Self {
        let EventName { number, node, kind, .. } = event.name();
        let ms = |time: Duration| time.as_micros() as f64 / 1000.0;
        Self {
            number,
            epoch: event.epoch,
            kind,
            node,
            shard: event.shard(),
            text: event.to_string(),
            seconds_ago: now_ms.saturating_sub(event.times.unix_ms) as f64 / 1000.0,
            pause_ms: event.times.pause.map(ms),
            rebuild_ms: event.times.build.map(ms),
        }
    }
}

/// The state of the member with this name, in the public format's words.
pub(super) fn state_of(view: &View, name: &str) -> Option<&'static str> {
    let node = view.nodes.iter().find(|node| node.id.to_string() == name)?;
    Some(match node.state {
        NodeState::Active => "active",
        NodeState::Late => "joining",
        NodeState::Waiting => "waiting",
        NodeState::Idle => "idle",
        NodeState::Draining => "draining",
    })
}

/// Whether some server that owns shards has more of them than another.
pub(super) fn has_uneven_owners(view: &View) -> bool {
    let owned = |shard| view.shards_owned_by(view.owner(shard).server);
    (1..view.shape.shards).any(|shard| owned(shard) != owned(0))
}
