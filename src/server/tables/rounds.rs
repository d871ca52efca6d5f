//! Answers the requests for a store's tables. In a synchronous store each table's step waits for every worker's.
//!
//! A worker has only one request out for a table at a time, so nothing needs to be queued behind a round.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;

use super::request::ReadRequest;
use super::set::{TableSet, TableUpdate};
use crate::base::{Error, Result, ensure, error};
use crate::protocol::change::AppliedRequests;
use crate::protocol::tables::RequestKind;
use crate::protocol::{CallTag, Key, NodeId, Outbox, StoreId};
use crate::server::dedup::DoneCommands;
use crate::server::policy::Policy;
use crate::server::reply::{PendingReply, answer};
use crate::server::request::KeyRequest;
use crate::table::TableStats;
use crate::trace::flight::{Entry, OpenRound};
use crate::transfer::Reassembler;

pub enum TableWork {
    /// One that has arrived whole.
    Request(KeyRequest),
    Command(NodeId, CallTag, Vec<u8>),
    /// See whether the open rounds can still end.
    Review,
    /// Drop the requests that have not been answered.
    Forget,
}

/// A step or a join that is owed its reply.
struct Waiting {
    request: ReadRequest,
    reply: PendingReply,
    /// How many of its tables are still to be dealt with, and the first failure of one.
    open: usize,
    error: Option<Error>,
}

/// Who has come to a table's next step, by rank.
#[derive(Default)]
pub(super) struct Round {
    /// Each one's place among the waiting, and its segment for this table.
    stepped: BTreeMap<u32, (usize, usize)>,
    /// The workers that have run out of data. They stay from round to round.
    joined: BTreeMap<u32, usize>,
    /// How many rounds, or asynchronous steps, have ended.
    pub ended: u64,
    /// Kept only in a job that survives losses.
    pub applied: AppliedRequests,
}

impl Round {
    fn has(&self, rank: u32) -> bool {
        self.stepped.contains_key(&rank) || self.joined.contains_key(&rank)
    }
}

/// A table's round that can be applied.
struct FullRound {
    table: String,
    /// As in [`Round::stepped`], in the order of the ranks.
    steps: Vec<(usize, usize)>,
    ends_step: bool,
    /// What turns the workers' shares of the gradient into their mean, if some workers are missing.
    factor: f32,
}

pub struct TableRounds {
    pub(super) store: StoreId,
    pub(super) set: TableSet,
    pub(super) rounds: BTreeMap<String, Round>,
    pub(super) done: DoneCommands,
    waiting: Slab<Waiting>,
    /// The latest request, until the flight recorder has it.
    pub(super) taken: Option<Entry>,
}

impl TableRounds {
    pub fn new(store: StoreId, set: TableSet) -> Self {
        Self {
            store,
            set,
            rounds: BTreeMap::new(),
            done: DoneCommands::default(),
            waiting: Slab::new(),
            taken: None,
        }
    }

    /// Each table's numbers, under its name in the job.
    pub fn stats(&self) -> Vec<TableStats> {
        let labelled =
            |stats: TableStats| TableStats { name: Key::Name(&stats.name).label(self.store), ..stats };
        self.set.stats().into_iter().map(labelled).collect()
    }

    /// Each waiting step once, under the name and the number that traces give it.
    pub fn open_rounds(&self, policy: &Policy) -> Vec<OpenRound> {
        let mut open: Vec<OpenRound> = Vec::new();
        for round in self.rounds.values() {
            let Some(&(first, _)) = round.stepped.values().next() else { continue };
            let head = &self.waiting[first].request.head;
            let key = head.label(self.store);
            if open.iter().all(|known| known.key != key) {
                let missing = policy.expected().filter(|worker| !round.has(worker.rank()));
                let waiting_for = missing.map(|worker| worker.to_string()).collect();
                open.push(OpenRound { key, round: head.round, waiting_for });
            }
        }
        open
    }

    pub fn handle(&mut self, work: TableWork, policy: &Policy, out: &mut Outbox) {
        if policy.is_resilient {
            self.set.keep_journals(policy.is_logged);
        }
        match work {
            TableWork::Request(request) => self.take(request, policy, out),
            TableWork::Command(from, tag, body) if policy.is_resilient => {
                answer(from, tag, self.execute_once((from.without_lane(), tag.id), &body, policy, out), out)
            }
            TableWork::Command(from, tag, body) => {
                answer(from, tag, self.set.execute(from.rank(), &body), out)
            }
            TableWork::Review => self.review(policy, out),
            TableWork::Forget => self.forget_requests(),
        }
        if let Some(departed) = policy.departed.filter(|_| !self.waiting.is_empty()) {
            self.abandon(departed, policy, out);
        }
    }

    /// Drops the requests that it has not answered. Their senders will ask the shard's next owner.
    pub fn forget_requests(&mut self) {
        self.waiting.clear();
        self.set.forget_staged();
        for round in self.rounds.values_mut() {
            round.stepped.clear();
            round.joined.clear();
        }
    }

    /// Drops the steps of workers that are gone, and ends the rounds that waited only for those.
    fn review(&mut self, policy: &Policy, out: &mut Outbox) {
        self.waiting.retain(|_, waiting| policy.expects(waiting.reply.to));
        for round in self.rounds.values_mut() {
            round.stepped.retain(|_, &mut (place, _)| self.waiting.contains(place));
            round.joined.retain(|_, &mut place| self.waiting.contains(place));
        }
        self.end_rounds(self.rounds.keys().cloned().collect(), policy, out);
    }

    fn take(
        &mut self,
        KeyRequest { mut reply, mut values, .. }: KeyRequest,
        policy: &Policy,
        out: &mut Outbox,
    ) {
        // A worker may be lost at any moment, and take its memory with it.
        if policy.participants.is_some()
            && let Err(error) = values.copy_if_lent(&policy.pool)
        {
            return reply.refuse(error, out);
        }
        let rank = reply.to.rank();
        let started = policy.probe.now();
        let mut request = match self.read(rank, values) {
            Ok(request) => request,
            Err(error) => return reply.refuse(error, out),
        };
        let key = policy.probe.name(&request.head.label(self.store));
        let operation = request.head.kind.operation();
        self.taken = Some(Entry { operation, key, round: request.head.round, worker: Some(rank) });
        reply.note(|record| {
            record.key = key;
            record.operation = operation;
            record.is_tables = true;
            record.sum = [started, policy.probe.now()];
            record.round = request.head.round;
            record.is_async = !policy.is_synchronous;
        });
        let id = reply.request_id();
        let tables: Vec<String> = request.head.segments.iter().map(|segment| segment.table.clone()).collect();
        let has_had_it = |round: &Round| policy.is_resilient && round.applied.contains(id);
        if request.head.kind.is_lookup() {
            // Its uses must not be counted twice.
            for (table, uses) in tables.iter().zip(&mut request.uses) {
                uses.take_if(|_| self.rounds.get(table).is_some_and(has_had_it));
            }
            reply
                .send_written(request.head.reply_len(), policy, out, |room| self.set.look_up(&request, room));
            return self.log_lookup(&tables, id, policy, out);
        }
        if !policy.expects(reply.to) {
            return reply.refuse(error!("this worker takes no part in the store's rounds"), out);
        }
        let is_step = request.head.kind == RequestKind::Step;
        let place = self.waiting.insert(Waiting { request, reply, open: 1, error: None });
        for (segment, table) in tables.iter().enumerate() {
            let round = self.rounds.entry(table.clone()).or_default();
            match is_step {
                _ if has_had_it(round) => continue,
                true => drop(round.stepped.insert(rank, (place, segment))),
                false => drop(round.joined.insert(rank, place)),
            }
            self.waiting[place].open += 1;
        }
        self.end_rounds(tables, policy, out);
        self.settle(place, Ok(()), policy, out);
    }

    /// Ends the rounds of those of these tables that wait for nobody.
    fn end_rounds(&mut self, tables: Vec<String>, policy: &Policy, out: &mut Outbox) {
        let workers =
            policy.participants.as_ref().map_or(policy.workers, |all| all.workers.len().max(1) as u32);
        let mut full = Vec::new();
        for table in tables {
            let round = self.rounds.entry(table.clone()).or_default();
            let count = (round.stepped.len() + round.joined.len()) as u32;
            if count == 0
                || (policy.is_synchronous && !policy.is_full(count, |worker| round.has(worker.rank())))
            {
                continue;
            }
            // A worker that has taken its memory back will ask again, and so must find nothing done.
            if policy.is_resilient
                && round.stepped.values().any(|&(place, _)| self.waiting[place].request.is_revoked())
            {
                continue;
            }
            if round.stepped.is_empty() {
                self.end_join(&table, policy, out);
                continue;
            }
            round.ended += 1;
            // In an asynchronous store, as many steps as there are workers count as one.
            let ends_step = policy.is_synchronous || round.ended.is_multiple_of(workers.into());
            let steps = std::mem::take(&mut round.stepped).into_values().collect();
            // A lost worker's step may still be among them.
            let contributors = if policy.is_synchronous { count } else { workers };
            full.push(FullRound {
                table,
                steps,
                ends_step,
                factor: policy.workers as f32 / contributors as f32,
            });
        }
        self.apply(&full, policy, out);
    }

    /// Answers the workers, now that all have run out of data for a table.
    fn end_join(&mut self, table: &str, policy: &Policy, out: &mut Outbox) {
        let Some(round) = self.rounds.get_mut(table) else { return };
        let joined = std::mem::take(&mut round.joined);
        if policy.is_resilient {
            joined.values().for_each(|&place| round.applied.insert(self.waiting[place].reply.request_id()));
            self.log_changes(table, false, policy, out);
        }
        joined.into_values().for_each(|place| self.settle(place, Ok(()), policy, out));
    }

    fn read(&mut self, rank: u32, bytes: Reassembler) -> Result<ReadRequest> {
        let request = ReadRequest::new(bytes)?;
        self.set.check(&request)?;
        let mut named = BTreeSet::new();
        for table in request.head.segments.iter().map(|segment| &segment.table) {
            let is_waiting = self.rounds.get(table).is_some_and(|round| round.has(rank));
            let is_repeated = !named.insert(table) && !request.head.kind.is_lookup();
            ensure!(!is_waiting && !is_repeated, "this worker is in a round of the table {table:?} already");
        }
        Ok(request)
    }

    fn apply(&mut self, rounds: &[FullRound], policy: &Policy, out: &mut Outbox) {
        let began = policy.probe.now();
        let gradient = |&(place, segment): &(usize, usize)| {
            self.waiting[place].request.contribution(segment, !policy.is_resilient)
        };
        let updates = rounds.iter().map(|round| {
            let gradients = round.steps.iter().filter_map(gradient).collect();
            (&*round.table, TableUpdate { gradients, ends_step: round.ends_step, factor: round.factor })
        });
        let outcomes = self.set.update(updates.collect());
        let ended = policy.probe.now();
        for (round, outcome) in rounds.iter().zip(outcomes) {
            if policy.is_resilient {
                let steps: Vec<_> =
                    round.steps.iter().map(|&(place, _)| self.waiting[place].reply.request_id()).collect();
                self.rounds.entry(round.table.clone()).or_default().applied.end_round(&steps);
                self.log_changes(&round.table, false, policy, out);
            }
            for &(place, _) in &round.steps {
                self.waiting[place].reply.note(|record| record.update = [began, ended]);
                self.settle(place, outcome.clone(), policy, out);
            }
        }
    }

    /// Notes that one of a request's tables has been dealt with, and answers after the last.
    fn settle(&mut self, place: usize, outcome: Result<()>, policy: &Policy, out: &mut Outbox) {
        let waiting = &mut self.waiting[place];
        waiting.open -= 1;
        waiting.error = waiting.error.take().or(outcome.err());
        if waiting.open == 0 {
            match self.waiting.remove(place) {
                Waiting { reply, error: Some(error), .. } => reply.refuse(error, out),
                Waiting { reply, .. } => reply.acknowledge(policy.probe.now(), out),
            }
        }
    }

    /// No round can end any more. A worker that has joined has nothing to lose by that.
    fn abandon(&mut self, departed: NodeId, policy: &Policy, out: &mut Outbox) {
        let take = |(table, round): (&String, &mut Round)| {
            (table.clone(), std::mem::take(&mut round.stepped), std::mem::take(&mut round.joined))
        };
        for (table, stepped, joined) in self.rounds.iter_mut().map(take).collect::<Vec<_>>() {
            let error = error!(
                "a step of the table {table:?} cannot complete, because {departed} has freed its store"
            );
            stepped.into_values().for_each(|(place, _)| self.settle(place, Err(error.clone()), policy, out));
            joined.into_values().for_each(|place| self.settle(place, Ok(()), policy, out));
        }
    }
}
