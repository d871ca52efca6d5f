//! What `status` shows of a job that survives losses. These types are a public format, which the view is not.

use serde::Serialize;

use crate::protocol::view::{EventKind, JobEvent, NodeState, ShardCopies, View};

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
    pub kind: &'static str,
    /// The node that it happened to.
    pub node: String,
    /// What happened, in words.
    pub text: String,
}

impl ResilienceStatus {
    pub(super) fn of(view: &View) -> Self {
        Self {
            epoch: view.epoch,
            replicas: view.shape.replicas,
            min_workers: view.shape.min_workers,
            below_minimum: view.is_short(),
            finished_workers: view.finished.iter().map(|rank| format!("worker{rank}")).collect(),
            shards: (0..).zip(&view.shards).map(|(shard, chain)| ShardStatus::of(shard, chain)).collect(),
            events: view.history.iter().map(EventStatus::of).collect(),
        }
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
    fn of(event: &JobEvent) -> Self {
        let kind = match event.kind {
            EventKind::Lost => "lost",
            EventKind::Joined => "joined",
            EventKind::Admitted => "admitted",
            EventKind::Finished => "finished",
            EventKind::Drained => "drained",
            EventKind::Copied => "copied",
            EventKind::TookOver => "took_over",
            EventKind::Recovered => "scheduler_restarted",
        };
        let JobEvent { number, epoch, node, .. } = *event;
        Self { number, epoch, kind, node: node.to_string(), text: event.to_string() }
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
