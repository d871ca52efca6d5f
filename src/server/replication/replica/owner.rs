//! A copy that answers the workers. It also decides when a store begins and ends, and whom its rounds wait for.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Replica;
use crate::base::Result;
use crate::base::settings::Role;
use crate::cluster::MAX_OPEN_STORES;
use crate::protocol::change::StoreChange;
use crate::protocol::view::View;
use crate::protocol::{Command, Message, NodeId, Outbox, StoreCommand, StoreId};
use crate::server::compute::ComputeTask;
use crate::server::host::Host;
use crate::server::node::Node;
use crate::server::policy::Participants;
use crate::server::replication::commands;
use crate::server::reply::answer;
use crate::server::shard::unknown;

impl Replica {
    /// Has a store's rounds wait for just the workers that are in the job and have not left it.
    pub(super) fn review_store(&mut self, id: StoreId, view: &View) {
        let Some((store, commands)) = self.shard.stores.get_mut(&id) else { return };
        store.tables.iter_mut().for_each(|tables| tables.forget_arrivals(|from| view.node(from).is_none()));
        if view.shape.min_workers.is_none() {
            if let Some(&departed) = commands.leavers.first() {
                self.shard.abandon(id, departed, &mut self.output);
            }
            return;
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
                    self.free_unused_stores(view);
                }
            }
            // A job that survives losses has no batches.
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
            self.free_unused_stores(view);
        }
    }

    /// Frees the stores that every worker has left. An elastic job keeps its latest, for a worker that may yet come.
    pub(super) fn free_unused_stores(&mut self, view: &View) {
        let stores = self.shard.stores.iter().rev().skip(view.shape.min_workers.is_some().into());
        let is_left = |leavers: &BTreeSet<NodeId>| {
            view.with_role(Role::Worker).all(|worker| leavers.contains(&worker.id))
        };
        // Below its minimum, the job waits for workers that will need them all.
        let unused = stores.filter(|(_, (_, commands))| !view.is_short() && is_left(&commands.leavers));
        for id in Vec::from_iter(unused.map(|(&id, _)| id)) {
            self.freed.insert(id);
            self.shard.free(id, &mut self.output);
            self.output.log(id, StoreChange::Free, Vec::new());
        }
    }

    pub fn finish_compute_task(
        &mut self,
        node: &mut Node<impl Host>,
        mut task: ComputeTask,
        out: &mut Outbox,
    ) {
        // Nothing more is sent or logged for a store that has been freed, but probes may be waiting for its task.
        if !self.shard.stores.contains_key(&task.store) {
            task.replies = Outbox::default();
        }
        self.shard.finish_compute_task(node, task, &mut self.output);
        self.publish(node, out);
    }
}
