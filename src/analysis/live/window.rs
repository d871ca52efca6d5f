//! Puts the nodes' summaries on one clock, and chooses their recent steps and rounds.
//!
//! A summary comes from another process, so every time and count in it is bounded here before it is used.

use std::collections::BTreeMap;

use crate::base::settings::MAX_GROUP_SIZE;
use crate::timeline::activity::Span;
use crate::trace::summary::{MAX_STEPS, RoundSummary, StepSummary, Summary};

/// The recent steps are those of this long, in nanoseconds, but no fewer than so many.
const RECENT_NS: i64 = 4_000_000_000;
const LEAST_STEPS: usize = 10;
/// No age or length is longer than this, which is over a year.
const LONGEST_NS: u64 = 1 << 55;
/// No server keeps more rounds than this, for all its workers together.
const MAX_ROUNDS: usize = 1 << 16;

/// The summaries of a job's nodes, by rank.
#[derive(Default)]
pub struct JobSummaries {
    pub workers: BTreeMap<u32, Summary>,
    pub servers: BTreeMap<u32, Summary>,
    /// The workers and the servers that gave none.
    pub silent_workers: Vec<u32>,
    pub silent_servers: Vec<u32>,
}

/// A length of time from a summary.
pub fn nanoseconds(length: u64) -> i64 {
    length.min(LONGEST_NS) as i64
}

/// The moment that has this age in a summary. It is far above zero.
pub fn moment(summary: &Summary, age: u64) -> i64 {
    (1 << 58) + summary.taken_at.min(1 << 60) as i64 - nanoseconds(age)
}

/// A worker's recent steps, in order and apart.
pub struct RecentWorker<'a> {
    pub rank: u32,
    pub summary: &'a Summary,
    pub steps: Vec<(Span, &'a StepSummary)>,
}

/// A server's recent rounds, by the worker's rank. Each lasts from its first push until its last reply.
pub struct RecentServer<'a> {
    pub rank: u32,
    pub summary: &'a Summary,
    pub rounds: BTreeMap<u32, Vec<(Span, &'a RoundSummary)>>,
}

/// What is recent in a job.
pub struct Window<'a> {
    /// Those that have any steps.
    pub workers: Vec<RecentWorker<'a>>,
    pub servers: Vec<RecentServer<'a>>,
    /// How long ago the last step or round ended.
    pub idle_ns: i64,
    /// Whether a loss or a recovery has cut it short.
    pub follows_event: bool,
}

impl<'a> Window<'a> {
    pub fn of(job: &'a JobSummaries) -> Self {
        let mut workers: Vec<_> =
            job.workers.iter().map(|(&rank, summary)| read_worker(rank, summary)).collect();
        let mut servers: Vec<_> =
            job.servers.iter().map(|(&rank, summary)| read_server(rank, summary)).collect();
        let summaries = || job.workers.values().chain(job.servers.values());
        let now = summaries().map(|summary| moment(summary, 0)).max().unwrap_or(0);
        let ends = summaries().filter_map(|summary| Some(moment(summary, summary.history.last()?.age)));
        let rounds = servers.iter().flat_map(|server| server.rounds.values());
        let latest = rounds.filter_map(|rounds| Some(rounds.last()?.0.end)).chain(ends).max().unwrap_or(now);
        let events = summaries().filter_map(|summary| Some(moment(summary, summary.last_event_age?)));
        let mut limits = Limits { latest, last_event: events.max().unwrap_or(0), follows_event: false };
        workers.retain_mut(|worker| limits.keep_recent(&mut worker.steps, worker.summary));
        servers
            .iter_mut()
            .for_each(|server| server.rounds.retain(|_, rounds| limits.keep_recent(rounds, server.summary)));
        Self { workers, servers, idle_ns: (now - latest).max(0), follows_event: limits.follows_event }
    }
}

struct Limits {
    /// When the job's last step ended, and when it last lost or recovered a node.
    latest: i64,
    last_event: i64,
    follows_event: bool,
}

impl Limits {
    /// Drops the older ones of a worker's steps or rounds, and all if it has stopped. Returns whether any is left.
    fn keep_recent<T>(&mut self, steps: &mut Vec<(Span, T)>, summary: &Summary) -> bool {
        let [.., (before, _), (last, _)] = steps[..] else {
            steps.retain(|(span, _)| span.start >= self.last_event);
            return !steps.is_empty();
        };
        // In a large job the summaries are taken seconds apart.
        if self.latest.min(moment(summary, 0)) - last.end > RECENT_NS.max(2 * (last.end - before.end)) {
            return false;
        }
        let old = steps.partition_point(|(span, _)| span.end < self.latest - RECENT_NS);
        let old = old.min(steps.len().saturating_sub(LEAST_STEPS));
        let unsteady = steps.partition_point(|(span, _)| span.start < self.last_event);
        self.follows_event |= unsteady > old;
        steps.drain(..old.max(unsteady));
        !steps.is_empty()
    }
}

fn read_worker(rank: u32, summary: &Summary) -> RecentWorker<'_> {
    let kept = &summary.steps[summary.steps.len().saturating_sub(MAX_STEPS)..];
    let mut steps: Vec<(Span, &StepSummary)> = Vec::with_capacity(kept.len());
    for step in kept {
        let end = moment(summary, step.age);
        let span = Span { start: end - nanoseconds(step.length), end, number: step.number as u32 };
        let follows =
            steps.last().is_none_or(|(last, _)| last.end <= span.start && last.number < span.number);
        steps.extend((follows && span.length() > 2).then_some((span, step)));
    }
    RecentWorker { rank, summary, steps }
}

fn read_server(rank: u32, summary: &Summary) -> RecentServer<'_> {
    let mut rounds = BTreeMap::<u32, Vec<(Span, &RoundSummary)>>::new();
    for round in summary.rounds.iter().take(MAX_ROUNDS).filter(|round| round.worker < MAX_GROUP_SIZE) {
        let start = moment(summary, round.age);
        let span = Span { start, end: start + nanoseconds(round.done), number: round.round as u32 };
        let earlier = rounds.entry(round.worker).or_default();
        if earlier.last().is_none_or(|(last, _)| last.number < span.number) {
            earlier.push((span, round));
        }
    }
    RecentServer { rank, summary, rounds }
}
