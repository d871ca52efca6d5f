//! A server's or worker's membership of a job: joining, barriers, leaving and failing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::open_stores::OpenStores;
use super::resilient::Follower;
use crate::base::settings::{Role, Settings};
use crate::base::{Error, ErrorKind, Result, bail, ensure, error};
use crate::protocol::recovery::Recovery;
use crate::protocol::view::View;
use crate::protocol::{
    Action, Address, Applicant, BarrierKind, Control, Expectation, Failure, Features, Group, NodeId, Outbox,
    Peer, StoreId, Topology,
};

/// A peer may close its link because some other node has died. Our scheduler knows which, and gets
/// this long to say so before the peer itself is blamed.
const VERDICT_TIME: Duration = Duration::from_secs(1);

/// What the scheduler's table told a member.
#[derive(Clone, Copy, Debug)]
pub struct Membership {
    pub id: NodeId,
    /// Whether every node of the job is a kvscope node.
    pub native: bool,
    pub features: Features,
    /// Zero under a stock scheduler.
    pub job: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// Waiting for the table, and then for everyone to have theirs.
    Joining,
    Running,
    /// In the last barrier. Peers may now close at any moment.
    Finishing,
    Finished,
}

/// The state that servers and workers have in common.
pub struct Member {
    settings: Settings,
    address: Address,
    phase: Phase,
    membership: Option<Membership>,
    /// Where every node of the job listens.
    table: BTreeMap<NodeId, Address>,
    topology: Arc<Topology>,
    /// The servers that this server has yet to shake hands with, before it is ready.
    unlinked: BTreeSet<NodeId>,
    /// The peers that have shaken hands.
    peers: BTreeMap<NodeId, Peer>,
    /// Only a server is told of the workers' stores.
    open_stores: OpenStores,
    /// The barrier that this worker has entered in each store, and how it ended once it has.
    barriers: BTreeMap<StoreId, (BarrierKind, Option<Result<()>>)>,
    barriers_passed: u64,
    /// When to give up on the table, counted from the first contact with the scheduler.
    table_deadline: Option<Duration>,
    next_heartbeat: Duration,
    /// A peer's loss, and when to stop waiting for the scheduler's account of it.
    suspicion: Option<(Failure, Option<Duration>)>,
    failure: Option<Failure>,
    /// In a job that survives losses, this takes the place of the table, the barriers and the stores above.
    pub follower: Option<Box<Follower>>,
}

impl Member {
    /// Registers a node that listens at `address` with the scheduler.
    pub fn new(settings: &Settings, address: Address, out: &mut Outbox) -> Self {
        let &Settings { role, workers, servers, wished_rank: rank, connect_timeout: timeout, .. } = settings;
        let expectation =
            Some(Expectation { workers, servers, rank, timeout, features: Features::of(settings) });
        let follower = Follower::new(settings, address.clone()).map(Box::new);
        if follower.is_none() {
            let applicant = Applicant { role, address: address.clone(), expectation };
            out.send(NodeId::SCHEDULER, Control::Register(Ok(applicant)));
        }
        Self {
            settings: settings.clone(),
            address,
            phase: Phase::Joining,
            membership: None,
            table: BTreeMap::new(),
            topology: Arc::default(),
            unlinked: BTreeSet::new(),
            peers: BTreeMap::new(),
            open_stores: OpenStores::new(workers),
            barriers: BTreeMap::new(),
            barriers_passed: 0,
            table_deadline: None,
            next_heartbeat: Duration::ZERO,
            suspicion: None,
            failure: None,
            follower,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn membership(&self) -> Option<Membership> {
        self.membership
    }

    /// Where every node of the job listens.
    pub fn table(&self) -> &BTreeMap<NodeId, Address> {
        &self.table
    }

    /// The latest view of a job that survives losses.
    pub fn view(&self) -> Option<&Arc<View>> {
        self.follower.as_ref()?.view()
    }

    /// Whether this worker has joined a running job, and has yet to begin a step.
    #[inline]
    pub fn is_late(&self) -> bool {
        self.follower.as_ref().is_some_and(|follower| follower.is_late())
    }

    /// Fails for a late worker, for which no round waits.
    #[inline]
    pub fn check_admitted(&self) -> Result<()> {
        ensure!(
            !self.is_late(),
            "this worker has joined a running job, so it must begin a step (KVScopeNextStep, or next_step in Python) before it pushes; every worker must call that at the top of each step"
        );
        Ok(())
    }

    /// Which nodes share a host.
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// What every node of the job takes part in.
    pub fn features(&self) -> Features {
        self.membership.map(|membership| membership.features).unwrap_or_default()
    }

    /// How many nodes of this node's role are on its host.
    pub fn count_on_own_host(&self) -> usize {
        let is_sibling = |(node, address): &(&NodeId, &Address)| {
            node.role() == self.settings.role && address.host == self.address.host
        };
        self.table.iter().filter(is_sibling).count()
    }

    /// Whether every node has joined.
    pub fn has_joined(&self) -> bool {
        self.phase != Phase::Joining
    }

    /// Whether `node` is a kvscope node, once a link to it has told us.
    pub fn is_extended(&self, node: NodeId) -> Option<bool> {
        self.peers.get(&node).map(|peer| peer.extended)
    }

    /// Fails if a peer runs an earlier kvscope, which would take a store or a key for the only one.
    pub fn require_stores(&self, purpose: &str) -> Result<()> {
        let older = self.peers.iter().find(|(_, peer)| peer.extended && !peer.has_stores);
        older.map_or(Ok(()), |(node, _)| {
            bail!("{node} runs an earlier kvscope, which cannot {purpose}; upgrade it")
        })
    }

    /// Whether any link runs through shared memory.
    pub fn shares_memory(&self) -> bool {
        self.peers.values().any(|peer| peer.is_nearby)
    }

    /// Whether every worker's does.
    pub fn shares_memory_with_all_workers(&self) -> bool {
        let nearby = self.peers.iter().filter(|(node, peer)| node.role() == Role::Worker && peer.is_nearby);
        nearby.count() == self.settings.workers as usize
    }

    /// Whether every node of the job is a kvscope node.
    pub fn is_native(&self) -> bool {
        self.membership.is_some_and(|membership| membership.native)
    }

    /// This node's rank, which is 0 until it has joined.
    pub fn rank(&self) -> u32 {
        self.membership.map_or(0, |membership| membership.id.rank())
    }

    /// The node whose loss ended the job.
    pub fn lost_node(&self) -> Option<NodeId> {
        self.failure.as_ref()?.lost
    }

    /// The workers that will never use this store again.
    pub fn leavers(&self, store: StoreId) -> impl Iterator<Item = NodeId> {
        self.open_stores.leavers(store)
    }

    pub fn outcome(&self) -> Option<Result<()>> {
        let failure = self.failure.as_ref().map(|failure| Err(failure.error.clone()));
        failure.or((self.phase == Phase::Finished).then_some(Ok(())))
    }

    /// Fails once this node's part in the job is over.
    #[inline]
    pub fn check_running(&self) -> Result<()> {
        let left = || Err(error!("the store has left its job").with_kind(ErrorKind::JobFailed));
        self.outcome().map_or(Ok(()), |outcome| outcome.and_then(|()| left()))
    }

    /// Every server of the job.
    pub fn servers(&self) -> Vec<NodeId> {
        (0..self.settings.servers).map(NodeId::server).collect()
    }

    /// The node on the far end of a link, if it belongs to the job and talks to nodes like this one.
    pub fn identify(&self, peer: Peer) -> Result<NodeId> {
        let Settings { workers, servers, role, .. } = self.settings;
        let talks = |node: NodeId| node.role() != role || self.is_partner(node);
        let has_lane =
            |node: NodeId| self.follower.is_some() && (node.lane() != 0 || node.is_among(0, servers));
        let node = peer.node.filter(|&node| node.is_among(workers, servers) && talks(node) || has_lane(node));
        node.ok_or_else(|| error!("the sender is not a member of this job"))
    }

    /// Whether this is a server that exchanges the sums of hosts with `node`.
    fn is_partner(&self, node: NodeId) -> bool {
        [self.settings.role, node.role()] == [Role::Server; 2]
            && self.topology.are_linked(self.rank(), node.rank())
    }

    pub fn linked(&mut self, peer: Peer, out: &mut Outbox) {
        if let Some(follower) = self.follower.as_mut().filter(|_| peer.node == Some(NodeId::SCHEDULER)) {
            follower.greet(out);
        }
        // Another server may have had its table first.
        let is_early = |node: &NodeId| self.membership.is_none() && node.role() == Role::Server;
        let Some(node) = self.identify(peer).ok().or(peer.node.filter(is_early)) else { return };
        self.peers.insert(node, peer);
        self.weigh(node, out);
        if self.unlinked.remove(&node) && self.unlinked.is_empty() {
            out.send(NodeId::SCHEDULER, EVERYONE);
        }
    }

    /// Where shares are uneven, gives the link to a server the weight of the shards that cross it.
    fn weigh(&self, node: NodeId, out: &mut Outbox) {
        let weight = self
            .membership
            .filter(|_| self.follower.is_none())
            .map_or(0.0, |membership| self.topology.link_weight(membership.id, node));
        if weight > 0.0 && self.peers.get(&node).is_some_and(|peer| !peer.is_nearby) {
            out.push(Action::Weigh(node, weight));
        }
    }

    /// Handles a message about membership.
    pub fn receive(&mut self, from: NodeId, control: Control, out: &mut Outbox) -> Result<()> {
        match control {
            Control::Recovery(recovery) => self.follow(from, *recovery, out)?,
            _ if self.follower.is_some() && from != NodeId::SCHEDULER => {}
            Control::Abort(failure) => self.fail(failure, out),
            Control::Open(store) => self.open_stores.open(from, store)?,
            Control::Leave(store) => {
                self.open_stores.leave(from, store);
                // Only in a native job can a worker come back with another store.
                if !self.is_native() && self.open_stores.are_all_idle() {
                    self.finish(out);
                }
            }
            _ if from != NodeId::SCHEDULER => {}
            Control::Table { nodes, native, features, job } if self.membership.is_none() => {
                self.take_table(nodes.into_iter().collect(), native, features, job, out)?;
            }
            Control::Release { store, outcome } if self.membership.is_some() => self.release(store, outcome),
            Control::End => self.quit(),
            _ => {}
        }
        Ok(())
    }

    /// Any member may pass on a view, since only the scheduler makes them.
    fn follow(&mut self, from: NodeId, recovery: Recovery, out: &mut Outbox) -> Result<()> {
        let follower = self.follower.as_mut().ok_or_else(|| error!("this job does not survive losses"))?;
        let view = match recovery {
            Recovery::View(view) => view,
            other if from == NodeId::SCHEDULER => {
                return follower.hear(other, out).map(|()| self.review_barriers());
            }
            _ => bail!("it sent a message that only a scheduler sends"),
        };
        if !follower.is_news(&view)? {
            let own = follower.view().filter(|own| from.lane() != 0 && own.node(from).is_none());
            own.into_iter().for_each(|own| out.send(from, Recovery::View(own.clone())));
        } else if let Some(id) = follower.id().filter(|&id| view.node(id).is_none()) {
            match view.reason_for_removal(id) {
                Some(reason) => self.fail(Failure::new(reason, Some(id)), out),
                None => self.quit(),
            }
        } else {
            if follower.view().is_none_or(|before| view.has_moved_from(before)) {
                self.topology = Arc::new(view.topology());
            }
            follower.adopt(view.clone(), out);
            let features = Features::of_resilient_job();
            self.membership =
                follower.id().map(|id| Membership { id, native: true, features, job: view.job });
            let scheduler = Address::of_scheduler(&self.settings);
            let nodes = view.nodes.iter().map(|node| (node.id, node.address.clone()));
            self.table = nodes.chain([(NodeId::SCHEDULER, scheduler)]).collect();
            if self.phase == Phase::Joining {
                self.phase = Phase::Running;
            }
        }
        Ok(())
    }

    fn take_table(
        &mut self,
        nodes: BTreeMap<NodeId, Address>,
        native: bool,
        features: Features,
        job: u64,
        out: &mut Outbox,
    ) -> Result<()> {
        let Settings { workers, servers, role, .. } = self.settings;
        let count = |role| nodes.keys().filter(|node| node.role() == role).count();
        let (has_workers, has_servers) = (count(Role::Worker), count(Role::Server));
        ensure!(
            (has_workers, has_servers) == (workers as usize, servers as usize)
                && nodes.keys().all(|node| node.is_among(workers, servers)),
            "it has {has_workers} workers and {has_servers} servers, but DMLC_NUM_WORKER is {workers} and \
             DMLC_NUM_SERVER is {servers} here"
        );
        let Some((&id, _)) =
            nodes.iter().find(|(node, address)| node.role() == role && **address == self.address)
        else {
            bail!("its table of nodes has no {role} at {}", self.address);
        };
        self.membership = Some(Membership { id, native, features, job });
        if let Some(wish) = self.settings.wished_rank.filter(|&wish| wish != id.rank()) {
            log::warn!(
                "this is {id}, although {} is {wish}; a stock scheduler takes no requests for ranks",
                role.rank_variable()
            );
        }
        self.table.clone_from(&nodes);
        self.topology = Arc::new(Topology::new(&nodes, features));
        if role == Role::Server
            && self.topology.has_host_sums()
            && self.topology.workers_beside(id.rank()) > 1
        {
            log::info!(
                "this host's servers sum the pushes of its {} workers",
                self.topology.workers_beside(id.rank())
            );
        }
        self.peers.keys().for_each(|&node| self.weigh(node, out));
        out.push(Action::Become(id));
        for (node, address) in nodes {
            let is_partner = self.is_partner(node);
            if is_partner && !self.peers.contains_key(&node) {
                self.unlinked.insert(node);
            }
            let dials = (role, node.role()) == (Role::Worker, Role::Server) || (is_partner && id < node);
            if dials || (role, node.role()) == (Role::Server, Role::Worker) {
                out.push(Action::Locate(node, address));
            }
            if dials {
                out.push(Action::Dial(node));
            }
        }
        if self.unlinked.is_empty() {
            out.send(NodeId::SCHEDULER, EVERYONE);
        }
        Ok(())
    }

    fn release(&mut self, store: StoreId, outcome: Result<()>) {
        self.barriers_passed += 1;
        match self.phase {
            Phase::Joining => self.phase = Phase::Running,
            Phase::Running => {
                self.barriers.entry(store).and_modify(|(_, ended)| *ended = Some(outcome));
            }
            Phase::Finishing | Phase::Finished => self.phase = Phase::Finished,
        }
    }

    /// Enters a store's barrier of the workers. [`take_release`](Self::take_release) tells when it is over.
    pub fn enter_barrier(&mut self, store: StoreId, kind: BarrierKind, out: &mut Outbox) {
        if let Some(follower) = &mut self.follower {
            self.barriers.insert(store, (kind, None));
            follower.enter_barrier(store, out);
            return self.review_barriers();
        }
        let is_alone = self.settings.workers == 1;
        self.barriers.insert(store, (kind, is_alone.then_some(Ok(()))));
        if !is_alone {
            out.send(NodeId::SCHEDULER, Control::Barrier { store, group: Group::WORKERS, kind: Some(kind) });
        }
    }

    /// Ends the barriers that the follower has been released from.
    fn review_barriers(&mut self) {
        let Some(follower) = &self.follower else { return };
        for (_, (_, ended)) in self
            .barriers
            .iter_mut()
            .filter(|(store, (_, ended))| ended.is_none() && !follower.is_in_barrier(**store))
        {
            *ended = Some(Ok(()));
            self.barriers_passed += 1;
        }
    }

    /// The store and the call in whose barrier this worker waits, if any.
    pub fn open_barrier(&self) -> Option<(StoreId, BarrierKind)> {
        self.barriers.iter().find(|(_, (_, ended))| ended.is_none()).map(|(&store, &(kind, _))| (store, kind))
    }

    pub fn barriers_passed(&self) -> u64 {
        self.barriers_passed
    }

    /// How the store's barrier ended, once it has.
    pub fn take_release(&mut self, store: StoreId) -> Option<Result<()>> {
        self.barriers.get(&store)?.1.as_ref()?;
        self.barriers.remove(&store)?.1
    }

    pub fn open_store(&mut self, store: StoreId, is_async: bool, out: &mut Outbox) {
        match &mut self.follower {
            Some(follower) => follower.open_store(store, is_async, out),
            None if store > 0 => self.announce(Control::Open(store), out),
            None => {}
        }
    }

    pub fn leave_store(&mut self, store: StoreId, out: &mut Outbox) {
        match &mut self.follower {
            Some(follower) => follower.leave_store(store, out),
            None => self.announce(Control::Leave(store), out),
        }
    }

    /// Tells the kvscope nodes that this worker has opened a store, or left one.
    fn announce(&self, control: Control, out: &mut Outbox) {
        self.peers
            .iter()
            .filter(|(_, peer)| peer.extended)
            .for_each(|(&node, _)| out.send(node, control.clone()));
    }

    /// Enters the job's last barrier.
    pub fn finish(&mut self, out: &mut Outbox) {
        if self.phase == Phase::Running {
            out.send(NodeId::SCHEDULER, EVERYONE);
            self.phase = Phase::Finishing;
        }
    }

    /// Ends this node's part without waiting for anyone.
    pub fn quit(&mut self) {
        self.phase = Phase::Finished;
    }

    /// Ends the whole job, and tells the other nodes why.
    pub fn abort(&mut self, reason: &Error, out: &mut Outbox) {
        let lost = self.membership.map(|membership| membership.id);
        let who = lost.map_or_else(|| format!("a {}", self.settings.role), |id| id.to_string());
        self.fail(Failure::new(error!("{who} gave up: {reason}"), lost), out);
    }

    pub fn lost(&mut self, peer: Peer, cause: &Error, out: &mut Outbox) {
        let Ok(node) = self.identify(peer) else { return };
        if let Some(follower) = self.follower.as_mut().filter(|_| node != NodeId::SCHEDULER) {
            self.peers.retain(|&other, _| other != node || node.lane() == 0);
            return follower.lose(node, cause, out);
        }
        match self.phase {
            // A stock scheduler closes without flushing its last release.
            Phase::Finishing if node == NodeId::SCHEDULER => self.phase = Phase::Finished,
            Phase::Finishing | Phase::Finished => {}
            _ if self.open_stores.let_go(node) => {
                if self.open_stores.are_all_gone() {
                    self.finish(out);
                }
            }
            Phase::Joining if self.membership.is_none() && node == NodeId::SCHEDULER => {
                self.fail(
                    Failure::new(error!("cannot join through the scheduler: {cause}"), Some(node)),
                    out,
                );
            }
            _ if self.membership.is_none() => {}
            _ if node != NodeId::SCHEDULER && self.is_extended(NodeId::SCHEDULER) == Some(true) => {
                self.suspicion.get_or_insert((Failure::loss(node, cause), None));
            }
            _ => self.fail(Failure::loss(node, cause), out),
        }
    }

    /// Passes the cause on before this node's links close, so that nobody blames this node.
    fn fail(&mut self, failure: Failure, out: &mut Outbox) {
        if self.outcome().is_some() {
            return;
        }
        if self.follower.is_some() {
            // Whether the job goes on without this node is for the scheduler to say.
            out.send(NodeId::SCHEDULER, Control::Abort(failure.clone()));
            return self.failure = Some(failure);
        }
        for (&node, peer) in &self.peers {
            // A lost kvscope node is told too, because it may be cut off only from the node that reported it.
            // A stock scheduler would abort even for a node that its job has no place for.
            if peer.extended || (Some(node) != failure.lost && self.membership.is_some()) {
                out.send(node, Control::Abort(failure.clone()));
            }
        }
        self.end_stock_siblings(&failure, out);
        self.failure = Some(failure);
    }

    /// Without our scheduler, stock nodes of this node's own role may hear from nobody else. Any of
    /// ours among them drop the link.
    fn end_stock_siblings(&self, failure: &Failure, out: &mut Outbox) {
        let Some(Membership { id, native: false, .. }) = self.membership else { return };
        let is_stock = |(node, peer): (&NodeId, &Peer)| !peer.extended || *node == NodeId::SCHEDULER;
        let has_scheduler =
            self.is_extended(NodeId::SCHEDULER) == Some(true) && failure.lost != Some(NodeId::SCHEDULER);
        if has_scheduler || !self.peers.iter().all(is_stock) {
            return;
        }
        for (&node, address) in self.table.iter().filter(|(node, _)| node.role() == id.role() && **node != id)
        {
            out.push(Action::Locate(node, address.clone()));
            out.send(node, Control::Abort(failure.clone()));
        }
    }

    /// Does what is due by `now`, and returns when more will be.
    pub fn advance(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        let overdue =
            self.suspicion.take_if(|(_, deadline)| now >= *deadline.get_or_insert(now + VERDICT_TIME));
        if let Some((failure, _)) = overdue {
            self.fail(failure, out);
        }
        let verdict_due = self.suspicion.as_ref().and_then(|&(_, deadline)| deadline);
        [self.send_heartbeat(now, out), self.await_table(now, out), verdict_due].into_iter().flatten().min()
    }

    /// Our scheduler says who is missing just before this gives up.
    fn await_table(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        self.is_extended(NodeId::SCHEDULER)
            .filter(|_| self.membership.is_none() && self.failure.is_none())?;
        let timeout = self.settings.connect_timeout?;
        let deadline = *self.table_deadline.get_or_insert(now + timeout + 2 * VERDICT_TIME);
        if now >= deadline {
            let error = match self.follower {
                Some(_) => error!(
                    "the job has had no free rank for this node within {timeout:?} (KVSCOPE_CONNECT_TIMEOUT)"
                ),
                None => error!(
                    "the job did not fill within {timeout:?} (KVSCOPE_CONNECT_TIMEOUT), and its scheduler does not say who is missing"
                ),
            };
            self.fail(Failure::new(error, None), out);
        }
        Some(deadline)
    }

    /// Sends the heartbeats that a stock scheduler may expect. Returns when the next is due.
    fn send_heartbeat(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        let interval = self.settings.heartbeat_interval?;
        let id = self.membership?.id;
        if now >= self.next_heartbeat {
            out.send(NodeId::SCHEDULER, Control::StockHeartbeat(Some((id, self.address.clone()))));
            self.next_heartbeat = now + interval;
        }
        Some(self.next_heartbeat)
    }
}

/// The barrier with which a job begins and ends.
const EVERYONE: Control = Control::Barrier { store: 0, group: Group::ALL, kind: None };
