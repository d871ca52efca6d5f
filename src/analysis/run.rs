//! The model of a run: for each worker its steps, its own time by phase, when it was blocked, and its part in each
//! exchange. `readers` fill it from each kind of trace, `replay` runs it again, and the findings see nothing else.

use crate::timeline::ProcessTrace;
use crate::timeline::activity::Span;

/// The phase of own time that lies in no other.
pub const OTHER_PHASE: &str = "other";

/// The note for a recording of several jobs.
pub const SEVERAL_JOBS_NOTE: &str =
    "the files hold more than one job; this is the latest that made some steps";

/// One worker's part in an exchange: a collective, or one round of one key.
#[derive(Clone, Copy)]
pub struct Transfer {
    /// The exchange's number, which is small. No part can end before every contribution is launched.
    pub exchange: u32,
    /// A pull waits for the others, but nobody waits for it.
    pub contributes: bool,
    pub launch: i64,
    pub end: i64,
}

#[derive(Default)]
pub struct Worker<'a> {
    pub node: String,
    /// In order, and apart. In a synchronous run every worker has the same numbers.
    pub steps: Vec<Span>,
    /// In order, and numbered by their places in the run's list. Where they nest, the innermost counts.
    pub phases: Vec<Span>,
    /// In order, and apart. All other time is the worker's own.
    pub blocked: Vec<Span>,
    pub transfers: Vec<Transfer>,
    /// Whether its loader works all the time, and so could not keep up with a shorter step.
    pub has_busy_loader: bool,
    /// How much of its own time per step may really have passed on its link.
    pub doubt_ms: f64,
    /// Its trace, if it has one.
    pub process: Option<&'a ProcessTrace>,
}

#[derive(Default)]
pub struct Run<'a> {
    pub workers: Vec<Worker<'a>>,
    /// Their names. The last is [`OTHER_PHASE`].
    pub phases: Vec<String>,
    pub is_async: bool,
    /// Whether some of the job's workers are not here, so that a wait for them looks like a transfer.
    pub lacks_workers: bool,
    /// Whether workers wait where the trace cannot see it, so that a wait looks like own time.
    pub lacks_waits: bool,
    /// How much of the blocked time per step may really be compute.
    pub doubt_ms: f64,
    /// Whether blocked time was recorded, and not estimated from requests.
    pub has_exact_waits: bool,
    /// The size of one worker's collectives per step, or 0 if the trace does not say.
    pub collective_bytes: f64,
    /// What limits the model.
    pub notes: Vec<String>,
}

impl Run<'_> {
    /// A run of no workers.
    pub fn empty() -> Self {
        Self { phases: vec![OTHER_PHASE.to_owned()], ..Self::default() }
    }

    /// The most steps that any worker has.
    pub fn steps(&self) -> usize {
        self.workers.iter().map(|worker| worker.steps.len()).max().unwrap_or(0)
    }

    pub fn phase(&self, name: &str) -> Option<usize> {
        self.phases.iter().position(|phase| phase == name)
    }
}

pub fn milliseconds(ns: i64) -> f64 {
    ns as f64 / 1e6
}
