//! Answers the requests for a store's tables. In a synchronous store each table's step waits for every worker's.
//!
//! A worker has only one request out for a table at a time, so nothing needs to be queued behind a round.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;

use super::request::ReadRequest;
use super::set::{TableSet, TableUpdate};
use crate::base::{Error, Result, ensure, error};
use crate::protocol::tables::RequestKind;
use crate::protocol::{CallTag, Key, NodeId, Outbox, StoreId};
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
struct Round {
    /// Each one's place among the waiting, and its segment for this table.
    stepped: BTreeMap<u32, (usize, usize)>,
    /// The workers that have run out of data. They stay from round to round.
    joined: BTreeMap<u32, usize>,
    /// How many rounds, or asynchronous steps, have ended.
    ended: u64,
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
}

pub struct TableRounds {
    store: StoreId,
    set: TableSet,
    rounds: BTreeMap<String, Round>,
    waiting: Slab<Waiting>,
    /// The latest request, until the flight recorder has it.
    pub(super) taken: Option<Entry>,
}

impl TableRounds {
    pub fn new(store: StoreId, set: TableSet) -> Self {
        Self { store, set, rounds: BTreeMap::new(), waiting: Slab::new(), taken: None }
    }

    /// Each table's numbers, under its name in the job.
    pub fn stats(&self) -> Vec<TableStats> {
        let labelled =
            |stats: TableStats| TableStats { name: Key::Name(&stats.name).label(self.store), ..stats };
        self.set.stats().into_iter().map(labelled).collect()
    }

    /// Each waiting step once, under the name and the number that traces give it.
    pub fn open_rounds(&self, workers: u32) -> Vec<OpenRound> {
        let mut open: Vec<OpenRound> = Vec::new();
        for round in self.rounds.values() {
            let Some(&(first, _)) = round.stepped.values().next() else { continue };
            let head = &self.waiting[first].request.head;
            let key = head.label(self.store);
            if open.iter().all(|known| known.key != key) {
                let missing = (0..workers).filter(|&rank| !round.has(rank));
                let waiting_for = missing.map(|rank| NodeId::worker(rank).to_string()).collect();
                open.push(OpenRound { key, round: head.round, waiting_for });
            }
        }
        open
    }

    pub fn handle(&mut self, work: TableWork, policy: &Policy, out: &mut Outbox) {
        match work {
            TableWork::Request(request) => self.take(request, policy, out),
            TableWork::Command(from, tag, body) => {
                answer(from, tag, self.set.execute(from.rank(), &body), out)
            }
            TableWork::Review => {}
        }
        if let Some(departed) = policy.departed.filter(|_| !self.waiting.is_empty()) {
            self.abandon(departed, policy, out);
        }
    }

    fn take(&mut self, KeyRequest { mut reply, values, .. }: KeyRequest, policy: &Policy, out: &mut Outbox) {
        let rank = reply.to.rank();
        let started = policy.probe.now();
        let request = match self.read(rank, values) {
            Ok(request) => request,
            Err(error) => return reply.refuse(error, out),
        };
        let key = policy.probe.name(&request.head.label(self.store));
        let operation = request.head.kind.operation();
        self.taken = Some(Entry { operation, key, round: request.head.round, worker: Some(rank) });
        reply.note(|record| {
            record.key = key;
            record.operation = operation;
            record.sum = [started, policy.probe.now()];
            record.round = request.head.round;
            record.is_async = !policy.is_synchronous;
        });
        if request.head.kind.is_lookup() {
            let total = request.head.reply_len();
            return reply.send_written(total, policy, out, |room| self.set.look_up(&request, room));
        }
        let tables: Vec<String> = request.head.segments.iter().map(|segment| segment.table.clone()).collect();
        let is_step = request.head.kind == RequestKind::Step;
        let place = self.waiting.insert(Waiting { request, reply, open: tables.len() + 1, error: None });
        let mut full = Vec::new();
        for (segment, table) in tables.into_iter().enumerate() {
            let round = self.rounds.entry(table.clone()).or_default();
            match is_step {
                true => drop(round.stepped.insert(rank, (place, segment))),
                false => drop(round.joined.insert(rank, place)),
            }
            if policy.is_synchronous && round.stepped.len() + round.joined.len() < policy.workers as usize {
                continue;
            }
            if round.stepped.is_empty() {
                std::mem::take(&mut round.joined)
                    .into_values()
                    .for_each(|place| self.settle(place, Ok(()), policy, out));
                continue;
            }
            round.ended += 1;
            // In an asynchronous store, as many steps as there are workers count as one.
            let ends_step = policy.is_synchronous || round.ended.is_multiple_of(policy.workers.into());
            full.push(FullRound {
                table,
                steps: std::mem::take(&mut round.stepped).into_values().collect(),
                ends_step,
            });
        }
        self.apply(&full, policy, out);
        self.settle(place, Ok(()), policy, out);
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
        let gradient = |&(place, segment): &(usize, usize)| self.waiting[place].request.contribution(segment);
        let updates = rounds.iter().map(|round| {
            let gradients = round.steps.iter().filter_map(gradient).collect();
            (&*round.table, TableUpdate { gradients, ends_step: round.ends_step })
        });
        let outcomes = self.set.update(updates.collect());
        let ended = policy.probe.now();
        for (round, outcome) in rounds.iter().zip(outcomes) {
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
        for (table, Round { stepped, joined, .. }) in std::mem::take(&mut self.rounds) {
            let error = error!(
                "a step of the table {table:?} cannot complete, because {departed} has freed its store"
            );
            stepped.into_values().for_each(|(place, _)| self.settle(place, Err(error.clone()), policy, out));
            joined.into_values().for_each(|place| self.settle(place, Ok(()), policy, out));
        }
    }
}
