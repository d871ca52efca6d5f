//! The messages about a job as a whole: who is in it, who waits, and who is still alive.

use std::time::Duration;

use super::features::Features;
use super::key::{KeyInfo, StoreId};
use super::node_id::{Address, Group, NodeId};
use super::recovery::Recovery;
use super::status::{Answer, Inquiry};
use crate::base::settings::Role;
use crate::base::{Error, ErrorKind, Result, error};

/// A message that is neither a request nor a command. Stock nodes know only the first six.
#[derive(Clone, Debug, PartialEq)]
pub enum Control {
    /// A node asks the scheduler for a place, or has sent something that cannot be read as that.
    Register(Result<Applicant>),
    /// Every node of the job, whether all are kvscope's, and a number that tells its traces from others'.
    Table {
        nodes: Vec<(NodeId, Address)>,
        native: bool,
        features: Features,
        job: u64,
    },
    /// The sender waits for a group. A stock node does not say in which call.
    Barrier {
        store: StoreId,
        group: Group,
        kind: Option<BarrierKind>,
    },
    Release {
        store: StoreId,
        outcome: Result<()>,
    },
    /// The heartbeat that a stock scheduler may expect, or its echo.
    StockHeartbeat(Option<(NodeId, Address)>),
    /// Under `PS_RESEND`: the message with this signature has arrived.
    Ack(u64),
    Abort(Failure),
    /// The worker has created another store.
    Open(StoreId),
    /// The worker will ask for nothing more in this store.
    Leave(StoreId),
    /// No worker has a store any more, and the job is over.
    End,
    /// Rank 0 has stored these keys or, with a reason, will store no more.
    Publish {
        store: StoreId,
        keys: Vec<KeyInfo>,
        closed: Option<String>,
    },
    /// A worker's report in the search for a deadlock, its withdrawal, or the scheduler's question.
    Stuck {
        question: u64,
        waiting_for: Option<String>,
    },
    Heartbeat,
    /// A question about the scheduler's clock, and its answer.
    Ping {
        sent: u64,
    },
    Pong {
        sent: u64,
        answered: u64,
    },
    Inquiry(Result<Inquiry>),
    Answer(Result<Answer>),
    Recovery(Box<Recovery>),
    /// Something that means nothing to this version.
    Unknown,
}

impl Control {
    pub fn into_recovery(self) -> Option<Recovery> {
        if let Control::Recovery(recovery) = self { Some(*recovery) } else { None }
    }

    pub(super) fn is_urgent(&self) -> bool {
        match self {
            Control::Recovery(recovery) => {
                matches!(
                    **recovery,
                    Recovery::View(_) | Recovery::Confirm { .. } | Recovery::Duplicate { .. }
                )
            }
            _ => matches!(self, Control::Abort(_) | Control::Open(_) | Control::Heartbeat),
        }
    }

    pub(super) fn weight(&self) -> usize {
        if let Control::Answer(Ok(answer)) = self { answer.body.len() } else { 0 }
    }
}

/// A node that asks for a place in a job.
#[derive(Clone, Debug, PartialEq)]
pub struct Applicant {
    pub role: Role,
    pub address: Address,
    /// A stock node has none.
    pub expectation: Option<Expectation>,
}

/// What a kvscope node expects of the job that it joins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expectation {
    pub workers: u32,
    pub servers: u32,
    pub rank: Option<u32>,
    /// How long it will wait for the others, if not for ever.
    pub timeout: Option<Duration>,
    /// What it is able and willing to take part in.
    pub features: Features,
}

/// The call that a worker's barrier belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BarrierKind {
    Init = 1,
    Barrier = 2,
    Exit = 3,
    CreateSync = 4,
    CreateAsync = 5,
}

impl BarrierKind {
    pub fn is_creation(self) -> bool {
        matches!(self, Self::CreateSync | Self::CreateAsync)
    }
}

/// Why a job failed.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub error: Error,
    /// The node whose disappearance caused it.
    pub lost: Option<NodeId>,
}

impl Failure {
    pub fn new(error: Error, lost: Option<NodeId>) -> Self {
        Self { error: error.with_kind(ErrorKind::JobFailed), lost }
    }

    pub fn loss(node: NodeId, cause: &Error) -> Self {
        Self::new(error!("the job lost {node}: {cause}"), Some(node))
    }
}
