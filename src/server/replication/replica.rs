//! One copy of one shard, in whichever place the view gives it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::chain::{Chain, Entry};
use super::commands;
use super::snapshot::Snapshot;
use crate::base::settings::Role;
use crate::base::{Buffer, Bytes, ErrorKind, Result, bail, ensure, error};
use crate::cluster::MAX_OPEN_STORES;
use crate::protocol::change::{Change, LogEntry, StoreChange};
use crate::protocol::recovery::Recovery;
use crate::protocol::view::{ShardCopies, View};
use crate::protocol::{Action, Command, CopyStatus, Message, NodeId, Outbox, Refused, StoreCommand, StoreId};
use crate::server::compute::ComputeTask;
use crate::server::host::Host;
use crate::server::node::Node;
use crate::server::policy::Participants;
use crate::server::reply::answer;
use crate::server::shard::{Shard, unknown};

#[derive(Clone, Copy, PartialEq)]
enum Duty {
    /// It repeats what this copy before it logs.
    Backup(NodeId),
    Owner,
    /// An owner that takes no more requests, and whether it has dropped all that it had.
    Stopped {
        is_quiet: bool,
    },
}

/// A new successor that is not whole yet.
enum Build {
    Due(NodeId),
    Sending(Snapshot),
}

/// An entry whose arrays are still arriving.
struct Arriving {
    position: Option<u64>,
    change: Arc<Change>,
    arrays: Vec<Buffer>,
    count: usize,
}

pub struct Replica {
    pub id: u32,
    pub shard: Shard,
    lane: u32,
    duty: Duty,
    is_built: bool,
    /// Whether it may differ from what it has logged. It then says nothing more, until a view takes it away.
    is_halted: bool,
    /// The stores that all workers have left.
    freed: BTreeSet<StoreId>,
    chain: Chain,
    build: Option<Build>,
    /// What the shard has just done, before that is divided into the log and the answers.
    output: Outbox,
    arriving: Option<Arriving>,
    /// Whether anything has come on this lane, how many parts of a snapshot, and what it has last confirmed there.
    has_heard: bool,
    parts: u64,
    confirmed: Option<(u64, u64)>,
}

impl Replica {
    /// An empty copy. It is to [`follow`](Self::follow) a view at once.
    pub fn new(id: u32, shard: Shard, is_built: bool) -> Self {
        Self {
            id,
            shard,
            lane: 0,
            duty: Duty::Stopped { is_quiet: true },
            is_built,
            is_halted: false,
            freed: BTreeSet::new(),
            chain: Chain::default(),
            build: None,
            output: Outbox::default(),
            arriving: None,
            has_heard: false,
            parts: 0,
            confirmed: None,
        }
    }

    pub fn is_built(&self) -> bool {
        self.is_built
    }

    pub fn is_owner(&self) -> bool {
        !matches!(self.duty, Duty::Backup(_))
    }

    /// Whether it takes the requests that come on this lane.
    pub fn serves(&self, lane: u32) -> bool {
        self.duty == Duty::Owner && self.lane == lane
    }

    pub fn follows(&self, peer: NodeId) -> bool {
        self.duty == Duty::Backup(peer)
    }

    pub fn successor(&self) -> Option<NodeId> {
        if let Some(Build::Due(successor)) = self.build { Some(successor) } else { self.chain.successor() }
    }

    /// Its lane, if it is an owner that has stopped and every copy is the same.
    pub fn flushed_lane(&self) -> Option<u32> {
        let is_flushed = self.chain.confirmed() == self.chain.position();
        (self.duty == Duty::Stopped { is_quiet: true } && is_flushed && !self.is_halted).then_some(self.lane)
    }

    pub fn status(&self) -> CopyStatus {
        let Self { shard, lane, is_built, chain, .. } = self;
        CopyStatus {
            shard: shard.number,
            lane: *lane,
            is_owner: self.is_owner(),
            is_built: *is_built,
            position: chain.position(),
            confirmed: chain.confirmed(),
        }
    }

    /// Takes up the place that a view gives it.
    pub fn follow<H>(&mut self, node: &mut Node<H>, view: &Arc<View>, place: usize, out: &mut Outbox) {
        let ShardCopies { copies, is_handing_over } = &view.shards[self.shard.number as usize];
        let lane = copies[place].lane;
        if std::mem::replace(&mut self.lane, lane) != lane {
            // An owner becomes a backup only once it has stopped, so no task has a backup's tables.
            self.shard.forget_requests();
            self.chain.forget_answers();
            self.shard.change_policy(|policy| policy.topology = node.member.topology().clone());
            self.duty = place
                .checked_sub(1)
                .map_or(Duty::Owner, |before| Duty::Backup(copies[before].server.on_lane(lane)));
            self.arriving = None;
            self.has_heard = false;
            self.parts = 0;
            self.confirmed = None;
        }
        if *is_handing_over && self.duty == Duty::Owner {
            self.duty = Duty::Stopped { is_quiet: self.shard.forget_requests() };
        }
        let next = copies.get(place + 1);
        let successor = next.map(|next| next.server.on_lane(next.lane));
        if successor != self.successor() {
            self.disconnect(out);
            if let Some((to, server)) = successor.and_then(|to| Some((to, view.node(to)?))) {
                out.push(Action::Connect { to, address: server.address.clone(), lane: to.lane() });
                out.send(to, Recovery::View(view.clone()));
            }
            let is_whole = next.is_some_and(|next| next.is_built);
            self.build = successor.filter(|_| !is_whole).map(Build::Due);
            self.set_successor(successor.filter(|_| is_whole), out);
            self.pause_tables(false);
        }
        if self.duty == Duty::Owner {
            self.shard
                .stores
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.review_store(id, view));
            self.publish(node, out);
        }
    }

    pub fn disconnect(&self, out: &mut Outbox) {
        self.successor().into_iter().for_each(|successor| out.push(Action::Disconnect(successor)));
    }

    fn set_successor(&mut self, successor: Option<NodeId>, out: &mut Outbox) {
        self.chain.set_successor(successor, out);
        self.shard.change_policy(|policy| policy.is_logged = successor.is_some());
    }

    /// Has a store's rounds wait for just the workers that are in the job and have not left it.
    fn review_store(&mut self, id: StoreId, view: &View) {
        let Some((store, commands)) = self.shard.stores.get_mut(&id) else { return };
        store.tables.iter_mut().for_each(|tables| tables.forget_arrivals(|from| view.node(from).is_none()));
        if view.shape.min_workers.is_none() {
            return commands
                .leavers
                .first()
                .copied()
                .into_iter()
                .for_each(|departed| self.shard.abandon(id, departed, &mut self.output));
        }
        let staying =
            view.participants().map(|node| node.id).filter(|worker| !commands.leavers.contains(worker));
        // Workers that count steps wait at a boundary instead, where others can join them.
        let now =
            Participants { workers: staying.collect(), are_too_few: view.is_short() && view.steps == 0 };
        if store.policy.participants.as_deref() == Some(&now) {
            return;
        }
        // A newcomer may have the rank of a lost worker, whose last rounds must end first.
        let veterans = now.workers.iter().copied().filter(|&worker| store.policy.expects(worker)).collect();
        for participants in [Participants { workers: veterans, ..now }, now] {
            Arc::make_mut(&mut store.policy).participants = Some(Arc::new(participants));
            store.review(&mut self.shard.compute, &mut self.output);
        }
    }

    /// Takes a worker's request or command.
    pub fn serve(
        &mut self,
        node: &mut Node<impl Host>,
        view: &View,
        from: NodeId,
        message: Message,
        out: &mut Outbox,
    ) {
        match &message {
            Message::Request(request) => self.open_store(request.envelope.store, view),
            Message::Command(tag, command) if **command != Command::Probe => self.open_store(tag.store, view),
            _ => {}
        }
        match message {
            Message::Command(tag, command) if !matches!(*command, Command::Probe | Command::Tables(_)) => {
                let is_leaving = *command == Command::Store(StoreCommand::Leave);
                let outcome = match self.shard.stores.get_mut(&tag.store) {
                    Some(store) => commands::execute(store, from, tag, *command, &mut self.output),
                    None if is_leaving => Ok(Vec::new()),
                    None => Err(unknown(tag.store)),
                };
                answer(from, tag, outcome, &mut self.output);
                if is_leaving {
                    self.review_store(tag.store, view);
                    self.free_if_unused(tag.store, view);
                }
            }
            Message::Batch(_) => {}
            message => self.shard.serve(node, from, message, &mut self.output),
        }
        self.publish(node, out);
    }

    /// Takes a message about a host's sum from another server. An error ends the link.
    pub fn hear_partner(
        &mut self,
        node: &mut Node<impl Host>,
        view: &View,
        from: NodeId,
        message: Message,
        out: &mut Outbox,
    ) -> Result<()> {
        if let Message::Request(request) = &message {
            self.open_store(request.envelope.store, view);
        }
        let heard = self.shard.hear_partner(node, from, message, &mut self.output);
        self.publish(node, out);
        heard
    }

    /// A store comes to be with the first request for it.
    fn open_store(&mut self, id: StoreId, view: &View) {
        let stores = &self.shard.stores;
        if !stores.contains_key(&id) && !self.freed.contains(&id) && stores.len() < 2 * MAX_OPEN_STORES {
            self.shard.open(id);
            self.review_store(id, view);
        }
    }

    fn free_if_unused(&mut self, id: StoreId, view: &View) {
        let Some((_, commands)) = self.shard.stores.get(&id) else { return };
        // Below its minimum, the job waits for workers that will need the store.
        if !view.is_short()
            && view.with_role(Role::Worker).all(|worker| commands.leavers.contains(&worker.id))
        {
            self.freed.insert(id);
            self.shard.free(id, &mut self.output);
            self.output.log(id, StoreChange::Free, Vec::new());
        }
    }

    pub fn finish_compute_task(&mut self, node: &mut Node<impl Host>, task: ComputeTask, out: &mut Outbox) {
        if self.shard.stores.contains_key(&task.store) {
            self.shard.finish_compute_task(node, task, &mut self.output);
            self.publish(node, out);
        }
    }

    /// Passes on what the shard has logged, and lets its answers wait for that.
    fn publish<H>(&mut self, node: &mut Node<H>, out: &mut Outbox) {
        let mut actions = std::mem::take(&mut self.output.actions);
        // A worker takes its memory back when it is gone, or when all are to ask again on another lane.
        let is_revoked = |action: &Action| matches!(action, Action::Send(_, Message::Refusal(Refused::Request { .. }, error)) if error.kind() == ErrorKind::JobFailed);
        actions.retain(|action| !is_revoked(action));
        for action in actions.extract_if(.., |action| matches!(action, Action::Log(_) | Action::Diverge(_))) {
            match action {
                Action::Log(entry) if !self.is_halted => self.chain.append(Entry::from(*entry), out),
                Action::Diverge(error) => {
                    self.is_halted = true;
                    node.member
                        .abort(&error.prefixed(format_args!("cannot copy shard {}", self.shard.number)), out);
                }
                _ => {}
            }
        }
        actions.drain(..).filter(|_| !self.is_halted).for_each(|answer| self.chain.answer(answer, out));
        self.output.actions = actions;
    }

    /// Takes a message from the copy before it. An error ends the link.
    pub fn hear_predecessor<H>(
        &mut self,
        node: &mut Node<H>,
        message: Message,
        out: &mut Outbox,
    ) -> Result<()> {
        self.has_heard = true;
        match (message, &mut self.arriving) {
            (Message::Control(control), None) => {
                let Some(Recovery::Change { position, change, arrays: count }) = control.into_recovery()
                else {
                    bail!("it sent a message that is no change to a shard");
                };
                self.arriving = Some(Arriving { position, change, arrays: Vec::new(), count });
            }
            (Message::Request(request), Some(arriving)) if request.values.is_whole() => {
                arriving.arrays.push(request.values.bytes.into_buffer(&self.shard.policy.pool)?)
            }
            _ => bail!("it sent the log of a shard out of order"),
        }
        if let Some(entry) = self.arriving.take_if(|arriving| arriving.arrays.len() == arriving.count)
            && let Err(error) = self.take_entry(node, entry, out)
        {
            self.is_halted = true;
            node.member.abort(
                &error.prefixed(format_args!("cannot keep its copy of shard {}", self.shard.number)),
                out,
            );
        }
        Ok(())
    }

    fn take_entry<H>(
        &mut self,
        node: &Node<H>,
        Arriving { position, change, arrays, .. }: Arriving,
        out: &mut Outbox,
    ) -> Result<()> {
        match position {
            None => self.parts += 1,
            // A new predecessor does not know how much of the log this copy has.
            Some(position) if position <= self.chain.position() => return Ok(()),
            Some(position) => {
                ensure!(position == self.chain.position() + 1, "its log has a gap before entry {position}");
                if self.chain.successor().is_some() {
                    let copy = |array: &Buffer| self.shard.policy.pool.copy_of(array).map(Bytes::from);
                    let arrays = arrays.iter().map(copy).collect::<Result<_>>()?;
                    self.chain.append(Entry { change: change.clone(), arrays }, out);
                } else {
                    self.chain.skip();
                }
            }
        }
        match &*change {
            Change::Begin { .. } | Change::End if self.is_built => {
                return Err(error!("it was sent a second snapshot"));
            }
            Change::Begin { position, freed } => {
                self.chain = Chain::starting_at(*position);
                self.freed.clone_from(freed);
            }
            Change::End => self.is_built = true,
            Change::Store(id, _) if self.freed.contains(id) => {}
            Change::Store(id, change) => {
                self.freed.extend((*change == StoreChange::Free).then_some(id));
                self.shard.repeat(node, *id, change, arrays, self.is_built)?;
            }
        }
        Ok(())
    }

    pub fn confirm(&mut self, position: u64, parts: u64, out: &mut Outbox) -> Result<()> {
        self.chain.confirm(position, parts, out)
    }

    /// Does what needs no message to set it off.
    pub fn advance<H>(&mut self, node: &mut Node<H>, out: &mut Outbox) {
        match self.duty {
            _ if self.is_halted => return,
            Duty::Backup(predecessor) => {
                let (position, parts) = (self.chain.confirmed(), self.parts);
                if self.has_heard && self.confirmed.replace((position, parts)) != Some((position, parts)) {
                    out.send(predecessor, Recovery::Confirm { position, parts });
                }
            }
            Duty::Stopped { is_quiet: false } => {
                self.duty = Duty::Stopped { is_quiet: self.shard.forget_requests() }
            }
            Duty::Stopped { is_quiet: true } => {}
            Duty::Owner => {
                let sent = self.shard.relay.advance(&self.shard.policy.pool, &mut self.output);
                node.review_relay(sent, out);
                self.publish(node, out);
            }
        }
        if self.build.is_some() && self.chain.has_room_for_part() && self.pause_tables(true) {
            self.send_snapshot(node, out);
            self.pause_tables(false);
        }
    }

    /// Keeps the tables from their thread, or gives them back. Returns whether no task has any.
    fn pause_tables(&mut self, is_paused: bool) -> bool {
        let mut are_at_home = true;
        for (store, _) in self.shard.stores.values_mut() {
            store.tables.iter_mut().for_each(|tables| tables.is_paused = is_paused);
            store.dispatch_tables(&mut self.shard.compute);
            are_at_home &= store.tables.as_mut().is_none_or(|tables| tables.at_home().is_some());
        }
        are_at_home
    }

    /// Sends the successor as much of the shard as its link has room for.
    fn send_snapshot<H>(&mut self, node: &mut Node<H>, out: &mut Outbox) {
        let mark = |change| Action::Log(Box::new(LogEntry { change, arrays: Vec::new() }));
        let parts = &mut Outbox::default();
        while self.chain.has_room_for_part()
            && let Some(build) = self.build.take()
        {
            match build {
                Build::Due(successor) => {
                    self.set_successor(Some(successor), out);
                    parts.push(mark(Change::Begin {
                        position: self.chain.position(),
                        freed: self.freed.clone(),
                    }));
                    self.build = Some(Build::Sending(Snapshot::begin(&mut self.shard, parts)));
                }
                Build::Sending(mut snapshot) => match snapshot.log_next(&mut self.shard, parts) {
                    true => self.build = Some(Build::Sending(snapshot)),
                    false => parts.push(mark(Change::End)),
                },
            }
            for part in parts.actions.drain(..) {
                match part {
                    Action::Log(entry) => self.chain.send_part(&Entry::from(*entry), out),
                    failure => {
                        self.output.push(failure);
                        return self.publish(node, out);
                    }
                }
            }
        }
    }
}
