//! What a server does with all that arrives, and with the passing of time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::compute::ComputeTask;
use super::finite::StockFiniteCheck;
use super::host::Host;
use super::node::Node;
use super::policy::{Policy, QueuedBytes};
use super::replication::Replicas;
use super::reply::answer;
use super::shard::Shard;
use super::store::Store;
use super::threads;
use super::value::Rule;
use crate::base::settings::{Role, Settings};
use crate::base::{Error, Pool, Result, bail, ensure, error};
use crate::cluster::Member;
use crate::protocol::recovery::Recovery;
use crate::protocol::view::View;
use crate::protocol::{
    Address, Batch, CallTag, Command, Control, Encoding, Machine, Message, NodeId, Outbox, Peer,
    ProfilerCommand, Request, Status, StoreId,
};
use crate::table::TableStats;
use crate::trace::flight::{Flight, OpenRound};
use crate::trace::{Name, NonFinite, Probe};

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
    node: Node<H>,
    /// The shard of its own rank. It stays empty in a job that survives losses, where the `replicas` take its place.
    shard: Shard,
    replicas: Option<Replicas>,
    profiler_tasks: Vec<ProfilerTask>,
    /// The latest capture that each rank has asked to be followed.
    captures: Vec<u32>,
    /// What each worker has sent since then, until the profiler has started.
    awaiting_profiler: BTreeMap<NodeId, Vec<Message>>,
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
            is_averaged: false,
            is_resilient: settings.resilience.is_some(),
            is_logged: false,
            participants: None,
            topology: Arc::default(),
            queued: QueuedBytes::new(settings.workers),
            pool: Pool::default(),
            probe,
        };
        let replicas = settings.resilience.map(|_| Replicas::new(policy.clone()));
        let mut shard = Shard::new(0, policy);
        shard.open(0);
        let node = Node {
            member: Member::new(settings, address, out),
            host,
            cores,
            flight: Flight::default(),
            finite: settings.check_finite.map(StockFiniteCheck::new),
        };
        Self {
            node,
            shard,
            replicas,
            profiler_tasks: Vec::new(),
            captures: vec![0; settings.workers as usize],
            awaiting_profiler: BTreeMap::new(),
        }
    }

    /// How many threads should help its event loop with the sockets, once it knows whom it shares its host with.
    pub fn io_threads(&self) -> Option<usize> {
        self.node.member.membership().map(|_| threads::for_sockets(&self.node.member, self.node.cores))
    }

    pub fn take_compute_tasks(&mut self) -> impl Iterator<Item = ComputeTask> {
        self.shard
            .compute
            .ready
            .drain(..)
            .chain(self.replicas.iter_mut().flat_map(Replicas::take_compute_tasks))
    }

    /// Takes back a task that has run.
    pub fn finish_compute_task(&mut self, task: ComputeTask, out: &mut Outbox) {
        match &mut self.replicas {
            Some(replicas) => replicas.finish_compute_task(&mut self.node, task, out),
            None => self.shard.finish_compute_task(&mut self.node, task, out),
        }
    }

    /// The shards whose requests it answers.
    fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.replicas
            .is_none()
            .then_some(&self.shard)
            .into_iter()
            .chain(self.replicas.iter().flat_map(Replicas::owned))
    }

    fn stores(&self) -> impl Iterator<Item = &Store> {
        self.shards().flat_map(|shard| shard.stores.values()).map(|(store, _)| store)
    }

    /// Its parts of growing tables, as their last task left them.
    pub fn table_stats(&self) -> impl Iterator<Item = TableStats> {
        let mut tables = Vec::<TableStats>::new();
        for part in self.stores().flat_map(|store| &store.tables).flat_map(|tables| &tables.stats) {
            match tables.iter_mut().find(|table| self.replicas.is_some() && table.name == part.name) {
                Some(table) => *table = table.clone().merged(part),
                None => tables.push(part.clone()),
            }
        }
        tables.into_iter()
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
                    if let Message::Request(Request { arrived, .. }) | Message::Batch(Batch { arrived, .. }) =
                        &mut message
                        && !self.shard.policy.probe.is_captured(arrived[0])
                    {
                        *arrived = [self.shard.policy.probe.now(); 2];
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
        match self.node.host.new_updater() {
            Some(_) if self.replicas.is_some() => {
                let reason = error!(
                    "it has an updater, whose state cannot be copied; a job that survives losses needs one of kvscope's optimizers"
                );
                return self.node.member.abort(&reason, out);
            }
            Some(updater) => self.shard.adopt(updater),
            None => {}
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
            Message::Command(tag, command) if matches!(*command, Command::Profiler(_)) => {
                if let Command::Profiler(command) = *command {
                    self.profiler_tasks.push(ProfilerTask::Command { from, tag, command });
                }
            }
            message => match &mut self.replicas {
                Some(replicas) => replicas.serve(&mut self.node, from, message, out),
                None => self.shard.serve(&mut self.node, from, message, out),
            },
        }
    }

    fn take_control(&mut self, from: NodeId, control: Control, out: &mut Outbox) -> Result<()> {
        let member = &mut self.node.member;
        let was_member = member.membership().is_some();
        let store =
            if let Control::Open(store) | Control::Leave(store) = control { Some(store) } else { None };
        let is_opened = matches!(control, Control::Open(_)) && from.role() == Role::Worker;
        member.receive(from, control, out)?;
        if let Some(membership) = member.membership().filter(|_| !was_member) {
            self.node.host.joined(membership, member.topology().greatest_shares().to_vec());
            self.shard.number = membership.id.rank();
            self.shard.change_policy(|policy| policy.topology = member.topology().clone());
        }
        if let Some(replicas) = &mut self.replicas {
            replicas.follow_view(&mut self.node, out);
        } else if let Some(id) = store {
            if is_opened {
                self.shard.open(id);
            }
            self.review_store(id, out);
        }
        Ok(())
    }

    /// Fails the rounds that a departed worker will never join, and frees a store that all have left.
    fn review_store(&mut self, id: StoreId, out: &mut Outbox) {
        let leavers = || self.node.member.leavers(id);
        leavers().take(1).for_each(|departed| self.shard.abandon(id, departed, out));
        if self.shard.stores.contains_key(&id) && leavers().count() == self.shard.policy.workers as usize {
            self.shard.free(id, out);
        }
    }
}

/// Whether a message from another server is about the copies of a shard, and not about the job.
fn is_for_copies(message: &Message) -> bool {
    let Message::Control(control) = message else { return true };
    matches!(&**control, Control::Recovery(recovery) if !matches!(**recovery, Recovery::View(_)))
}

impl<H: Host> Machine for Server<H> {
    fn linked(&mut self, peer: Peer, out: &mut Outbox) {
        self.node.member.linked(peer, out);
    }

    fn pool(&self) -> Option<&Pool> {
        Some(&self.shard.policy.pool)
    }

    #[inline]
    fn receive(&mut self, peer: Peer, message: Message, out: &mut Outbox) -> Result<()> {
        let from = self.node.member.identify(peer)?;
        if let Some(replicas) =
            self.replicas.as_mut().filter(|_| from.role() == Role::Server && is_for_copies(&message))
        {
            return replicas.hear_server(&mut self.node, from, message, out);
        }
        match message {
            Message::Control(control) => return self.take_control(from, *control, out),
            _ if from.role() == Role::Server => {
                return self.shard.hear_partner(&mut self.node, from, message, out);
            }
            Message::Request(Request { encoding: Encoding::HostSum(_), .. }) => {
                bail!("it sent the sum of a host")
            }
            Message::Request(_) | Message::Batch(_) | Message::Command(..) | Message::Malformed(..)
                if from.role() == Role::Worker => {}
            _ => bail!("it sent a message that is no request"),
        }
        ensure!(self.node.member.membership().is_some(), "it sent a request before the job began");
        self.serve(from, message, out);
        Ok(())
    }

    fn is_congested(&self, node: NodeId) -> bool {
        node.worker_rank().is_some_and(|rank| {
            self.shard.policy.queued.is_full(rank) || self.awaiting_profiler.contains_key(&node)
        })
    }

    fn lost(&mut self, peer: Peer, cause: &Error, out: &mut Outbox) {
        self.node.member.lost(peer, cause, out);
        // A worker that has gone will never open the stores that others have.
        for id in Vec::from_iter(self.shard.stores.keys().copied()) {
            self.review_store(id, out);
        }
    }

    fn abort(&mut self, reason: &Error, out: &mut Outbox) {
        self.node.member.abort(reason, out);
    }

    fn advance(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        self.node.flight.stamp(now);
        let sent = self.shard.relay.advance(&self.shard.policy.pool, out);
        self.node.review_relay(sent, out);
        self.replicas.iter_mut().for_each(|replicas| replicas.advance(&mut self.node, out));
        self.node.member.advance(now, out)
    }

    fn can_advance(&self) -> bool {
        self.shard.relay.can_advance() || self.replicas.as_ref().is_some_and(Replicas::can_advance)
    }

    fn outcome(&self) -> Option<Result<()>> {
        self.node.member.outcome()
    }

    fn view(&self) -> Option<&View> {
        self.node.member.view().map(|view| &**view)
    }

    fn status(&self) -> Status {
        let mut open_rounds: Vec<_> = self.stores().flat_map(Store::open_rounds).collect();
        open_rounds.sort_by(|a, b| (a.round, &a.key).cmp(&(b.round, &b.key)));
        Status {
            keys: self.stores().map(|store| store.len() as u64).sum(),
            bytes: self.stores().map(|store| store.bytes).sum(),
            open_rounds,
            tables: self.table_stats().collect(),
            copies: self.replicas.iter().flat_map(Replicas::status).collect(),
            lost: self.node.member.lost_node().map(|node| node.to_string()),
            ..Status::default()
        }
    }

    fn take_non_finite(&mut self) -> Vec<NonFinite> {
        self.node.finite.as_mut().map(|check| std::mem::take(&mut check.found)).unwrap_or_default()
    }

    fn flight(&self) -> Option<(Flight, Vec<OpenRound>)> {
        let name = |(number, store, slot)| {
            let store =
                self.shards().find(|shard| shard.number == number).and_then(|shard| shard.stores.get(&store));
            let store = store.filter(|(store, _)| slot < store.len());
            store.map_or(Name::UNKNOWN, |(store, _)| self.shard.policy.probe.name(&store.label(slot)))
        };
        Some((self.node.flight.named(name), self.status().open_rounds))
    }
}
