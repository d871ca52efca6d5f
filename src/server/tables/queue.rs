//! The event loop's side of a store's tables: the work that waits for them, and what was last heard of them.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::rounds::{TableRounds, TableWork};
use super::set::TableSet;
use crate::protocol::{NodeId, Outbox, Request, StoreId};
use crate::server::policy::{Policy, Reservation};
use crate::server::request::KeyRequest;
use crate::table::TableStats;
use crate::trace::flight::{Entry, OpenRound};

/// One piece of work for a compute thread. It owns the tables until it is given back.
pub struct TableTask {
    rounds: Box<TableRounds>,
    work: Option<TableWork>,
}

impl TableTask {
    pub(in crate::server) fn run(&mut self, policy: &Policy, out: &mut Outbox) {
        self.work.take().into_iter().for_each(|work| self.rounds.handle(work, policy, out));
    }
}

pub struct TableQueue {
    /// Absent while a task has them.
    rounds: Option<Box<TableRounds>>,
    /// The requests of which more chunks are to come.
    arriving: FxHashMap<(NodeId, i32), KeyRequest>,
    ready: VecDeque<(TableWork, Option<Box<Reservation>>)>,
    /// Whether its work is to wait, so that the tables can be copied.
    pub is_paused: bool,
    pub stats: Vec<TableStats>,
    pub open_rounds: Vec<OpenRound>,
}

impl TableQueue {
    pub fn new(store: StoreId, set: TableSet) -> Self {
        Self {
            rounds: Some(Box::new(TableRounds::new(store, set))),
            arriving: FxHashMap::default(),
            ready: VecDeque::new(),
            is_paused: false,
            stats: Vec::new(),
            open_rounds: Vec::new(),
        }
    }

    /// Takes a request, or a later chunk of one.
    pub(in crate::server) fn receive(
        &mut self,
        from: NodeId,
        request: Request,
        policy: &Policy,
        out: &mut Outbox,
    ) {
        let sender = (from, request.envelope.id);
        let request = if request.is_continuation() {
            // The chunks of a request that has been refused are dropped.
            let Some(mut begun) = self.arriving.remove(&sender) else { return };
            begun.reply.note(|record| record.ready = policy.probe.now());
            if let Err(error) = begun.values.push(request.values) {
                return begun.reply.refuse(error, out);
            }
            begun
        } else {
            KeyRequest::new(from, request, out)
        };
        match request.values.is_complete() {
            true => self.push(TableWork::Request(request), policy),
            false => drop(self.arriving.insert(sender, request)),
        }
    }

    pub(in crate::server) fn push(&mut self, work: TableWork, policy: &Policy) {
        let reservation = match &work {
            TableWork::Request(request) => policy.queued.reserve(request.from(), request.values.total()),
            TableWork::Command(from, _, body) => policy.queued.reserve(*from, body.len()),
            TableWork::Review | TableWork::Forget => None,
        };
        self.ready.push_back((work, reservation));
    }

    /// Whether it has work that needs nothing from any worker.
    pub fn is_busy(&self) -> bool {
        self.rounds.is_none() || !self.ready.is_empty()
    }

    /// The tables, unless a task has them.
    pub fn available(&mut self) -> Option<&mut TableRounds> {
        self.rounds.as_deref_mut()
    }

    /// Drops the requests that it has not answered, or has that done when the tables are back from their task.
    pub fn forget_requests(&mut self) {
        self.arriving.clear();
        self.ready.clear();
        self.open_rounds.clear();
        match self.available() {
            Some(tables) => tables.forget_requests(),
            None => self.ready.push_back((TableWork::Forget, None)),
        }
    }

    /// Drops the unfinished requests of workers that are gone.
    pub fn forget_arrivals(&mut self, is_gone: impl Fn(NodeId) -> bool) {
        self.arriving.retain(|&(from, _), _| !is_gone(from));
    }

    /// The next task, unless one is under way. Each has one piece of work, so that its replies leave at once.
    pub fn next_task(&mut self) -> Option<TableTask> {
        let rounds = self.rounds.take_if(|_| !self.ready.is_empty() && !self.is_paused)?;
        Some(TableTask { rounds, work: self.ready.pop_front().map(|(work, _)| work) })
    }

    /// Gives the request that the task took in, if any, for the flight recorder.
    pub fn take_back(&mut self, TableTask { mut rounds, .. }: TableTask, policy: &Policy) -> Option<Entry> {
        let taken = rounds.taken.take();
        self.stats = rounds.stats();
        self.open_rounds = rounds.open_rounds(policy);
        self.rounds = Some(rounds);
        taken
    }
}
