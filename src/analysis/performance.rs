//! A running job's speed as data, which is also its JSON in `kvscope status` and `KVScopeGetStats`. It is the
//! `report` on the last few seconds, with the whole run's history. Times are in milliseconds per step unless their
//! names say otherwise.

use serde::Serialize;

use super::report::{Finding, PhaseTime, Report, Split, Verdict, WorkerRow};
use super::statistics::mean;

/// How fast a job is now, why, and how fast it has been.
#[derive(Default, Serialize)]
pub struct Performance {
    /// How many steps the job has completed since it began.
    pub steps: u64,
    /// How many of the latest steps were measured. With none, the figures below are zero.
    pub recent_steps: usize,
    /// How long ago the last of those ended, in milliseconds. It grows while the job stands still.
    pub idle_ms: f64,
    /// `sync` or `async`.
    pub mode: &'static str,
    /// The mean length of a recent step.
    pub step_ms: f64,
    /// Half of the recent steps take no longer than this.
    pub median_step_ms: f64,
    /// 99% of the recent steps take no longer than this.
    pub p99_step_ms: f64,
    /// The parts of `step_ms`.
    pub split: Split,
    /// The parts of its compute. Empty if the job has no phases.
    pub phases: Vec<PhaseTime>,
    /// Whether there is a finding and, if there is none, whether that means that all is well.
    pub verdict: Verdict,
    /// The costliest first.
    pub findings: Vec<Finding>,
    /// In the order of their ranks.
    pub workers: Vec<WorkerPerformance>,
    /// In the order of their ranks.
    pub servers: Vec<ServerPerformance>,
    /// The whole run, the oldest first, in at most [`Performance::MAX_HISTORY`] ranges of steps.
    pub history: Vec<HistoryRange>,
    /// What limits the verdict.
    pub notes: Vec<String>,
}

impl Performance {
    /// The most ranges in a history.
    pub const MAX_HISTORY: usize = crate::trace::summary::MAX_RANGES;
    /// The most times in a worker's series.
    pub const MAX_SERIES: usize = 32;

    /// Whether a finding names this node.
    pub fn blames(&self, node: &str) -> bool {
        self.findings.iter().any(|finding| finding.node.as_deref() == Some(node))
    }
}

/// One worker's recent steps.
#[derive(Default, Serialize)]
pub struct WorkerPerformance {
    /// Its name, such as `worker0`.
    pub node: String,
    /// Its mean step, which is `own_ms` and `blocked_ms` together.
    pub step_ms: f64,
    /// The time in which it waits for nobody. Only this is blamed on it.
    pub own_ms: f64,
    /// The time in which it waits for other workers, the network or the servers.
    pub blocked_ms: f64,
    /// How much less than the other workers it waits. Without rounds: how much longer it takes.
    pub late_ms: f64,
    /// Its own time in up to [`Performance::MAX_SERIES`] ranges of the recent steps, the oldest first. In a
    /// synchronous job every worker has the same ranges.
    pub recent_own_ms: Vec<f64>,
}

/// One server's recent steps.
#[derive(Default, Serialize)]
pub struct ServerPerformance {
    /// Its name, such as `server0`.
    pub node: String,
    /// The time of its sums, updates and lookups.
    pub busy_ms: f64,
    /// What one worker pushes to it in a step.
    pub bytes: u64,
}

/// Some steps in a row.
#[derive(Default, Serialize)]
pub struct HistoryRange {
    /// When the first began, in milliseconds since 1970.
    pub start_unix_ms: u64,
    /// When the last ended.
    pub end_unix_ms: u64,
    /// The number of the first.
    pub first_step: u64,
    /// How many there are.
    pub steps: u64,
    /// Their mean length.
    pub step_ms: f64,
    /// The longest one's length.
    pub max_step_ms: f64,
    /// The part of `step_ms` in which a worker was blocked.
    pub blocked_ms: f64,
}

impl From<Report> for Performance {
    fn from(report: Report) -> Self {
        Self {
            recent_steps: report.steps,
            mode: report.mode,
            step_ms: report.step_ms,
            median_step_ms: report.median_step_ms,
            p99_step_ms: report.p99_step_ms,
            split: report.split,
            verdict: report.verdict,
            workers: report.workers.iter().map(describe_worker).collect(),
            phases: report.phases,
            findings: report.findings,
            notes: report.notes,
            ..Self::default()
        }
    }
}

fn describe_worker(row: &WorkerRow) -> WorkerPerformance {
    let splits = &row.series.splits;
    let ranges = splits.chunks(splits.len().div_ceil(Performance::MAX_SERIES).max(1));
    WorkerPerformance {
        node: row.node.clone(),
        step_ms: row.step_ms,
        own_ms: row.split.compute_ms,
        blocked_ms: row.split.blocked_ms(),
        late_ms: row.late_ms,
        recent_own_ms: ranges.map(|range| mean(range.iter().map(|split| split.compute_ms))).collect(),
    }
}
