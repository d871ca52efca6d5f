//! Node ids and groups, numbered as in ps-lite, and the addresses of nodes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::settings::{Role, Settings};

/// A node of a job. Its role and rank follow from the number.
///
/// In a job that survives losses a rank outlives its node, and two nodes may have several links. So an id also says
/// which *incarnation* of the rank is meant, and on which *lane*. Both are 0 in other jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, Serialize)]
pub struct NodeId {
    number: u32,
    incarnation: u32,
    #[serde(skip)]
    lane: u32,
}

impl NodeId {
    pub const SCHEDULER: NodeId = NodeId::numbered(1);

    const fn numbered(number: u32) -> Self {
        Self { number, incarnation: 0, lane: 0 }
    }

    pub fn server(rank: u32) -> Self {
        Self::numbered(8 + 2 * rank)
    }

    pub fn worker(rank: u32) -> Self {
        Self::numbered(9 + 2 * rank)
    }

    /// The node with this number, if it can be one.
    pub fn from_number(number: impl TryInto<u32>) -> Option<Self> {
        number
            .try_into()
            .ok()
            .filter(|&number| number == 1 || (8..i32::MAX as u32).contains(&number))
            .map(Self::numbered)
    }

    pub fn number(self) -> u32 {
        self.number
    }

    pub fn incarnation(self) -> u32 {
        self.incarnation
    }

    pub fn with_incarnation(self, incarnation: u32) -> Self {
        Self { incarnation, ..self }
    }

    pub fn lane(self) -> u32 {
        self.lane
    }

    pub fn on_lane(self, lane: u32) -> Self {
        Self { lane, ..self }
    }

    /// The node itself, whichever lane it was met on.
    pub fn without_lane(self) -> Self {
        self.on_lane(0)
    }

    pub fn role(self) -> Role {
        match self.number {
            1 => Role::Scheduler,
            even if even % 2 == 0 => Role::Server,
            _ => Role::Worker,
        }
    }

    pub fn rank(self) -> u32 {
        self.number.saturating_sub(8) / 2
    }

    /// Its rank, if it is a worker.
    pub fn worker_rank(self) -> Option<u32> {
        (self.role() == Role::Worker).then(|| self.rank())
    }

    /// Whether a job of this size has this node.
    pub fn is_among(self, workers: u32, servers: u32) -> bool {
        match self.role() {
            Role::Scheduler => true,
            Role::Server => self.rank() < servers,
            Role::Worker => self.rank() < workers,
        }
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.role() {
            Role::Scheduler => f.write_str("scheduler"),
            role => write!(f, "{role}{}", self.rank()),
        }
    }
}

/// Where a node listens, as it advertises it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn of_scheduler(settings: &Settings) -> Self {
        Self { host: settings.scheduler_host.clone(), port: settings.scheduler_port }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// A set of roles, as a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group(pub i32);

impl Group {
    pub const WORKERS: Group = Group(4);
    pub const ALL: Group = Group(7);

    pub fn contains(self, node: NodeId) -> bool {
        let bit = match node.role() {
            Role::Scheduler => 1,
            Role::Server => 2,
            Role::Worker => 4,
        };
        self.0 & bit != 0
    }
}
