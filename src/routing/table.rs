//! Who is on each link, and which link leads to each node.
//!
//! A link between kvscope nodes carries both directions. A stock node reads only from links that
//! we dial, so it is dialled when there is first something to send.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::settings::{MAX_GROUP_SIZE, Role, Settings};
use crate::base::{Result, ensure};
use crate::protocol::{Address, LinkId, NodeId, Peer};
use crate::wire::Hello;

#[derive(Default)]
pub struct RoutingTable {
    /// This node's own, once it has one.
    pub id: Option<NodeId>,
    workers: u32,
    servers: u32,
    /// Whether the job survives losses, so that its members meet on lanes.
    pub(super) has_lanes: bool,
    /// The nodes that have been read from. No second link may claim to be one, even after the first ends.
    claimed: FxHashSet<NodeId>,
    /// Links that we dialled, and accepted ones that have shaken hands.
    pub(super) peers: FxHashMap<LinkId, Peer>,
    /// The link that each node is written to.
    pub outgoing: FxHashMap<NodeId, LinkId>,
    pub(super) addresses: FxHashMap<NodeId, Address>,
}

impl RoutingTable {
    pub(super) fn new(settings: &Settings) -> Self {
        let id = (settings.role == Role::Scheduler).then_some(NodeId::SCHEDULER);
        let has_lanes = settings.resilience.is_some();
        Self { id, workers: settings.workers, servers: settings.servers, has_lanes, ..Self::default() }
    }

    /// Whether a link leads to `node`, and that is a kvscope node.
    pub fn is_extended(&self, node: NodeId) -> bool {
        self.outgoing.get(&node).is_some_and(|link| self.peers[link].extended)
    }

    /// Whether some node that this one talks to has yet to be heard from.
    pub fn awaits_peers(&self) -> bool {
        self.id.is_none_or(|id| {
            let expected = match id.role() {
                Role::Scheduler => self.workers + self.servers,
                Role::Server => self.workers + 1,
                Role::Worker => self.servers + 1,
            };
            self.claimed.iter().filter(|node| node.role() != id.role()).count() < expected as usize
        })
    }

    /// The node that a dialler says it is, if the job can have that one.
    fn claim(&self, hello: Hello) -> Option<NodeId> {
        let node = hello.identity.and_then(NodeId::from_number)?;
        if !self.has_lanes {
            return node.is_among(self.workers, self.servers).then_some(node);
        }
        let [incarnation, lane] = hello.lane.filter(|&[_, lane]| lane != 0 && node != NodeId::SCHEDULER)?;
        node.is_among(self.workers, MAX_GROUP_SIZE).then(|| node.with_incarnation(incarnation).on_lane(lane))
    }

    /// Notes who has shaken hands on a link.
    pub(super) fn greet(&mut self, link: LinkId, hello: Hello, is_nearby: bool) -> Result<Peer> {
        let dialled = self.peers.get(&link).copied();
        let node = dialled.map_or_else(|| self.claim(hello), |peer| peer.node);
        let peer = Peer { link, node, extended: hello.extended, has_stores: hello.has_stores, is_nearby };
        // Of nodes of one role only kvscope's servers talk, and no id can be claimed before the scheduler has given it out.
        let is_false = self.id.zip(node).is_some_and(|(id, node)| {
            let may_talk =
                id.role() != node.role() || (id.role() == Role::Server && hello.extended && id != node);
            !may_talk || (id == NodeId::SCHEDULER && !self.addresses.contains_key(&node))
        });
        ensure!(!is_false || dialled.is_some(), "it claims an id that is not free for it");
        if let Some(node) = node.filter(|_| dialled.is_none() || hello.extended) {
            ensure!(self.claimed.insert(node) || dialled.is_some(), "{node} has already connected");
            if hello.extended {
                self.outgoing.entry(node).or_insert(link);
            }
        }
        self.peers.insert(link, peer);
        Ok(peer)
    }

    /// Gives the extended peer on a link its id.
    pub(super) fn admit(&mut self, link: LinkId, node: NodeId) {
        if let Some(peer) = self.peers.get_mut(&link) {
            peer.node = Some(node);
            self.outgoing.insert(node, link);
        }
        self.claimed.insert(node);
    }

    /// Forgets a link, and returns who was on it.
    pub(super) fn remove(&mut self, link: LinkId) -> Option<Peer> {
        let peer = self.peers.remove(&link)?;
        if let Some(node) = peer.node.filter(|node| self.outgoing.get(node) == Some(&link)) {
            self.outgoing.remove(&node);
            // In a job that survives losses a node may connect again, and the view says whether it is heard.
            if self.has_lanes {
                self.claimed.remove(&node);
            }
        }
        Some(peer)
    }
}
