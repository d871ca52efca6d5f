//! Back-pressure: a peer that sends more than this node can take is left unread for a while.

use std::time::Duration;

use super::table::RoutingTable;
use crate::net::{Links, Stream};
use crate::protocol::{LinkId, Machine};

/// A member, or a stranger, that is owed this many bytes is not read from until it has taken some.
const MAX_OWED_TO_MEMBER: usize = 256 << 20;
const MAX_OWED_TO_STRANGER: usize = 1 << 20;
/// A congested link still gets a turn this often. What its queued requests wait for may lie behind them.
const TRICKLE_PERIOD: Duration = Duration::from_millis(250);

#[derive(PartialEq)]
enum Pressure {
    /// The peer does not take its replies.
    Unread,
    /// The machine has too many of the peer's requests queued.
    Congested,
}

#[derive(Default)]
pub struct FlowControl {
    paused: Vec<LinkId>,
    next_trickle: Duration,
}

fn pressure<S: Stream>(
    link: LinkId,
    table: &RoutingTable,
    links: &Links<S>,
    machine: &impl Machine,
) -> Option<Pressure> {
    let node = table.peers.get(&link).and_then(|peer| peer.node);
    // Two servers that each waited for the other to read would wait for ever. A relay bounds what it sends.
    if node.is_some_and(|node| table.id.is_some_and(|id| id.role() == node.role())) {
        return None;
    }
    let reply_link = node.and_then(|node| table.outgoing.get(&node)).copied().unwrap_or(link);
    if links.backlog(reply_link) > node.map_or(MAX_OWED_TO_STRANGER, |_| MAX_OWED_TO_MEMBER) {
        return Some(Pressure::Unread);
    }
    node.filter(|&node| machine.is_congested(node)).map(|_| Pressure::Congested)
}

impl FlowControl {
    /// Leaves in `readable` the links to read now, among them those that were paused and need not be.
    pub fn select<S: Stream>(
        &mut self,
        now: Duration,
        readable: &mut Vec<LinkId>,
        table: &RoutingTable,
        links: &mut Links<S>,
        machine: &impl Machine,
    ) {
        let is_trickle_due = now >= self.next_trickle;
        if is_trickle_due {
            self.next_trickle = now + TRICKLE_PERIOD;
        }
        readable.append(&mut self.paused);
        readable.retain(|&link| match pressure(link, table, links, machine) {
            Some(Pressure::Congested) if is_trickle_due => true,
            Some(pressure) => {
                links.pause(link, pressure == Pressure::Unread);
                self.paused.push(link);
                false
            }
            None => true,
        });
    }

    /// When a paused link can next be read, if only time stands in its way.
    pub fn deadline<S: Stream>(
        &self,
        table: &RoutingTable,
        links: &Links<S>,
        machine: &impl Machine,
    ) -> Option<Duration> {
        let deadline = |&link: &LinkId| match pressure(link, table, links, machine) {
            Some(Pressure::Unread) => None,
            Some(Pressure::Congested) => Some(self.next_trickle),
            None => Some(Duration::ZERO),
        };
        self.paused.iter().filter_map(deadline).min()
    }
}
