//! A worker's latest steps. The program's marks say where a step ends. If it makes none, the worker's pushes do, and its
//! optimizer's updates join the steps that those have split.
//!
//! A step is measured from the moment at which the pushes of the step before had all been answered, to the same moment of
//! its own. In a synchronous job every worker has those moments in common, so their own times between them can be compared.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

pub use super::account::Wait;
use super::account::{Account, Totals};
use super::history::History;
use super::messages::{StepSummary, Summary};
use super::{JOB_BUDGET, MAX_STEPS};
use crate::base::clock::monotonic_ns;

/// However many workers there are, each keeps this many steps.
const LEAST_STEPS: usize = 32;

/// After so many steps' worth of pushes with no mark, a program is taken to have stopped marking.
const UNMARKED_STEPS: u64 = 32;

static IS_ON: AtomicBool = AtomicBool::new(false);
/// How many pushes the program has asked for. It changes with every call, so it takes no lock.
static ISSUED: AtomicU64 = AtomicU64::new(0);
static LOG: Mutex<StepLog> = Mutex::new(StepLog::new(Account::new(), 0));

/// How far a worker's pushes have got since it joined its job.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Progress {
    pub sent: u64,
    pub answered: u64,
    /// Whether any was for a synchronous store.
    pub has_rounds: bool,
}

/// A step that the program has ended, and whose pushes are still under way.
struct OpenStep {
    number: u64,
    /// How many pushes had been asked for at its end.
    issued: u64,
    /// When its last push left.
    sent: Option<Totals>,
    /// When it ended, if it has no push.
    ended: Option<Totals>,
}

/// A program's marks of its steps. One mark shows no step, so they count from the second on. A program may also mark only
/// the steps that it profiles, so they cease to count once it has plainly stopped.
struct Marks {
    count: u64,
    /// How many steps the pushes have shown since the last mark, and the most between two marks.
    unmarked: u64,
    most_unmarked: u64,
}

impl Marks {
    const NONE: Self = Self { count: 0, unmarked: 0, most_unmarked: 0 };

    fn are_followed(&self) -> bool {
        self.count >= 2
    }

    /// Returns whether they count from this one on.
    fn add(&mut self) -> bool {
        self.count += 1;
        let unmarked = std::mem::take(&mut self.unmarked);
        self.most_unmarked = if self.are_followed() { self.most_unmarked.max(unmarked) } else { 0 };
        self.count == 2
    }

    fn add_unmarked_step(&mut self) {
        self.unmarked += 1;
        if self.are_followed() && self.unmarked > UNMARKED_STEPS * self.most_unmarked.max(1) {
            self.count = 0;
        }
    }
}

/// An optimizer's updates. They never cease to count, so an evaluation is part of the step after it.
struct Updates {
    count: u64,
    /// How many were the first after the pushes had shown a step. Only those end one, as there may be several optimizers.
    after_steps: u64,
    is_due: bool,
}

struct StepLog {
    account: Account,
    capacity: usize,
    progress: Progress,
    /// When a push last left, and when one was last answered.
    last_sent: Totals,
    last_answered: Totals,
    marks: Marks,
    updates: Updates,
    /// The number of the last step.
    number: u64,
    /// How many pushes had been asked for when the last step ended.
    issued: u64,
    open: VecDeque<OpenStep>,
    /// The end of the last step that was closed.
    boundary: Option<Totals>,
    /// Each with the time of its end.
    recent: VecDeque<(u64, StepSummary)>,
    history: History,
}

impl StepLog {
    const fn new(account: Account, capacity: usize) -> Self {
        Self {
            account,
            capacity,
            progress: Progress { sent: 0, answered: 0, has_rounds: false },
            last_sent: Totals::ZERO,
            last_answered: Totals::ZERO,
            marks: Marks::NONE,
            updates: Updates { count: 0, after_steps: 0, is_due: false },
            number: 0,
            issued: 0,
            open: VecDeque::new(),
            boundary: None,
            recent: VecDeque::new(),
            history: History::new(),
        }
    }

    fn follow(&mut self, now: Totals, progress: Progress) {
        if progress.sent != self.progress.sent {
            self.last_sent = now;
        }
        if progress.answered != self.progress.answered {
            self.last_answered = now;
        }
        self.progress = progress;
        self.close_steps();
    }

    fn mark(&mut self, now: Totals, number: u64, issued: u64) {
        if self.marks.add() {
            self.forget_steps();
        }
        if self.marks.are_followed() {
            self.end_step(now, number, issued);
        }
    }

    fn update(&mut self, now: Totals, issued: u64) {
        self.updates.count += 1;
        if !std::mem::take(&mut self.updates.is_due) {
            return;
        }
        self.updates.after_steps += 1;
        if self.updates.after_steps < 2 || self.marks.are_followed() {
            return;
        }
        if self.updates.after_steps == 2 && self.number >= self.updates.count {
            self.number = self.updates.count - 1;
            self.forget_steps();
        }
        self.end_step(now, self.number + 1, issued);
    }

    fn infer(&mut self, now: Totals, issued: u64) {
        self.marks.add_unmarked_step();
        self.updates.is_due = true;
        if !self.marks.are_followed() && self.updates.after_steps < 2 {
            self.end_step(now, self.number + 1, issued);
        }
    }

    /// The steps so far were cut in another way than those to come.
    fn forget_steps(&mut self) {
        self.open.clear();
        self.boundary = None;
        self.recent.clear();
        self.history = History::new();
    }

    fn end_step(&mut self, now: Totals, number: u64, issued: u64) {
        self.number = number;
        let has_pushes = std::mem::replace(&mut self.issued, issued) != issued;
        // A program may run any number of steps ahead of its answers. Those that find no room join the next.
        if self.open.len() < self.capacity {
            self.open.push_back(OpenStep { number, issued, sent: None, ended: (!has_pushes).then_some(now) });
        }
        self.close_steps();
    }

    fn close_steps(&mut self) {
        let Progress { sent, answered, .. } = self.progress;
        let waiting = self.open.partition_point(|step| step.sent.is_some());
        for step in self.open.range_mut(waiting..).take_while(|step| step.issued <= sent) {
            step.sent = Some(self.last_sent);
        }
        while self.open.front().is_some_and(|step| step.issued <= answered)
            && let Some(step) = self.open.pop_front()
        {
            let end = step.ended.unwrap_or(self.last_answered);
            match self.boundary {
                Some(start) if end.at > start.at => self.add(&step, start, end),
                Some(_) => continue,
                None => {}
            }
            self.boundary = Some(end);
        }
    }

    fn add(&mut self, step: &OpenStep, start: Totals, end: Totals) {
        let sent = step.sent.filter(|_| step.ended.is_none());
        let middle = match sent {
            Some(sent) if sent.at < start.at => start,
            Some(sent) if sent.at < end.at => sent,
            _ => end,
        };
        let phases = |from: Totals, to: Totals| {
            (0..self.account.names.len()).map(|phase| to.phases[phase] - from.phases[phase]).collect()
        };
        let summary = StepSummary {
            number: step.number,
            age: 0,
            length: end.at - start.at,
            blocked: end.blocked - start.blocked,
            own_before_push: sent.map(|_| middle.own() - start.own()),
            phases_before: phases(start, middle),
            phases_after: phases(middle, end),
        };
        self.history.add(step.number, end.at, summary.length, summary.blocked);
        if self.recent.len() >= self.capacity {
            self.recent.pop_front();
        }
        self.recent.push_back((end.at, summary));
    }

    fn summarize(&self, now: u64) -> Summary {
        let aged =
            |(end, step): &(u64, StepSummary)| StepSummary { age: now.saturating_sub(*end), ..step.clone() };
        Summary {
            is_async: !self.progress.has_rounds,
            history: self.history.summarize(now, |ns| ns),
            steps: self.recent.iter().map(aged).collect(),
            phases: self.account.names.clone(),
            ..Summary::default()
        }
    }
}

/// Lets `change` act on the log, with the totals as they are now.
#[inline]
fn with_log(change: impl FnOnce(&mut StepLog, Totals)) {
    if IS_ON.load(Relaxed) {
        let mut log = LOG.lock();
        let now = log.account.advance(monotonic_ns());
        change(&mut log, now);
    }
}

/// Begins anew, as one of so many workers.
pub fn begin(workers: u32) {
    let mut log = LOG.lock();
    let account = std::mem::replace(&mut log.account, Account::new());
    *log = StepLog::new(account, (JOB_BUDGET / workers.max(1) as usize).clamp(LEAST_STEPS, MAX_STEPS));
    ISSUED.store(0, Relaxed);
    IS_ON.store(true, Relaxed);
}

/// Notes that a wait begins or ends. Any thread may end it.
pub fn set_waiting(wait: Wait, is_waiting: bool) {
    with_log(|log, _| log.account.set_waiting(wait, is_waiting));
}

/// Ends this thread's phase, and begins the one with this name.
pub fn mark_phase(name: Option<&str>) {
    thread_local!(static THREAD: u8 = const { 0 });
    let thread = THREAD.with(|place| std::ptr::from_ref(place).addr());
    with_log(|log, _| log.account.switch_phase(thread, name));
}

/// Ends the step that the program has given this number.
pub fn mark_step(number: u64) {
    with_log(|log, now| log.mark(now, number, ISSUED.load(Relaxed)));
}

/// Notes that the program's optimizer has updated its weights.
pub fn mark_update() {
    with_log(|log, now| log.update(now, ISSUED.load(Relaxed)));
}

/// Notes that the worker's pushes show a step to have ended after so many of them.
pub fn infer_step(issued: u64) {
    with_log(|log, now| log.infer(now, issued));
}

/// Notes how many pushes the program has asked for.
#[inline]
pub fn set_issued(issued: u64) {
    ISSUED.store(issued, Relaxed);
}

/// Notes that pushes have left, or have been answered.
pub fn follow(progress: Progress) {
    with_log(|log, now| log.follow(now, progress));
}

/// The summary as of `now`, on the monotonic clock.
pub fn summarize(now: u64) -> Summary {
    LOG.lock().summarize(now)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(log: &mut StepLog, at: u64, sent: u64, answered: u64) {
        let now = log.account.advance(at);
        log.follow(now, Progress { sent, answered, has_rounds: true });
    }

    fn set_waiting(log: &mut StepLog, at: u64, wait: Wait, is_waiting: bool) {
        log.account.advance(at);
        log.account.set_waiting(wait, is_waiting);
    }

    #[test]
    fn a_step_ends_with_its_answer_and_a_wait_for_the_gpu_is_own_time() {
        let mut log = StepLog::new(Account::new(), 4);
        // Each step pushes at 30, is marked at 40 and blocks at 50. Its GPU works until 60, and its answer comes at 100.
        for step in 0..10 {
            let start = 100 * step;
            follow(&mut log, start + 30, step + 1, step);
            let now = log.account.advance(start + 40);
            log.mark(now, step, step + 1);
            set_waiting(&mut log, start + 45, Wait::Gpu, true);
            set_waiting(&mut log, start + 50, Wait::Others, true);
            set_waiting(&mut log, start + 60, Wait::Gpu, false);
            follow(&mut log, start + 100, step + 1, step + 1);
            set_waiting(&mut log, start + 100, Wait::Others, false);
        }
        let summary = log.summarize(1000);
        let figures =
            |step: &StepSummary| (step.number, step.age, step.length, step.blocked, step.own_before_push);
        let expected = [6, 7, 8, 9].map(|number| (number, 900 - 100 * number, 100, 40, Some(30)));
        assert_eq!(Vec::from_iter(summary.steps.iter().map(figures)), expected);
        assert_eq!((summary.history[0].first_step, summary.history[0].steps), (2, 8));
    }

    #[test]
    fn steps_are_inferred_again_once_the_marks_have_stopped() {
        let mut log = StepLog::new(Account::new(), 4);
        for step in 1..100 {
            follow(&mut log, 100 * step, step, step);
            let now = log.account.advance(100 * step);
            log.infer(now, step);
            if step < 5 {
                log.mark(now, step, step);
            }
        }
        assert_eq!(log.summarize(9900).steps.last().map(|step| (step.age, step.length)), Some((0, 100)));
    }

    /// The last step's number and length, after 100 runs of a loop. `p` is a push that shows a step, `u` an update and `m` a
    /// mark. Each takes 1 ns.
    fn last_step_of(body: &str) -> (u64, u64) {
        let mut log = StepLog::new(Account::new(), 4);
        let (mut issued, mut marks) = (0, 0..);
        for (at, event) in (1..).zip(body.repeat(100).chars()) {
            let now = log.account.advance(at);
            match event {
                'p' => {
                    if issued > 0 {
                        log.infer(now, issued);
                    }
                    issued += 1;
                    follow(&mut log, at, issued, issued);
                }
                'u' => log.update(now, issued),
                _ => log.mark(now, marks.next().unwrap(), issued),
            }
        }
        log.recent.back().map(|(_, step)| (step.number, step.length)).unwrap()
    }

    #[test]
    fn updates_join_steps_and_never_split_one_or_overrule_a_mark() {
        for body in ["pu", "ppppu", "puuuu"] {
            assert_eq!(last_step_of(body), (100, body.len() as u64), "{body}");
        }
        assert_eq!(last_step_of("pupum"), (99, 5));
        // An evaluation makes no steps of its own.
        assert_eq!(last_step_of(&["ppu", "ppu", &"p".repeat(200), "ppu"].concat()), (300, 203));
    }

    #[test]
    fn steps_that_are_never_answered_take_bounded_memory() {
        let mut log = StepLog::new(Account::new(), 4);
        (1..1000).for_each(|issued| log.infer(Totals::ZERO, issued));
        assert_eq!(log.open.len(), 4);
    }
}
