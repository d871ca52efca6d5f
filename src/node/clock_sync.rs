//! What a node does by the clock: round trips to the scheduler, and while recording, its gauges.

use std::time::Duration;

use crate::base::clock::monotonic_ns;
use crate::base::settings::Role;
use crate::net::{Connection, Reactor};
use crate::protocol::{Control, NodeId, Outbox};
use crate::routing::Router;
use crate::trace::{Event, Name, RoundTrip, recorder};

const RECORDING_PERIOD: Duration = Duration::from_millis(100);
const IDLE_PERIOD: Duration = Duration::from_secs(1);
/// The later round trips of a burst find both ends awake, and so are shorter.
const BURST: u32 = 4;

#[derive(Default)]
pub struct ClockSync {
    last_burst: Option<Duration>,
    was_recording: bool,
    pings_left: u32,
}

impl ClockSync {
    /// Pings if that is due, and returns when it next is.
    pub fn advance(&mut self, now: Duration, router: &mut Router<Reactor>) -> Option<Duration> {
        let id = router.table().id?;
        let recording = recorder::is_recording();
        let period = if recording { RECORDING_PERIOD } else { IDLE_PERIOD };
        let toggled = std::mem::replace(&mut self.was_recording, recording) != recording;
        if toggled || self.last_burst.is_none_or(|last| now >= last + period) {
            self.last_burst = Some(now);
            if router.table().is_extended(NodeId::SCHEDULER) {
                self.pings_left = BURST;
                self.ask(&mut router.out);
            }
            if recording {
                record_gauges(id, router);
            }
        }
        self.last_burst.map(|last| last + period)
    }

    fn ask(&mut self, out: &mut Outbox) {
        if let Some(left) = self.pings_left.checked_sub(1) {
            self.pings_left = left;
            out.send(NodeId::SCHEDULER, Control::Ping { sent: monotonic_ns() });
        }
    }

    /// Takes a ping, or the answer to one, that was read at `received`.
    pub fn receive(
        &mut self,
        from: NodeId,
        ping: Control,
        received: u64,
        out: &mut Outbox,
    ) -> Option<RoundTrip> {
        match ping {
            Control::Ping { sent } => {
                out.send(from, Control::Pong { sent, answered: received.midpoint(monotonic_ns()) })
            }
            Control::Pong { sent, answered } if from == NodeId::SCHEDULER && sent <= received => {
                self.ask(out);
                return Some(RoundTrip { sent, answered: answered.min(i64::MAX as u64 / 2), received });
            }
            _ => {}
        }
        None
    }
}

fn record_gauges(id: NodeId, router: &Router<Reactor>) {
    let gauge = |name, value| recorder::record(Event::Counter { name, at: recorder::now(), value });
    if let Some(bytes) = resident_bytes() {
        gauge(Name::of_resident_memory(), bytes);
    }
    round_trips(id, router)
        .for_each(|(rank, time)| gauge(Name::of_round_trip(rank), time.as_micros() as i64));
}

/// A server's shortest round trip to each worker, by rank. These let a report tell a slow link from a slow worker, even if
/// that is a stock worker.
pub fn round_trips(id: NodeId, router: &Router<Reactor>) -> impl Iterator<Item = (u32, Duration)> {
    let links = router.table().outgoing.iter().filter(move |_| id.role() == Role::Server);
    links.filter_map(|(node, &link)| {
        Some((node.worker_rank()?, router.links.stream(link).and_then(Connection::least_round_trip)?))
    })
}

fn resident_bytes() -> Option<i64> {
    let pages: i64 = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as i64)
}
