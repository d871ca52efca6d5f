//! What `merge` adds after the recorded events: arrows between nodes, and counters of their load.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use super::event::DERIVED_CATEGORY;
use super::pair::NodePair;
use super::process::ProcessTrace;
use super::request::RequestRecord;
use super::writer::{TimelineEvent, TimelineWriter, TrackId};

/// A counter is drawn in this many intervals, each with its peak and its last value.
const INTERVALS: i64 = 20_000;

/// It comes after all the recorded events, and so is in order. `name` is JSON.
fn derived(kind: u8, place: TrackId, time: i64, name: &str) -> TimelineEvent<'_> {
    TimelineEvent {
        kind,
        place,
        time,
        cat: DERIVED_CATEGORY,
        name,
        is_in_order: true,
        ..TimelineEvent::default()
    }
}

/// An arrow from each request to its server, and one from the reply back.
pub fn write_arrows(processes: &[ProcessTrace], out: &mut dyn TimelineWriter) -> io::Result<()> {
    let mut id = 0u64;
    for pair in NodePair::all(processes) {
        for (asked, served) in pair.requests(processes) {
            let worker = (pair.worker, asked);
            let server = (pair.server, served);
            let there = (asked.operation.name(), (worker, asked.ready), (server, 0.0));
            for (name, from, to) in [there, ("reply", (server, served.reply), (worker, asked.reply))] {
                id += 1;
                let name = &format!("\"{name}\"");
                let mut digits = itoa::Buffer::new();
                let fields = [("\"id\"", digits.format(id)), ("\"bp\"", "\"e\"")];
                for (kind, rest, ((process, request), moment)) in
                    [(b's', &fields[..1], from), (b'f', &fields[..], to)]
                {
                    // An arrow attaches to the span around it, so it must lie inside despite rounding.
                    let inset = 2.0 + request.end * 1e-6;
                    let time = request.at((moment + inset).min(request.end - inset).max(0.0));
                    let place = TrackId { process, track: request.track };
                    out.event(&TimelineEvent { rest, ..derived(kind, place, time, name) })?;
                }
            }
        }
    }
    Ok(())
}

/// The counters of one node. Its requests must be in the order of their starts.
pub fn write_counters(process: usize, node: &ProcessTrace, out: &mut dyn TimelineWriter) -> io::Result<()> {
    let is_worker = node.rank_as("worker").is_some();
    let in_flight = |request: &RequestRecord| {
        (request.at(if is_worker { request.ready } else { 0.0 }), request.bytes as i64)
    };
    write_counter(process, "bytes in flight", &node.requests, in_flight, out)?;
    write_counter(process, "queue depth", &node.requests, |request| (request.start, 1), out)
}

/// A counter to which each request adds an amount, from some time until its end.
fn write_counter(
    process: usize,
    name: &str,
    requests: &[RequestRecord],
    load: impl Fn(&RequestRecord) -> (i64, i64),
    out: &mut dyn TimelineWriter,
) -> io::Result<()> {
    let Some((first, last)) = requests.first().zip(requests.last()) else { return Ok(()) };
    let interval = ((last.start - first.start) / INTERVALS).max(1_000);
    let name = &format!("\"{name}\"");
    let mut write = |(time, value): (i64, i64)| {
        let args = &format!("{{\"value\":{value}}}");
        out.event(&TimelineEvent {
            args,
            ..derived(b'C', TrackId { process, track: first.track }, time, name)
        })
    };
    // Each request's changes wait here until no later request can come before them.
    let mut changes = BinaryHeap::new();
    let mut requests = requests.iter().peekable();
    let mut peak = (first.start, 0);
    let mut latest = (first.start, 0i64);
    loop {
        while let Some(request) =
            requests.next_if(|next| changes.peek().is_none_or(|&Reverse((time, _))| next.start <= time))
        {
            let (from, amount) = load(request);
            changes
                .extend([Reverse((from, amount)), Reverse((request.at(request.end).max(from + 1), -amount))]);
        }
        let next = changes.pop().map(|Reverse((time, change))| (time, latest.1.saturating_add(change)));
        let is_new_interval = next.is_none_or(|(time, _)| time / interval != latest.0 / interval);
        if is_new_interval {
            [peak, latest].into_iter().skip(usize::from(peak == latest)).try_for_each(&mut write)?;
        }
        let Some(next) = next else { return Ok(()) };
        (peak, latest) = (if is_new_interval || next.1 > peak.1 { next } else { peak }, next);
    }
}
