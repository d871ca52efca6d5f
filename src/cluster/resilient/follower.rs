//! A member's side of a job that survives losses: it follows the views, and tells the scheduler where it stands.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::base::settings::{Role, Settings};
use crate::base::{Error, ErrorKind, Result, bail};
use crate::protocol::recovery::{BrokenLink, Join, MemberStatus, Past, Pause, Recovery, StoreStatus};
use crate::protocol::view::{JobShape, NodeState, View};
use crate::protocol::{Action, Address, Features, NodeId, Outbox, StoreId};

/// A step that a worker has begun.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub number: u64,
    pub workers: u32,
    /// This worker's place among them.
    pub place: u32,
    /// How many of them have been let in since this worker's last step.
    pub newcomers: u32,
    pub is_newcomer: bool,
}

impl Step {
    /// A step in a job whose workers never change.
    pub fn of_fixed_job(number: u64, workers: u32, place: u32) -> Self {
        Self { number, workers, place, newcomers: 0, is_newcomer: false }
    }
}

pub struct Follower {
    join: Join,
    /// Once it has been given a place.
    joined: Option<(NodeId, Arc<View>)>,
    status: MemberStatus,
    /// A worker may begin this many steps even while they are held.
    allowed_steps: u64,
    wants_step: bool,
    /// How many admissions there had been at its last step.
    seen_admissions: u32,
    /// How many links to a scheduler it has had.
    pub greetings: u64,
}

impl Follower {
    pub fn new(settings: &Settings, address: Address) -> Option<Self> {
        let join = Join {
            role: settings.role,
            rank: settings.wished_rank,
            incarnation: settings.resilience?.incarnation,
            address,
            shape: JobShape::of(settings),
            host_sums: Features::of(settings).host_sums,
            timeout: settings.connect_timeout,
            past: None,
        };
        Some(Self {
            join,
            joined: None,
            status: MemberStatus::default(),
            allowed_steps: 0,
            wants_step: false,
            seen_admissions: 0,
            greetings: 0,
        })
    }

    pub fn id(&self) -> Option<NodeId> {
        self.joined.as_ref().map(|&(id, _)| id)
    }

    pub fn view(&self) -> Option<&Arc<View>> {
        self.joined.as_ref().map(|(_, view)| view)
    }

    fn state(&self) -> Option<NodeState> {
        self.joined.as_ref().and_then(|(id, view)| Some(view.node(*id)?.state))
    }

    /// Introduces this node on a new link to the scheduler.
    pub fn greet(&mut self, out: &mut Outbox) {
        self.greetings += 1;
        let past = self.joined.as_ref().map(|(id, view)| Past { id: *id, job: view.job, epoch: view.epoch });
        out.send(NodeId::SCHEDULER, Recovery::Join(Join { past, ..self.join.clone() }));
        self.report(out);
    }

    fn report(&mut self, out: &mut Outbox) {
        self.status.is_at_boundary = self.wants_step && self.status.steps >= self.allowed_steps;
        out.send(NodeId::SCHEDULER, Recovery::MemberStatus(self.status.clone()));
    }

    /// Takes a message other than a view from the scheduler.
    pub fn hear(&mut self, recovery: Recovery, out: &mut Outbox) -> Result<()> {
        match recovery {
            Recovery::AskView => self
                .view()
                .into_iter()
                .for_each(|view| out.send(NodeId::SCHEDULER, Recovery::View(view.clone()))),
            Recovery::Proceed { steps } => self.allowed_steps = self.allowed_steps.max(steps),
            Recovery::Release { store, admissions, count } => {
                let own = self.status.stores.get_mut(&store).filter(|own| own.barriers == count);
                if let Some(own) = own.filter(|_| admissions == self.status.admissions) {
                    own.is_in_barrier = false;
                }
            }
            _ => bail!("it sent a message that no scheduler sends"),
        }
        Ok(())
    }

    /// Whether a view is later than this node's own. One from another job, or a malformed one, is an error.
    pub fn is_news(&self, view: &View) -> Result<bool> {
        view.check(self.join.shape)?;
        match self.view() {
            Some(own) if own.job != view.job => bail!("it belongs to another job"),
            Some(own) => Ok(own.epoch < view.epoch),
            None => Ok(self.find_self(view).is_some()),
        }
    }

    fn find_self(&self, view: &View) -> Option<NodeId> {
        view.with_role(self.join.role)
            .map(|node| node.id)
            .find(|id| id.incarnation() == self.join.incarnation)
    }

    /// Moves on to a view that is news and has this node in it.
    pub fn adopt(&mut self, view: Arc<View>, out: &mut Outbox) {
        let Some(id) = self.find_self(&view) else { return };
        let was_waiting = matches!(self.state(), Some(NodeState::Late | NodeState::Waiting));
        let before = self.joined.replace((id, view.clone())).map(|(_, before)| before);
        if before.is_none() {
            out.push(Action::Become(id));
            self.status.is_late = self.state() == Some(NodeState::Late);
            self.seen_admissions = view.admissions;
        } else if was_waiting && self.state() == Some(NodeState::Active) {
            self.status.steps = view.admitted_at;
            self.seen_admissions = view.node(id).and_then(|node| node.admission?.checked_sub(1)).unwrap_or(0);
        }
        if std::mem::replace(&mut self.status.admissions, view.admissions) != view.admissions {
            self.status.stores.values_mut().for_each(|store| store.barriers = store.is_in_barrier.into());
        }
        self.status.epoch = view.epoch;
        self.status
            .broken_links
            .retain(|link| view.node(link.peer).is_some() && view.fed_on(link.lane).is_some());
        self.status.pauses.retain(|pause| pause.is_missing_from(&view));
        if id.role() == Role::Worker {
            reach_owners(before.as_deref(), &view, out);
        }
        self.report(out);
    }

    /// Notes that the link to a peer has ended. The scheduler decides what follows.
    pub fn lose(&mut self, peer: NodeId, cause: &Error, out: &mut Outbox) {
        let Some(view) = self.view() else { return };
        // Whoever asks an owner knows it by its shard alone.
        let (peer, lane) = match peer.lane() {
            0 => (view.owner(peer.rank()).server, view.owner(peer.rank()).lane),
            lane => (peer.without_lane(), lane),
        };
        let is_known = self.status.broken_links.iter().any(|link| (link.peer, link.lane) == (peer, lane));
        if view.node(peer).is_some() && view.fed_on(lane).is_some() && !is_known {
            let was_silent = cause.kind() == ErrorKind::TryAgain;
            self.status.broken_links.push(BrokenLink { peer, lane, cause: cause.to_string(), was_silent });
            self.report(out);
        }
    }

    /// Says which copies this server has built, and which lanes it is ready to give up.
    pub fn set_copies(&mut self, built: BTreeSet<u32>, flushed: BTreeSet<u32>, out: &mut Outbox) {
        if (&built, &flushed) != (&self.status.built, &self.status.flushed) {
            self.status.built = built;
            self.status.flushed = flushed;
            self.report(out);
        }
    }

    pub fn pauses(&self) -> &[Pause] {
        &self.status.pauses
    }

    pub fn add_pause(&mut self, pause: Pause, out: &mut Outbox) {
        self.status.pauses.push(pause);
        self.report(out);
    }

    pub fn open_store(&mut self, store: StoreId, is_async: bool, out: &mut Outbox) {
        self.status.created = store + 1;
        self.status.stores.insert(store, StoreStatus { is_async, ..StoreStatus::default() });
        self.report(out);
    }

    pub fn leave_store(&mut self, store: StoreId, out: &mut Outbox) {
        self.status.stores.remove(&store);
        self.report(out);
    }

    /// Says that this worker begins or ends the load of a checkpoint.
    pub fn note_load(&mut self, begins: bool, out: &mut Outbox) {
        self.status.loads = if begins { self.status.loads + 1 } else { self.status.loads.saturating_sub(1) };
        self.report(out);
    }

    /// Whether this worker could exit now without being taken for lost, or has other stores.
    pub fn has_settled(&self) -> bool {
        !self.status.is_idle() || self.state() == Some(NodeState::Idle)
    }

    /// A late worker passes at once.
    pub fn enter_barrier(&mut self, store: StoreId, out: &mut Outbox) {
        if let Some(own) = self.status.stores.get_mut(&store).filter(|_| !self.status.is_late) {
            own.barriers += 1;
            own.is_in_barrier = true;
            self.report(out);
        }
    }

    pub fn is_in_barrier(&self, store: StoreId) -> bool {
        self.status.stores.get(&store).is_some_and(|own| own.is_in_barrier)
    }

    pub fn is_late(&self) -> bool {
        self.status.is_late
    }

    /// The ranks of the workers that take part in rounds.
    pub fn members(&self) -> Vec<u32> {
        let is_busy = |id, state| state == NodeState::Active || Some(id) == self.id();
        let participants = self.view().into_iter().flat_map(|view| view.participants());
        participants.filter(|node| is_busy(node.id, node.state)).map(|node| node.id.rank()).collect()
    }

    /// Says that this worker has nothing under way, and waits to begin a step.
    pub fn reach_boundary(&mut self, out: &mut Outbox) {
        self.wants_step = true;
        self.report(out);
    }

    pub fn is_at_boundary(&self) -> bool {
        self.wants_step
    }

    pub fn may_begin_step(&self) -> bool {
        let is_in = self.joined.as_ref().and_then(|(id, view)| view.node(*id)?.admission).is_some();
        is_in
            && (self.status.steps < self.allowed_steps || self.view().is_some_and(|view| !view.holds_steps()))
    }

    /// Begins the next step, if that is allowed.
    pub fn begin_step(&mut self, out: &mut Outbox) -> Option<Step> {
        let (id, view) = self.joined.clone().filter(|_| self.may_begin_step())?;
        let members = self.members();
        let step = Step {
            number: self.status.steps,
            workers: members.len() as u32,
            place: members.partition_point(|&rank| rank < id.rank()) as u32,
            newcomers: view.participants().filter(|node| node.admission > Some(self.seen_admissions)).count()
                as u32,
            is_newcomer: std::mem::take(&mut self.status.is_late),
        };
        self.seen_admissions = view.admissions;
        self.status.steps += 1;
        self.wants_step = false;
        self.report(out);
        Some(step)
    }
}

/// Has a worker's requests go to each shard's owner, and know the view that they were made in.
fn reach_owners(before: Option<&View>, view: &Arc<View>, out: &mut Outbox) {
    let has_same_workers = before.is_some_and(|before| {
        before.participants().map(|node| node.id).eq(view.participants().map(|node| node.id))
    });
    for shard in 0..view.shape.shards {
        let (to, owner) = (NodeId::server(shard), view.owner(shard));
        let has_moved = before.is_none_or(|before| before.owner(shard).lane != owner.lane);
        if let Some(server) = view.node(owner.server).filter(|_| has_moved) {
            out.push(Action::Connect { to, address: server.address.clone(), lane: owner.lane });
        }
        if has_moved || !has_same_workers {
            out.send(to, Recovery::View(view.clone()));
        }
    }
}
