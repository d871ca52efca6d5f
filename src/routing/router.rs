//! One turn of a node: read the links, let the machine act, and write what it has asked for.

use std::time::Duration;

use super::dialer::{DialPlan, DialStep, SchedulerDialer};
use super::flow::FlowControl;
use super::inbound::{Inbound, Peers, Query, count};
use super::liveness::LivenessMonitor;
use super::resends::Resends;
use super::table::RoutingTable;
use super::unanswered::Unanswered;
use crate::base::settings::{Role, Settings};
use crate::base::{Error, ErrorKind, KEPT_CAPACITY, error};
use crate::net::{Ending, LinkOptions, Links, Network, Stream};
use crate::protocol::{Action, Address, LinkId, Machine, Message, NodeId, Outbox, Peer, Traffic};
use crate::wire::SocketType;

/// How long a node that is done waits for its last messages to be taken.
const CLOSING_TIME: Duration = Duration::from_secs(2);
/// How often a refusal over the token or TLS is logged. A stock node tries again ten times a second.
const COMPLAINT_PERIOD: Duration = Duration::from_secs(5);

/// A node's links, and the actions that wait to be carried out on them.
pub struct Router<N: Network> {
    pub network: N,
    pub links: Links<N::Stream>,
    /// What the machine has asked for since the last [`apply`](Self::apply).
    pub out: Outbox,
    peers: Peers,
    dial_plan: DialPlan,
    dialer: Option<SchedulerDialer>,
    liveness: LivenessMonitor,
    /// A worker has none. It always reads, or both ends of a link could wait for ever.
    flow: Option<FlowControl>,
    /// The servers whose requests wait for more of their values.
    piecewise_nodes: Vec<NodeId>,
    spare: Vec<Action>,
    readable: Vec<LinkId>,
    last_complaint: Option<Duration>,
    deadline: Option<Duration>,
    /// When the links began to close.
    closing_since: Option<Duration>,
}

impl<N: Network> Router<N> {
    pub fn new(settings: &Settings, network: N, options: LinkOptions) -> Self {
        let mut table = RoutingTable::new(settings);
        let dial_plan = DialPlan::new(settings);
        let dialer = (settings.role != Role::Scheduler).then(|| dial_plan.first());
        table.addresses.extend(dialer.as_ref().map(|_| (NodeId::SCHEDULER, dial_plan.address.clone())));
        Self {
            network,
            links: Links::new(options),
            out: Outbox::default(),
            peers: Peers { table, resends: settings.acknowledge.then(Resends::default), ..Peers::default() },
            dial_plan,
            dialer,
            liveness: LivenessMonitor::new(settings),
            flow: (settings.role != Role::Worker).then(FlowControl::default),
            piecewise_nodes: Vec::new(),
            spare: Vec::new(),
            readable: Vec::new(),
            last_complaint: None,
            deadline: Some(Duration::ZERO),
            closing_since: None,
        }
    }

    pub fn table(&self) -> &RoutingTable {
        &self.peers.table
    }

    pub fn traffic(&self) -> Traffic {
        self.peers.traffic
    }

    /// When the next turn is due, even if no link becomes ready.
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline.into_iter().chain(self.dialer.as_ref().and_then(SchedulerDialer::deadline)).min()
    }

    /// Reads the links that are ready. Follow it with [`advance`](Self::advance).
    pub fn read(&mut self, machine: &mut impl Machine) {
        let mut readable = std::mem::take(&mut self.readable);
        self.links.take_readable(&mut readable);
        if let Some(flow) = &mut self.flow {
            flow.select(self.network.now(), &mut readable, &self.peers.table, &mut self.links, machine);
        }
        for link in readable.drain(..) {
            let mut inbound = Inbound {
                link,
                peer: self.peers.table.peers.get(&link).copied(),
                peers: &mut self.peers,
                machine,
                out: &mut self.out,
                clock: &|| self.network.now(),
                greeted: false,
                caused_bytes: 0,
                caused_replies: 0,
            };
            let outcome = self.links.read(link, &mut inbound);
            if let Some(node) = inbound.peer.and_then(|peer| peer.node).filter(|_| inbound.greeted) {
                self.send_waiting(node, link, machine);
            }
            if let Err(ending) = outcome {
                self.end(link, ending, machine);
            }
            self.apply(machine);
        }
        self.readable = readable;
    }

    /// Sends what has waited for a link to shake hands.
    fn send_waiting(&mut self, node: NodeId, link: LinkId, machine: &mut impl Machine) {
        if node == NodeId::SCHEDULER && self.peers.table.outgoing.get(&node) == Some(&link) {
            let held = self.dialer.take().into_iter().flat_map(|dialer| dialer.held);
            held.for_each(|message| self.out.send(node, message));
        }
        for message in self.peers.unanswered.get_mut(&node).map(Unanswered::take).unwrap_or_default() {
            self.send(node, message, machine);
        }
    }

    /// The pings and inquiries that have been read.
    pub fn take_queries(&mut self) -> Vec<Query> {
        std::mem::take(&mut self.peers.queries)
    }

    /// Lets the machine do what it can by `now`, and writes. Once it has an outcome, [`close`](Self::close).
    pub fn advance(&mut self, now: Duration, machine: &mut impl Machine) {
        match self.dialer.as_mut().and_then(|dialer| dialer.next_step(now)) {
            Some(DialStep::Dial) => drop(self.link_to(NodeId::SCHEDULER, machine)),
            Some(DialStep::CheckConnection) => self.end_unanswered_dial(machine),
            Some(DialStep::GiveUp) => {
                self.lose(unlinked(NodeId::SCHEDULER), &error!("no handshake"), machine)
            }
            None => {}
        }
        if now >= self.liveness.next_check() {
            self.links.check_stalls();
        }
        for (link, cause) in self.liveness.check(now, &self.peers.table, &self.links, &mut self.out) {
            self.links.close(link);
            self.end(link, Ending { cause, is_refusal: false }, machine);
        }
        let machines_deadline = machine.advance(now, &mut self.out);
        self.resume_pieces();
        self.flush(machine);
        let deadlines = [
            machines_deadline,
            machine.can_advance().then_some(now),
            self.flow.as_ref().and_then(|flow| flow.deadline(&self.peers.table, &self.links, machine)),
            Some(self.liveness.next_check()),
        ];
        self.deadline = deadlines.into_iter().flatten().min().filter(|_| self.closing_since.is_none());
    }

    fn end_unanswered_dial(&mut self, machine: &mut impl Machine) {
        if let Some(&link) = self.peers.table.outgoing.get(&NodeId::SCHEDULER)
            && self.links.stream(link).is_some_and(Stream::is_connecting)
        {
            self.links.close(link);
            self.end(link, Ending { cause: error!("its host does not answer"), is_refusal: false }, machine);
        }
    }

    /// Sends what GPUs have copied since the last turn.
    fn resume_pieces(&mut self) {
        let Peers { endpoints, table, .. } = &mut self.peers;
        self.piecewise_nodes.retain(|node| {
            let Some((endpoint, &link)) = endpoints.get_mut(node).zip(table.outgoing.get(node)) else {
                return false;
            };
            endpoint.piecewise.resume(|message| _ = self.links.send(link, message));
            !endpoint.piecewise.is_empty()
        });
    }

    /// Sends heartbeats, for a node that cannot take a turn now. It passes no judgement on its peers.
    pub fn keep_alive(&mut self, machine: &mut impl Machine) {
        self.liveness.send_heartbeats(&self.peers.table, &mut self.out);
        self.links.check_stalls();
        self.links.assume_writable();
        self.flush(machine);
    }

    /// Carries out the machine's actions, sends the batches that it has begun, and writes.
    pub fn flush(&mut self, machine: &mut impl Machine) {
        self.out.seal_all();
        self.apply(machine);
        self.links.flush();
    }

    /// One step of closing every link. Returns whether that is over, and the machine has been told.
    pub fn close(&mut self, machine: &mut impl Machine) -> bool {
        let now = self.network.now();
        if !self.links.wind_down(now >= *self.closing_since.get_or_insert(now) + CLOSING_TIME) {
            return false;
        }
        // Only now that no peer can reach them do the endpoints let go of the arrays.
        self.peers = Peers::default();
        self.dialer = None;
        self.flow = None;
        self.deadline = None;
        machine.disconnected(self.network.hazard());
        true
    }

    /// Carries out the machine's actions. Returns the most bytes that this left ready on one link, or lent.
    pub fn apply(&mut self, machine: &mut impl Machine) -> usize {
        let mut ready = 0;
        while !self.out.actions.is_empty() {
            let mut actions = std::mem::replace(&mut self.out.actions, std::mem::take(&mut self.spare));
            for action in actions.drain(..) {
                match action {
                    Action::Send(to, message) => ready = ready.max(self.send(to, message, machine)),
                    Action::Answer(link, message) => drop(self.links.send(link, message)),
                    Action::Admit(link, node) => {
                        self.links.trust(link);
                        self.peers.table.admit(link, node);
                    }
                    Action::Locate(node, address) => drop(self.peers.table.addresses.insert(node, address)),
                    Action::Dial(node) => drop(self.link_to(node, machine)),
                    Action::Weigh(node, weight) => {
                        if let Some(&link) = self.peers.table.outgoing.get(&node) {
                            self.links.weigh(link, weight);
                        }
                    }
                    Action::Become(id) => self.take_id(id),
                    Action::Connect { to, address, lane } => self.connect(to, &address, lane, machine),
                    Action::Disconnect(node) => self.disconnect(node),
                    Action::Log(_) | Action::Diverge(_) => {}
                }
            }
            if actions.capacity() <= KEPT_CAPACITY {
                self.spare = actions;
            }
        }
        ready
    }

    #[inline]
    fn send(&mut self, to: NodeId, message: Message, machine: &mut impl Machine) -> usize {
        if let Some(dialer) = self.dialer.as_mut().filter(|_| to == NodeId::SCHEDULER) {
            dialer.hold(message);
            return 0;
        }
        let message = match self.peers.unanswered.get_mut(&to) {
            Some(unanswered) => unanswered.keep(message),
            None => Some(message),
        };
        let Some(message) = message else { return 0 };
        let Some(link) = self.link_to(to, machine) else { return 0 };
        let Peers { endpoints, traffic, table, .. } = &mut self.peers;
        let is_worker = table.id.is_some_and(|id| id.role() == Role::Worker);
        let requests = if is_worker { &mut traffic.requests } else { &mut 0 };
        traffic.bytes_out += count(&message, requests);
        let mut ready = 0;
        let endpoint = endpoints.entry(to).or_default();
        let lent = endpoint.send(message, |message| ready = self.links.send(link, message));
        if !endpoint.piecewise.is_empty() && !self.piecewise_nodes.contains(&to) {
            self.piecewise_nodes.push(to);
        }
        ready.max(lent)
    }

    /// The link to write to a node on. There is none to a node that has been lost.
    #[inline]
    fn link_to(&mut self, node: NodeId, machine: &mut impl Machine) -> Option<LinkId> {
        self.peers.table.outgoing.get(&node).copied().or_else(|| self.dial(node, machine))
    }

    #[cold]
    fn dial(&mut self, node: NodeId, machine: &mut impl Machine) -> Option<LinkId> {
        let table = &self.peers.table;
        let address = table.addresses.get(&node)?.clone();
        // A restarted scheduler knows no ids.
        self.open_link(node, &address, table.id.filter(|_| !table.has_lanes), machine)
    }

    fn connect(&mut self, to: NodeId, address: &Address, lane: u32, machine: &mut impl Machine) {
        self.disconnect(to);
        let identity = self.peers.table.id.map(|id| id.on_lane(lane));
        if identity.is_some_and(|id| id.role() == Role::Worker) {
            self.peers.unanswered.entry(to).or_default().reconnect(to);
        }
        self.open_link(to, address, identity, machine);
    }

    /// Closes the link to a node, and only then lets go of the memory that it was lent.
    fn disconnect(&mut self, node: NodeId) {
        if let Some(&link) = self.peers.table.outgoing.get(&node) {
            self.links.close(link);
            self.peers.table.remove(link);
        }
        self.peers.endpoints.remove(&node);
    }

    fn open_link(
        &mut self,
        node: NodeId,
        address: &Address,
        identity: Option<NodeId>,
        machine: &mut impl Machine,
    ) -> Option<LinkId> {
        let dialled = self.links.add(SocketType::Dealer, identity, |link| self.network.dial(link, address));
        let link = dialled.inspect_err(|cause| self.lose(unlinked(node), cause, machine)).ok()?;
        self.peers.table.peers.insert(link, Peer { link, ..unlinked(node) });
        self.peers.table.outgoing.insert(node, link);
        Some(link)
    }

    /// A stock scheduler knows a sender only by the identity that its link opened with.
    fn take_id(&mut self, id: NodeId) {
        let table = &mut self.peers.table;
        table.id = Some(id);
        if let Some(&link) = table.outgoing.get(&NodeId::SCHEDULER).filter(|link| !table.peers[link].extended)
        {
            self.links.close(link);
            table.remove(link);
        }
    }

    /// Forgets a link that has been closed, and tells the machine if it knew of it.
    fn end(&mut self, link: LinkId, Ending { cause, is_refusal }: Ending, machine: &mut impl Machine) {
        let now = self.network.now();
        match self.peers.table.remove(link) {
            Some(peer) => {
                if peer.node == Some(NodeId::SCHEDULER) && self.dialer.is_none() {
                    self.dialer = self.dial_plan.again(now, self.peers.table.id.is_some());
                }
                self.dialer.take_if(|dialer| is_refusal && !dialer.is_member);
                self.lose(peer, &cause, machine);
            }
            None if is_refusal && self.last_complaint.is_none_or(|last| now > last + COMPLAINT_PERIOD) => {
                self.last_complaint = Some(now);
                log::warn!("refused a connection: {cause}");
            }
            None => log::debug!("dropped a connection from outside the job: {cause}"),
        }
    }

    fn lose(&mut self, peer: Peer, cause: &Error, machine: &mut impl Machine) {
        let mut cause = cause.clone();
        if cause.kind() == ErrorKind::Exhausted && peer.node.is_some() {
            // The peer is not to blame for what this node has run out of.
            machine.abort(&cause, &mut self.out);
        } else if let Some(dialer) = self.dialer.as_mut().filter(|_| peer.node == Some(NodeId::SCHEDULER)) {
            let Some(last) = dialer.fail(self.network.now(), &cause) else { return };
            self.dialer = None;
            cause = last;
        }
        machine.lost(peer, &cause, &mut self.out);
        if let Some(node) = peer.node {
            self.peers.table.addresses.remove(&node);
            self.peers.endpoints.remove(&node);
        }
    }
}

/// A node that no link leads to yet.
fn unlinked(node: NodeId) -> Peer {
    Peer { link: 0, node: Some(node), extended: false, has_stores: false, is_nearby: false }
}
