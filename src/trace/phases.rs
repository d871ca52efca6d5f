//! Expands a request's ticks into the phases that a trace shows.

use smallvec::SmallVec;

use crate::base::clock::Scale;
use crate::trace::{Operation, Request, Side};

/// A wait in a queue that is shorter than this is not worth a span.
const MIN_QUEUE_NS: u64 = 2_000;

/// A part of a request, in monotonic nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Phase {
    pub name: &'static str,
    pub start: u64,
    pub end: u64,
}

/// The whole request, and its phases in order. They lie inside it and do not overlap.
pub fn expand(request: &Request, scale: &Scale) -> (Phase, SmallVec<[Phase; 6]>) {
    let &Request { start, ready, sum, update, reply, end, .. } = request;
    let served = if sum[0] != 0 { sum[0] } else { reply };
    let ticks: &[_] = match request.side {
        Side::Worker => &[("queue", start, ready), ("in flight", ready, reply), ("receive", reply, end)],
        Side::Server => &[
            ("receive", start, ready),
            ("queue", ready, served),
            (if request.operation == Operation::Pull { "lookup" } else { "sum" }, sum[0], sum[1]),
            ("wait", sum[1], update[0]),
            ("update", update[0], update[1]),
            ("reply", reply, end),
        ],
        Side::Local => &[("sum", sum[0], sum[1]), ("update", update[0], update[1])],
    };
    let (start, end) = scale.interval(start, end);
    let whole = Phase { name: request.operation.name(), start, end };
    let mut cursor = whole.start;
    let mut advance = |ticks, least| {
        cursor = scale.ns(ticks).max(cursor.saturating_add(least)).min(whole.end);
        cursor
    };
    let measured = ticks.iter().filter(|&&(_, start, end)| start != 0 && end != 0);
    // The last push of a round waits no time, and a viewer may put a span of no length after the next.
    let phases = measured.map(|&(name, start, end)| Phase {
        name,
        start: advance(start, 0),
        end: advance(end, u64::from(name == "wait")),
    });
    (whole, phases.filter(|phase| phase.name != "queue" || phase.end - phase.start >= MIN_QUEUE_NS).collect())
}
