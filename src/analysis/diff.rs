//! What changed between two runs' reports, as data, which is also its JSON. `noise` says what chance
//! could explain, and `docs/diff.md` gives the method.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::noise::{Batches, LEAST_BATCHED_STEPS, margin, mean};
use super::report::{Finding, KeyRow, PhaseTime, Report, ServerRow, Split, Verdict, WorkerRow};
use super::text::short_list;

/// The version of the diff's JSON.
const VERSION: u32 = 1;
/// How sure it is that nothing in a list is called a change by chance.
const CONFIDENCE: f64 = 0.95;
/// A change of less than this share of the earlier step counts as noise, however steady the runs are.
const NOISE_FLOOR: f64 = 0.01;
/// Sparse pushes vary in size, so a size has changed only if it is off by more than this share.
const SIZE_TOLERANCE: f64 = 0.05;
/// The names of `Split::parts` in JSON.
const PARTS: [&str; 4] = ["compute", "transfer", "wait", "server"];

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

/// One time in both runs.
#[derive(Serialize)]
pub struct Change<'a> {
    /// What takes the time.
    pub name: &'a str,
    /// The earlier mean, which is zero for a phase that is new.
    pub before_ms: f64,
    /// The later mean.
    pub after_ms: f64,
    /// The later less the earlier.
    pub change_ms: f64,
    /// The largest change of the mean that counts as noise.
    pub noise_ms: Option<f64>,
    /// As much of the change as is established: all of it, or the change of the medians, or zero.
    pub established_ms: f64,
    /// Which way it went.
    pub verdict: ChangeVerdict,
}

/// Whether a time changed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeVerdict {
    /// It takes longer, beyond noise.
    Slower,
    /// It takes less time, beyond noise.
    Faster,
    /// Chance could explain the difference.
    WithinNoise,
    /// The noise cannot be estimated.
    TooFewSteps,
}

#[derive(Serialize)]
pub struct WorkerChange<'a> {
    pub node: &'a str,
    pub split: Vec<Change<'a>>,
    pub phases: Vec<Change<'a>>,
}

/// A server's sums and updates, or a key's update, and what one worker pushes to it.
#[derive(Serialize)]
pub struct LoadChange<'a> {
    /// The name and the time.
    #[serde(flatten)]
    pub time: Change<'a>,
    /// The earlier size.
    pub before_bytes: u64,
    /// The later size.
    pub after_bytes: u64,
    /// Whether the sizes differ by more than sparse pushes do.
    pub resized: bool,
    /// Whether it is a key that is now on other servers.
    pub moved: bool,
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

/// A time that a worker spends in each step.
#[derive(Clone, Copy)]
enum Figure<'a> {
    Step,
    /// Its place in `Split::parts`.
    Part(usize),
    Phase(&'a str),
}

/// The workers of one run whose times are compared, which is all of them or one, and their means.
#[derive(Clone, Copy)]
struct Sample<'a> {
    workers: &'a [WorkerRow],
    step_ms: f64,
    split: &'a Split,
    phases: &'a [PhaseTime],
}

impl<'a> Sample<'a> {
    fn of_job(report: &'a Report) -> Self {
        Self {
            workers: &report.workers,
            step_ms: report.step_ms,
            split: &report.split,
            phases: &report.phases,
        }
    }

    fn of_worker(row: &'a WorkerRow) -> Self {
        Self {
            workers: std::slice::from_ref(row),
            step_ms: row.step_ms,
            split: &row.split,
            phases: &row.phases,
        }
    }

    fn phase_index(&self, name: &str) -> Option<usize> {
        self.phases.iter().position(|time| time.phase == name)
    }

    fn mean_ms(&self, figure: Figure) -> f64 {
        match figure {
            Figure::Step => self.step_ms,
            Figure::Part(at) => self.split.parts()[at].1,
            Figure::Phase(name) => self.phase_index(name).map_or(0.0, |at| self.phases[at].ms),
        }
    }

    fn batches(&self, figure: Figure) -> Option<Batches> {
        let steps = |WorkerRow { series, .. }: &WorkerRow| match figure {
            Figure::Step => series.step_ms.clone(),
            Figure::Part(at) => series.splits.iter().map(|split| split.parts()[at].1).collect(),
            Figure::Phase(name) => self
                .phase_index(name)
                .and_then(|at| series.phase_ms.get(at).cloned())
                .unwrap_or_else(|| vec![0.0; series.step_ms.len()]),
        };
        Batches::new(&self.workers.iter().map(steps).collect::<Vec<_>>())
    }
}

/// What a change must exceed, in a list of times.
#[derive(Clone, Copy)]
struct Threshold {
    floor_ms: f64,
    /// The chance that one test calls noise a change.
    risk: f64,
}

impl Threshold {
    /// The risk is divided among the tests (Bonferroni's correction), of which each time has two.
    fn new(step_ms: f64, times: usize) -> Self {
        Self { floor_ms: NOISE_FLOOR * step_ms, risk: (1.0 - CONFIDENCE) / (2 * times.max(1)) as f64 }
    }

    fn noise_ms(self, before: &[f64], after: &[f64]) -> f64 {
        margin(before, after, self.risk).max(self.floor_ms)
    }

    fn compare<'a>(self, figure: Figure<'a>, before: Sample, after: Sample) -> Change<'a> {
        let name = match figure {
            Figure::Step => "step",
            Figure::Part(at) => PARTS[at],
            Figure::Phase(name) => name,
        };
        let batches = before.batches(figure).zip(after.batches(figure));
        let noise_ms = batches.as_ref().map(|(old, new)| self.noise_ms(&old.means, &new.means));
        let mut change = Change::new(name, before.mean_ms(figure), after.mean_ms(figure), noise_ms);
        // One very long step makes the mean so uncertain that it would hide a change in all the others.
        if let Some((old, new)) = batches.filter(|_| change.verdict == ChangeVerdict::WithinNoise) {
            let sign = change.change_ms.signum();
            let median_ms = sign * (mean(&new.medians) - mean(&old.medians));
            if median_ms > self.noise_ms(&old.medians, &new.medians) && change.change_ms.abs() > self.floor_ms
            {
                change.establish(sign * median_ms.min(change.change_ms.abs()));
            }
        }
        change
    }

    fn compare_all<'a>(self, figures: &[Figure<'a>], before: Sample, after: Sample) -> Vec<Change<'a>> {
        figures.iter().map(|&figure| self.compare(figure, before, after)).collect()
    }
}

impl<'a> Change<'a> {
    fn new(name: &'a str, before_ms: f64, after_ms: f64, noise_ms: Option<f64>) -> Self {
        let change_ms = after_ms - before_ms;
        let verdict = noise_ms.map_or(ChangeVerdict::TooFewSteps, |_| ChangeVerdict::WithinNoise);
        let mut change =
            Self { name, before_ms, after_ms, change_ms, noise_ms, established_ms: 0.0, verdict };
        if noise_ms.is_some_and(|noise_ms| change_ms.abs() > noise_ms) {
            change.establish(change_ms);
        }
        change
    }

    fn establish(&mut self, ms: f64) {
        self.established_ms = ms;
        self.verdict = if ms > 0.0 { ChangeVerdict::Slower } else { ChangeVerdict::Faster };
    }

    /// Whether it is slower or faster, beyond noise.
    pub fn is_real(&self) -> bool {
        matches!(self.verdict, ChangeVerdict::Slower | ChangeVerdict::Faster)
    }
}

impl<'a> LoadChange<'a> {
    fn new(time: Change<'a>, before_bytes: u64, after_bytes: u64, moved: bool) -> Self {
        let resized = before_bytes.abs_diff(after_bytes) as f64 > SIZE_TOLERANCE * before_bytes as f64;
        Self { time, before_bytes, after_bytes, resized, moved }
    }

    fn of_server(old: &'a ServerRow, new: &ServerRow, noise_ms: Option<f64>) -> Self {
        let time = Change::new(&old.node, old.sum_ms + old.update_ms, new.sum_ms + new.update_ms, noise_ms);
        Self::new(time, old.bytes, new.bytes, false)
    }

    fn of_key(old: &'a KeyRow, new: &KeyRow, noise_ms: Option<f64>) -> Self {
        let time = Change::new(&old.key, old.update_ms, new.update_ms, noise_ms);
        Self::new(time, old.bytes, new.bytes, old.servers != new.servers)
    }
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
        let parts: Vec<Figure> = (0..PARTS.len()).map(Figure::Part).collect();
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
        let server_work = Figure::Part(PARTS.len() - 1);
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
