//! One shard of every store: it hands each request to its key or its tables, and carries out commands.
//!
//! A server has the shard of its own rank. In a job that survives losses it has copies of several.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::batch_totals::BatchTotals;
use super::commands::{Commands, needs_keys};
use super::compute::{ComputeQueue, ComputeTask, Subject};
use super::host::Host;
use super::node::Node;
use super::policy::{Policy, Reservation};
use super::relay::Relay;
use super::reply::answer;
use super::request::{KeyRequest, Work};
use super::store::Store;
use super::tables::{TableQueue, TableWork};
use super::value::{Update, Updater};
use crate::base::settings::Role;
use crate::base::{Error, Result, bail, ensure, error};
use crate::protocol::tables::TABLES_KEY;
use crate::protocol::{
    Batch, CallTag, Command, Encoding, Envelope, Message, NodeId, Outbox, Refused, Request, StoreId,
};
use crate::trace::flight::{Entry, Target};
use crate::transfer::{Chunk, Sink, Source};

pub struct Shard {
    pub number: u32,
    /// What each store starts with.
    pub policy: Policy,
    pub stores: BTreeMap<StoreId, (Store, Commands)>,
    pub compute: ComputeQueue,
    pub relay: Relay,
    /// Commands that wait for the keys that are with compute threads.
    held: Vec<(NodeId, CallTag, Command, Option<Box<Reservation>>)>,
    /// Probes that wait for the tables' thread. Workers that wait for it are not deadlocked.
    held_probes: Vec<(NodeId, CallTag, Option<Box<Reservation>>)>,
}

impl Shard {
    pub fn new(number: u32, policy: Policy) -> Self {
        Self {
            number,
            policy,
            stores: BTreeMap::new(),
            compute: ComputeQueue::default(),
            relay: Relay::default(),
            held: Vec::new(),
            held_probes: Vec::new(),
        }
    }

    /// The store with this number, which is made if need be.
    pub fn open(&mut self, id: StoreId) -> &mut (Store, Commands) {
        self.stores.entry(id).or_insert_with(|| (Store::new(id, self.policy.clone()), Commands::default()))
    }

    pub fn free(&mut self, id: StoreId, out: &mut Outbox) {
        self.stores.remove(&id).into_iter().for_each(|(store, _)| self.compute.unpin(&store.pinned));
        self.policy.pool.trim();
        out.trim();
    }

    /// Changes the policy of every store, and of those to come.
    pub fn change_policy(&mut self, change: impl Fn(&mut Policy)) {
        change(&mut self.policy);
        self.stores.values_mut().for_each(|(store, _)| change(Arc::make_mut(&mut store.policy)));
    }

    /// Fails the rounds of a store that a departed worker will never join.
    pub fn abandon(&mut self, id: StoreId, departed: NodeId, out: &mut Outbox) {
        if let Some((store, _)) =
            self.stores.get_mut(&id).filter(|(store, _)| store.policy.departed.is_none())
        {
            Arc::make_mut(&mut store.policy).departed = Some(departed);
            store.review(&mut self.compute, out);
            self.relay.abandon(id, departed, out);
        }
    }

    /// Drops the requests and commands that it has not answered. That is complete once it has no [busy tables](Self::has_busy_tables).
    pub fn forget_requests(&mut self) {
        self.held_probes.clear();
        self.relay = Relay::default();
        for (store, commands) in self.stores.values_mut() {
            commands.forget_checkpoints();
            (0..store.len())
                .for_each(|slot| store.key(slot).into_iter().for_each(|key| key.forget_requests()));
            store.tables.iter_mut().for_each(|tables| tables.forget_requests());
        }
    }

    pub fn has_busy_tables(&self) -> bool {
        self.stores.values().flat_map(|(store, _)| &store.tables).any(|tables| tables.is_busy())
    }

    /// Takes back a task that has run.
    pub fn finish_compute_task(
        &mut self,
        node: &mut Node<impl Host>,
        mut task: ComputeTask,
        out: &mut Outbox,
    ) {
        out.append(&mut task.replies);
        let store = self.stores.get_mut(&task.store).map(|(store, _)| store);
        match task.subject {
            Subject::Key { slot, key, .. } => {
                self.compute.away -= 1;
                if let Some(store) = store {
                    store.take_back(slot, key, &mut self.compute, out);
                }
            }
            Subject::Tables(done) => {
                if let Some(store) = store {
                    let taken =
                        store.tables.as_mut().and_then(|tables| tables.take_back(*done, &store.policy));
                    if let Some(Entry { operation, key, round, worker }) = taken {
                        node.flight.record(Entry { operation, key: Target::Tables(key), round, worker });
                    }
                    store.dispatch_tables(&mut self.compute);
                }
                for (from, tag, _) in std::mem::take(&mut self.held_probes) {
                    self.execute(node, from, tag, Command::Probe, out);
                }
            }
        }
        if self.compute.away == 0 && std::mem::take(&mut self.compute.is_draining) {
            for (from, tag, command, _) in std::mem::take(&mut self.held) {
                self.execute(node, from, tag, command, out);
            }
        }
    }

    /// Takes a worker's request or command.
    #[inline]
    pub fn serve(&mut self, node: &mut Node<impl Host>, from: NodeId, message: Message, out: &mut Outbox) {
        match message {
            Message::Request(request) => self.route(node, from, request, out),
            Message::Batch(batch) => self.route_batch(node, from, &batch, out),
            Message::Command(tag, command) => self.execute(node, from, tag, *command, out),
            Message::Malformed(refused, error) => out.send(from, Message::Refusal(refused, error)),
            _ => {}
        }
    }

    /// Puts an updater in charge of every store. Of an updater and an optimizer, the later one holds.
    pub fn adopt(&mut self, updater: Arc<dyn Updater>) {
        self.change_policy(|policy| policy.rule.update = Update::Callback(updater.clone()));
    }

    /// Hands each request of a batch to its key. Reading the clock for each would cost more than its sum does, so the
    /// batch is timed as a whole, unless a capture or a callback makes that cost worth while.
    fn route_batch(&mut self, node: &mut Node<impl Host>, from: NodeId, batch: &Batch, out: &mut Outbox) {
        let probe = self.policy.probe;
        let times_each =
            probe.is_captured(batch.arrived[0]) || matches!(self.policy.rule.update, Update::Callback(_));
        let arrived = if times_each { batch.arrived } else { [0; 2] };
        let began = if times_each { 0 } else { probe.now() };
        let mut totals = BatchTotals::default();
        for (envelope, values) in batch.entries(self.number) {
            totals.add(envelope.operation, values.len());
            match self.policy.pool.copy_of(values) {
                Ok(values) => {
                    let request = Request::dense(envelope, 0, Chunk::whole(Source::Owned(values)));
                    self.route(node, from, Request { sink: Sink::Batched, arrived, ..request }, out);
                }
                Err(error) => out.send(from, Message::Refusal(envelope.into(), error)),
            }
        }
        if began != 0
            && let Some((first, _)) = batch.entries(self.number).next()
            && let Some((store, _)) = self.stores.get(&first.store)
        {
            totals.record(from, store.last_round(first.key, from), batch.arrived, began, &store.policy);
        }
    }

    /// Hands a request to its key.
    #[inline]
    fn route(&mut self, node: &mut Node<impl Host>, from: NodeId, request: Request, out: &mut Outbox) {
        let Envelope { id, store, key, server, .. } = request.envelope;
        if key == TABLES_KEY {
            let refused = (!request.is_continuation()).then(|| request.envelope.into());
            let taken = self
                .with_tables(node, from, store, |tables, policy| tables.receive(from, request, policy, out));
            if let (Some(refused), Err(error)) = (refused, taken) {
                out.send(from, Message::Refusal(refused, error));
            }
            return;
        }
        let rank = self.number;
        let relay = || self.policy.topology.relay(from.worker_rank()?, server);
        let found = match self.stores.get_mut(&store) {
            Some((store, _)) if server != rank && relay() == Some(rank) => {
                let workers = self.policy.topology.workers_beside(rank);
                let taken = self.relay.take(from, request, workers, &store.policy, out);
                return node.review_relay(taken, out);
            }
            _ if server != rank => {
                Err(error!("key {key} belongs to another server; do all nodes agree on DMLC_NUM_SERVER?"))
            }
            found => found.ok_or_else(|| unknown(store)),
        };
        if request.is_continuation() {
            if let Some((slot, store)) = found.ok().and_then(|(store, _)| Some((store.slot_of(key)?, store)))
            {
                store.dispatch(slot, Work::Chunk { from, id, chunk: request.values }, &mut self.compute, out);
            }
            return;
        }
        let check = node.finite.as_mut().filter(|_| node.member.is_extended(from) != Some(true));
        let non_finite = check.and_then(|check| Some((check.inspect(from, &request)?, check)));
        let mut request = KeyRequest::new(from, request, out);
        let (store, _) = match found {
            Ok(found) => found,
            Err(error) => return request.reply.refuse(error, out),
        };
        let Some(slot) = store.slot_of(key) else {
            self.compute.plan_threads(&node.member, node.cores);
            return store.initialise(
                request,
                node.member.is_extended(from) != Some(true),
                &mut self.compute,
                out,
            );
        };
        if let Some(rank) = from.worker_rank() {
            let entry = store.count(self.number, slot, rank, &mut request);
            node.flight.record(entry);
            if let Some((value, check)) = non_finite
                && !check.admits(from, store.label(slot), entry.round, value)
            {
                return;
            }
        }
        store.dispatch(slot, Work::Request(request), &mut self.compute, out);
    }

    /// Gives a store's tables some work from a worker.
    fn with_tables(
        &mut self,
        node: &Node<impl Host>,
        from: NodeId,
        id: StoreId,
        give: impl FnOnce(&mut TableQueue, &Policy),
    ) -> Result<()> {
        ensure!(
            node.member.features().tables && from.role() == Role::Worker,
            "this job has no growing tables"
        );
        let (store, _) = self.stores.get_mut(&id).ok_or_else(|| unknown(id))?;
        give(store.tables.get_or_insert_with(|| node.new_tables(self.number, id)), &store.policy);
        self.compute.plan_threads(&node.member, node.cores);
        store.dispatch_tables(&mut self.compute);
        Ok(())
    }

    /// Takes a message from a server that relays its host's sums to this one, or that this one relays to.
    pub fn hear_partner(
        &mut self,
        node: &mut Node<impl Host>,
        from: NodeId,
        message: Message,
        out: &mut Outbox,
    ) -> Result<()> {
        match message {
            Message::Request(request) => {
                let is_sum =
                    matches!(request.encoding, Encoding::HostSum(_)) && request.declaration.is_none();
                ensure!(is_sum || request.is_continuation(), "it sent a request that is no sum of its host");
                self.route(node, from, request, out);
            }
            Message::Command(tag, command) if *command == Command::Probe => {
                self.execute(node, from, tag, *command, out)
            }
            Message::Reply(reply) => self.relay.answer(from, reply.envelope.id, Ok(reply.values), out)?,
            Message::Refusal(Refused::Request { id, .. }, error) => {
                self.relay.answer(from, id, Err(error), out)?
            }
            Message::Done(tag, _) => self.relay.probes.answer(tag.id, out),
            _ => bail!("it sent a message that no server sends another"),
        }
        Ok(())
    }

    fn execute(
        &mut self,
        node: &mut Node<impl Host>,
        from: NodeId,
        tag: CallTag,
        command: Command,
        out: &mut Outbox,
    ) {
        if command == Command::Probe && self.has_busy_tables() {
            return self.held_probes.push((from, tag, self.policy.queued.reserve(from, 0)));
        }
        if needs_keys(&command) && self.compute.away > 0 {
            self.compute.is_draining = true;
            let reservation = self.policy.queued.reserve(from, command.weight());
            return self.held.push((from, tag, command, reservation));
        }
        let outcome = match (command, self.stores.get_mut(&tag.store)) {
            (Command::Probe, _) if from.role() == Role::Worker => return self.relay.probe(from, tag, out),
            (Command::Probe, _) => Ok(Vec::new()),
            (Command::Tables(body), _) => {
                let work = TableWork::Command(from, tag, body);
                let Err(error) =
                    self.with_tables(node, from, tag.store, |tables, policy| tables.push(work, policy))
                else {
                    return;
                };
                Err(error)
            }
            (Command::Stop, _) => {
                answer(from, tag, Ok(Vec::new()), out);
                return node.member.finish(out);
            }
            (command, Some((store, commands))) => commands.execute(from, command, &mut node.host, store),
            (_, None) => Err(unknown(tag.store)),
        };
        answer(from, tag, outcome, out);
    }
}

pub fn unknown(store: StoreId) -> Error {
    error!("store {store} has been freed, or was never created")
}
