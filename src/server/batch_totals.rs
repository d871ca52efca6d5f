//! The requests of a batch added up, so that a server's summary gets one record for all of them.

use super::policy::Policy;
use crate::base::clock::Ticks;
use crate::protocol::NodeId;
use crate::trace::{Name, Operation, Request, Side};

#[derive(Default)]
pub struct BatchTotals {
    pushes: u32,
    bytes: usize,
    has_pull: bool,
}

impl BatchTotals {
    #[inline]
    pub fn add(&mut self, operation: Operation, bytes: usize) {
        self.pushes += u32::from(operation.pushes());
        self.bytes += bytes;
        self.has_pull |= operation.pulls();
    }

    /// Records the batch as part of a `round`, if it has one. All the work from `began` until now counts as its sum.
    pub fn record(
        &self,
        from: NodeId,
        round: Option<u64>,
        [first, last]: [Ticks; 2],
        began: Ticks,
        policy: &Policy,
    ) {
        let Some(round) = round.filter(|_| first != 0) else { return };
        let operation = match (self.pushes, self.has_pull) {
            (0, _) => Operation::Pull,
            (_, true) => Operation::PushPull,
            (_, false) => Operation::Push,
        };
        let now = policy.probe.now();
        let record = Request {
            is_async: !policy.is_synchronous,
            peer: from.rank(),
            round,
            bytes: self.bytes as u64,
            ready: last.max(first),
            sum: [began, now],
            reply: now,
            end: now,
            ..Request::begun(Side::Server, operation, Name::UNKNOWN, first)
        };
        policy.probe.record_batch(&record, self.pushes);
    }
}
