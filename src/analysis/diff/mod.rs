//! What changed between two runs' reports, as data, which is also its JSON. `docs/diff.md` gives the method.
//!
//! This module pairs up the runs' workers, servers, phases and keys. `threshold` tests each pair of times against its
//! `noise`, and the result is a `change`.

mod change;
mod noise;
mod threshold;

use std::collections::{HashMap, HashSet};

use serde::Serialize;

pub use self::change::{Change, ChangeVerdict, LoadChange};
use self::noise::LEAST_BATCHED_STEPS;
use self::threshold::{CONFIDENCE, Figure, Sample, Threshold};
use super::report::{Finding, Report, Split, Verdict, WorkerRow};
use super::text::short_list;

/// The version of the diff's JSON.
const VERSION: u32 = 1;

/// The differences between two runs. Times are in milliseconds per step.
#[derive(Serialize)]
pub struct Diff<'a> {
    /// The version of this form as JSON.
    pub version: u32,
    /// How sure it is that nothing in a list is called a change by chance.
    pub confidence: f64,
    /// The earlier run.
    pub before: RunSummary<'a>,
    /// The later run.
    pub after: RunSummary<'a>,
    /// The mean step.
    pub step: Change<'a>,
    /// The parts of the step.
    pub split: Vec<Change<'a>>,
    /// The phases of either run.
    pub phases: Vec<Change<'a>>,
    /// The workers of both runs.
    pub workers: Vec<WorkerChange<'a>>,
    /// The servers of both runs.
    pub servers: Vec<LoadChange<'a>>,
    /// The keys of both runs.
    pub keys: Vec<LoadChange<'a>>,
    /// What only the later run has.
    pub added: Unmatched<'a>,
    /// What only the earlier run has.
    pub removed: Unmatched<'a>,
    /// What limits the comparison.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct RunSummary<'a> {
    pub steps: usize,
    pub workers: usize,
    pub servers: usize,
    pub step_ms: f64,
    pub median_step_ms: f64,
    pub p99_step_ms: f64,
    pub findings: &'a [Finding],
    pub notes: &'a [String],
}

#[derive(Serialize)]
pub struct WorkerChange<'a> {
    pub node: &'a str,
    pub split: Vec<Change<'a>>,
    pub phases: Vec<Change<'a>>,
}

/// What one run has and the other lacks.
#[derive(Serialize)]
pub struct Unmatched<'a> {
    /// Findings are the same if they have the same kind, node and key.
    pub findings: Vec<&'a Finding>,
    pub phases: Vec<&'a str>,
    pub workers: Vec<&'a str>,
    pub servers: Vec<&'a str>,
    pub keys: Vec<&'a str>,
}

impl<'a> RunSummary<'a> {
    fn new(report: &'a Report) -> Self {
        Self {
            steps: report.steps,
            workers: report.workers.len(),
            servers: report.servers.len(),
            step_ms: report.step_ms,
            median_step_ms: report.median_step_ms,
            p99_step_ms: report.p99_step_ms,
            findings: &report.findings,
            notes: &report.notes,
        }
    }
}

/// The rows that have the same name in both runs.
fn matched<'a, Row>(before: &'a [Row], after: &'a [Row], name: fn(&Row) -> &str) -> Vec<(&'a Row, &'a Row)> {
    let after: HashMap<&str, &Row> = after.iter().map(|row| (name(row), row)).collect();
    before.iter().filter_map(|row| Some((row, *after.get(name(row))?))).collect()
}

/// The names in `rows` that `others` lacks.
fn missing<'a, Row>(rows: &'a [Row], others: &[Row], name: fn(&Row) -> &str) -> Vec<&'a str> {
    let others: HashSet<&str> = others.iter().map(name).collect();
    rows.iter().map(name).filter(|name| !others.contains(name)).collect()
}

impl<'a> Unmatched<'a> {
    fn new(run: &'a Report, other: &Report) -> Self {
        let is_same = |a: &Finding, b: &Finding| a.kind == b.kind && a.node == b.node && a.key == b.key;
        let is_unmatched = |finding: &&Finding| !other.findings.iter().any(|other| is_same(finding, other));
        Self {
            findings: run.findings.iter().filter(is_unmatched).collect(),
            phases: missing(&run.phases, &other.phases, |time| &time.phase),
            workers: missing(&run.workers, &other.workers, |row| &row.node),
            servers: missing(&run.servers, &other.servers, |row| &row.node),
            keys: missing(&run.keys, &other.keys, |row| &row.key),
        }
    }

    /// A heading and a short list for each sort of name that it has any of.
    pub fn name_lists(&self, shown: usize) -> Vec<(&'static str, String)> {
        let lists = [
            ("Workers", &self.workers),
            ("Servers", &self.servers),
            ("Phases", &self.phases),
            ("Keys", &self.keys),
        ];
        let filled = lists.into_iter().filter(|(_, names)| !names.is_empty());
        filled.map(|(what, names)| (what, short_list(names, shown))).collect()
    }
}

impl<'a> Diff<'a> {
    /// Compares two runs, which may differ in their nodes, phases and keys.
    pub fn new(before: &'a Report, after: &'a Report) -> Self {
        let added = Unmatched::new(after, before);
        let parts: Vec<Figure> = (0..Split::NAMES.len()).map(Figure::Part).collect();
        let phases = before.phases.iter().map(|time| time.phase.as_str()).chain(added.phases.iter().copied());
        let phases: Vec<Figure> = phases.map(Figure::Phase).collect();
        let old_job = Sample::of_job(before);
        let new_job = Sample::of_job(after);
        let threshold = |times: usize| Threshold::new(before.step_ms, times);

        let workers = matched(&before.workers, &after.workers, |row| &row.node);
        let worker_threshold = threshold(workers.len() * (parts.len() + phases.len()));
        let compare_worker = |(old, new): (&'a WorkerRow, &'a WorkerRow)| WorkerChange {
            node: &old.node,
            split: worker_threshold.compare_all(&parts, Sample::of_worker(old), Sample::of_worker(new)),
            phases: worker_threshold.compare_all(&phases, Sample::of_worker(old), Sample::of_worker(new)),
        };

        // Servers and keys have no times for each step. They add up to the server work, and get its noise.
        let servers = matched(&before.servers, &after.servers, |row| &row.node);
        let keys = matched(&before.keys, &after.keys, |row| &row.key);
        let server_work = Figure::Part(Split::NAMES.len() - 1);
        let load_noise_ms = |rows: usize| threshold(rows).compare(server_work, old_job, new_job).noise_ms;
        let server_noise_ms = load_noise_ms(servers.len());
        let key_noise_ms = load_noise_ms(keys.len());

        let step = threshold(1).compare(Figure::Step, old_job, new_job);
        Self {
            version: VERSION,
            confidence: CONFIDENCE,
            before: RunSummary::new(before),
            after: RunSummary::new(after),
            notes: notes(before, after, &step),
            step,
            split: threshold(parts.len()).compare_all(&parts, old_job, new_job),
            phases: threshold(phases.len()).compare_all(&phases, old_job, new_job),
            workers: workers.into_iter().map(compare_worker).collect(),
            servers: servers
                .iter()
                .map(|(old, new)| LoadChange::of_server(old, new, server_noise_ms))
                .collect(),
            keys: keys.iter().map(|(old, new)| LoadChange::of_key(old, new, key_noise_ms)).collect(),
            added,
            removed: Unmatched::new(before, after),
        }
    }
}

fn notes(before: &Report, after: &Report, step: &Change) -> Vec<String> {
    let mut notes = Vec::new();
    if step.verdict == ChangeVerdict::TooFewSteps {
        notes.push(format!(
            "telling a change from noise takes {LEAST_BATCHED_STEPS} steps of every worker in each run"
        ));
    }
    if before.workers.len() != after.workers.len() && before.steps.min(after.steps) > 0 {
        notes.push(
            "the runs have different numbers of workers, so a step may not be the same work".to_owned(),
        );
    }
    for (name, run, other) in [("earlier", before, after), ("later", after, before)] {
        if run.verdict == Verdict::Inconclusive && !other.findings.is_empty() {
            notes.push(format!(
                "the {name} run's report is inconclusive, so it may have the other's causes too"
            ));
        }
    }
    notes
}

#[cfg(test)]
mod tests {
    use super::ChangeVerdict::{Faster, Slower, TooFewSteps, WithinNoise};
    use super::noise::mean;
    use super::*;
    use crate::analysis::report::Series;

    /// A job whose workers only compute, for as long as `ms` says for a worker and a step.
    fn job(workers: usize, steps: usize, mut ms: impl FnMut(usize, usize) -> f64) -> Report {
        let computing = |compute_ms| Split { compute_ms, ..Split::default() };
        let row = |rank| {
            let times: Vec<f64> = (0..steps).map(|step| ms(rank, step)).collect();
            WorkerRow {
                node: format!("worker{rank}"),
                step_ms: mean(&times),
                split: computing(mean(&times)),
                late_ms: 0.0,
                round_trip_ms: None,
                phases: Vec::new(),
                series: Series {
                    splits: times.iter().copied().map(computing).collect(),
                    step_ms: times,
                    ..Series::default()
                },
            }
        };
        let workers: Vec<WorkerRow> = (0..workers).map(row).collect();
        let step_ms = mean(&workers.iter().map(|row| row.step_ms).collect::<Vec<_>>());
        Report { steps, step_ms, split: computing(step_ms), workers, ..Report::default() }
    }

    /// How a run differs from a steady one of 100 ms per step.
    fn from_steady(steps: usize, ms: impl Fn(usize) -> f64) -> (ChangeVerdict, f64) {
        let before = job(1, steps, |_, _| 100.0);
        let after = job(1, steps, |_, step| ms(step));
        let step = Diff::new(&before, &after).step;
        (step.verdict, step.established_ms.round())
    }

    #[test]
    fn a_steady_change_counts_if_it_is_over_the_floor() {
        assert_eq!(from_steady(100, |_| 102.0), (Slower, 2.0));
        assert_eq!(from_steady(100, |_| 98.0), (Faster, -2.0));
        assert_eq!(from_steady(100, |_| 100.9), (WithinNoise, 0.0));
        assert_eq!(from_steady(9, |_| 500.0), (TooFewSteps, 0.0));
    }

    #[test]
    fn one_long_step_is_no_change_and_hides_none() {
        assert_eq!(from_steady(100, |step| if step == 7 { 5000.0 } else { 100.0 }), (WithinNoise, 0.0));
        assert_eq!(from_steady(100, |step| if step == 7 { 5000.0 } else { 120.0 }), (Slower, 20.0));
    }

    #[test]
    fn regular_pauses_count_though_the_median_stays() {
        assert_eq!(from_steady(200, |step| if step % 20 == 0 { 500.0 } else { 100.0 }), (Slower, 20.0));
    }

    #[test]
    fn of_many_noisy_workers_only_the_one_that_changed_is_named() {
        let mut random = fastrand::Rng::with_seed(1);
        let before = job(256, 100, |_, _| 80.0 + 40.0 * random.f64());
        let after = job(256, 100, |rank, _| if rank == 77 { 100.0 } else { 80.0 } + 40.0 * random.f64());
        let diff = Diff::new(&before, &after);
        let changed = diff.workers.iter().filter(|worker| worker.split.iter().any(Change::is_real));
        assert_eq!(changed.map(|worker| worker.node).collect::<Vec<_>>(), ["worker77"]);
    }
}
