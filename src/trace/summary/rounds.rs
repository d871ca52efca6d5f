//! A server's latest rounds. The records that a capture would hold are added up for each worker and round instead.
//!
//! A key that is not pushed in every step counts its rounds differently. So the log follows the count that most of a
//! worker's traffic has, and takes only the server's work from other requests.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::history::History;
use super::{JOB_BUDGET, KeySummary, MAX_STEPS, RoundSummary, SMALL_KEY_BYTES, Summary};
use crate::base::clock::{Anchor, Scale, Ticks};
use crate::trace::{Name, Operation, Probe, Recorded, Request, recorder};

/// However large the job is, a server keeps this many rounds of each worker.
const LEAST_ROUNDS: usize = 10;
/// A job with more pairs of a worker and a server than this gets only each server's totals.
const MAX_PAIRS: usize = 4096;
/// What a request weighs besides its bytes, when requests disagree on the round.
const REQUEST_WEIGHT: u64 = 8_000;
/// Requests with another count take over once they outweigh the rest by this many rounds' traffic.
const PATIENCE: u64 = 4;

static LOG: Mutex<Option<RoundLog>> = Mutex::new(None);

/// A server's probe: it times requests at all times, for the summary as well as for captures.
pub struct Summarized;

impl Probe for Summarized {
    fn now(&self) -> Ticks {
        recorder::ticks()
    }

    fn is_captured(&self, start: Ticks) -> bool {
        Recorded.is_captured(start)
    }

    fn record(&self, request: &Request) {
        Recorded.record(request);
        self.record_batch(request, 1);
    }

    fn record_batch(&self, batch: &Request, pushes: u32) {
        LOG.lock().iter_mut().for_each(|log| log.add(batch, pushes));
    }

    fn name(&self, key: &str) -> Name {
        Recorded.name(key)
    }
}

/// One push of a key.
#[derive(Clone, Copy)]
struct KeyPush {
    key: Name,
    bytes: u64,
    update: Ticks,
}

/// As a [`RoundSummary`], with moments in ticks. A moment that has not come is 0.
#[derive(Default)]
struct Round {
    number: u64,
    pushes: u32,
    bytes: u64,
    small_pushes: u32,
    small_bytes: u64,
    table_bytes: u64,
    has_plain_push: bool,
    first_push: Ticks,
    last_push: Ticks,
    pushed: Ticks,
    answered: Ticks,
    first_lookup: Ticks,
    first_reply: Ticks,
    done: Ticks,
    receiving: Ticks,
    sum: Ticks,
    update: Ticks,
    table_update: Ticks,
    lookup: Ticks,
    largest: Option<KeyPush>,
    costliest: Option<KeyPush>,
}

fn length([start, end]: [Ticks; 2]) -> Ticks {
    end.saturating_sub(start)
}

fn keep_earliest(moment: &mut Ticks, other: Ticks) {
    *moment = if *moment == 0 { other } else { other.min(*moment) };
}

impl Round {
    fn weight(&self) -> u64 {
        self.bytes + u64::from(self.pushes) * REQUEST_WEIGHT
    }

    fn add_work(&mut self, request: &Request) {
        let is_lookup = request.is_tables && !request.operation.pushes();
        *(if is_lookup { &mut self.lookup } else { &mut self.sum }) += length(request.sum);
        self.update += length(request.update);
        self.table_update += if request.is_tables { length(request.update) } else { 0 };
    }

    fn add(&mut self, request: &Request, pushes: u32) {
        self.add_work(request);
        self.done = self.done.max(request.end);
        if request.operation.pulls() {
            keep_earliest(&mut self.first_reply, request.reply);
        }
        if request.operation.pushes() {
            self.add_pushes(request, pushes);
        } else if request.is_tables {
            keep_earliest(&mut self.first_lookup, request.start);
        }
    }

    fn add_pushes(&mut self, request: &Request, pushes: u32) {
        self.pushes = self.pushes.saturating_add(pushes);
        self.bytes += request.bytes;
        self.has_plain_push |= request.operation == Operation::Push;
        keep_earliest(&mut self.first_push, request.start);
        self.last_push = self.last_push.max(request.start);
        self.pushed = self.pushed.max(request.ready);
        self.answered = self.answered.max(request.end);
        self.receiving += length([request.start, request.ready]);
        if request.is_tables {
            self.table_bytes += request.bytes;
            return;
        }
        if request.bytes < u64::from(pushes) * SMALL_KEY_BYTES {
            self.small_pushes = self.small_pushes.saturating_add(pushes);
            self.small_bytes += request.bytes;
        }
        let push = KeyPush {
            key: request.key,
            bytes: request.bytes / u64::from(pushes.max(1)),
            update: length(request.update),
        };
        self.largest = self.largest.filter(|known| known.bytes >= push.bytes).or(Some(push));
        self.costliest = self.costliest.filter(|known| known.update >= push.update).or(Some(push));
    }

    fn summarize(&self, worker: u32, now: Ticks, ns: impl Fn(Ticks) -> u64) -> RoundSummary {
        let since_first = |moment: Ticks| ns(length([self.first_push, moment]));
        let if_any = |moment: Ticks| (moment != 0).then(|| since_first(moment));
        RoundSummary {
            worker,
            round: self.number,
            pushes: self.pushes,
            bytes: self.bytes,
            small_pushes: self.small_pushes,
            small_bytes: self.small_bytes,
            table_bytes: self.table_bytes,
            has_plain_push: self.has_plain_push,
            age: since_first(now),
            last_push: since_first(self.last_push),
            pushed: since_first(self.pushed),
            answered: since_first(self.answered),
            first_lookup: if_any(self.first_lookup),
            first_reply: if_any(self.first_reply),
            done: since_first(self.done),
            receiving: ns(self.receiving),
            sum: ns(self.sum),
            update: ns(self.update),
            table_update: ns(self.table_update),
            lookup: ns(self.lookup),
        }
    }
}

#[derive(Default)]
struct WorkerRounds {
    /// Their numbers follow each other. Each has a push, and the last may get more.
    rounds: VecDeque<Round>,
    /// By how much the pushes with this count outweigh those with others.
    lead: u64,
}

impl WorkerRounds {
    /// Returns whether the request has begun a round.
    fn add(&mut self, request: &Request, pushes: u32, capacity: usize) -> bool {
        let is_push = request.operation.pushes();
        let weight = if is_push { request.bytes + u64::from(pushes) * REQUEST_WEIGHT } else { 0 };
        let latest = || self.rounds.iter().rev().take(2);
        let most_lead = PATIENCE * latest().map(Round::weight).fold(weight, u64::max);
        let known = latest().position(|round| round.number == request.round);
        let is_next = is_push && self.rounds.back().is_some_and(|last| last.number + 1 == request.round);
        if known.is_some() || is_next {
            self.lead = (self.lead + weight).min(most_lead);
        } else if is_push && weight > self.lead {
            self.rounds.clear();
            self.lead = weight;
        } else {
            self.lead -= weight;
            self.rounds.back_mut().into_iter().for_each(|last| last.add_work(request));
            return false;
        }
        if known.is_none() {
            if self.rounds.len() >= capacity {
                self.rounds.pop_front();
            }
            self.rounds.push_back(Round { number: request.round, ..Round::default() });
        }
        let place = self.rounds.len() - 1 - known.unwrap_or(0);
        self.rounds[place].add(request, pushes);
        known.is_none()
    }

    /// Those that can get no more requests.
    fn complete(&self) -> impl DoubleEndedIterator<Item = &Round> {
        self.rounds.range(..self.rounds.len().saturating_sub(1))
    }
}

struct RoundLog {
    /// By rank.
    workers: Vec<WorkerRounds>,
    capacity: usize,
    has_room_for_rounds: bool,
    share: f64,
    is_async: bool,
    history: History,
    began: Anchor,
}

impl RoundLog {
    fn new(workers: u32, servers: u32, share: f64) -> Self {
        let pairs = (workers as usize * servers as usize).max(1);
        Self {
            workers: (0..workers).map(|_| WorkerRounds::default()).collect(),
            capacity: (JOB_BUDGET / pairs).clamp(LEAST_ROUNDS, MAX_STEPS),
            has_room_for_rounds: pairs <= MAX_PAIRS,
            share,
            is_async: false,
            history: History::new(),
            began: recorder::anchor(),
        }
    }

    fn add(&mut self, request: &Request, pushes: u32) {
        let Some(worker) = self.workers.get_mut(request.peer as usize) else { return };
        if request.operation == Operation::Init
            || request.round == 0
            || !worker.add(request, pushes, self.capacity)
        {
            return;
        }
        self.is_async = request.is_async;
        // The history follows one worker at a time, since each step must count once.
        let mut complete = worker.complete().rev();
        if let (Some(round), Some(before)) = (complete.next(), complete.next())
            && before.done >= self.history.end()
        {
            let step = length([before.done, round.done]);
            let blocked = length([round.first_push, round.done]).min(step);
            self.history.add(round.number, before.done + step, step, blocked);
        }
    }

    fn summarize(&self) -> Summary {
        let now = recorder::anchor();
        let scale = Scale::between(self.began, now);
        let ns = |ticks: Ticks| scale.length(ticks);
        let complete = || {
            let ranked = (0..).zip(&self.workers);
            ranked.flat_map(|(rank, worker)| worker.complete().map(move |round| (rank, round)))
        };
        let last = complete().map(|(_, round)| round).max_by_key(|round| round.done);
        let keys = last.into_iter().flat_map(|round| [round.largest, round.costliest]).flatten();
        let describe = |push: KeyPush| KeySummary {
            key: if push.key == Name::UNKNOWN { String::new() } else { push.key.label().text.to_string() },
            bytes: push.bytes,
            update: ns(push.update),
        };
        let pushers = self.workers.iter().filter(|worker| worker.rounds.len() > 1).count() as u64;
        let mean = |figure: &dyn Fn(&Round) -> u64| {
            complete().map(|(_, round)| figure(round)).sum::<u64>() / complete().count().max(1) as u64
        };
        let updates = if self.is_async { pushers } else { 1 };
        let sent = complete().take_while(|_| self.has_room_for_rounds);
        Summary {
            is_async: self.is_async,
            history: self.history.summarize(now.ticks, ns),
            rounds: sent.map(|(rank, round)| round.summarize(rank, now.ticks, ns)).collect(),
            share: self.share,
            keys: keys.map(describe).collect(),
            work: ns(mean(&|round| pushers * (round.sum + round.lookup) + updates * round.update)),
            bytes: mean(&|round| round.bytes),
            ..Summary::default()
        }
    }
}

/// Begins anew, in a job of so many nodes. This server is meant to get `share` of the bytes.
pub fn begin(workers: u32, servers: u32, share: f64) {
    *LOG.lock() = Some(RoundLog::new(workers, servers, share));
}

/// The summary as of now.
pub fn summarize() -> Summary {
    LOG.lock().as_ref().map(RoundLog::summarize).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::Side;

    #[test]
    fn keys_that_are_pushed_more_or_less_often_stay_out_of_the_rounds() {
        let mut worker = WorkerRounds::default();
        let mut push = |round, bytes| {
            let request =
                Request { round, bytes, ..Request::begun(Side::Server, Operation::Push, Name::UNKNOWN, 1) };
            worker.add(&request, 1, 20);
        };
        for step in 1..=100 {
            push(2 * step - 1, 4);
            push(step, 1_000_000);
            push(2 * step, 4);
            if step % 10 == 0 {
                push(step / 10, 2_000_000);
            }
        }
        let rounds = Vec::from_iter(worker.rounds.iter().map(|round| (round.number, round.bytes)));
        assert_eq!(rounds, Vec::from_iter((81..=100).map(|number| (number, 1_000_000))));
    }
}
