//! One round of one key: who has contributed, and which ranges of the sum are ready.
//!
//! Once everyone has contributed, each range is summed, applied and sent back as soon as it is ready, while
//! it is in cache. An update that needs the whole shard, or a contributor that does, makes that one range.

use smallvec::SmallVec;

use super::policy::Policy;
use super::reply::PendingReply;
use super::sum::{Arithmetic, RoundSum};
use super::value::{RangedUpdate, Value};
use crate::base::clock::Ticks;
use crate::base::settings::Role;
use crate::base::{Error, Result};
use crate::protocol::change::{AppliedRequests, StoreChange};
use crate::protocol::{Action, NodeId, Outbox};
use crate::tensor::{DType, Rows, Sum};
use crate::trace::Operation;
use crate::transfer::{Chunk, Reassembler};

/// A push that suits its key.
pub enum Push {
    /// One worker's values, or the sum of several on one host.
    Dense {
        values: Reassembler,
        summands: u32,
    },
    Rows(Rows),
    /// A worker's, whose values come in its host's sum.
    OnHost,
}

#[derive(Default)]
pub struct Round {
    /// By the node's number.
    has_contributed: SmallVec<[bool; 32]>,
    /// How many workers have contributed, and how many workers' values have begun to arrive.
    workers: u32,
    summands: u32,
    /// Whether some worker only pushes, and so is about to read the value again.
    is_read_soon: bool,
    replies: Vec<PendingReply>,
    sum: RoundSum,
    /// The shortest range that suits every contributor.
    range_len: usize,
    /// The update, once it has begun on the first of several ranges.
    update: Option<RangedUpdate>,
    /// How many bytes have been applied, and how long that has taken.
    applied: usize,
    updating: Ticks,
}

impl Round {
    pub fn is_open(&self) -> bool {
        !self.replies.is_empty()
    }

    /// Whether the value is part old and part new.
    pub fn is_updating(&self) -> bool {
        self.update.is_some()
    }

    pub fn has_contributed(&self, node: NodeId) -> bool {
        self.has_contributed.get(node.number() as usize) == Some(&true)
    }

    /// The workers that have not pushed or, once all have, the nodes whose values are still arriving.
    pub fn awaited(&self, policy: &Policy) -> Vec<NodeId> {
        let missing: Vec<_> = policy.expected().filter(|&worker| !self.has_contributed(worker)).collect();
        if missing.is_empty() { self.sum.still_arriving().collect() } else { missing }
    }

    /// Takes a push. After an error, the round must [`fail`](Self::fail).
    #[inline]
    pub fn contribute(
        &mut self,
        mut reply: PendingReply,
        push: Push,
        value: &Value,
        policy: &Policy,
    ) -> Result<()> {
        let began = reply.now(policy);
        let total = value.layout().bytes();
        if !self.is_open() {
            let pushed = value.layout().dtype;
            let is_widened = pushed.is_half() && value.rule(&policy.rule).multi_precision;
            let summed = if is_widened { DType::F32 } else { pushed };
            self.sum.begin(Arithmetic { pushed, summed, is_ordered: policy.is_deterministic }, total);
            self.replies.reserve_exact(2);
        }
        let (from, id) = (reply.to, reply.envelope.id);
        let place = from.number() as usize;
        if self.has_contributed.len() <= place {
            self.has_contributed.resize(place + 1, false);
        }
        self.has_contributed[place] = true;
        self.workers += u32::from(from.role() == Role::Worker);
        self.is_read_soon |= !reply.envelope.operation.pulls();
        if matches!(push, Push::OnHost) {
            reply.envelope.operation = Operation::Push;
            reply.note(|record| record.bytes = total as u64);
        }
        self.range_len = self.range_len.max(reply.granularity(total));
        self.replies.push(reply);
        match push {
            Push::Dense { values, summands } => {
                self.summands = self.summands.saturating_add(summands);
                self.range_len = self.range_len.max(values.granularity());
                self.sum.add_dense(from, id, values, &policy.pool)?;
            }
            Push::Rows(rows) => {
                self.summands = self.summands.saturating_add(1);
                self.sum.add_rows(from, rows, &policy.pool)?;
            }
            Push::OnHost => {}
        }
        if let Some(reply) = self.replies.last_mut().filter(|_| began != 0) {
            reply.note_sum(began, policy.probe.now());
        }
        Ok(())
    }

    /// Whether more values are to come for this push.
    pub fn expects(&self, from: NodeId, id: i32) -> bool {
        self.sum.expects(from, id)
    }

    /// Takes more of a push that it [`expects`](Self::expects). After an error, the round must fail.
    pub fn add_chunk(&mut self, from: NodeId, chunk: Chunk, policy: &Policy) -> Result<()> {
        let began = policy.probe.now();
        self.sum.add_chunk(from, chunk, &policy.pool)?;
        if let Some(reply) = self.replies.iter_mut().find(|reply| reply.to == from && began != 0) {
            reply.note(|record| record.ready = began);
            reply.note_sum(began, policy.probe.now());
        }
        Ok(())
    }

    /// Deals with every range that is ready. Returns whether that has ended the round, which `applied` is then told of.
    #[inline]
    pub fn advance(
        &mut self,
        value: &mut Value,
        mut applied: Option<&mut AppliedRequests>,
        policy: &Policy,
        out: &mut Outbox,
    ) -> Result<bool> {
        let count = self.workers.min(self.summands);
        if policy.is_synchronous && !policy.is_full(count, |worker| self.has_contributed(worker)) {
            return Ok(false);
        }
        let Policy { pool, probe, rule, .. } = policy;
        let total = value.layout().bytes();
        let divisor = if policy.is_averaged || value.is_averaged { count } else { 1 };
        // A shard that may change hands is never left part old and part new.
        if self.update.is_none() && self.range_len < total && self.sum.is_divisible() && applied.is_none() {
            self.update = value.begin_ranged_update(rule, self.is_read_soon);
        }
        let range_len = if self.update.is_some() { self.range_len } else { total };
        // A plain sum is made in the value itself, with no copy to store, unless a link would hold on to it.
        let is_in_place = matches!(self.update, Some(RangedUpdate::Replace { .. }))
            && self.sum.is_unbegun()
            && divisor == 1
            && !self.replies.iter().any(|reply| reply.keeps_ranges(total));
        let is_timed = self.replies.iter().any(|reply| reply.record.is_some());
        let clock = || if is_timed { probe.now() } else { 0 };
        let mut began = clock();
        loop {
            let range = self.applied..total.min(self.applied + range_len);
            if range.end > self.sum.ready() {
                return Ok(false);
            }
            // Sums in place are short and have no update between them, so those that are ready are timed as one.
            let is_followed =
                is_in_place && range.end < total && total.min(range.end + range_len) <= self.sum.ready();
            let (new_bytes, summed) = if is_in_place {
                let sum = |stored: &mut [u8]| self.sum.take_into(range.clone(), stored);
                (value.overwrite_range(range.clone(), pool, sum)?, None)
            } else {
                let mut sum = self.sum.take(range.clone(), pool)?;
                sum.divide(divisor);
                let summed = Some(clock());
                match &self.update {
                    Some(update) => (value.apply_range(update, range.start, sum, pool)?, summed),
                    None => {
                        match applied.as_deref_mut() {
                            Some(applied) => self.apply_for_copies(sum, value, applied, policy, out)?,
                            None => drop(value.apply(sum, rule, pool)?),
                        }
                        (value.bytes(), summed)
                    }
                }
            };
            self.applied = range.end;
            if began != 0 && !is_followed {
                let now = clock();
                self.note_times([began, summed.unwrap_or(now), now], range.end == total, policy);
                began = now;
            }
            self.replies
                .iter_mut()
                .for_each(|reply| reply.send_range(range.start, total, &new_bytes, began, out));
            if range.end == total {
                self.clear();
                return Ok(true);
            }
        }
    }

    /// Applies the whole sum, remembers whose pushes it holds, and logs both for the shard's other copies.
    fn apply_for_copies(
        &self,
        sum: Sum,
        value: &mut Value,
        applied: &mut AppliedRequests,
        policy: &Policy,
        out: &mut Outbox,
    ) -> Result<()> {
        let progress = value.rule(&policy.rule).progress();
        let spent = value.apply(sum, &policy.rule, &policy.pool)?;
        let of_workers = self.replies.iter().filter(|reply| reply.to.role() == Role::Worker);
        let pushes: Vec<_> = of_workers.map(PendingReply::request_id).collect();
        applied.end_round(&pushes);
        if let Some(PendingReply { envelope, .. }) = self.replies.first().filter(|_| policy.is_logged) {
            match value.spent_sum(spent, &policy.pool) {
                Ok((dtype, arrays)) => out.log(
                    envelope.store,
                    StoreChange::Round { key: envelope.key, dtype, progress, pushes },
                    arrays,
                ),
                Err(error) => out.push(Action::Diverge(error)),
            }
        }
        Ok(())
    }

    /// The work on a range counts as the last push's sum, apart from the update itself.
    fn note_times(&mut self, [began, summed, updated]: [Ticks; 3], is_last: bool, policy: &Policy) {
        let updating = updated.saturating_sub(summed);
        self.updating += updating;
        if let Some(last) = self.replies.last_mut() {
            last.note_sum(began + updating, updated);
        }
        if is_last {
            self.credit_host_sums(policy);
            let update = [updated.saturating_sub(self.updating), updated];
            self.replies.iter_mut().for_each(|reply| reply.note_update(update));
        }
    }

    /// Traces show single workers. Each is drawn as taking as long to arrive as its host's sum did, from the
    /// moment of its own request, and the last of them as taking the time to add that sum.
    fn credit_host_sums(&mut self, policy: &Policy) {
        for place in 0..self.replies.len() {
            let PendingReply { to: relay, envelope, ref mut record, .. } = self.replies[place];
            let Some(sum) = record.take_if(|_| relay.role() == Role::Server) else { continue };
            let mut adding = sum.sum[1].saturating_sub(sum.sum[0]);
            let is_its = |reply: &&mut PendingReply| {
                let worker = reply.to.worker_rank();
                worker.and_then(|worker| policy.topology.relay(worker, envelope.server)) == Some(relay.rank())
            };
            for reply in self.replies.iter_mut().rev().filter(is_its) {
                reply.note(|record| {
                    let own = record.sum[1].saturating_sub(record.sum[0]);
                    record.ready = record.start + sum.ready.saturating_sub(sum.start);
                    record.sum = [record.ready, record.ready + own + std::mem::take(&mut adding)];
                });
            }
        }
    }

    /// Drops a round in which only lost workers have pushed. The others may stop short of it, to let in one with the same rank.
    pub fn drop_if_deserted(&mut self, policy: &Policy) {
        if !self.replies.iter().any(|reply| policy.expects(reply.to)) {
            self.clear();
        }
    }

    /// Refuses every contributor.
    pub fn fail(&mut self, error: &Error, out: &mut Outbox) {
        self.replies.drain(..).for_each(|reply| reply.refuse(error.clone(), out));
        self.clear();
    }

    #[inline]
    fn clear(&mut self) {
        self.has_contributed.clear();
        self.workers = 0;
        self.summands = 0;
        self.is_read_soon = false;
        self.replies.clear();
        self.sum.clear();
        self.update = None;
        self.range_len = 0;
        self.applied = 0;
        self.updating = 0;
    }
}
