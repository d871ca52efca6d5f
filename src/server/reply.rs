//! The answer that a request is owed, and its record for the profiler.

use super::policy::Policy;
use crate::base::clock::Ticks;
use crate::base::{Bytes, Error, Result, error};
use crate::protocol::change::RequestId;
use crate::protocol::{CallTag, Envelope, MAX_BATCHED_BYTES, Message, NodeId, Outbox, Refused, Reply};
use crate::tensor::Rows;
use crate::trace;
use crate::transfer::{Chunk, MAX_SHARD_BYTES, Sink, Source};

/// All that is needed to answer a request.
pub struct PendingReply {
    pub to: NodeId,
    pub envelope: Envelope,
    pub sink: Sink,
    pub record: Option<Box<trace::Request>>,
}

impl PendingReply {
    pub fn request_id(&self) -> RequestId {
        (self.to.without_lane(), self.envelope.id)
    }

    /// The current ticks if the request is being timed, or else zero.
    #[inline]
    pub fn now(&self, policy: &Policy) -> Ticks {
        if self.record.is_some() { policy.probe.now() } else { 0 }
    }

    /// Changes the request's record, if it is being recorded.
    #[inline]
    pub fn note(&mut self, change: impl FnOnce(&mut trace::Request)) {
        if let Some(record) = &mut self.record {
            change(record);
        }
    }

    /// Notes that adding this push went on from `began` to `ended`. Several such times are joined up
    /// before the last.
    pub fn note_sum(&mut self, began: Ticks, ended: Ticks) {
        self.note(|record| {
            let earlier = record.sum[1].saturating_sub(record.sum[0]);
            record.sum = [began.saturating_sub(earlier), ended];
        });
    }

    /// Notes the round's update. What overlapped it in fact is drawn before it, at its true length.
    pub fn note_update(&mut self, update: [Ticks; 2]) {
        self.note(|record| {
            let overlap = record.sum[1].saturating_sub(update[0]);
            record.sum = record.sum.map(|at| at.saturating_sub(overlap).max(record.start));
            record.ready = record.ready.min(record.sum[0]);
            record.update = update;
        });
    }

    /// The shortest range of a value of `total` bytes that it can be given at a time.
    pub fn granularity(&self, total: usize) -> usize {
        if self.envelope.operation.pulls() { self.sink.granularity(total) } else { 0 }
    }

    /// Whether the ranges of a value of `total` bytes that it is given are still needed afterwards.
    pub fn keeps_ranges(&self, total: usize) -> bool {
        self.envelope.operation.pulls() && !self.sink.is_memory_for(total)
    }

    /// Gives it the next range of a dense value. The last range completes the reply.
    #[inline]
    pub fn send_range(&mut self, offset: usize, total: usize, bytes: &Bytes, now: Ticks, out: &mut Outbox) {
        if matches!(self.sink, Sink::Batched) {
            if offset + bytes.len() == total {
                self.send_in_batch(if self.envelope.operation.pulls() { bytes } else { &[] }, now, out);
            }
            return;
        }
        let chunk = match self.envelope.operation.pulls() {
            true => self.sink.write(offset, total, bytes),
            false => (offset + bytes.len() == total).then(Chunk::default),
        };
        if let Some(chunk) = chunk {
            self.send(Reply::new(self.envelope, chunk), now, out);
        }
    }

    pub fn send_rows(mut self, Rows { ids, values }: Rows, now: Ticks, out: &mut Outbox) {
        let total = values.len();
        if let Some(chunk) = self.sink.write(0, total, &values.into()) {
            self.send(Reply { rows: Some(ids), ..Reply::new(self.envelope, chunk) }, now, out);
        }
    }

    /// Replies with the `total` bytes that `write` makes, in the sink itself if that is memory.
    pub fn send_written(
        mut self,
        total: usize,
        policy: &Policy,
        out: &mut Outbox,
        write: impl FnOnce(&mut [u8]) -> Result<()>,
    ) {
        let written = match &mut self.sink {
            Sink::Shared { range, .. } if range.len() == total => {
                range.fill(write).map(|()| Chunk::delivered(total))
            }
            _ if total > MAX_SHARD_BYTES => {
                Err(error!("a reply of {total} bytes is over the limit of {MAX_SHARD_BYTES}"))
            }
            _ => policy.pool.take(total).and_then(|mut buffer| {
                write(&mut buffer).map(|()| Chunk::whole(Source::Borrowed(buffer.into())))
            }),
        };
        match written {
            Ok(chunk) => {
                let now = policy.probe.now();
                self.note(|record| record.sum[1] = now);
                self.send(Reply::new(self.envelope, chunk), now, out)
            }
            Err(error) => self.refuse(error, out),
        }
    }

    /// Replies without values.
    pub fn acknowledge(mut self, now: Ticks, out: &mut Outbox) {
        self.send(Reply::new(self.envelope, Chunk::default()), now, out);
    }

    #[inline]
    fn send_in_batch(&mut self, values: &[u8], now: Ticks, out: &mut Outbox) {
        let batch = match values.len() {
            len @ ..=MAX_BATCHED_BYTES => out.batch(self.to, len),
            len => Err(error!("key {} has {len} bytes here, too many for a batch", self.envelope.key)),
        };
        match batch {
            Ok(batch) => {
                batch.push(&self.envelope, 0, values);
                if let Some(record) = self.record.take() {
                    let bytes = record.bytes.max(values.len() as u64);
                    if batch.records.is_empty() {
                        batch.records.reserve(64);
                    }
                    batch
                        .records
                        .push((trace::Request { reply: now, bytes, ..*record }, self.envelope.is_fused));
                    out.recycle(record);
                }
            }
            Err(error) => out.send(self.to, Message::Refusal(self.envelope.into(), error)),
        }
    }

    #[inline]
    fn send(&mut self, mut reply: Reply, now: Ticks, out: &mut Outbox) {
        reply.record =
            self.record.take_if(|_| reply.values.is_last()).filter(|_| self.to.worker_rank().is_some());
        if let Some(record) = &mut reply.record {
            record.reply = now;
            record.bytes = record.bytes.max(reply.values.total as u64);
        }
        out.send(self.to, Message::Reply(reply));
    }

    pub fn refuse(self, error: Error, out: &mut Outbox) {
        out.send(self.to, Message::Refusal(self.envelope.into(), error));
    }
}

/// Answers a command.
pub fn answer(to: NodeId, tag: CallTag, outcome: Result<Vec<u8>>, out: &mut Outbox) {
    let refusal = |error| Message::Refusal(Refused::Command(tag), error);
    out.send(to, outcome.map_or_else(refusal, |body| Message::Done(tag, body)));
}
