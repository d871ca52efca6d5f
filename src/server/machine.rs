//! What a server does with all that arrives, and with the passing of time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::commands::{Commands, needs_keys};
use super::compute::{ComputeQueue, ComputeTask, Subject};
use super::finite::StockFiniteCheck;
use super::host::Host;
use super::policy::{Policy, QueuedBytes, Reservation};
use super::relay::Relay;
use super::reply::answer;
use super::request::{KeyRequest, Work};
use super::store::Store;
use super::tables::{TableQueue, TableSet, TableWork};
use super::threads;
use super::value::{Rule, Update, Updater};
use crate::base::settings::{Role, Settings};
use crate::base::{Error, ErrorKind, Pool, Result, bail, ensure, error};
use crate::cluster::Member;
use crate::protocol::tables::TABLES_KEY;
use crate::protocol::{
    Address, Batch, CallTag, Command, Control, Encoding, Envelope, Machine, Message, NodeId, Outbox, Peer,
    ProfilerCommand, Refused, Request, Status, StoreId,
};
use crate::table::TableStats;
use crate::trace::flight::{Entry, Flight, OpenRound, Target};
use crate::trace::{Name, NonFinite, Probe};
use crate::transfer::{Chunk, Sink, Source};

/// Something for the profiler, which may take long over its files. Tasks must be run in order.
pub enum ProfilerTask {
    Command {
        from: NodeId,
        tag: CallTag,
        command: ProfilerCommand,
    },
    /// The worker's requests have begun to carry the number of its capture.
    Follow {
        from: NodeId,
        capture: u32,
    },
}

/// A server.
pub struct Server<H> {
    member: Member,
    host: H,
    /// What each store starts with.
    policy: Policy,
    stores: BTreeMap<StoreId, (Store, Commands)>,
    cores: usize,
    compute: ComputeQueue,
    relay: Relay,
    /// Commands that wait for the keys that are with compute threads.
    held: Vec<(NodeId, CallTag, Command, Option<Box<Reservation>>)>,
    /// Probes that wait for the tables' thread. Workers that wait for it are not deadlocked.
    held_probes: Vec<(NodeId, CallTag, Option<Box<Reservation>>)>,
    profiler_tasks: Vec<ProfilerTask>,
    /// The latest capture that each rank has asked to be followed.
    captures: Vec<u32>,
    /// What each worker has sent since then, until the profiler has started.
    awaiting_profiler: BTreeMap<NodeId, Vec<Message>>,
    flight: Flight<Target<(StoreId, usize)>>,
    finite: Option<StockFiniteCheck>,
}

impl<H: Host> Server<H> {
    /// A server that listens at `address` on a host with this many `cores` for its [`ComputeTask`]s.
    pub fn new(
        settings: &Settings,
        address: Address,
        host: H,
        cores: usize,
        probe: &'static dyn Probe,
        out: &mut Outbox,
    ) -> Self {
        let policy = Policy {
            workers: settings.workers,
            is_synchronous: false,
            is_deterministic: settings.deterministic,
            compression: None,
            rule: Rule::default(),
            departed: None,
            topology: Arc::default(),
            queued: QueuedBytes::new(settings.workers),
            pool: Pool::default(),
            probe,
        };
        Self {
            member: Member::new(settings, address, out),
            host,
            stores: [(0, (Store::new(0, policy.clone()), Commands::default()))].into(),
            policy,
            cores,
            compute: ComputeQueue::default(),
            relay: Relay::default(),
            held: Vec::new(),
            held_probes: Vec::new(),
            profiler_tasks: Vec::new(),
            captures: vec![0; settings.workers as usize],
            awaiting_profiler: BTreeMap::new(),
            flight: Flight::default(),
            finite: settings.check_finite.map(StockFiniteCheck::new),
        }
    }

    /// How many threads should help its event loop with the sockets, once it knows whom it shares its host with.
    pub fn io_threads(&self) -> Option<usize> {
        self.member.membership().map(|_| threads::for_sockets(&self.member, self.cores))
    }

    pub fn take_compute_tasks(&mut self) -> impl Iterator<Item = ComputeTask> {
        self.compute.ready.drain(..)
    }

    /// Takes back a task that has run.
    pub fn finish_compute_task(&mut self, mut task: ComputeTask, out: &mut Outbox) {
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
                        store.tables.as_mut().and_then(|tables| tables.take_back(*done, self.policy.workers));
                    if let Some(Entry { operation, key, round, worker }) = taken {
                        self.flight.record(Entry { operation, key: Target::Tables(key), round, worker });
                    }
                    store.dispatch_tables(&mut self.compute);
                }
                for (from, tag, _) in std::mem::take(&mut self.held_probes) {
                    self.execute(from, tag, Command::Probe, out);
                }
            }
        }
        if self.compute.away == 0 && std::mem::take(&mut self.compute.is_draining) {
            for (from, tag, command, _) in std::mem::take(&mut self.held) {
                self.execute(from, tag, command, out);
            }
        }
    }

    /// Its parts of growing tables, as their last task left them.
    pub fn table_stats(&self) -> impl Iterator<Item = &TableStats> {
        self.stores.values().flat_map(|(store, _)| &store.tables).flat_map(|tables| &tables.stats)
    }

    pub fn take_profiler_tasks(&mut self) -> impl Iterator<Item = ProfilerTask> {
        self.profiler_tasks.drain(..)
    }

    /// Takes back a task that has run, with the text of its reply.
    pub fn finish_profiler_task(&mut self, task: ProfilerTask, outcome: Result<String>, out: &mut Outbox) {
        match task {
            ProfilerTask::Command { from, tag, .. } => {
                answer(from, tag, outcome.map(String::into_bytes), out)
            }
            ProfilerTask::Follow { from, .. } => {
                for mut message in self.awaiting_profiler.remove(&from).unwrap_or_default() {
                    // The request that starts a capture belongs in it.
                    if let Message::Request(Request { arrived: arrived @ [0, _], .. })
                    | Message::Batch(Batch { arrived: arrived @ [0, _], .. }) = &mut message
                    {
                        *arrived = [self.policy.probe.now(); 2];
                    }
                    self.serve(from, message, out);
                }
            }
        }
    }

    /// Takes a request or a command.
    #[inline]
    fn serve(&mut self, from: NodeId, message: Message, out: &mut Outbox) {
        if let Some(waiting) = self.awaiting_profiler.get_mut(&from) {
            return waiting.push(message);
        }
        if let Some(updater) = self.host.new_updater() {
            self.adopt(updater);
        }
        let capture = match &message {
            Message::Request(request) => request.capture,
            Message::Batch(batch) => batch.capture(),
            _ => 0,
        };
        match message {
            _ if capture > self.captures[from.rank() as usize] => {
                self.captures[from.rank() as usize] = capture;
                self.profiler_tasks.push(ProfilerTask::Follow { from, capture });
                self.awaiting_profiler.insert(from, vec![message]);
            }
            Message::Request(request) => self.route(from, request, out),
            Message::Batch(batch) => self.route_batch(from, &batch, out),
            Message::Command(tag, command) => self.execute(from, tag, *command, out),
            Message::Malformed(refused, error) => out.send(from, Message::Refusal(refused, error)),
            _ => {}
        }
    }

    /// Puts an updater in charge of every store. Of an updater and an optimizer, the later one holds.
    fn adopt(&mut self, updater: Arc<dyn Updater>) {
        self.policy.rule.update = Update::Callback(updater);
        for (store, _) in self.stores.values_mut() {
            Arc::make_mut(&mut store.policy).rule.update = self.policy.rule.update.clone();
        }
    }

    /// Hands each request of a batch to its key.
    fn route_batch(&mut self, from: NodeId, batch: &Batch, out: &mut Outbox) {
        for (envelope, values) in batch.entries(self.member.rank()) {
            match self.policy.pool.copy_of(values) {
                Ok(values) => {
                    let request = Request::dense(envelope, 0, Chunk::whole(Source::Owned(values)));
                    self.route(from, Request { sink: Sink::Batched, arrived: batch.arrived, ..request }, out);
                }
                Err(error) => out.send(from, Message::Refusal(envelope.into(), error)),
            }
        }
    }

    /// Hands a request to its key.
    #[inline]
    fn route(&mut self, from: NodeId, request: Request, out: &mut Outbox) {
        let Envelope { id, store, key, server, .. } = request.envelope;
        if key == TABLES_KEY {
            let refused = (!request.is_continuation()).then(|| request.envelope.into());
            let taken =
                self.with_tables(from, store, |tables, policy| tables.receive(from, request, policy, out));
            if let (Some(refused), Err(error)) = (refused, taken) {
                out.send(from, Message::Refusal(refused, error));
            }
            return;
        }
        let rank = self.member.rank();
        let relay = || self.policy.topology.relay(from.worker_rank()?, server);
        let found = match self.stores.get_mut(&store) {
            Some((store, _)) if server != rank && relay() == Some(rank) => {
                let workers = self.policy.topology.workers_beside(rank);
                let taken = self.relay.take(from, request, workers, &store.policy, out);
                return self.review_relay(taken, out);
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
        let check = self.finite.as_mut().filter(|_| self.member.is_extended(from) != Some(true));
        let non_finite = check.and_then(|check| Some((check.inspect(from, &request)?, check)));
        let mut request = KeyRequest::new(from, request, out);
        let (store, _) = match found {
            Ok(found) => found,
            Err(error) => return request.reply.refuse(error, out),
        };
        let Some(slot) = store.slot_of(key) else {
            self.compute.plan_threads(&self.member, self.cores);
            return store.initialise(
                request,
                self.member.is_extended(from) != Some(true),
                &mut self.compute,
                out,
            );
        };
        if let Some(rank) = from.worker_rank() {
            let entry = store.count(slot, rank, &mut request);
            self.flight.record(entry);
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
        from: NodeId,
        id: StoreId,
        give: impl FnOnce(&mut TableQueue, &Policy),
    ) -> Result<()> {
        ensure!(
            self.member.features().tables && from.role() == Role::Worker,
            "this job has no growing tables"
        );
        let (store, _) = self.stores.get_mut(&id).ok_or_else(|| unknown(id))?;
        let (rank, servers) = (self.member.rank(), self.member.settings().servers);
        let new_set = || TableSet::new(rank, servers, threads::for_tables(&self.member, self.cores));
        give(store.tables.get_or_insert_with(|| Box::new(TableQueue::new(id, new_set()))), &store.policy);
        self.compute.plan_threads(&self.member, self.cores);
        store.dispatch_tables(&mut self.compute);
        Ok(())
    }

    /// An owner waits for a sum that this server had no memory for, so the job cannot go on.
    fn review_relay(&mut self, outcome: Result<()>, out: &mut Outbox) {
        if let Some(error) = outcome.err().filter(|error| error.kind() == ErrorKind::Exhausted) {
            self.member.abort(&error.prefixed("cannot sum the pushes of its host"), out);
        }
    }

    /// Takes a message from a server that relays its host's sums to this one, or that this one relays to.
    fn hear_partner(&mut self, from: NodeId, message: Message, out: &mut Outbox) -> Result<()> {
        match message {
            Message::Request(request) => {
                let is_sum =
                    matches!(request.encoding, Encoding::HostSum(_)) && request.declaration.is_none();
                ensure!(is_sum || request.is_continuation(), "it sent a request that is no sum of its host");
                self.route(from, request, out);
            }
            Message::Command(tag, command) if *command == Command::Probe => {
                self.execute(from, tag, *command, out)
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

    fn execute(&mut self, from: NodeId, tag: CallTag, command: Command, out: &mut Outbox) {
        let tables = || self.stores.values().flat_map(|(store, _)| &store.tables);
        if command == Command::Probe && tables().any(|tables| tables.is_busy()) {
            return self.held_probes.push((from, tag, self.policy.queued.reserve(from, 0)));
        }
        if needs_keys(&command) && self.compute.away > 0 {
            self.compute.is_draining = true;
            let reservation = self.policy.queued.reserve(from, command.weight());
            return self.held.push((from, tag, command, reservation));
        }
        let outcome = match (command, self.stores.get_mut(&tag.store)) {
            (Command::Profiler(command), _) => {
                return self.profiler_tasks.push(ProfilerTask::Command { from, tag, command });
            }
            (Command::Probe, _) if from.role() == Role::Worker => return self.relay.probe(from, tag, out),
            (Command::Probe, _) => Ok(Vec::new()),
            (Command::Tables(body), _) => {
                let work = TableWork::Command(from, tag, body);
                let Err(error) =
                    self.with_tables(from, tag.store, |tables, policy| tables.push(work, policy))
                else {
                    return;
                };
                Err(error)
            }
            (Command::Stop, _) => {
                answer(from, tag, Ok(Vec::new()), out);
                return self.member.finish(out);
            }
            (command, Some((store, commands))) => {
                commands.execute(from.rank(), command, &mut self.host, store)
            }
            (_, None) => Err(unknown(tag.store)),
        };
        answer(from, tag, outcome, out);
    }

    fn take_control(&mut self, from: NodeId, control: Control, out: &mut Outbox) -> Result<()> {
        let was_member = self.member.membership().is_some();
        let store =
            if let Control::Open(store) | Control::Leave(store) = control { Some(store) } else { None };
        let is_opened = matches!(control, Control::Open(_)) && from.role() == Role::Worker;
        self.member.receive(from, control, out)?;
        if let Some(membership) = self.member.membership().filter(|_| !was_member) {
            self.host.joined(membership, self.member.topology().greatest_shares().to_vec());
            self.policy.topology = self.member.topology().clone();
            for (store, _) in self.stores.values_mut() {
                Arc::make_mut(&mut store.policy).topology = self.policy.topology.clone();
            }
        }
        if let Some(id) = store {
            if is_opened {
                self.stores
                    .entry(id)
                    .or_insert_with(|| (Store::new(id, self.policy.clone()), Commands::default()));
            }
            self.review_store(id, out);
        }
        Ok(())
    }

    /// Fails the rounds that a departed worker will never join, and frees a store that all have left.
    fn review_store(&mut self, id: StoreId, out: &mut Outbox) {
        let Some((store, _)) = self.stores.get_mut(&id) else { return };
        if let Some(departed) = self.member.leavers(id).next().filter(|_| store.policy.departed.is_none()) {
            Arc::make_mut(&mut store.policy).departed = Some(departed);
            (0..store.len()).for_each(|slot| store.dispatch(slot, Work::Review, &mut self.compute, out));
            store.tables.iter_mut().for_each(|tables| tables.push(TableWork::Review, &store.policy));
            store.dispatch_tables(&mut self.compute);
            self.relay.abandon(id, departed, out);
        }
        if self.member.leavers(id).count() == self.policy.workers as usize {
            self.stores.remove(&id).into_iter().for_each(|(store, _)| self.compute.unpin(&store.pinned));
            self.policy.pool.trim();
            out.trim();
        }
    }
}

fn unknown(store: StoreId) -> Error {
    error!("store {store} has been freed, or was never created")
}

impl<H: Host> Machine for Server<H> {
    fn linked(&mut self, peer: Peer, out: &mut Outbox) {
        self.member.linked(peer, out);
    }

    fn pool(&self) -> Option<&Pool> {
        Some(&self.policy.pool)
    }

    #[inline]
    fn receive(&mut self, peer: Peer, message: Message, out: &mut Outbox) -> Result<()> {
        let from = self.member.identify(peer)?;
        match message {
            Message::Control(control) => return self.take_control(from, *control, out),
            _ if from.role() == Role::Server => return self.hear_partner(from, message, out),
            Message::Request(Request { encoding: Encoding::HostSum(_), .. }) => {
                bail!("it sent the sum of a host")
            }
            Message::Request(_) | Message::Batch(_) | Message::Command(..) | Message::Malformed(..)
                if from.role() == Role::Worker => {}
            _ => bail!("it sent a message that is no request"),
        }
        ensure!(self.member.membership().is_some(), "it sent a request before the job began");
        self.serve(from, message, out);
        Ok(())
    }

    fn is_congested(&self, node: NodeId) -> bool {
        node.worker_rank().is_some_and(|rank| {
            self.policy.queued.is_full(rank) || self.awaiting_profiler.contains_key(&node)
        })
    }

    fn lost(&mut self, peer: Peer, cause: &Error, out: &mut Outbox) {
        self.member.lost(peer, cause, out);
        // A worker that has gone will never open the stores that others have.
        self.stores.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.review_store(id, out));
    }

    fn abort(&mut self, reason: &Error, out: &mut Outbox) {
        self.member.abort(reason, out);
    }

    fn advance(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        self.flight.stamp(now);
        let sent = self.relay.advance(&self.policy.pool, out);
        self.review_relay(sent, out);
        self.member.advance(now, out)
    }

    fn can_advance(&self) -> bool {
        self.relay.can_advance()
    }

    fn outcome(&self) -> Option<Result<()>> {
        self.member.outcome()
    }

    fn status(&self) -> Status {
        let stores = || self.stores.values().map(|(store, _)| store);
        let mut open_rounds: Vec<_> = stores().flat_map(Store::open_rounds).collect();
        open_rounds.sort_by(|a, b| (a.round, &a.key).cmp(&(b.round, &b.key)));
        Status {
            keys: stores().map(|store| store.len() as u64).sum(),
            bytes: stores().map(|store| store.bytes).sum(),
            open_rounds,
            tables: self.table_stats().cloned().collect(),
            lost: self.member.lost_node().map(|node| node.to_string()),
            ..Status::default()
        }
    }

    fn take_non_finite(&mut self) -> Vec<NonFinite> {
        self.finite.as_mut().map(|check| std::mem::take(&mut check.found)).unwrap_or_default()
    }

    fn flight(&self) -> Option<(Flight, Vec<OpenRound>)> {
        let name = |(store, slot)| {
            self.stores
                .get(&store)
                .map_or(Name::UNKNOWN, |(store, _)| self.policy.probe.name(&store.label(slot)))
        };
        Some((self.flight.named(name), self.status().open_rounds))
    }
}
