//! Who is in a job that survives losses, and where its shards are. The scheduler numbers each version with an epoch.
//!
//! A view is all that a restarted scheduler needs, and every member keeps the latest.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::features::Features;
use super::node_id::{Address, NodeId};
use super::topology::Topology;
use crate::base::settings::{MAX_GROUP_SIZE, Role, Settings};
use crate::base::{Error, Result, ensure, error};
use crate::trace::recovery::EventName;

/// How many of the latest events a view holds.
const HISTORY_LEN: usize = 64;

/// The settings that all nodes of a job must share.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct JobShape {
    /// The most workers.
    pub workers: u32,
    /// As many as there were servers at first.
    pub shards: u32,
    pub replicas: u32,
    pub min_workers: Option<u32>,
}

impl JobShape {
    pub fn of(settings: &Settings) -> Self {
        Self {
            workers: settings.workers,
            shards: settings.servers,
            replicas: settings.resilience.map_or(1, |resilience| resilience.replicas),
            min_workers: settings.resilience.and_then(|resilience| resilience.min_workers),
        }
    }
}

impl fmt::Display for JobShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workers, shards, replicas, min_workers } = self;
        write!(f, "DMLC_NUM_WORKER={workers}, DMLC_NUM_SERVER={shards}, KVSCOPE_REPLICAS={replicas} and ")?;
        match min_workers {
            Some(least) => write!(f, "KVSCOPE_MIN_WORKERS={least}"),
            None => f.write_str("no KVSCOPE_MIN_WORKERS"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct View {
    pub epoch: u64,
    /// A number that tells this job from others.
    pub job: u64,
    pub shape: JobShape,
    /// Whether the owners on each host sum its workers' pushes. If so, all owners' lanes change together, since a round
    /// anywhere may depend on any of them.
    pub has_host_sums: bool,
    /// In the order of their ids.
    pub nodes: Vec<ViewNode>,
    pub shards: Vec<ShardCopies>,
    /// The last number that a copy or a lane was given.
    pub serial: u32,
    /// How often workers have been let in at a step's boundary.
    pub admissions: u32,
    /// The step before which that last happened.
    pub admitted_at: u64,
    /// How many steps the foremost worker was known to have begun.
    pub steps: u64,
    /// The ranks of the workers that have freed their stores and exited.
    pub finished: BTreeSet<u32>,
    /// The most steps that any worker had begun when it freed its stores.
    pub finished_steps: u64,
    /// The latest events, oldest first.
    pub history: Vec<JobEvent>,
    /// When the scheduler that made it started, as time since 1970. That tells it from the job's other schedulers.
    pub scheduler_started_ms: u64,
}

/// A server or a worker.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ViewNode {
    pub id: NodeId,
    pub address: Address,
    pub state: NodeState,
    /// The admission that let a worker in, unless it is late. Those that began the job have 0.
    pub admission: Option<u32>,
    /// Whether a worker is loading a checkpoint, which its loss could leave half done.
    pub is_loading: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Active,
    /// A worker that has joined a running job, and is setting itself up.
    Late,
    /// Such a worker, now waiting for the others to reach a step's boundary.
    Waiting,
    /// A worker with no store, which is free to exit.
    Idle,
    /// A server that leaves once its copies are elsewhere.
    Draining,
}

/// The chain of one shard's copies. The first is the *owner*, and each passes every change on to the next.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ShardCopies {
    pub copies: Vec<ShardCopy>,
    /// Whether the owner is to take no more requests, so that another copy can take its place.
    pub is_handing_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct ShardCopy {
    pub id: u32,
    pub server: NodeId,
    /// The number of the links that feed it: the workers' if it is the owner, and otherwise its predecessor's. It changes
    /// whenever they do, and what comes on any other lane is ignored.
    pub lane: u32,
    /// Whether it has all of the shard. Only the last of a chain may not.
    pub is_built: bool,
}

/// Something that has happened to a job.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct JobEvent {
    /// Events are numbered from 1.
    pub number: u64,
    /// That of the first view that showed it.
    pub epoch: u64,
    pub kind: EventKind,
    pub node: NodeId,
    /// The cause of a loss, or the shard that was copied or handed over.
    pub detail: String,
    pub times: EventTimes,
}

/// When an event happened, and what it is known to have cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct EventTimes {
    /// By the scheduler's wall clock.
    pub unix_ms: u64,
    /// The longest that it held any worker up.
    pub pause: Option<Duration>,
    /// How long a copy took to build.
    pub build: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Lost,
    Joined,
    /// A worker has begun to take part in rounds.
    Admitted,
    Finished,
    Drained,
    /// A server has built its copy of a shard.
    Copied,
    /// A server has become a shard's owner.
    TookOver,
    /// The scheduler has rebuilt its state from the members.
    Recovered,
}

impl JobEvent {
    /// The shard that was copied or taken over.
    pub fn shard(&self) -> Option<u32> {
        self.detail.strip_prefix("shard ")?.parse().ok()
    }

    /// Whether workers may have to wait because of it.
    pub fn may_pause(&self) -> bool {
        match self.kind {
            EventKind::Lost | EventKind::Admitted | EventKind::TookOver | EventKind::Recovered => true,
            EventKind::Joined => self.node.role() == Role::Server,
            EventKind::Finished | EventKind::Drained | EventKind::Copied => false,
        }
    }

    /// What traces and `status` call it.
    pub fn name(&self) -> EventName {
        let kind = match self.kind {
            EventKind::Lost => "lost",
            EventKind::Joined => "joined",
            EventKind::Admitted => "admitted",
            EventKind::Finished => "finished",
            EventKind::Drained => "drained",
            EventKind::Copied => "copied",
            EventKind::TookOver => "took_over",
            EventKind::Recovered => "restarted",
        };
        let Self { number, node, detail, .. } = self;
        EventName { number: *number, node: node.to_string(), kind: kind.to_owned(), detail: detail.clone() }
    }
}

impl fmt::Display for JobEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, detail, .. } = self;
        match self.kind {
            EventKind::Lost => write!(f, "the job lost {node}: {detail}"),
            EventKind::Joined => write!(f, "{node} joined from {detail}"),
            EventKind::Admitted => write!(f, "{node} takes part from {detail}"),
            EventKind::Finished => write!(f, "{node} finished"),
            EventKind::Drained => write!(f, "{node} was drained"),
            EventKind::Copied => write!(f, "{node} built a copy of {detail}"),
            EventKind::TookOver => write!(f, "{node} took over {detail}"),
            EventKind::Recovered => write!(f, "the scheduler rebuilt its state from the members"),
        }
    }
}

impl View {
    /// Checks what a node relies on in a view that it has been sent.
    pub fn check(&self, shape: JobShape) -> Result<()> {
        ensure!(self.shape == shape, "its job has {}, but this node has {shape}", self.shape);
        let fits = |node: &ViewNode| {
            node.id.role() != Role::Scheduler && node.id.is_among(shape.workers, MAX_GROUP_SIZE)
        };
        let is_placed = |shard: &ShardCopies| {
            let is_held = |copy: &ShardCopy| {
                copy.lane != 0 && copy.server.role() == Role::Server && self.node(copy.server).is_some()
            };
            !shard.copies.is_empty() && shard.copies.iter().all(is_held)
        };
        let has_room = self.epoch.max(self.steps).max(self.admitted_at) < 1 << 62
            && self.serial.max(self.admissions) < 1 << 31;
        ensure!(
            has_room
                && self.nodes.is_sorted_by(|a, b| a.id.number() < b.id.number())
                && self.nodes.iter().all(fits)
                && self.shards.len() == shape.shards as usize
                && self.shards.iter().all(is_placed),
            "its view of the job is malformed"
        );
        Ok(())
    }

    pub fn node(&self, id: NodeId) -> Option<&ViewNode> {
        let at = self.nodes.binary_search_by_key(&id.without_lane(), |node| node.id).ok()?;
        Some(&self.nodes[at])
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &ViewNode> {
        self.nodes.iter().filter(move |node| node.id.role() == role)
    }

    /// The workers that have been let in, and so take part in the rounds of the stores that they have not left.
    pub fn participants(&self) -> impl Iterator<Item = &ViewNode> {
        self.with_role(Role::Worker).filter(|node| node.admission.is_some())
    }

    /// The participants that have a store.
    pub fn active_workers(&self) -> impl Iterator<Item = &ViewNode> {
        self.participants().filter(|node| node.state == NodeState::Active)
    }

    /// Whether no worker is at work, although one that was lost had come further than any that finished.
    pub fn is_deserted(&self) -> bool {
        self.steps > self.finished_steps && self.active_workers().next().is_none()
    }

    /// Whether the job must wait for workers. Those that have finished count towards its minimum.
    pub fn is_short(&self) -> bool {
        let least = self.shape.min_workers.unwrap_or(0) as usize;
        let is_new = |node: &&ViewNode| !self.finished.contains(&node.id.rank());
        self.participants().filter(is_new).count() + self.finished.len() < least || self.is_deserted()
    }

    /// Whether workers are to stop at their next step's boundary.
    pub fn holds_steps(&self) -> bool {
        self.is_short() || self.nodes.iter().any(|node| node.state == NodeState::Waiting)
    }

    /// The worker that stores keys' first values, in a store that these have left: the lowest in rank, and one that has
    /// been let in if there is any.
    pub fn leader(&self, leavers: &[NodeId]) -> Option<NodeId> {
        let staying = self.with_role(Role::Worker).filter(|node| !leavers.contains(&node.id));
        staying
            .min_by_key(|node| matches!(node.state, NodeState::Late | NodeState::Waiting))
            .map(|node| node.id)
    }

    pub fn owner(&self, shard: u32) -> &ShardCopy {
        &self.shards[shard as usize].copies[0]
    }

    pub fn shards_owned_by(&self, server: NodeId) -> usize {
        self.shards.iter().filter(|shard| shard.copies[0].server == server).count()
    }

    /// The copies that are being built: each one's server and shard.
    pub fn builds(&self) -> impl Iterator<Item = (NodeId, u32)> {
        let copies = (0..).zip(&self.shards).filter_map(|(shard, chain)| Some((chain.copies.last()?, shard)));
        copies.filter(|(copy, _)| !copy.is_built).map(|(copy, shard)| (copy.server, shard))
    }

    /// Whether some shard's requests go on another lane than they did in an earlier view.
    pub fn has_moved_from(&self, earlier: &View) -> bool {
        let lane = |shard: &ShardCopies| shard.copies.first().map(|owner| owner.lane);
        !self.shards.iter().map(lane).eq(earlier.shards.iter().map(lane))
    }

    /// Who sums for whom, with each shard as a server on its owner's host.
    pub fn topology(&self) -> Topology {
        let workers =
            self.with_role(Role::Worker).map(|node| (NodeId::worker(node.id.rank()), node.address.clone()));
        let owner =
            |shard| Some((NodeId::server(shard), self.node(self.owner(shard).server)?.address.clone()));
        let table: BTreeMap<_, _> = workers.chain((0..self.shape.shards).filter_map(owner)).collect();
        if !self.has_host_sums || table.len() < (self.shape.workers + self.shape.shards) as usize {
            return Topology::default();
        }
        Topology::new(&table, Features { host_sums: true, ..Features::default() })
    }

    /// The shard, and the place in its chain, of the copy that is fed on this lane.
    pub fn fed_on(&self, lane: u32) -> Option<(usize, usize)> {
        let place = |shard: &ShardCopies| shard.copies.iter().position(|copy| copy.lane == lane);
        self.shards.iter().enumerate().find_map(|(number, shard)| Some((number, place(shard)?)))
    }

    pub fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    /// Notes an event, for the view that comes after this one.
    pub fn record(&mut self, kind: EventKind, node: NodeId, detail: impl fmt::Display) {
        let number = self.history.last().map_or(1, |last| last.number.saturating_add(1));
        let event = JobEvent {
            number,
            epoch: self.epoch + 1,
            kind,
            node,
            detail: detail.to_string(),
            times: EventTimes::default(),
        };
        let level = if kind == EventKind::Lost { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{event}");
        self.history.drain(..self.history.len().saturating_sub(HISTORY_LEN - 1));
        self.history.push(event);
    }

    /// Why a node is no longer in the job, in words for that node. Nothing is wrong if it was drained.
    pub fn reason_for_removal(&self, id: NodeId) -> Option<Error> {
        let cause = match self.history.iter().rfind(|event| event.node == id) {
            Some(JobEvent { kind: EventKind::Drained, .. }) => return None,
            Some(JobEvent { kind: EventKind::Lost, detail, .. }) => detail,
            _ => "it was out of reach for too long",
        };
        Some(error!("the job has gone on without {id}: {cause}; start it again to rejoin"))
    }
}
