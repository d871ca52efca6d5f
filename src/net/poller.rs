//! Waiting until a socket or a ring is ready.
//!
//! Waking a sleeping core costs more than a small request does. So while requests come close together,
//! an eager wait first keeps looking for a moment, and offers its core to others between looks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll};

use crate::protocol::LinkId;
use crate::shm::Rings;

/// The longest that one wait spins.
const SPIN: Duration = Duration::from_micros(60);
/// A wait spins only if the one before it took less than this.
const SHORT_WAIT: Duration = Duration::from_micros(300);
/// A sleeper gets its core back at once, but a spinner waits its turn. So once a spin has lost the
/// core for this long, there is none for [`RESTRAINT`] times what it lost.
const CROWDED: Duration = Duration::from_micros(500);
const RESTRAINT: u32 = 20;
const LONGEST_RESTRAINT: Duration = Duration::from_millis(200);

/// Asking the kernel costs as much as a small request. While the rings have news, it is asked only this often.
const SOCKET_PERIOD: Duration = Duration::from_micros(100);

/// It stands apart from the reactor, so that a thread can wait on it while others use the links.
pub struct Poller {
    poll: Poll,
    pub(super) events: Events,
    pub(super) rings: Vec<(LinkId, Arc<Rings>)>,
    was_short: bool,
    restrained_until: Instant,
    sockets_due: Instant,
}

impl Poller {
    pub(super) fn new(poll: Poll) -> Self {
        Self {
            poll,
            events: Events::with_capacity(256),
            rings: Vec::new(),
            was_short: false,
            restrained_until: Instant::now(),
            sockets_due: Instant::now(),
        }
    }

    /// Sleeps until something is ready, the waker is used or `timeout` passes.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        if timeout == Some(Duration::ZERO) || self.has_news() {
            return self.ask(Some(Duration::ZERO));
        }
        self.rings.iter().for_each(|(_, rings)| rings.set_asleep(true));
        self.ask(if self.has_news() { Some(Duration::ZERO) } else { timeout });
        self.rings.iter().for_each(|(_, rings)| rings.set_asleep(false));
    }

    /// As [`wait`](Self::wait), for a thread that has nothing better to do with its core.
    pub fn wait_eagerly(&mut self, timeout: Option<Duration>) {
        let began = Instant::now();
        if timeout == Some(Duration::ZERO) || self.has_news() {
            return self.look(began);
        }
        if !(self.was_short && began >= self.restrained_until && self.spin(began)) {
            self.wait(timeout);
            self.was_short = began.elapsed() < SHORT_WAIT;
        }
    }

    /// Returns whether something became ready.
    fn spin(&mut self, began: Instant) -> bool {
        loop {
            std::thread::yield_now();
            let now = Instant::now();
            self.look(now);
            let is_ready = !self.events.is_empty() || self.has_news();
            let spent = now - began;
            if spent >= CROWDED {
                self.restrained_until = began + spent + LONGEST_RESTRAINT.min(spent * RESTRAINT);
            }
            if is_ready || spent >= SPIN {
                return is_ready;
            }
        }
    }

    /// Finds what is ready, without sleeping.
    fn look(&mut self, now: Instant) {
        if now < self.sockets_due && self.has_news() {
            return self.events.clear();
        }
        self.sockets_due = now + SOCKET_PERIOD;
        self.ask(Some(Duration::ZERO));
    }

    fn has_news(&self) -> bool {
        self.rings.iter().any(|(_, rings)| rings.news() != 0)
    }

    fn ask(&mut self, timeout: Option<Duration>) {
        if let Err(error) = self.poll.poll(&mut self.events, timeout) {
            // Only a signal can interrupt a valid poll, and every caller polls again.
            log::trace!("poll: {error}");
        }
    }
}
