//! Breaks the protocol on purpose, from outside a node: with a flaw, to show that the checker would notice, or
//! with a `forgery`.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use super::forgery::Forger;
use crate::base::{Error, Pool, Result};
use crate::protocol::change::{AppliedRequests, Change, StoreChange};
use crate::protocol::recovery::Recovery;
use crate::protocol::view::View;
use crate::protocol::{Control, Machine, Message, NodeId, Outbox, Peer, Status};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    /// An owner does not wait for the other copies.
    AnswersAtOnce,
    /// A copy does not remember whose pushes a key's round had.
    ForgetsPushes,
    /// The same for a table's steps.
    ForgetsSteps,
    /// A copy takes one entry of the log for a later one.
    SkipsEntry,
}

pub struct Sabotaged<'a> {
    pub machine: &'a mut dyn Machine,
    pub flaw: Option<Flaw>,
    pub forger: Option<&'a RefCell<Forger>>,
}

fn tamper(flaw: Flaw, message: &mut Message) {
    let Message::Control(control) = message else { return };
    let Control::Recovery(recovery) = &mut **control else { return };
    let Recovery::Change { change, position, .. } = &mut **recovery else { return };
    if flaw == Flaw::SkipsEntry && *position == Some(20) {
        *position = Some(21);
    }
    let Change::Store(_, change) = Arc::make_mut(change) else { return };
    match (flaw, change) {
        (Flaw::ForgetsPushes, StoreChange::Round { pushes, .. }) => pushes.clear(),
        (Flaw::ForgetsSteps, StoreChange::Rows(progress)) => progress.applied = AppliedRequests::default(),
        _ => {}
    }
}

impl Sabotaged<'_> {
    /// Tells each owner that its successor has all of the log.
    fn forge_confirmations(&mut self, out: &mut Outbox) {
        for copy in self.machine.status().copies.into_iter().filter(|copy| copy.is_owner) {
            let next = self.machine.view().and_then(|view| view.shards[copy.shard as usize].copies.get(1));
            let node = next.map(|next| next.server.on_lane(next.lane));
            let peer = Peer { link: 0, node, extended: true, has_stores: true, is_nearby: false };
            self.machine
                .receive(peer, Recovery::Confirm { position: copy.position, parts: 0 }.into(), out)
                .ok();
        }
    }
}

impl Machine for Sabotaged<'_> {
    fn receive(&mut self, from: Peer, mut message: Message, out: &mut Outbox) -> Result<()> {
        self.flaw.into_iter().for_each(|flaw| tamper(flaw, &mut message));
        self.forger.into_iter().for_each(|forger| forger.borrow_mut().intercept(from, &mut message));
        self.machine.receive(from, message, out)
    }

    fn advance(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        if self.flaw == Some(Flaw::AnswersAtOnce) {
            self.forge_confirmations(out);
        }
        self.machine.advance(now, out)
    }

    fn linked(&mut self, peer: Peer, out: &mut Outbox) {
        self.machine.linked(peer, out)
    }

    fn pool(&self) -> Option<&Pool> {
        self.machine.pool()
    }

    fn is_congested(&self, node: NodeId) -> bool {
        self.machine.is_congested(node)
    }

    fn lost(&mut self, peer: Peer, cause: &Error, out: &mut Outbox) {
        self.machine.lost(peer, cause, out)
    }

    fn abort(&mut self, reason: &Error, out: &mut Outbox) {
        self.machine.abort(reason, out)
    }

    fn can_advance(&self) -> bool {
        self.machine.can_advance()
    }

    fn outcome(&self) -> Option<Result<()>> {
        self.machine.outcome()
    }

    fn disconnected(&mut self, hazard: Option<Error>) {
        self.machine.disconnected(hazard)
    }

    fn view(&self) -> Option<&View> {
        self.machine.view()
    }

    fn status(&self) -> Status {
        self.machine.status()
    }
}
