//! Holds copies back until the work that the program had queued before their call has ended.
//!
//! A thread polls the first event of each stream. Sleeping in the driver instead would let one slow stream hold up
//! the others, and nothing could wake it when the job fails.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::base::{Error, Result};
use crate::cuda::{Event, Gpu, Stream};

/// The end of one call's wait for its stream.
pub struct Gate {
    stream: usize,
    event: Event,
    /// Set when it opens. After an error its copies are not made.
    outcome: OnceLock<Result<()>>,
}

impl Gate {
    /// One that opens after the work queued so far on the caller's stream.
    pub fn new(gpu: &'static Gpu) -> Result<Arc<Self>> {
        let stream = Stream::callers(gpu)?;
        Ok(Arc::new(Self { stream: stream.id(), event: stream.mark()?, outcome: OnceLock::new() }))
    }

    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    /// Asks the driver how the wait has ended, if it has.
    pub fn poll(&self) -> Option<Result<()>> {
        self.event.has_happened().map(|happened| happened.then_some(())).transpose()
    }
}

/// How long to sleep between polls. A wait is prolonged by a small share of itself.
pub fn poll_period(waited: Duration) -> Duration {
    (waited / 256).clamp(Duration::from_micros(40), Duration::from_millis(2))
}

/// For each stream, its gates in order, with the numbers of the tasks behind them.
#[derive(Default)]
pub struct ClosedGates(FxHashMap<usize, VecDeque<Waiting>>);

type Waiting = (Arc<Gate>, Vec<usize>);

impl ClosedGates {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, gate: &Arc<Gate>, task: usize) {
        let gates = self.0.entry(gate.stream).or_default();
        match gates.back_mut().filter(|(last, _)| Arc::ptr_eq(last, gate)) {
            Some((_, tasks)) => tasks.push(task),
            None => gates.push_back((gate.clone(), vec![task])),
        }
    }

    /// Those that can open next.
    pub fn firsts(&self) -> Vec<Arc<Gate>> {
        self.0.values().filter_map(|gates| Some(gates.front()?.0.clone())).collect()
    }

    /// Opens one of the [`firsts`](Self::firsts), and returns the tasks behind it.
    pub fn open_first(&mut self, gate: &Arc<Gate>, outcome: Result<()>) -> Vec<usize> {
        gate.outcome.get_or_init(|| outcome);
        let Some(gates) = self.0.get_mut(&gate.stream) else { return Vec::new() };
        let is_first = gates.front().is_some_and(|(first, _)| Arc::ptr_eq(first, gate));
        let tasks = is_first.then(|| gates.pop_front()).flatten().map(|(_, tasks)| tasks);
        if gates.is_empty() {
            self.0.remove(&gate.stream);
        }
        tasks.unwrap_or_default()
    }

    /// Opens with an error those that `is_cancelled` picks. Returns the tasks behind them.
    pub fn cancel(&mut self, is_cancelled: impl Fn(&Arc<Gate>) -> bool, error: &Error) -> Vec<usize> {
        let mut freed = Vec::new();
        self.0.retain(|_, gates| {
            for (gate, tasks) in gates.iter_mut().filter(|(gate, _)| is_cancelled(gate)) {
                gate.outcome.get_or_init(|| Err(error.clone()));
                freed.append(tasks);
            }
            gates.retain(|(_, tasks)| !tasks.is_empty());
            !gates.is_empty()
        });
        freed
    }
}
