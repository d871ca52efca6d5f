//! The spans that say what a worker is doing: its steps, its phases, and when it waits for others.
//!
//! `ffi` marks the steps and phases, and the stores mark the waits. All go to the `recorder` as ordinary
//! spans, which the report knows by their categories, and to the worker's `summary`.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::summary::steps::{self, Wait};
use super::{
    BLOCKED_CATEGORY, COLLECTIVE_CATEGORY, Event, Label, Name, NameRef, PHASE_CATEGORY, STEP_CATEGORY,
    recorder,
};
use crate::base::clock::Ticks;

/// How many steps have ended.
static STEPS: AtomicU64 = AtomicU64::new(0);
/// When the last of them did, or zero if nothing was recording then.
static STEP_START: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The name and the start of this thread's phase. The name is not yet interned, because a forked child
    /// must be able to drop it without a lock.
    static PHASE: Cell<Option<(Box<str>, Ticks)>> = const { Cell::new(None) };
    /// Whether training goes on while this thread waits.
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Ends the process's step, and this thread's phase.
pub fn mark_step() {
    let now = recorder::now();
    switch_phase(None, now);
    let number = STEPS.fetch_add(1, Relaxed);
    steps::mark_step(number);
    let start = STEP_START.swap(now, Relaxed);
    if start != 0 {
        record(STEP_CATEGORY, &format!("step {number}"), start, now);
    }
}

/// Ends this thread's phase, and begins the one with this name.
pub fn mark_phase(name: Option<&str>) {
    switch_phase(name, recorder::now());
}

/// Keeps this thread's waits from counting as blocked time.
pub fn mark_background_thread() {
    IS_BACKGROUND.set(true);
}

fn switch_phase(next: Option<&str>, now: Ticks) {
    steps::mark_phase(next);
    let next = next.filter(|_| now != 0).map(|name| (name.into(), now));
    if let Ok(Some((name, start))) = PHASE.try_with(|phase| phase.replace(next)) {
        record(PHASE_CATEGORY, &name, start, now);
    }
}

/// Records a span between two times that a program gives, unless the recorder's clock cannot have given them.
pub fn record_span(category: &str, name: &str, start: Ticks, end: Ticks) {
    if end <= recorder::now() {
        record(category, name, start, end);
    }
}

fn record(category: &str, name: &str, start: Ticks, end: Ticks) {
    if start != 0 && start <= end {
        let reference = NameRef::new(Label { category: category.into(), text: name.into() });
        recorder::record(Event::Span { name: reference.name(), start, end });
    }
}

/// This thread is blocked on a store until this is dropped.
pub struct Blocked {
    start: Ticks,
}

impl Blocked {
    /// A capture shows it from `start` on. There is none on a background thread.
    pub fn since(start: Ticks) -> Option<Self> {
        (!IS_BACKGROUND.get()).then(|| {
            steps::set_waiting(Wait::Others, true);
            Self { start }
        })
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        static NAME: LazyLock<Name> = LazyLock::new(|| Name::new(BLOCKED_CATEGORY, "store"));
        steps::set_waiting(Wait::Others, false);
        record_until_now(&NAME, self.start);
    }
}

/// Records that this thread has been in a store's barrier from `start` until now.
pub fn record_barrier(start: Ticks) {
    static NAME: LazyLock<Name> = LazyLock::new(|| Name::new(COLLECTIVE_CATEGORY, "barrier"));
    record_until_now(&NAME, start);
}

#[inline]
fn record_until_now(name: &LazyLock<Name>, start: Ticks) {
    if start != 0 && !IS_BACKGROUND.get() {
        let end = recorder::now();
        recorder::record(Event::Span { name: **name, start, end });
    }
}
