//! A worker's node: its state machine and event loop, as the program's threads use them.

use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::event_loop::EventLoop;
use super::handoff::{Handoff, Loop, Waiting};
use super::host::identify;
use crate::base::settings::Settings;
use crate::base::{Context, Error, Result};
use crate::engine::{Driver, Engine, StorageId};
use crate::net::{Descriptors, Poller};
use crate::profiler::Profiler;
use crate::protocol::{Machine, Outbox, StoreId};
use crate::routing::heartbeat_period;
use crate::trace::marks::Blocked;
use crate::trace::summary::steps::{self, Progress};
use crate::trace::{Recorded, recorder};
use crate::worker::Worker;

/// While requests are in flight, further ones gather until they fill a write of this size.
const COALESCE_BYTES: usize = 56 << 10;

thread_local! {
    /// Lives as long as its thread.
    static ALIVE: Arc<()> = Arc::new(());
}

struct WorkerLoop {
    event_loop: EventLoop,
    worker: Worker,
    /// The threads that have used the node, and how many of them now wait for it without a limit.
    callers: Vec<Weak<()>>,
    waiting_callers: usize,
    /// What the summary has been told.
    progress: Progress,
}

impl WorkerLoop {
    /// Notes that a caller is here.
    fn visit(&mut self) {
        let is_known =
            |alive: &Arc<()>| self.callers.iter().any(|caller| caller.as_ptr() == Arc::as_ptr(alive));
        if let Ok(Some(caller)) = ALIVE.try_with(|alive| (!is_known(alive)).then(|| Arc::downgrade(alive))) {
            self.callers.retain(|caller| caller.strong_count() > 0);
            self.callers.push(caller);
        }
    }

    /// Tells the worker whether any thread that has used it could still get it moving.
    fn review_callers(&mut self) {
        let alive = self.callers.iter().filter(|caller| caller.strong_count() > 0).count();
        self.worker.deadlock.set_blocked(self.waiting_callers > 0 && self.waiting_callers >= alive);
    }

    fn advance(&mut self) {
        self.event_loop.advance(&mut self.worker);
        self.report_progress();
    }

    /// Tells the summary of the pushes that a call has issued.
    #[inline]
    fn report_pushes(&mut self) {
        let pushes = &mut self.worker.operations.pushes;
        steps::set_issued(pushes.issued);
        if let Some(issued) = pushes.step_end.take() {
            steps::infer_step(issued);
        }
    }

    /// Tells it of those that have left or been answered. That reads the clock, so it is done in turns and not in calls.
    fn report_progress(&mut self) {
        let progress = self.worker.operations.pushes.progress;
        if std::mem::replace(&mut self.progress, progress) != progress {
            steps::follow(progress);
        }
    }
}

impl Loop for WorkerLoop {
    type Poller = Poller;

    fn poll(poller: &mut Poller, timeout: Option<Duration>, is_eager: bool) {
        if is_eager { poller.wait_eagerly(timeout) } else { poller.wait(timeout) }
    }

    fn timeout(&self) -> Option<Duration> {
        let has_unsent =
            self.event_loop.router.out.has_open_batches() || self.worker.operations.has_newly_held();
        if has_unsent { Some(Duration::ZERO) } else { self.event_loop.timeout() }
    }

    fn turn(&mut self, poller: &mut Poller) {
        self.event_loop.turn(poller, &mut self.worker);
        self.report_progress();
    }

    fn keep_alive(&mut self) {
        self.event_loop.router.keep_alive(&mut self.worker);
    }

    fn fail(&mut self, reason: &Error) {
        self.worker.abort(reason, &mut self.event_loop.router.out);
        self.advance();
    }
}

struct Shared {
    handoff: Handoff<WorkerLoop>,
    engine: Arc<Engine>,
}

/// A worker that has joined its job.
pub struct WorkerNode {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    pub descriptors: Descriptors,
}

impl WorkerNode {
    /// Joins the job, which takes until every node has started.
    pub fn join(settings: &Settings, engine: &Arc<Engine>, profiler: &Arc<Profiler>) -> Result<Self> {
        let is_interrupted = || engine.interrupt_check().is_some_and(|check| check());
        let (mut event_loop, poller, address) = EventLoop::open(settings, profiler, &is_interrupted)?;
        let router = &mut event_loop.router;
        if settings.shares_memory {
            let arena = engine.allocator.arena();
            router.network.arena =
                arena.inspect_err(|cause| log::info!("this node does without shared memory: {cause}")).ok();
        }
        let descriptors = router.network.descriptors.clone();
        let worker = Worker::new(settings, address, engine.clone(), &Recorded, &mut router.out);
        let waker = event_loop.waker.clone();
        let inner = WorkerLoop {
            event_loop,
            worker,
            callers: Vec::new(),
            waiting_callers: 0,
            progress: Progress::default(),
        };
        let handoff = Handoff::new(inner, poller, move || drop(waker.wake()));
        let shared = Arc::new(Shared { handoff, engine: engine.clone() });
        let mut node = Self { shared: shared.clone(), thread: None, descriptors };
        let period = heartbeat_period(settings);
        let run_background =
            move || shared.handoff.run_background(period, || shared.engine.deleter_thread.adopt());
        let thread = std::thread::Builder::new().name("kvscope-worker".into()).spawn(run_background);
        node.thread = Some(thread.context(|| "cannot start the worker's thread")?);
        let membership = node.wait(|worker| Ok(worker.member.membership().filter(|_| worker.is_ready())))?;
        identify(
            profiler,
            settings,
            membership.id,
            membership.job,
            node.inspect(|worker| worker.member.topology().greatest_shares().to_vec()),
        );
        engine.allocator.set_sharing(node.inspect(|worker| worker.member.shares_memory()));
        engine.set_driver(Arc::downgrade(&node.shared) as _);
        Ok(node)
    }

    /// Looks at the worker.
    pub fn inspect<T>(&self, look: impl FnOnce(&Worker) -> T) -> T {
        self.shared.handoff.inspect(|inner| look(&inner.worker))
    }

    /// Lets `act` change the worker, and sends what it asks for.
    #[inline]
    pub fn act<T>(&self, act: impl FnOnce(&mut Worker, &mut Outbox) -> Result<T>) -> Result<T> {
        self.shared.handoff.act(|inner| {
            let WorkerLoop { event_loop: EventLoop { router, .. }, worker, .. } = inner;
            let was_idle = !worker.operations.are_in_flight();
            let outcome = act(worker, &mut router.out);
            if was_idle {
                router.flush(worker);
            } else if router.apply(worker) >= COALESCE_BYTES {
                router.links.flush();
            }
            inner.report_pushes();
            inner.visit();
            inner.review_callers();
            outcome
        })
    }

    /// Waits until `ready` has a result, or the job has ended.
    pub fn wait<T>(&self, mut ready: impl FnMut(&mut Worker) -> Result<Option<T>>) -> Result<T> {
        self.shared.drive(None, |worker| {
            ready(worker).transpose().or_else(|| worker.member.check_running().err().map(Err))
        })?
    }

    /// Waits until this worker's part in the job has ended.
    pub fn wait_for_end(&self) -> Result<()> {
        self.shared.drive(None, |worker| worker.outcome())?
    }

    /// Lets some time pass, as any other wait does.
    pub fn pause(&self, time: Duration) -> Result<()> {
        let began = Instant::now();
        self.shared.drive(Some(time), |_| (began.elapsed() >= time).then_some(()))
    }

    /// Waits for the operations issued so far in all stores.
    pub fn drain_all(&self) -> Result<()> {
        self.shared.drain_some(None, None)
    }

    /// Waits for the operations issued so far in one store.
    pub fn drain(&self, store: StoreId) -> Result<()> {
        self.shared.drain_some(Some(store), None)
    }
}

impl Drop for WorkerNode {
    fn drop(&mut self) {
        let quit = |inner: &mut WorkerLoop| {
            inner.worker.member.quit();
            inner.advance();
            Ok(())
        };
        self.shared.handoff.act(quit).and_then(|()| self.shared.drain(None)).ok();
        self.shared.handoff.stop();
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            thread.join().ok();
        }
    }
}

impl Shared {
    /// Waits until `ready` has a result. It is asked at least once every `interval`.
    fn drive<T>(
        &self,
        interval: Option<Duration>,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Result<T> {
        let check = self.engine.interrupt_check();
        let waiting = Waiting { interval, interrupt_check: check.as_deref().map(|check| check as _) };
        let is_unlimited = usize::from(interval.is_none());
        let begin = |inner: &mut WorkerLoop| {
            inner.visit();
            inner.waiting_callers += is_unlimited;
            inner.worker.operations.stop_holding(&inner.worker.member, &mut inner.event_loop.router.out);
            inner.advance();
        };
        let start = recorder::now();
        let mut blocked = None;
        self.handoff.wait(waiting, begin, |inner| {
            let outcome = ready(&mut inner.worker);
            if outcome.is_none() && blocked.is_none() {
                blocked = Blocked::since(start);
            }
            inner.waiting_callers =
                inner.waiting_callers.saturating_sub(is_unlimited * usize::from(outcome.is_some()));
            inner.review_callers();
            outcome
        })
    }

    /// Waits for the operations of one store or of all. With `patience`, gives up once none has finished for that long.
    fn drain_some(&self, store: Option<StoreId>, patience: Option<Duration>) -> Result<()> {
        let mut watermark = None;
        let mut progress = None;
        self.drive(patience.map(|patience| patience / 4), |Worker { operations, .. }| {
            let is_stuck = patience.is_some_and(|patience| {
                progress.take_if(|(finished, _)| *finished != operations.finished());
                progress.get_or_insert_with(|| (operations.finished(), Instant::now())).1.elapsed() > patience
            });
            (is_stuck || operations.has_passed(watermark.get_or_insert_with(|| operations.watermark(store))))
                .then_some(())
        })
    }
}

impl Driver for Shared {
    fn drive_until(&self, done: &dyn Fn() -> bool) -> Result<()> {
        self.drive(None, |_| done().then_some(()))
    }

    fn drain(&self, patience: Option<Duration>) -> Result<()> {
        self.drain_some(None, patience)
    }

    fn poke(&self, storage: StorageId) {
        let release = |inner: &mut WorkerLoop| {
            inner.worker.operations.release(storage);
            inner.advance();
            Ok(())
        };
        self.handoff.act(release).ok();
    }

    fn abort(&self, reason: &str) -> Result<()> {
        self.handoff.act(|inner| {
            if !inner.worker.is_idle() {
                inner.fail(&Error::new(reason));
            }
            inner.worker.hazard.clone().map_or(Ok(()), Err)
        })
    }
}
