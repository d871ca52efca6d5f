//! A node's router on real sockets, with what the node does besides its machine's work.

use std::sync::Arc;
use std::time::Duration;

use mio::Waker;

use super::clock_sync::ClockSync;
use super::listen::listen;
use super::non_finite::NonFiniteLog;
use super::profiler_thread::ProfilerThread;
use super::recovery::{RecoveryRecorder, name_owners};
use super::stalls::Stalls;
use super::summary;
use crate::base::clock::unix_time;
use crate::base::settings::{Role, Settings};
use crate::base::{Context, Error, ErrorKind, Result};
use crate::net::{LinkOptions, Network, Poller, Reactor, Transport};
use crate::profiler::Profiler;
use crate::protocol::{Action, Address, Answer, Control, Inquiry, Machine, Status};
use crate::routing::{Query, Router};
use crate::trace::flight::Failure;
use crate::trace::summary::rounds::Summarized;
use crate::trace::{Probe, Recorded};

/// How long a node may be unable to accept connections, while it still needs some, before it gives up.
const ACCEPT_TIME: Duration = Duration::from_secs(3);
const CLOSING_PAUSE: Duration = Duration::from_micros(500);

fn unix_ms() -> u64 {
    unix_time().as_millis() as u64
}

/// What times a node's requests.
pub fn probe(settings: &Settings) -> &'static dyn Probe {
    if settings.role == Role::Server && settings.keeps_summary { &Summarized } else { &Recorded }
}

pub struct EventLoop {
    pub router: Router<Reactor>,
    pub profiler_thread: ProfilerThread,
    pub waker: Arc<Waker>,
    profiler: Arc<Profiler>,
    clock_sync: ClockSync,
    stalls: Stalls,
    /// When either of those two next has something to do.
    deadline: Option<Duration>,
    non_finite: Option<NonFiniteLog>,
    recovery: Option<RecoveryRecorder>,
    keeps_summary: bool,
    is_closed: bool,
}

impl EventLoop {
    /// Starts listening. Also returns the poller and the address to advertise.
    pub fn open(
        settings: &Settings,
        profiler: &Arc<Profiler>,
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<(Self, Poller, Address)> {
        let (mut reactor, poller, waker) =
            Reactor::new(Transport::new(settings)?).context(|| "cannot start the event loop")?;
        let address = listen(&mut reactor, settings, is_interrupted)?;
        let options = LinkOptions {
            token: settings.token.clone(),
            extended: true,
            servers: settings.servers,
            probe: probe(settings),
        };
        let waker = Arc::new(waker);
        profiler.set_incarnation(settings.resilience.map(|resilience| resilience.incarnation));
        let event_loop = Self {
            recovery: settings.resilience.map(|_| RecoveryRecorder::new(reactor.started_ns)),
            router: Router::new(settings, reactor, options),
            profiler_thread: ProfilerThread::new(profiler.clone(), waker.clone()),
            waker,
            profiler: profiler.clone(),
            clock_sync: ClockSync::default(),
            stalls: Stalls::new(settings.stall_warning),
            deadline: None,
            non_finite: settings.check_finite.map(NonFiniteLog::new),
            keeps_summary: settings.keeps_summary,
            is_closed: false,
        };
        Ok((event_loop, poller, address))
    }

    /// How long the poller may sleep.
    pub fn timeout(&self) -> Option<Duration> {
        let Router { network, links, .. } = &self.router;
        let deadline = self.router.deadline().into_iter().chain(self.deadline).min();
        network.timeout(links).into_iter().chain(deadline.map(|at| at.saturating_sub(network.now()))).min()
    }

    /// Reads what the poller found, and then [`advance`](Self::advance)s.
    pub fn turn(&mut self, poller: &mut Poller, machine: &mut impl Machine) {
        self.router.network.notice(poller, &mut self.router.links);
        self.router.read(machine);
        self.router.take_queries().into_iter().for_each(|query| self.answer(query, machine));
        self.profiler_thread.serve_observers(&mut self.router.links);
        self.advance(machine);
    }

    fn answer(&mut self, Query { from, control, read_at }: Query, machine: &mut impl Machine) {
        let answer = match control {
            Control::Inquiry(Ok(Inquiry::Status)) => {
                let status =
                    Status { traffic: self.router.traffic(), unix_ms: unix_ms(), ..machine.status() };
                serde_json::to_vec(&status).map(|body| Answer { body, ending: None }).map_err(Error::new)
            }
            Control::Inquiry(Ok(Inquiry::Summary)) if self.keeps_summary => {
                let last_event = self.recovery.as_ref().and_then(|recovery| recovery.last_event_ns);
                let body =
                    summary::encode(&self.router, &self.profiler, machine.view(), last_event, unix_ms());
                Ok(Answer { body, ending: None })
            }
            Control::Inquiry(Ok(Inquiry::Summary)) => Err(Error::new("KVSCOPE_SUMMARY is 0")),
            Control::Inquiry(Ok(Inquiry::Drain(rank))) => machine.drain(rank).map(|()| Answer::default()),
            Control::Inquiry(Ok(inquiry)) => return self.profiler_thread.inquire(from.link, inquiry),
            Control::Inquiry(Err(error)) => Err(error),
            ping => {
                let received = self.router.network.started_ns + read_at.as_nanos() as u64;
                let trip = from
                    .node
                    .and_then(|from| self.clock_sync.receive(from, ping, received, &mut self.router.out));
                return trip.into_iter().for_each(|trip| self.profiler.add_round_trip(trip));
            }
        };
        self.router.out.push(Action::Answer(from.link, Control::Answer(answer).into()));
    }

    /// Lets the machine do what it can, and writes. Closes every link once it has an outcome.
    pub fn advance(&mut self, machine: &mut impl Machine) {
        let now = self.router.network.now();
        if let Some((cause, since)) = &self.router.network.accept_failure
            && cause.kind() == ErrorKind::Exhausted
            && now > *since + ACCEPT_TIME
            && self.router.table().awaits_peers()
        {
            machine.abort(&cause.prefixed("cannot accept a connection"), &mut self.router.out);
        }
        let deadlines = [self.clock_sync.advance(now, &mut self.router), self.stalls.advance(now, machine)];
        self.router.advance(now, machine);
        if let Some(recovery) = &mut self.recovery
            && let Some(own) = self.router.table().id
        {
            recovery.advance(now, own, machine, &self.profiler);
        }
        if let Some(log) = &mut self.non_finite {
            for found in machine.take_non_finite() {
                if let Some(reason) = log.report(found, &self.profiler) {
                    machine.abort(&reason, &mut self.router.out);
                    self.router.advance(now, machine);
                }
            }
        }
        if let Some(outcome) = machine.outcome().filter(|_| !self.is_closed) {
            self.close(outcome, machine);
        }
        self.deadline = deadlines.into_iter().flatten().min().filter(|_| !self.is_closed);
    }

    fn close(&mut self, outcome: Result<()>, machine: &mut impl Machine) {
        self.is_closed = true;
        let Status { lost, unregistered, .. } = machine.status();
        // A job that never began has nothing to show.
        let error = outcome.err().filter(|_| self.router.table().id.is_some() && unregistered == 0);
        let (flight, mut open_rounds) = error.as_ref().and_then(|_| machine.flight()).unzip();
        if let Some((rounds, view)) = open_rounds.as_mut().zip(machine.view())
            && self.router.table().id.is_some_and(|id| id.role() == Role::Worker)
        {
            name_owners(rounds, view);
        }
        let failure = error.map(|error| Failure {
            error: error.to_string(),
            unix_ms: unix_ms(),
            lost,
            last_pushes: flight.as_ref().map(|flight| flight.last_pushes()).unwrap_or_default(),
            open_rounds: open_rounds.unwrap_or_default(),
        });
        self.router.network.stop_listening();
        if let Some(Err(error)) = failure.map(|failure| {
            self.profiler.write_flight(flight.as_ref(), self.router.network.started_ns, failure)
        }) {
            log::warn!("{error}");
        }
        while !self.router.close(machine) {
            std::thread::sleep(CLOSING_PAUSE);
        }
        self.profiler_thread.serve_observers(&mut self.router.links);
    }
}
