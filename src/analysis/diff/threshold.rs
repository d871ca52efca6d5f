//! Tests whether a time has changed between two runs: it takes the time's steps from each report, asks `noise` what
//! chance could explain, and makes a `change` of that.

use super::change::{Change, ChangeVerdict};
use super::noise::{Batches, margin, mean};
use crate::analysis::report::{PhaseTime, Report, Split, WorkerRow};

/// How sure it is that nothing in a list is called a change by chance.
pub const CONFIDENCE: f64 = 0.95;
/// A change of less than this share of the earlier step counts as noise, however steady the runs are.
const NOISE_FLOOR: f64 = 0.01;

/// A time that a worker spends in each step.
#[derive(Clone, Copy)]
pub enum Figure<'a> {
    Step,
    /// Its place in `Split::parts`.
    Part(usize),
    Phase(&'a str),
}

/// The workers of one run whose times are compared, which is all of them or one, and their means.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    workers: &'a [WorkerRow],
    step_ms: f64,
    split: &'a Split,
    phases: &'a [PhaseTime],
}

impl<'a> Sample<'a> {
    pub fn of_job(report: &'a Report) -> Self {
        Self {
            workers: &report.workers,
            step_ms: report.step_ms,
            split: &report.split,
            phases: &report.phases,
        }
    }

    pub fn of_worker(row: &'a WorkerRow) -> Self {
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
pub struct Threshold {
    floor_ms: f64,
    /// The chance that one test calls noise a change.
    risk: f64,
}

impl Threshold {
    /// The risk is divided among the tests (Bonferroni's correction), of which each time has two.
    pub fn new(step_ms: f64, times: usize) -> Self {
        Self { floor_ms: NOISE_FLOOR * step_ms, risk: (1.0 - CONFIDENCE) / (2 * times.max(1)) as f64 }
    }

    fn noise_ms(self, before: &[f64], after: &[f64]) -> f64 {
        margin(before, after, self.risk).max(self.floor_ms)
    }

    pub fn compare<'a>(self, figure: Figure<'a>, before: Sample, after: Sample) -> Change<'a> {
        let name = match figure {
            Figure::Step => "step",
            Figure::Part(at) => Split::NAMES[at],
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

    pub fn compare_all<'a>(self, figures: &[Figure<'a>], before: Sample, after: Sample) -> Vec<Change<'a>> {
        figures.iter().map(|&figure| self.compare(figure, before, after)).collect()
    }
}
