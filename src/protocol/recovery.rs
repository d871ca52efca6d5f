//! The messages of a job that survives losses.
//!
//! A member tells the scheduler its whole [`MemberStatus`] whenever that changes, and again after a restart. So no message
//! to or from the scheduler ever needs to be repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::change::Change;
use super::key::StoreId;
use super::node_id::{Address, NodeId};
use super::view::{JobShape, View};
use crate::base::settings::Role;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Recovery {
    /// The first message on each link to the scheduler.
    Join(Join),
    MemberStatus(MemberStatus),
    /// From the scheduler, or from a member ahead of messages that depend on it.
    View(Arc<View>),
    /// A restarted scheduler asks for a member's view.
    AskView,
    /// Although steps are held, a worker may begin them until it has begun this many.
    Proceed {
        steps: u64,
    },
    /// A worker's barrier is over.
    Release {
        store: StoreId,
        admissions: u32,
        count: u64,
    },
    /// To a worker, ahead of an answer: this push had been applied before it came again.
    Duplicate {
        id: i32,
    },
    /// To the next copy of a shard. So many arrays follow, each as a request. A part of a snapshot has no position.
    Change {
        position: Option<u64>,
        change: Arc<Change>,
        arrays: usize,
    },
    /// To the copy before: all later ones have the log up to here, and this one has had so many parts of a snapshot.
    Confirm {
        position: u64,
        parts: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Join {
    pub role: Role,
    /// The rank that it asks for.
    pub rank: Option<u32>,
    pub incarnation: u32,
    pub address: Address,
    pub shape: JobShape,
    /// Whether it is willing to take part in them.
    pub host_sums: bool,
    /// How long it will wait for the job to begin, if not for ever.
    pub timeout: Option<Duration>,
    /// Who it has been in which job, if it has been a member before.
    pub past: Option<Past>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Past {
    pub id: NodeId,
    pub job: u64,
    pub epoch: u64,
}

/// All that the scheduler needs to know of a member.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct MemberStatus {
    /// Those of its view.
    pub epoch: u64,
    pub admissions: u32,
    pub broken_links: Vec<BrokenLink>,
    /// A worker's: how many stores it has created, and those that it still has.
    pub created: StoreId,
    pub stores: BTreeMap<StoreId, StoreStatus>,
    /// How many steps it has begun, and whether it waits to begin another.
    pub steps: u64,
    pub is_at_boundary: bool,
    /// Whether it has joined a running job, and has yet to begin a step.
    pub is_late: bool,
    /// How many checkpoints it is loading.
    pub loads: u32,
    /// The latest that it has measured, oldest first, until a view has them.
    pub pauses: Vec<Pause>,
    /// A server's: the ids of the copies that it has built, and the lanes of the shards that it is ready to hand over.
    pub built: BTreeSet<u32>,
    pub flushed: BTreeSet<u32>,
}

impl MemberStatus {
    pub fn is_idle(&self) -> bool {
        self.created > 0 && self.stores.is_empty()
    }

    pub fn has_left(&self, store: StoreId) -> bool {
        store < self.created && !self.stores.contains_key(&store)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct StoreStatus {
    pub is_async: bool,
    /// How many barriers the worker has entered since the last admission, and whether it waits in the last.
    pub barriers: u64,
    pub is_in_barrier: bool,
}

/// The time for which an event held a worker up.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Pause {
    /// The event's number.
    pub event: u64,
    /// As a time since the worker started.
    pub start: Duration,
    pub length: Duration,
}

impl Pause {
    /// Whether a view has its event, but no pause that is as long.
    pub fn is_missing_from(&self, view: &View) -> bool {
        view.history.iter().any(|event| event.number == self.event && event.times.pause < Some(self.length))
    }
}

/// A lane that has ended although the member's view still has it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct BrokenLink {
    pub peer: NodeId,
    pub lane: u32,
    pub cause: String,
    /// Whether the peer fell silent. The other end then only finds the link closed.
    pub was_silent: bool,
}
