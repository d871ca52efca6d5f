//! Sums this host's pushes for the shards of servers on other hosts, so that its link carries each once.
//!
//! A worker asks the shard's *owner* as it always does, but without values, and sends those here. Once all the
//! host's workers have, their sum goes to the owner a range at a time, and the answer into each worker's sink.
//! So the owner still sees every worker by itself, and it alone judges a round.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::policy::Policy;
use super::relayed_probes::RelayedProbes;
use super::reply::PendingReply;
use super::store::MAX_KEYS;
use super::sum::{Arithmetic, RoundSum};
use crate::base::{Bytes, Error, ErrorKind, Pool, Result, bail, ensure, error};
use crate::protocol::{CallTag, Encoding, Envelope, Message, NodeId, Outbox, Request, StoreId};
use crate::tensor::Elements;
use crate::trace::Operation;
use crate::transfer::{CHUNK_BYTES, Chunk, Reassembler, Sink, Source};

/// How many chunks may be on their way to one owner. The rest are summed as those leave, and so take no memory.
const WINDOW: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct ShardId {
    store: StoreId,
    key: u32,
    owner: u32,
}

/// This host's part in one round of one shard.
struct HostRound {
    /// That of the request to the owner.
    envelope: Envelope,
    pushers: Vec<PendingReply>,
    /// The workers that have sent their pushes to the owner themselves, as they do with rows.
    abstainers: Vec<PendingReply>,
    /// How many workers have yet to do either.
    missing: u32,
    sum: RoundSum,
    total: usize,
    sent: usize,
    is_queued: bool,
}

impl HostRound {
    fn next_range(&self) -> Option<std::ops::Range<usize>> {
        let range = self.sent..self.total.min(self.sent + CHUNK_BYTES);
        (self.missing == 0 && !range.is_empty() && range.end <= self.sum.ready()).then_some(range)
    }

    /// An abstainer has its answer from the owner.
    fn end(self, error: Option<&Error>, out: &mut Outbox) {
        self.abstainers.into_iter().for_each(|reply| reply.acknowledge(0, out));
        if let Some(error) = error {
            self.pushers.into_iter().for_each(|reply| reply.refuse(error.clone(), out));
        }
    }
}

/// The way to one owner.
#[derive(Default)]
struct Uplink {
    /// The shards with a range to send, by priority and then by age.
    ready: BinaryHeap<(i32, Reverse<u64>, ShardId)>,
    /// Each chunk on its way holds a clone.
    window: Arc<()>,
}

impl Uplink {
    fn can_send(&self) -> bool {
        !self.ready.is_empty() && Arc::strong_count(&self.window) <= WINDOW
    }
}

#[derive(Default)]
pub struct Relay {
    rounds: FxHashMap<ShardId, HostRound>,
    /// The same, by the ids of their requests to the owners.
    requests: FxHashMap<i32, ShardId>,
    uplinks: BTreeMap<u32, Uplink>,
    pub probes: RelayedProbes,
    last_id: i32,
    /// How many shards have been put in line.
    queued: u64,
}

impl Relay {
    fn fresh_id(&mut self) -> i32 {
        self.last_id = (self.last_id + 1) % i32::MAX;
        self.last_id
    }

    /// Takes a worker's values, or more of them. An error has already been sent to those whom it concerns.
    pub fn take(
        &mut self,
        from: NodeId,
        request: Request,
        workers: u32,
        policy: &Policy,
        out: &mut Outbox,
    ) -> Result<()> {
        let Envelope { store, key, server: owner, id, .. } = request.envelope;
        let shard = ShardId { store, key, owner };
        if request.encoding == Encoding::OnHost {
            self.withdraw(shard, from, id, out);
            return Ok(());
        }
        let is_full = self.rounds.len() >= MAX_KEYS;
        let taken = match self.rounds.get_mut(&shard) {
            None if is_full && !request.is_continuation() => {
                let error = error!("a server sums at most {MAX_KEYS} shards at once for its host");
                out.send(from, Message::Refusal(request.envelope.into(), error.clone()));
                Err(error.with_kind(ErrorKind::Exhausted))
            }
            _ if !request.is_continuation() => self.join(shard, from, request, workers, &policy.pool),
            Some(round) if round.sum.expects(from, id) => {
                round.sum.add_chunk(from, request.values, &policy.pool)
            }
            _ => Ok(()),
        };
        match (&taken, policy.departed) {
            (Err(error), _) => self.end(shard, Some(error), out),
            (Ok(()), Some(departed)) => self.abandon(store, departed, out),
            (Ok(()), None) => {}
        }
        self.enqueue(shard, out);
        taken
    }

    fn join(
        &mut self,
        shard: ShardId,
        from: NodeId,
        request: Request,
        workers: u32,
        pool: &Pool,
    ) -> Result<()> {
        let Request { envelope, encoding, values, sink, .. } = request;
        let id = self.fresh_id();
        let round = self.rounds.entry(shard).or_insert_with(|| {
            self.requests.insert(id, shard);
            HostRound {
                envelope: Envelope { id, operation: Operation::Push, is_fused: false, ..envelope },
                pushers: Vec::new(),
                abstainers: Vec::new(),
                missing: workers,
                sum: RoundSum::default(),
                total: 0,
                sent: 0,
                is_queued: false,
            }
        });
        let is_new = round.pushers.iter().chain(&round.abstainers).all(|reply| reply.to != from);
        let reply = PendingReply { to: from, envelope, sink, record: None };
        if values.total == 0 { &mut round.abstainers } else { &mut round.pushers }.push(reply);
        ensure!(is_new, "{from} pushed key {} twice in one round", shard.key);
        round.missing -= 1;
        if values.total == 0 {
            return Ok(());
        }
        if round.total == 0 {
            round.total = values.total;
            let dtype = round.envelope.dtype;
            round.sum.begin(Arithmetic { pushed: dtype, summed: dtype, is_ordered: false }, values.total);
        }
        let is_alike = (values.total, envelope.dtype) == (round.total, round.envelope.dtype);
        ensure!(
            is_alike && encoding == Encoding::Dense && values.total.is_multiple_of(envelope.dtype.size()),
            "the push of key {} by {from} is unlike the others on its host",
            shard.key
        );
        round.envelope.priority = round.envelope.priority.max(envelope.priority);
        if envelope.operation.pulls() {
            round.envelope.operation = Operation::PushPull;
        }
        round.sum.add_dense(from, envelope.id, Reassembler::starting_with(values), pool)
    }

    /// Gives up a worker's request that the owner has refused, unless the sum is on its way to be refused too.
    /// Values cannot be taken out of a sum, but what the owner has refused one worker it refuses the others.
    fn withdraw(&mut self, shard: ShardId, from: NodeId, id: i32, out: &mut Outbox) {
        let Some(round) = self.rounds.get_mut(&shard).filter(|round| round.missing > 0) else { return };
        let is_it = |reply: &PendingReply| (reply.to, reply.envelope.id) == (from, id);
        if let Some(at) = round.abstainers.iter().position(is_it) {
            round.abstainers.swap_remove(at).acknowledge(0, out);
            round.missing += 1;
        } else if round.pushers.iter().any(is_it) {
            self.end(shard, Some(&error!("server{} has refused the push of {from}", shard.owner)), out);
        }
    }

    /// Puts a shard in line for its owner's link, if it has a range to send.
    fn enqueue(&mut self, shard: ShardId, out: &mut Outbox) {
        let Some(round) = self.rounds.get_mut(&shard) else { return };
        if round.missing == 0 && round.pushers.is_empty() {
            self.end(shard, None, out);
        } else if round.next_range().is_some() && !std::mem::replace(&mut round.is_queued, true) {
            self.queued += 1;
            let ready = &mut self.uplinks.entry(shard.owner).or_default().ready;
            ready.push((round.envelope.priority, Reverse(self.queued), shard));
        }
    }

    fn end(&mut self, shard: ShardId, error: Option<&Error>, out: &mut Outbox) {
        if let Some(round) = self.rounds.remove(&shard) {
            self.requests.remove(&round.envelope.id);
            round.end(error, out);
        }
    }

    /// Fails the store's rounds that still wait for a worker, now that one has left.
    pub fn abandon(&mut self, store: StoreId, departed: NodeId, out: &mut Outbox) {
        let error = error!("the round cannot complete, because {departed} has freed its store");
        let open = self.rounds.iter().filter(|(shard, round)| shard.store == store && round.missing > 0);
        let shards: Vec<ShardId> = open.map(|(&shard, _)| shard).collect();
        shards.into_iter().for_each(|shard| self.end(shard, Some(&error), out));
    }

    /// Whether [`advance`](Self::advance) has something to send.
    pub fn can_advance(&self) -> bool {
        self.uplinks.values().any(Uplink::can_send)
    }

    /// Sums and sends the ranges that the links have room for, and the probes that waited behind them.
    pub fn advance(&mut self, pool: &Pool, out: &mut Outbox) -> Result<()> {
        while let Some(uplink) = self
            .uplinks
            .values_mut()
            .filter(|uplink| uplink.can_send())
            .min_by_key(|uplink| Arc::strong_count(&uplink.window))
        {
            let Some(&(_, _, shard)) = uplink.ready.peek() else { break };
            let round = self.rounds.get_mut(&shard);
            if let Some(Err(error)) = round.map(|round| send_range(round, &uplink.window, pool, out)) {
                self.end(shard, Some(&error), out);
                return Err(error);
            }
            let round = self.rounds.get_mut(&shard);
            if round.is_none_or(|round| {
                round.is_queued = round.next_range().is_some();
                !round.is_queued
            }) {
                uplink.ready.pop();
            }
        }
        if self.uplinks.values().all(|uplink| uplink.ready.is_empty()) {
            self.probes.send(self.uplinks.keys().copied(), out);
        }
        Ok(())
    }

    /// Takes an owner's answer to a sum, or a chunk of it.
    pub fn answer(&mut self, from: NodeId, id: i32, answer: Result<Chunk>, out: &mut Outbox) -> Result<()> {
        // A round that has failed here may still be answered.
        let Some(&shard) = self.requests.get(&id) else { return Ok(()) };
        ensure!(shard.owner == from.rank(), "it answered request {id}, which was not for it");
        let chunk = match answer {
            Ok(chunk) => chunk,
            Err(error) => {
                self.end(shard, Some(&error.prefixed(from)), out);
                return Ok(());
            }
        };
        let is_last = chunk.is_last();
        let Chunk { offset, total, bytes: Source::Owned(buffer) } = chunk else {
            bail!("it answered request {id} with values that are not in a buffer")
        };
        let bytes = buffer.into();
        for reply in self.rounds.get_mut(&shard).into_iter().flat_map(|round| &mut round.pushers) {
            reply.send_range(offset, total, &bytes, 0, out);
        }
        if is_last {
            self.end(shard, None, out);
        }
        Ok(())
    }

    /// Answers a worker's probe once every owner has dealt with all that this host has for it.
    pub fn probe(&mut self, from: NodeId, tag: CallTag, out: &mut Outbox) {
        if self.uplinks.is_empty() {
            return out.send(from, Message::Done(tag, Vec::new()));
        }
        self.probes.add(from, tag);
    }
}

/// Sums the round's next range, if that is ready, and sends it to the owner.
fn send_range(round: &mut HostRound, window: &Arc<()>, pool: &Pool, out: &mut Outbox) -> Result<()> {
    let Some(range) = round.next_range() else { return Ok(()) };
    let Elements::Dense(sum) = round.sum.take(range.clone(), pool)?.elements else {
        bail!("a host sums only dense values")
    };
    round.sent = range.end;
    let bytes = Source::Borrowed(Bytes::within(Arc::new((sum, window.clone())), |(sum, _)| sum));
    let request = Request::dense(round.envelope, 0, Chunk { offset: range.start, total: round.total, bytes });
    let encoding = Encoding::HostSum(round.pushers.len() as u32);
    let request =
        if range.start == 0 { Request { encoding, sink: Sink::Chunked, ..request } } else { request };
    out.send(NodeId::server(round.envelope.server), Message::Request(request));
    Ok(())
}
