//! One event loop, shared by the program's threads and one thread of its own.
//!
//! A thread hand-off costs as much as a loopback hop. So a caller writes its own requests, and a
//! caller that waits takes the poller and runs the event loop itself. The loop's own thread stays
//! out of the way while callers are about, and takes over when they go off to compute.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use super::sync::{self, Condvar, Mutex, MutexGuard, Thread};
use crate::base::{Error, ErrorKind, Result};

/// How long after a caller's last visit the loop's own thread takes over.
const NAP: Duration = Duration::from_micros(500);
/// How often a caller that waits runs the program's interrupt check.
const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// What a [`Handoff`] shares.
pub trait Loop {
    type Poller;

    /// Sleeps until something is ready. A caller `is_eager`: it has nothing better to do with its core.
    fn poll(poller: &mut Self::Poller, timeout: Option<Duration>, is_eager: bool);
    /// How long the next poll may sleep.
    fn timeout(&self) -> Option<Duration>;
    /// Deals with what the poll found.
    fn turn(&mut self, poller: &mut Self::Poller);
    /// Shows the peers that the node lives, while no turn can be taken.
    fn keep_alive(&mut self);
    /// Ends the job.
    fn fail(&mut self, reason: &Error);
}

/// How a caller waits.
#[derive(Clone, Copy, Default)]
pub struct Waiting<'a> {
    /// It looks at least this often.
    pub interval: Option<Duration>,
    /// The program's own code, which tells whether it wants the wait to end.
    pub interrupt_check: Option<&'a dyn Fn() -> bool>,
}

struct State<L: Loop> {
    inner: L,
    /// Absent while a thread is waiting in it.
    poller: Option<L::Poller>,
    /// Whether the thread that has the poller has been woken.
    is_woken: bool,
    turns: u64,
    /// Whether a caller has been here since the loop's own thread last looked.
    is_visited: bool,
    /// Callers that wait for their turn at the poller.
    queued_callers: usize,
    /// The loop's own thread, while it sleeps until a caller stops waiting.
    sleeper: Option<Thread>,
    is_stopping: bool,
    /// After a panic nothing can be trusted to finish, so every wait ends with this.
    broken: Option<Error>,
}

impl<L: Loop> State<L> {
    /// Runs `work`. If that panics, the job fails with its message.
    #[inline]
    fn guarded<T>(&mut self, work: impl FnOnce(&mut L) -> T) -> Result<T> {
        catch_unwind(AssertUnwindSafe(|| work(&mut self.inner))).map_err(|panic| {
            let error = Error::from_panic(&*panic).with_kind(ErrorKind::JobFailed);
            catch_unwind(AssertUnwindSafe(|| self.inner.fail(&error))).ok();
            self.broken.get_or_insert(error).clone()
        })
    }

    /// Lets the loop's own thread see whether it is needed.
    fn leave(&mut self) {
        self.is_visited = true;
        self.sleeper.take().iter().for_each(Thread::unpark);
    }
}

pub struct Handoff<L: Loop> {
    state: Mutex<State<L>>,
    /// Signalled after each turn.
    turned: Condvar,
    /// Makes a poll return.
    wake: Box<dyn Fn() + Send + Sync>,
}

impl<L: Loop> Handoff<L> {
    pub fn new(inner: L, poller: L::Poller, wake: impl Fn() + Send + Sync + 'static) -> Self {
        let state = State {
            inner,
            poller: Some(poller),
            is_woken: false,
            turns: 0,
            is_visited: false,
            queued_callers: 0,
            sleeper: None,
            is_stopping: false,
            broken: None,
        };
        Self { state: Mutex::new(state), turned: Condvar::new(), wake: Box::new(wake) }
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&L) -> T) -> T {
        look(&self.state.lock().inner)
    }

    /// Lets a caller change the loop, and has whoever polls look at it again.
    #[inline]
    pub fn act<T>(&self, act: impl FnOnce(&mut L) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        state.is_visited = true;
        let outcome = state.broken.clone().map_or_else(|| state.guarded(act)?, Err);
        self.wake_poller(&mut state);
        outcome
    }

    /// Lets `begin` change the loop. Then runs it, or waits for the thread that does, until `ready` has a result.
    pub fn wait<T>(
        &self,
        waiting: Waiting,
        begin: impl FnOnce(&mut L),
        mut ready: impl FnMut(&mut L) -> Option<T>,
    ) -> Result<T> {
        let mut state = self.state.lock();
        state.is_visited = true;
        if state.broken.is_none() {
            state.guarded(begin).ok();
        }
        self.wake_poller(&mut state);
        let mut check = waiting.interrupt_check.map(|check| (check, Instant::now()));
        let limit = waiting.interval.into_iter().chain(check.map(|_| CHECK_PERIOD)).min();
        let outcome = loop {
            let outcome = state.guarded(&mut ready).transpose().or_else(|| state.broken.clone().map(Err));
            if let Some(outcome) = outcome {
                break outcome;
            }
            if let Some((check, last)) = check.as_mut().filter(|(_, last)| last.elapsed() >= CHECK_PERIOD) {
                // The check may take any time, so the loop's own thread goes on meanwhile.
                state.leave();
                drop(state);
                let is_interrupted = check();
                *last = Instant::now();
                state = self.state.lock();
                if is_interrupted {
                    state.guarded(|inner| inner.fail(&Error::new("interrupted"))).ok();
                    self.wake_poller(&mut state);
                }
            } else if let Some(poller) = state.poller.take() {
                state = self.turn(state, poller, limit, true);
            } else {
                state.queued_callers += 1;
                state = sync::wait(&self.turned, state, limit);
                state.queued_callers -= 1;
            }
        };
        state.leave();
        outcome
    }

    fn wake_poller(&self, state: &mut State<L>) {
        if state.poller.is_none() && !std::mem::replace(&mut state.is_woken, true) {
            (self.wake)();
        }
    }

    /// One turn of the loop, which sleeps for at most `limit`.
    fn turn<'a>(
        &'a self,
        mut state: MutexGuard<'a, State<L>>,
        mut poller: L::Poller,
        limit: Option<Duration>,
        is_eager: bool,
    ) -> MutexGuard<'a, State<L>> {
        let timeout = state.inner.timeout().into_iter().chain(limit).min();
        state.is_woken = timeout == Some(Duration::ZERO);
        drop(state);
        L::poll(&mut poller, timeout, is_eager);
        let mut state = self.state.lock();
        if state.broken.is_none() {
            state.guarded(|inner| inner.turn(&mut poller)).ok();
        }
        state.poller = Some(poller);
        state.turns += 1;
        self.turned.notify_all();
        state
    }

    /// The loop's own thread: it takes the turns whenever no caller does, and calls `after_turn` with no lock held.
    ///
    /// A caller that has the poller may be held up in a signal handler. So if it takes no turn in a whole
    /// `keep_alive_period`, this thread keeps the node alive.
    pub fn run_background(&self, keep_alive_period: Duration, after_turn: impl Fn()) {
        let mut seen_turns = None;
        loop {
            let mut state = self.state.lock();
            if state.is_stopping || state.broken.is_some() {
                return;
            }
            let is_visited = std::mem::take(&mut state.is_visited);
            let does_caller_drive = state.poller.is_none() || state.queued_callers > 0;
            if does_caller_drive && !is_visited {
                if seen_turns.replace(state.turns) == Some(state.turns) {
                    state.guarded(L::keep_alive).ok();
                    self.wake_poller(&mut state);
                }
                state.sleeper = Some(sync::current());
                drop(state);
                after_turn();
                sync::sleep_until_unparked(keep_alive_period);
                continue;
            }
            if let Some(poller) = state.poller.take_if(|_| !does_caller_drive) {
                state = self.turn(state, poller, is_visited.then_some(Duration::ZERO), false);
            }
            let is_busy = !does_caller_drive && state.inner.timeout() == Some(Duration::ZERO);
            drop(state);
            after_turn();
            if is_visited && !is_busy {
                sync::nap(NAP);
            }
        }
    }

    /// Makes [`run_background`](Self::run_background) return.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopping = true;
        state.leave();
        self.wake_poller(&mut state);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use shuttle::sync::mpsc::{Receiver, Sender, channel};
    use shuttle::thread::spawn;

    use super::*;

    /// Requests leave only in a turn, as gathered ones do, and each is answered by an event.
    struct Echo {
        unsent: usize,
        answered: usize,
        events: Sender<usize>,
        /// Hears of each answer, without a call of the hand-off.
        progress: Sender<()>,
        panics_at: usize,
    }

    impl Loop for Echo {
        type Poller = (Receiver<usize>, usize);

        fn poll((events, found): &mut Self::Poller, timeout: Option<Duration>, _: bool) {
            *found = if timeout == Some(Duration::ZERO) {
                events.try_recv().unwrap_or(0)
            } else {
                events.recv().unwrap()
            };
        }

        fn timeout(&self) -> Option<Duration> {
            (self.unsent > 0).then_some(Duration::ZERO)
        }

        fn turn(&mut self, (_, found): &mut Self::Poller) {
            self.answered += *found;
            if self.answered >= self.panics_at {
                std::panic::resume_unwind(Box::new("out of turn"));
            }
            (0..*found).for_each(|_| self.progress.send(()).unwrap());
            (0..std::mem::take(&mut self.unsent)).for_each(|_| self.events.send(1).unwrap());
        }

        fn keep_alive(&mut self) {}

        fn fail(&mut self, _: &Error) {}
    }

    fn request(handoff: &Handoff<Echo>) -> Result<()> {
        handoff.act(|echo| {
            echo.unsent += 1;
            Ok(())
        })
    }

    fn await_answers(handoff: &Handoff<Echo>, count: usize) -> Result<()> {
        handoff.wait(Waiting::default(), |_| {}, |echo| (echo.answered >= count).then_some(()))
    }

    /// Runs `program` beside the loop's own thread, under many schedules.
    fn explore(panics_at: usize, program: fn(&Arc<Handoff<Echo>>, &Receiver<()>)) {
        let run = move || {
            let (events, poller) = channel();
            let (progress, answers) = channel();
            let waker = events.clone();
            let echo = Echo { unsent: 0, answered: 0, events, progress, panics_at };
            let handoff = Arc::new(Handoff::new(echo, (poller, 0), move || waker.send(0).unwrap()));
            let shared = handoff.clone();
            let own_thread = spawn(move || shared.run_background(Duration::MAX, || {}));
            program(&handoff, &answers);
            handoff.stop();
            own_thread.join().unwrap();
        };
        shuttle::check_random_with_seed(run, 1, 3000);
    }

    #[test]
    fn callers_that_wait_together_all_get_their_answers() {
        explore(usize::MAX, |handoff, _| {
            let callers = [(); 3].map(|()| {
                let handoff = handoff.clone();
                spawn(move || request(&handoff).and_then(|()| await_answers(&handoff, 3)))
            });
            callers.into_iter().for_each(|caller| caller.join().unwrap().unwrap());
        });
    }

    #[test]
    fn requests_go_on_after_their_caller_has_gone_off_to_compute() {
        explore(usize::MAX, |handoff, answers| {
            request(handoff)
                .and_then(|()| await_answers(handoff, 1))
                .and_then(|()| request(handoff))
                .unwrap();
            (0..2).for_each(|_| answers.recv().unwrap());
        });
    }

    #[test]
    fn a_panic_in_any_thread_ends_every_wait_with_its_message() {
        explore(1, |handoff, _| {
            let shared = handoff.clone();
            let other = spawn(move || await_answers(&shared, 2));
            request(handoff).unwrap();
            for outcome in [await_answers(handoff, 2), other.join().unwrap(), request(handoff)] {
                let error = outcome.unwrap_err();
                assert_eq!(
                    (error.kind(), &*error.to_string()),
                    (ErrorKind::JobFailed, "internal error in kvscope: out of turn")
                );
            }
        });
    }
}
