//! One copy of one shard, in whichever place the view gives it. It is the shard's `owner` or a `backup`, and in either
//! place may have to `build` the copy after it.

mod backup;
mod build;
mod owner;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::chain::{Chain, Entry};
use super::snapshot::Snapshot;
use crate::base::settings::Role;
use crate::base::{Buffer, ErrorKind, Result};
use crate::protocol::change::Change;
use crate::protocol::recovery::Recovery;
use crate::protocol::view::{ShardCopies, View};
use crate::protocol::{Action, CopyStatus, Message, NodeId, Outbox, Refused, StoreId};
use crate::server::node::Node;
use crate::server::shard::Shard;

#[derive(Clone, Copy, PartialEq)]
enum Duty {
    /// It applies what this copy before it logs.
    Backup(NodeId),
    Owner,
    /// An owner that takes no more requests.
    Stopped,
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
            duty: Duty::Stopped,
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
        let is_flushed = self.chain.confirmed() == self.chain.position() && !self.shard.has_busy_tables();
        (self.duty == Duty::Stopped && is_flushed && !self.is_halted).then_some(self.lane)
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
            self.duty = Duty::Stopped;
            self.shard.forget_requests();
        }
        let next = copies.get(place + 1);
        let successor = next.map(|next| next.server.on_lane(next.lane));
        if successor != self.successor() {
            self.disconnect(out);
            // The answers that follow may be in no other copy of an older view, so that view must not come back.
            for worker in view
                .with_role(Role::Worker)
                .filter(|_| self.duty == Duty::Owner && self.successor().is_some())
            {
                out.send(worker.id.on_lane(lane), Recovery::View(view.clone()));
            }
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
            for id in Vec::from_iter(self.shard.stores.keys().copied()) {
                self.review_store(id, view);
            }
            self.free_unused_stores(view);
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
            Duty::Stopped => {}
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
}
