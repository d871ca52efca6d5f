//! The scheduler: it gives out ranks, runs barriers, and ends the job when it is over or a node is lost.

use std::collections::BTreeMap;
use std::time::Duration;

use super::deadlock::Deadlock;
use super::open_stores::OpenStores;
use super::rendezvous::Rendezvous;
use crate::base::settings::{Role, Settings};
use crate::base::{Error, Result, bail, ensure, error};
use crate::protocol::{
    Action, Address, Applicant, BarrierKind, Control, Failure, Features, Group, Machine, Message, NodeId,
    Outbox, Peer, Registration, Status, StoreId,
};

/// Who waits in a barrier, and in which call.
type Waiting = BTreeMap<NodeId, Option<BarrierKind>>;

/// The scheduler's state machine.
pub struct Scheduler {
    address: Address,
    job: u64,
    features: Features,
    rendezvous: Rendezvous,
    /// When the rendezvous fails: at this node's own limit, or at an applicant's if that is sooner.
    deadline: Option<Duration>,
    /// The shortest limit among those who registered since the time was last known.
    shortest_timeout: Option<Duration>,
    /// Whether each node is a kvscope node. Empty until every node has registered.
    nodes: BTreeMap<NodeId, bool>,
    is_native: bool,
    open_stores: OpenStores,
    /// How long a native job outlives its last store, and since when it has had none, once the time is known.
    linger: Option<Duration>,
    idle_since: Option<Option<Duration>>,
    barriers: BTreeMap<(Group, StoreId), Waiting>,
    barriers_passed: u64,
    deadlock: Deadlock,
    outcome: Option<Result<(), Failure>>,
}

impl Scheduler {
    /// A scheduler that listens at `address`, for the job numbered `job`.
    pub fn new(settings: &Settings, address: Address, job: u64) -> Self {
        Self {
            address,
            job,
            features: Features::of(settings),
            rendezvous: Rendezvous::new(settings),
            deadline: settings.connect_timeout,
            shortest_timeout: None,
            nodes: BTreeMap::new(),
            is_native: false,
            open_stores: OpenStores::new(settings.workers),
            linger: settings.linger,
            idle_since: None,
            barriers: BTreeMap::new(),
            barriers_passed: 0,
            deadlock: Deadlock::default(),
            outcome: None,
        }
    }

    fn register(&mut self, peer: Peer, applicant: Result<Applicant>, out: &mut Outbox) -> Result<()> {
        let timeout = applicant.as_ref().ok().and_then(|applicant| applicant.expectation?.timeout);
        if let Err(cause) = applicant.and_then(|applicant| self.rendezvous.register(peer, applicant)) {
            log::warn!("turned a node away: {cause}");
            ensure!(peer.extended, "{cause}");
            let error = error!("the scheduler at {} turned this node away: {cause}", self.address);
            out.push(Action::Answer(peer.link, Control::Abort(Failure::new(error, None)).into()));
            return Ok(());
        }
        self.shortest_timeout = self.shortest_timeout.into_iter().chain(timeout).min();
        log::info!("a node has registered; {} are still to come", self.rendezvous.vacancies());
        if self.rendezvous.vacancies() == 0 {
            self.send_table(out);
        }
        Ok(())
    }

    /// Gives the applicants their ids.
    fn admit_all(&mut self, out: &mut Outbox) {
        for (id, entry) in self.rendezvous.ranking() {
            let Peer { link, extended, .. } = entry.peer;
            self.nodes.insert(id, extended);
            out.push(if extended {
                Action::Admit(link, id)
            } else {
                Action::Locate(id, entry.address.clone())
            });
        }
    }

    fn send_table(&mut self, out: &mut Outbox) {
        self.admit_all(out);
        self.is_native = self.nodes.values().all(|&extended| extended);
        let members = self.rendezvous.ranking().into_iter().map(|(id, entry)| (id, entry.address.clone()));
        let nodes = members.chain([(NodeId::SCHEDULER, self.address.clone())]).collect();
        let offers = self.rendezvous.ranking().into_iter().map(|(_, entry)| entry.features);
        let features = offers.fold(self.features, Features::shared_with);
        self.tell_all(Control::Table { nodes, native: self.is_native, features, job: self.job }, out);
    }

    fn tell_all(&self, control: Control, out: &mut Outbox) {
        self.nodes
            .keys()
            .filter(|&&id| !self.open_stores.is_gone(id))
            .for_each(|&id| out.send(id, control.clone()));
    }

    fn our_workers(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.iter().filter(|&(id, &extended)| extended && id.role() == Role::Worker).map(|(&id, _)| id)
    }

    /// Passes something from rank 0 on to the other users of a store.
    fn relay(&self, store: StoreId, control: Control, out: &mut Outbox) {
        let others = self.our_workers().filter(|&id| id.rank() != 0 && !self.open_stores.has_left(id, store));
        others.for_each(|id| out.send(id, control.clone()));
    }

    fn review_stores(&mut self, out: &mut Outbox) {
        let is_idle = self.is_native && self.open_stores.are_all_idle();
        self.idle_since = is_idle.then(|| self.idle_since.flatten());
        self.review_barriers(out);
        self.review_deadlock(out);
    }

    fn review_deadlock(&mut self, out: &mut Outbox) {
        // An idle worker can end a wait only by creating a store, and only a creation waits for that.
        let is_creating = self
            .barriers
            .values()
            .flat_map(Waiting::values)
            .any(|&kind| kind.is_some_and(BarrierKind::is_creation));
        let may_act =
            |&id: &NodeId| !self.open_stores.is_gone(id) && (is_creating || !self.open_stores.is_idle(id));
        let workers: Vec<NodeId> = self.our_workers().filter(may_act).collect();
        if let Some(error) = self.deadlock.review(&workers, out) {
            self.fail(Failure::new(error, None), out);
        }
    }

    fn review_barriers(&mut self, out: &mut Outbox) {
        let mut barriers = std::mem::take(&mut self.barriers);
        barriers.retain(|&(group, store), waiting| {
            self.review_barrier(group, store, waiting, out);
            !waiting.is_empty()
        });
        self.barriers = barriers;
    }

    fn review_barrier(&mut self, group: Group, store: StoreId, waiting: &mut Waiting, out: &mut Outbox) {
        let open_stores = &self.open_stores;
        // Stock workers do not say when they leave, so only ours can be told from a closing barrier.
        if let Some(leaver) = open_stores.leavers(store).next().filter(|_| group == Group::WORKERS) {
            for (id, kind) in
                waiting.extract_if(.., |&id, _| self.nodes[&id] && !open_stores.has_left(id, store))
            {
                let error = match kind {
                    Some(kind) if kind.is_creation() => {
                        error!("cannot create another store, because {leaver} has left the job")
                    }
                    _ => error!("the barrier cannot complete, because {leaver} has freed its store"),
                };
                out.send(id, Control::Release { store, outcome: Err(error) });
            }
        }
        // In a native job a worker may skip the closing barrier, or go on to its next store while it keeps this one.
        let has_moved_on = |id| {
            waiting.iter().all(|(&other, &kind)| {
                kind == Some(BarrierKind::Exit) && open_stores.created(id) > open_stores.created(other)
            })
        };
        let is_excused = |id| {
            open_stores.is_gone(id)
                || (self.is_native
                    && group == Group::WORKERS
                    && (open_stores.has_left(id, store) || has_moved_on(id)))
        };
        if waiting.is_empty()
            || !self
                .nodes
                .keys()
                .all(|&id| !group.contains(id) || waiting.contains_key(&id) || is_excused(id))
        {
            return;
        }
        let outcome = check_agreement(waiting);
        for id in std::mem::take(waiting).into_keys().filter(|&id| !open_stores.is_gone(id)) {
            out.send(id, Control::Release { store, outcome: outcome.clone() });
        }
        // The whole job meets twice: at its start and at its end.
        if group == Group::ALL && self.barriers_passed > 0 {
            self.outcome.get_or_insert(Ok(()));
        }
        self.barriers_passed += 1;
    }

    fn fail(&mut self, failure: Failure, out: &mut Outbox) {
        if self.outcome.is_some() {
            return;
        }
        if self.nodes.is_empty() {
            // With ids, even the stock applicants can be told.
            self.admit_all(out);
        }
        // The lost node is told too, because it may be cut off only from the node that reported it.
        self.tell_all(Control::Abort(failure.clone()), out);
        self.outcome = Some(Err(failure));
    }

    fn await_applicants(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        let soonest = self.shortest_timeout.take().map(|timeout| now + timeout);
        self.deadline = self.deadline.into_iter().chain(soonest).min();
        if now >= self.deadline? {
            let missing = self.rendezvous.missing();
            let error =
                error!("the job did not fill within KVSCOPE_CONNECT_TIMEOUT: it is missing {missing}");
            self.fail(Failure::new(error, None), out);
        }
        self.deadline
    }

    /// Ends a job whose workers have had no store for long enough.
    fn await_store(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        let deadline = *self.idle_since.as_mut()?.get_or_insert(now) + self.linger?;
        if now >= deadline {
            self.tell_all(Control::End, out);
            self.outcome = Some(Ok(()));
        }
        Some(deadline)
    }
}

/// Fails if the workers in one barrier are in calls that do not go together.
fn check_agreement(waiting: &Waiting) -> Result<()> {
    let in_call = |kind| waiting.iter().find(|(_, other)| **other == Some(kind)).map(|(id, _)| id);
    if let Some((init, barrier)) = in_call(BarrierKind::Init).zip(in_call(BarrierKind::Barrier)) {
        bail!(
            "the workers are in different barriers: {init} is initialising keys, but {barrier} has called MXKVStoreBarrier"
        );
    }
    if let Some((one, other)) = in_call(BarrierKind::CreateSync).zip(in_call(BarrierKind::CreateAsync)) {
        bail!(
            "{one} is creating a synchronous store, but {other} an asynchronous one; create stores in one order"
        );
    }
    Ok(())
}

impl Machine for Scheduler {
    fn receive(&mut self, peer: Peer, message: Message, out: &mut Outbox) -> Result<()> {
        let control = if let Message::Control(control) = message { *control } else { Control::Unknown };
        let Some(from) = peer.node.filter(|node| self.nodes.contains_key(node)) else {
            let applicant = match control {
                Control::Register(applicant) => applicant,
                Control::Recovery(_) => Err(error!(
                    "it has KVSCOPE_REPLICAS or KVSCOPE_MIN_WORKERS, but the scheduler has neither"
                )),
                _ => bail!("the sender is not a member of this job"),
            };
            return self.register(peer, applicant, out);
        };
        match control {
            Control::Abort(failure) => self.fail(failure, out),
            Control::Open(store) => {
                self.open_stores.open(from, store)?;
                self.review_stores(out);
            }
            Control::Leave(store) => {
                if from == NodeId::worker(0) {
                    let closed = Some(format!("{from} has freed its store"));
                    self.relay(store, Control::Publish { store, keys: Vec::new(), closed }, out);
                }
                self.open_stores.leave(from, store);
                self.review_stores(out);
            }
            Control::Publish { store, .. } if from == NodeId::worker(0) => self.relay(store, control, out),
            Control::Stuck { question, waiting_for } => {
                self.deadlock.hear(from, question, waiting_for);
                self.review_deadlock(out);
            }
            Control::Barrier { store, group, kind } => {
                ensure!(
                    (1..=7).contains(&group.0) && group.contains(from),
                    "it entered a barrier of group {}",
                    group.0
                );
                ensure!(
                    store < self.open_stores.created(from),
                    "it entered a barrier of a store that it lacks"
                );
                self.barriers.entry((group, store)).or_default().insert(from, kind);
                self.review_barriers(out);
            }
            Control::StockHeartbeat(_) => {
                out.send(from, Control::StockHeartbeat(Some((NodeId::SCHEDULER, self.address.clone()))));
            }
            Control::Register(_) => {
                let error =
                    error!("{from} created a second distributed store, which a stock MXNet node cannot");
                self.fail(Failure::new(error, None), out);
            }
            _ => {}
        }
        Ok(())
    }

    fn lost(&mut self, peer: Peer, cause: &Error, out: &mut Outbox) {
        match peer.node.filter(|id| self.nodes.contains_key(id)) {
            Some(id) if self.open_stores.let_go(id) => self.review_stores(out),
            Some(id) => self.fail(Failure::loss(id, cause), out),
            // Until the job is full, a node that dies simply frees its place.
            None if self.nodes.is_empty() => self.rendezvous.withdraw(peer.link),
            None => {}
        }
    }

    fn abort(&mut self, reason: &Error, out: &mut Outbox) {
        self.fail(Failure::new(error!("scheduler gave up: {reason}"), Some(NodeId::SCHEDULER)), out);
    }

    fn advance(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        match self.outcome {
            Some(_) => None,
            None if self.nodes.is_empty() => self.await_applicants(now, out),
            None => self.await_store(now, out),
        }
    }

    fn outcome(&self) -> Option<Result<()>> {
        self.outcome.clone().map(|outcome| outcome.map_err(|failure| failure.error))
    }

    fn status(&self) -> Status {
        let members = self.rendezvous.ranking().into_iter().map(|(id, entry)| {
            let node = if self.nodes.is_empty() { id.role().to_string() } else { id.to_string() };
            Registration { node, address: entry.address.clone(), stock: !entry.peer.extended }
        });
        // Servers may enter the last barrier long before it matters, so an open barrier of the workers comes first.
        let open = self.barriers.first_key_value();
        let is_awaited = |id: &&NodeId| {
            open.is_some_and(|((group, _), waiting)| group.contains(**id) && !waiting.contains_key(id))
        };
        let unregistered = self.rendezvous.vacancies();
        let lost = self.outcome.as_ref().and_then(|outcome| outcome.as_ref().err()?.lost);
        Status {
            members: members.collect(),
            unregistered,
            missing: (unregistered > 0).then(|| self.rendezvous.missing()),
            barrier_waits_for: self.nodes.keys().filter(is_awaited).map(NodeId::to_string).collect(),
            barriers_passed: self.barriers_passed,
            lost: lost.map(|node| node.to_string()),
            ..Status::default()
        }
    }
}
