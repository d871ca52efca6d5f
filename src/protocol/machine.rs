//! The interface of a node's state machine. It is handed what arrives and lists what to send.

use std::time::Duration;

use super::message::Message;
use super::node_id::NodeId;
use super::outbox::{LinkId, Outbox};
use super::recovery::Pause;
use super::status::Status;
use super::view::View;
use crate::base::{Error, Pool, Result, bail};
use crate::trace::NonFinite;
use crate::trace::flight::{Flight, OpenRound};

/// The far end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub link: LinkId,
    /// Unknown for a node that has not been admitted yet.
    pub node: Option<NodeId>,
    /// Whether it speaks the kvscope extension.
    pub extended: bool,
    /// Whether it knows of several stores, and of keys with optimizers of their own.
    pub has_stores: bool,
    /// Whether the link runs through shared memory.
    pub is_nearby: bool,
}

/// A scheduler, server or worker, without sockets, threads, files or a clock.
pub trait Machine {
    /// A link has finished its handshake.
    fn linked(&mut self, _peer: Peer, _out: &mut Outbox) {}

    /// The buffers for values that arrive, if it takes any.
    fn pool(&self) -> Option<&Pool> {
        None
    }

    /// A message has arrived. An error ends the link.
    fn receive(&mut self, from: Peer, message: Message, out: &mut Outbox) -> Result<()>;

    /// Whether so much from this node is queued that more should be read only slowly.
    fn is_congested(&self, _node: NodeId) -> bool {
        false
    }

    /// A link has ended, or could not be opened.
    fn lost(&mut self, peer: Peer, cause: &Error, out: &mut Outbox);

    /// This node cannot go on. It ends the job, and tells the others why.
    fn abort(&mut self, reason: &Error, out: &mut Outbox);

    /// Does whatever can be done by `now`, a time since the node started. Returns when the machine
    /// next needs this call even if nothing arrives.
    fn advance(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration>;

    /// Whether writing has freed something that [`advance`](Self::advance) was waiting for.
    fn can_advance(&self) -> bool {
        false
    }

    /// How the node's part in the job ended, once it has.
    fn outcome(&self) -> Option<Result<()>>;

    /// After the outcome, every link has been closed. `hazard` says if a peer may still touch our memory.
    fn disconnected(&mut self, _hazard: Option<Error>) {}

    /// Its latest view, in a job that survives losses.
    fn view(&self) -> Option<&View> {
        None
    }

    /// The latest pauses that a worker has measured in such a job, oldest first.
    fn pauses(&self) -> &[Pause] {
        &[]
    }

    /// Has the server of this rank leave the job once its shards are elsewhere.
    fn drain(&mut self, _rank: u32) -> Result<()> {
        bail!("only the scheduler of a job with KVSCOPE_REPLICAS or KVSCOPE_MIN_WORKERS can drain a server")
    }

    /// What an observer may know, apart from the traffic.
    fn status(&self) -> Status;

    /// What `KVSCOPE_CHECK_FINITE` has found since the last call. Under `abort` such a push has been held
    /// back for good, so the caller must [`abort`](Self::abort).
    fn take_non_finite(&mut self) -> Vec<NonFinite> {
        Vec::new()
    }

    /// The node's latest requests, and its rounds that were open when the job failed.
    fn flight(&self) -> Option<(Flight, Vec<OpenRound>)> {
        None
    }
}
