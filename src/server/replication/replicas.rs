//! The copies of shards on one server, and which of them each message is for.
//!
//! A message that comes on a lane which the view no longer has, or from a node that it no longer has, is ignored. That is
//! what keeps a node which was frozen or cut off from changing anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::replica::Replica;
use crate::base::{Result, bail};
use crate::protocol::recovery::Recovery;
use crate::protocol::view::View;
use crate::protocol::{Action, CopyStatus, Message, NodeId, Outbox, Topology};
use crate::server::compute::ComputeTask;
use crate::server::host::Host;
use crate::server::node::Node;
use crate::server::policy::Policy;
use crate::server::shard::Shard;

pub struct Replicas {
    policy: Policy,
    /// The one that they follow.
    view: Option<Arc<View>>,
    /// By shard.
    copies: BTreeMap<u32, Replica>,
}

impl Replicas {
    pub fn new(policy: Policy) -> Self {
        Self { policy, view: None, copies: BTreeMap::new() }
    }

    /// Makes, drops and moves copies as the member's view says.
    pub fn follow_view<H>(&mut self, node: &mut Node<H>, out: &mut Outbox) {
        let Some((own, view)) = node.member.membership().zip(node.member.view().cloned()) else { return };
        let before = self.view.replace(view.clone());
        if before.as_ref().is_some_and(|before| before.epoch == view.epoch) {
            return;
        }
        if view.has_host_sums && before.is_none_or(|before| view.has_moved_from(&before)) {
            reach_owners_for_sums(&view, node.member.topology(), own.id, out);
        }
        for (number, shard) in (0..).zip(&view.shards) {
            let place = shard.copies.iter().position(|copy| copy.server == own.id);
            let id = place.map(|place| shard.copies[place].id);
            if let Some(dropped) =
                self.copies.extract_if(number..=number, |_, replica| Some(replica.id) != id).next()
            {
                dropped.1.disconnect(out);
            }
            if let Some(place) = place {
                let copy = shard.copies[place];
                let new = || Replica::new(copy.id, Shard::new(number, self.policy.clone()), copy.is_built);
                self.copies.entry(number).or_insert_with(new).follow(node, &view, place, out);
            }
        }
    }

    /// Takes a worker's request or command.
    pub fn serve(&mut self, node: &mut Node<impl Host>, from: NodeId, message: Message, out: &mut Outbox) {
        let Some(view) = self.view.as_ref().filter(|view| view.node(from).is_some()) else { return };
        if let Some(replica) = self.copies.values_mut().find(|replica| replica.serves(from.lane())) {
            replica.serve(node, view, from, message, out);
        }
    }

    /// Takes a message from a neighbour in some chain. An error ends the link.
    pub fn hear_server(
        &mut self,
        node: &mut Node<impl Host>,
        from: NodeId,
        message: Message,
        out: &mut Outbox,
    ) -> Result<()> {
        if let Some(replica) = self.copies.values_mut().find(|replica| replica.follows(from)) {
            return replica.hear_predecessor(node, message, out);
        }
        let is_partner = |replica: &&mut Replica| match from.lane() {
            0 => replica.is_owner() && node.member.topology().relays_to(replica.shard.number, from.rank()),
            lane => replica.serves(lane),
        };
        if let Some((replica, view)) = self.copies.values_mut().find(is_partner).zip(self.view.as_ref()) {
            return replica.hear_partner(node, view, from, message, out);
        }
        let Some(replica) = self.copies.values_mut().find(|replica| replica.successor() == Some(from)) else {
            return Ok(());
        };
        let recovery = if let Message::Control(control) = message { control.into_recovery() } else { None };
        let Some(Recovery::Confirm { position, parts }) = recovery else {
            bail!("it sent a message that is no confirmation")
        };
        replica.confirm(position, parts, out)
    }

    pub fn take_compute_tasks(&mut self) -> impl Iterator<Item = ComputeTask> {
        self.copies.values_mut().flat_map(|replica| {
            let copy = replica.id;
            replica.shard.compute.ready.drain(..).map(move |task| ComputeTask { copy, ..task })
        })
    }

    pub fn finish_compute_task(&mut self, node: &mut Node<impl Host>, task: ComputeTask, out: &mut Outbox) {
        if let Some(replica) = self.copies.values_mut().find(|replica| replica.id == task.copy) {
            replica.finish_compute_task(node, task, out);
        }
    }

    pub fn advance<H>(&mut self, node: &mut Node<H>, out: &mut Outbox) {
        self.copies.values_mut().for_each(|replica| replica.advance(node, out));
        let built =
            self.copies.values().filter(|replica| replica.is_built()).map(|replica| replica.id).collect();
        let flushed = self.copies.values().filter_map(Replica::flushed_lane).collect();
        if let Some(follower) = &mut node.member.follower {
            follower.set_copies(built, flushed, out);
        }
    }

    pub fn can_advance(&self) -> bool {
        self.owned().any(|shard| shard.relay.can_advance())
    }

    pub fn owned(&self) -> impl Iterator<Item = &Shard> {
        self.copies.values().filter(|replica| replica.is_owner()).map(|replica| &replica.shard)
    }

    pub fn status(&self) -> impl Iterator<Item = CopyStatus> {
        self.copies.values().map(Replica::status)
    }
}

/// Opens a link to each owner that this server is to send its host's sums to, in place of any earlier one.
fn reach_owners_for_sums(view: &Arc<View>, topology: &Topology, own: NodeId, out: &mut Outbox) {
    let shards = 0..view.shape.shards;
    for shard in shards.clone() {
        let (to, owner) = (NodeId::server(shard), view.owner(shard));
        out.push(Action::Disconnect(to));
        let relays =
            shards.clone().any(|relay| view.owner(relay).server == own && topology.relays_to(relay, shard));
        if let Some(server) = view.node(owner.server).filter(|_| relays) {
            out.push(Action::Connect { to, address: server.address.clone(), lane: owner.lane });
            out.send(to, Recovery::View(view.clone()));
        }
    }
}
