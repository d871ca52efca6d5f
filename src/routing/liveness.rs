//! Finds the links that have gone silent: frozen peers, cut cables, and strangers who say nothing.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::table::RoutingTable;
use crate::base::settings::Settings;
use crate::base::{Error, ErrorKind, error};
use crate::net::{Activity, Links, Stream};
use crate::protocol::{Control, LinkId, Outbox};

const LONGEST_PERIOD: Duration = Duration::from_secs(1);
/// How long a stranger may take over its handshake, unless a member gets even less for a heartbeat.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// How long an observer may stay silent.
const OBSERVER_TIME: Duration = Duration::from_secs(300);

/// How often a node sends heartbeats, and looks for its peers'.
pub fn heartbeat_period(settings: &Settings) -> Duration {
    settings.heartbeat_timeout.map_or(LONGEST_PERIOD, |timeout| LONGEST_PERIOD.min(timeout / 4))
}

pub struct LivenessMonitor {
    timeout: Option<Duration>,
    period: Duration,
    /// A node that has registered is as silent as an observer until the job is full.
    anonymous_time: Option<Duration>,
    last_check: Duration,
    /// Each link's count of activity at the last check, and how long that has stood still.
    seen: FxHashMap<LinkId, (u64, Duration)>,
}

impl LivenessMonitor {
    pub fn new(settings: &Settings) -> Self {
        let anonymous_time = settings.connect_timeout.map(|timeout| OBSERVER_TIME + timeout);
        Self {
            timeout: settings.heartbeat_timeout,
            period: heartbeat_period(settings),
            anonymous_time,
            last_check: Duration::ZERO,
            seen: FxHashMap::default(),
        }
    }

    pub fn next_check(&self) -> Duration {
        self.last_check + self.period
    }

    pub fn send_heartbeats(&self, table: &RoutingTable, out: &mut Outbox) {
        let listeners = table.outgoing.keys().filter(|&&node| table.id.is_some() && table.is_extended(node));
        listeners.for_each(|&node| out.send(node, Control::Heartbeat));
    }

    /// If a check is due, sends the heartbeats and returns the links that should be closed.
    pub fn check<S: Stream>(
        &mut self,
        now: Duration,
        table: &RoutingTable,
        links: &Links<S>,
        out: &mut Outbox,
    ) -> Vec<(LinkId, Error)> {
        if now < self.next_check() {
            return Vec::new();
        }
        // Time in which this node itself stood still says nothing about its peers.
        let elapsed = (now - std::mem::replace(&mut self.last_check, now)).min(2 * self.period);
        self.send_heartbeats(table, out);
        let before = std::mem::take(&mut self.seen);
        let mut silent_links = Vec::new();
        for Activity { link, count: activity, is_open } in links.activity() {
            let unchanged = before.get(&link).filter(|&&(seen, _)| seen == activity || !is_open);
            let silence = unchanged.map_or(Duration::ZERO, |&(_, silence)| silence + elapsed);
            self.seen.insert(link, (activity, silence));
            let limit = match table.peers.get(&link) {
                None => Some(self.timeout.map_or(HANDSHAKE_TIME, |timeout| timeout.min(HANDSHAKE_TIME))),
                Some(peer) if peer.node.is_none() => self.anonymous_time,
                // A stock node sends no heartbeats, and ours begin only with the job.
                Some(peer) => self.timeout.filter(|_| table.id.is_some() && (peer.extended || !is_open)),
            };
            if let Some(limit) = limit.filter(|&limit| silence >= limit) {
                let cause = error!(
                    "it has been silent for {limit:?} (KVSCOPE_HEARTBEAT_TIMEOUT), so it is frozen or cut off"
                );
                // Unlike a closed connection, silence may end.
                silent_links.push((link, cause.with_kind(ErrorKind::TryAgain)));
            }
        }
        silent_links
    }
}
