//! Hands what arrives on one link to the machine.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::endpoint::{Arrival, Endpoint};
use super::resends::Resends;
use super::table::RoutingTable;
use super::unanswered::Unanswered;
use crate::base::settings::Role;
use crate::base::{Buffer, Result, ensure, error};
use crate::net::Receiver;
use crate::protocol::{Action, Control, LinkId, Machine, Message, NodeId, Outbox, Peer, Traffic};
use crate::shm::SharedMemory;
use crate::transfer::ReadTarget;
use crate::wire::{Destination, Hello, Placer, Signature};

/// Small requests can have large replies. After this many bytes of them a link's turn ends, so that
/// back-pressure can act.
const TURN_REPLY_BYTES: usize = 16 << 20;
/// It also ends after this many, so that they leave while they are in cache.
const TURN_REPLIES: u64 = 256;

/// A ping or an inquiry. These are for the node, and not for its machine.
pub struct Query {
    pub from: Peer,
    pub control: Control,
    pub read_at: Duration,
}

/// What a router knows of its peers, apart from the links themselves.
#[derive(Default)]
pub struct Peers {
    pub table: RoutingTable,
    pub endpoints: FxHashMap<NodeId, Endpoint>,
    /// A worker's, by shard, in a job that survives losses.
    pub unanswered: FxHashMap<NodeId, Unanswered>,
    pub resends: Option<Resends>,
    pub traffic: Traffic,
    pub queries: Vec<Query>,
}

/// One link's turn at being read.
pub struct Inbound<'a, M> {
    pub link: LinkId,
    pub peer: Option<Peer>,
    pub peers: &'a mut Peers,
    pub machine: &'a mut M,
    pub out: &'a mut Outbox,
    pub clock: &'a dyn Fn() -> Duration,
    /// Whether the handshake has ended in this turn.
    pub greeted: bool,
    /// How many bytes this turn's messages have had the machine send.
    pub caused_bytes: usize,
    pub caused_replies: u64,
}

/// Counts a request or a reply that passes between a machine and its router, and returns its bytes.
#[inline]
pub fn count(message: &Message, requests: &mut u64) -> u64 {
    match message {
        Message::Request(request) => {
            *requests += u64::from(!request.is_continuation());
            request.values.bytes.len() as u64
        }
        Message::Batch(batch) => {
            *requests += u64::from(batch.count());
            batch.value_bytes() as u64
        }
        Message::Reply(reply) if reply.values.bytes.is_empty() => {
            (reply.values.total * usize::from(reply.values.is_last())) as u64
        }
        Message::Reply(reply) => reply.values.bytes.len() as u64,
        _ => 0,
    }
}

impl<M> Inbound<'_, M> {
    fn peer(&self) -> Result<Peer> {
        self.peer.ok_or_else(|| error!("a message came before the handshake"))
    }

    /// What the message is known by, if its sender may repeat it.
    fn identity_of(&self, signature: Option<Signature>) -> Option<(NodeId, u64)> {
        let signature = signature.filter(|_| self.peers.resends.is_some())?;
        let from = self.peer?.node?;
        Some((from, signature.between(from, self.peers.table.id?)))
    }
}

impl<M: Machine> Placer for Inbound<'_, M> {
    #[inline]
    fn place(
        &mut self,
        destination: Destination,
        len: usize,
        signature: Option<Signature>,
    ) -> Result<ReadTarget> {
        // A repeated reply must not touch an array that its request has given back.
        if self
            .identity_of(signature)
            .zip(self.peers.resends.as_ref())
            .is_some_and(|(id, seen)| seen.contains(id))
        {
            return Buffer::zeroed(len).map(ReadTarget::Buffer);
        }
        let pool = self.machine.pool().ok_or_else(|| error!("a scheduler takes no values"))?;
        if let Destination::Reply { id, range, total } = destination {
            let endpoint = self.peer()?.node.and_then(|node| self.peers.endpoints.get(&node));
            let endpoint = endpoint.ok_or_else(|| error!("the sender is not a member of this job"))?;
            if let Some(read_target) = endpoint.read_target(id, range, total)? {
                return Ok(read_target);
            }
        }
        pool.take(len).map(ReadTarget::Buffer)
    }
}

impl<M: Machine> Receiver for Inbound<'_, M> {
    fn hello(&mut self, hello: Hello, shared: Option<SharedMemory>) -> Result<bool> {
        let peer = *self.peer.insert(self.peers.table.greet(self.link, hello, shared.is_some())?);
        self.greeted = true;
        self.machine.linked(peer, self.out);
        if let Some(node) = peer.node {
            if peer.is_nearby {
                log::debug!("the link to {node} runs through shared memory");
            }
            let endpoint = self.peers.endpoints.entry(node).or_default();
            endpoint.is_extended = peer.extended;
            endpoint.has_any_chunks = hello.has_any_chunks;
            endpoint.shared = shared;
            endpoint.keeps_sinks = self.peers.table.has_lanes;
        }
        Ok(peer.node.is_some())
    }

    #[inline]
    fn message(&mut self, mut message: Message, signature: Option<Signature>) -> Result<()> {
        let peer = self.peer()?;
        if let Some((signed, seen)) = self.identity_of(signature).zip(self.peers.resends.as_mut()) {
            self.out.send(signed.0, Control::Ack(signed.1));
            if !seen.insert(signed) {
                return Ok(());
            }
        }
        let Peers { endpoints, unanswered, traffic, queries, .. } = &mut *self.peers;
        if let Message::Control(control) = &message {
            match **control {
                Control::Heartbeat => return Ok(()),
                Control::Ping { .. } | Control::Pong { .. } | Control::Inquiry(_) => {
                    // An observer asks one thing at a time, and each answer may be large.
                    let is_inquiry = |control: &Control| matches!(control, Control::Inquiry(_));
                    let has_asked =
                        queries.iter().any(|query| query.from == peer && is_inquiry(&query.control));
                    ensure!(!(is_inquiry(control) && has_asked), "it did not wait for an answer");
                    queries.push(Query { from: peer, control: (**control).clone(), read_at: (self.clock)() });
                    return Ok(());
                }
                _ => {}
            }
        } else if let Some((node, endpoint)) =
            peer.node.and_then(|node| Some((node, endpoints.get_mut(&node)?)))
        {
            message = match endpoint.receive(message)? {
                Arrival::Deliver(message) => message,
                Arrival::Resend(request) => {
                    self.out.send(node, request);
                    return Ok(());
                }
                Arrival::Partial => return Ok(()),
            };
            unanswered.get_mut(&node).into_iter().for_each(|unanswered| unanswered.settle(&message));
            let requests = if node.role() == Role::Worker { &mut traffic.requests } else { &mut 0 };
            traffic.bytes_in = traffic.bytes_in.wrapping_add(count(&message, requests));
        }
        let earlier = self.out.actions.len();
        self.machine.receive(peer, message, self.out)?;
        for action in &self.out.actions[earlier..] {
            if let Action::Send(_, message) = action {
                self.caused_replies +=
                    if let Message::Batch(batch) = message { batch.count().into() } else { 1 };
                self.caused_bytes += message.weight().max(count(message, &mut 0) as usize);
            }
        }
        Ok(())
    }

    fn has_had_enough(&self) -> bool {
        self.caused_bytes > TURN_REPLY_BYTES || self.caused_replies >= TURN_REPLIES
    }
}
