//! A store as its servers' summaries show it. They have each worker's requests added up by round, which is what `steps`
//! makes of a capture's.

use std::collections::BTreeMap;

use super::arrivals::{SOCKET_BYTES, TIMED_BYTES};
use super::job::RecordedJob;
use super::steps::{Cells, RequestTimes, ServerStep, Steps, WorkerCell};
use super::{RecordedStore, links};
use crate::analysis::live::window::{RecentServer, nanoseconds};
use crate::analysis::report::{KeyRow, KeySizes, Report};
use crate::analysis::run::milliseconds;
use crate::analysis::statistics::{mean, median};
use crate::timeline::activity::Span;
use crate::trace::summary::RoundSummary;

/// Past this many rounds times nodes, the oldest rounds are left out.
const MAX_CELLS: usize = 100_000;

/// One worker's round on one server. Its times are in milliseconds since the origin.
struct WorkerRound<'a> {
    worker: usize,
    start: f64,
    round: &'a RoundSummary,
}

fn ms(length: u64) -> f64 {
    milliseconds(nanoseconds(length))
}

impl WorkerRound<'_> {
    fn at(&self, moment: u64) -> f64 {
        self.start + ms(moment)
    }
}

/// None if no server has a recent round. `workers` are the job's ranks in order, among them all that have rounds.
pub fn read(servers: &[RecentServer], workers: &[u32]) -> Option<RecordedStore<'static>> {
    let rounds = || servers.iter().flat_map(|server| server.rounds.values().flatten());
    let origin = rounds().map(|(span, _)| span.start).min()?;
    let with_rounds = || servers.iter().filter(|server| !server.rounds.is_empty());
    let mut job = RecordedJob::without_requests(
        workers,
        servers.iter().map(|server| (server.rank, server.summary.share)),
    );
    job.is_async = with_rounds().all(|server| server.summary.is_async);
    job.survives_losses = servers.iter().any(|server| server.summary.last_event_age.is_some());
    for (at, server) in servers.iter().enumerate() {
        let trips = server.summary.round_trips.iter();
        job.round_trips.extend(
            trips.filter_map(|(rank, &trip)| Some(((workers.binary_search(rank).ok()?, at), ms(trip)))),
        );
    }
    let trips = if rounds().any(|(_, round)| round.has_plain_push) { 2.0 } else { 1.0 };
    let steps = Steps::measure(&job, &fill_cells(&job, servers, origin), origin, trips, Vec::new());
    Some(RecordedStore { links: links::compare(&job, &steps, with_rounds().count()), job, steps })
}

fn fill_cells(job: &RecordedJob, servers: &[RecentServer], origin: i64) -> Cells {
    let bytes = |server: &&RecentServer| (!server.rounds.is_empty(), server.summary.bytes);
    let Some(busiest) = servers.iter().max_by_key(bytes) else { return Cells::new() };
    let mut cells = Cells::new();
    for (at, server) in servers.iter().enumerate() {
        let mut by_round = BTreeMap::<u32, Vec<WorkerRound>>::new();
        for (worker, rank) in job.workers.iter().enumerate() {
            let Some((own, reference)) = server.rounds.get(rank).zip(busiest.rounds.get(rank)) else {
                continue;
            };
            for &(span, round) in own.iter().filter(|(span, _)| is_among(*span, reference)) {
                let start = milliseconds(span.start - origin);
                by_round.entry(span.number).or_default().push(WorkerRound { worker, start, round });
            }
        }
        let largest = server.summary.keys.iter().map(|key| key.bytes).max().unwrap_or(0);
        for (number, parts) in by_round.iter().rev() {
            if cells.len() * (job.workers.len() + servers.len()) > MAX_CELLS && !cells.contains_key(number) {
                continue;
            }
            let (workers, servers) = cells.entry(*number).or_insert_with(|| {
                (vec![WorkerCell::EMPTY; job.workers.len()], vec![ServerStep::default(); servers.len()])
            });
            for together in parts.chunks(if job.is_async { 1 } else { parts.len() }) {
                add_round(together, largest as f64, job.is_async, workers, &mut servers[at]);
            }
        }
    }
    cells
}

/// Whether the reference has this round at about this time. A server that holds only keys which are pushed more or less
/// often than the rest counts differently.
fn is_among(round: Span, reference: &[(Span, &RoundSummary)]) -> bool {
    let Ok(at) = reference.binary_search_by_key(&round.number, |(span, _)| span.number) else { return false };
    let after = at.checked_sub(2).is_none_or(|earlier| reference[earlier].0.end <= round.end);
    after && reference.get(at + 2).is_none_or(|(later, _)| round.start <= later.start)
}

/// Adds the pushes that one server has summed together. `largest` is the size of its largest key.
fn add_round(
    parts: &[WorkerRound],
    largest: f64,
    is_async: bool,
    workers: &mut [WorkerCell],
    server: &mut ServerStep,
) {
    let most = |figure: &dyn Fn(&WorkerRound) -> f64| parts.iter().map(figure).fold(f64::MIN, f64::max);
    let pushed = most(&|part| part.at(part.round.pushed));
    let delivered = estimate_delivery(parts, largest, pushed);
    server.update += most(&|part| ms(part.round.update));
    server.table_update += most(&|part| ms(part.round.table_update));
    for part @ WorkerRound { worker, start, round } in parts {
        // A batch is timed only until it has been read, but no push is answered before its round is full.
        let done = part.at(round.done).max(pushed);
        let cell = &mut workers[*worker];
        cell.served.absorb(RequestTimes {
            pushes: round.pushes,
            bytes: round.bytes as f64,
            has_pull: round.first_reply.is_some(),
            first_push: *start,
            last_push: part.at(round.last_push),
            pushed: part.at(round.pushed),
            answered: part.at(round.answered).max(pushed),
            first_lookup: round.first_lookup.map(|moment| part.at(moment)),
            done,
        });
        cell.receiving += ms(round.receiving);
        cell.delivered = cell.delivered.max(delivered);
        server.sum += ms(round.sum);
        server.lookup += ms(round.lookup);
        if *worker == 0 || !is_async {
            server.done = Some(server.done.unwrap_or(f64::MIN).max(done).max(delivered));
        }
    }
}

/// When the last reply has crossed the server's link, which is taken to be as fast outward as the pushes show it to be
/// inward. They had all arrived at `pushed`.
fn estimate_delivery(parts: &[WorkerRound], largest: f64, pushed: f64) -> f64 {
    let replies = parts.iter().filter_map(|part| Some(part.at(part.round.first_reply?)));
    let Some(first_reply) = replies.reduce(f64::min).filter(|_| largest >= TIMED_BYTES.into()) else {
        return f64::MIN;
    };
    let first_push = parts.iter().map(|part| part.start).fold(f64::MAX, f64::min);
    let inward = (pushed - first_push).min(parts.iter().map(|part| ms(part.round.receiving)).sum());
    let bytes = mean(parts.iter().map(|part| part.round.bytes as f64)).max(largest);
    let done = parts.iter().map(|part| part.at(part.round.done)).fold(f64::MIN, f64::max);
    (first_reply + inward).max(pushed + inward * largest / bytes).min(done + inward * SOCKET_BYTES / bytes)
}

/// Gives a report the servers' loads and the keys that the findings ask about.
pub fn add_loads(servers: &[RecentServer], report: &mut Report) {
    let mut keys = BTreeMap::<&str, KeyRow>::new();
    let mut sizes = KeySizes::default();
    for (server, row) in servers.iter().zip(&mut report.servers) {
        let typical = |figure: fn(&RoundSummary) -> u64| {
            median(server.rounds.values().flatten().map(|(_, round)| figure(round) as f64))
                .unwrap_or(0.0)
                .min(1e15)
        };
        row.keys = typical(|round| round.pushes.into()) as usize;
        row.bytes = typical(|round| round.bytes) as u64;
        row.table_bytes = row.bytes.min(typical(|round| round.table_bytes) as u64);
        sizes.bytes += row.bytes as f64;
        sizes.small_keys += typical(|round| round.small_pushes.into()) as usize;
        sizes.small_key_bytes += typical(|round| round.small_bytes);
        for key in server.summary.keys.iter().take(2).filter(|key| !key.key.is_empty()) {
            let known =
                keys.entry(&key.key).or_insert_with(|| KeyRow { key: key.key.clone(), ..KeyRow::default() });
            if !known.servers.contains(&row.node) {
                known.servers.push(row.node.clone());
                known.bytes = known.bytes.saturating_add(key.bytes);
                known.update_ms += ms(key.update);
            }
        }
    }
    report.key_sizes =
        KeySizes { small_key_bytes: sizes.small_key_bytes / sizes.small_keys.max(1) as f64, ..sizes };
    report.keys = keys.into_values().collect();
    report.keys.sort_by_key(|key| std::cmp::Reverse(key.bytes));
}
