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
use crate::base::{Error, Result};
use crate::protocol::{NodeId, Outbox};
use crate::tensor::{DType, Rows};
use crate::transfer::{Chunk, Reassembler};

/// A push that suits its key.
pub enum Push {
    /// With the shortest range of it that is worth handling at a time.
    Dense(Reassembler, usize),
    Rows(Rows),
}

#[derive(Default)]
pub struct Round {
    /// By rank.
    has_contributed: SmallVec<[bool; 16]>,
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

    pub fn has_contributed(&self, rank: u32) -> bool {
        self.has_contributed.get(rank as usize) == Some(&true)
    }

    /// Takes a push. After an error, the round must [`fail`](Self::fail).
    #[inline]
    pub fn contribute(
        &mut self,
        reply: PendingReply,
        push: Push,
        value: &Value,
        policy: &Policy,
    ) -> Result<()> {
        let began = policy.probe.now();
        let total = value.layout().bytes();
        if !self.is_open() {
            let pushed = value.layout().dtype;
            let is_widened = pushed.is_half() && value.rule(&policy.rule).multi_precision;
            let summed = if is_widened { DType::F32 } else { pushed };
            self.sum.begin(Arithmetic { pushed, summed, is_ordered: policy.is_deterministic }, total);
            self.has_contributed.resize(policy.workers as usize, false);
            self.replies.reserve_exact(2);
        }
        let (from, id) = (reply.to, reply.envelope.id);
        self.has_contributed[from.rank() as usize] = true;
        self.range_len = self.range_len.max(reply.granularity(total));
        self.replies.push(reply);
        match push {
            Push::Dense(values, granularity) => {
                self.range_len = self.range_len.max(granularity);
                self.sum.add_dense(from, id, values, &policy.pool)?;
            }
            Push::Rows(rows) => self.sum.add_rows(from, rows, &policy.pool)?,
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

    /// Deals with every range that is ready. Returns whether that has ended the round.
    #[inline]
    pub fn advance(&mut self, value: &mut Value, policy: &Policy, out: &mut Outbox) -> Result<bool> {
        if policy.is_synchronous && self.replies.len() < policy.workers as usize {
            return Ok(false);
        }
        let Policy { pool, probe, rule, .. } = policy;
        let total = value.layout().bytes();
        if self.update.is_none() && self.range_len < total && self.sum.is_divisible() {
            // Unless every worker pulls now, the value is about to be read again.
            let is_read_soon = self.replies.iter().any(|reply| !reply.envelope.operation.pulls());
            self.update = value.begin_ranged_update(rule, is_read_soon);
        }
        let range_len = if self.update.is_some() { self.range_len } else { total };
        let mut began = probe.now();
        loop {
            let range = self.applied..total.min(self.applied + range_len);
            if range.end > self.sum.ready() {
                return Ok(false);
            }
            let sum = self.sum.take(range.clone(), pool)?;
            let summed = probe.now();
            let new_bytes = match &self.update {
                Some(update) => value.apply_range(update, range.start, sum, pool)?,
                None => value.apply(sum, rule, pool).map(|()| value.bytes())?,
            };
            self.applied = range.end;
            let now = probe.now();
            if began != 0 {
                self.note_times([began, summed, now], range.end == total);
            }
            began = now;
            self.replies
                .iter_mut()
                .for_each(|reply| reply.send_range(range.start, total, &new_bytes, now, out));
            if range.end == total {
                self.clear();
                return Ok(true);
            }
        }
    }

    /// The work on a range counts as the last push's sum, apart from the update itself.
    fn note_times(&mut self, [began, summed, updated]: [Ticks; 3], is_last: bool) {
        let updating = updated.saturating_sub(summed);
        self.updating += updating;
        if let Some(last) = self.replies.last_mut() {
            last.note_sum(began + updating, updated);
        }
        if is_last {
            let update = [updated.saturating_sub(self.updating), updated];
            self.replies.iter_mut().for_each(|reply| reply.note_update(update));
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
        self.replies.clear();
        self.sum.clear();
        self.update = None;
        self.range_len = 0;
        self.applied = 0;
        self.updating = 0;
    }
}
