//! Long delays in some steps: a checkpoint, an evaluation, a garbage collection, an exchange that stalls.

use std::collections::{BTreeMap, BTreeSet};

use super::advice;
use crate::analysis::diagnosis::Diagnosis;
use crate::analysis::own_time::OwnTime;
use crate::analysis::report::{Evidence, Finding};
use crate::analysis::run::{Run, milliseconds};
use crate::analysis::statistics::{largest, mean, median};
use crate::analysis::text::human_ms;
use crate::timeline::unquote;

/// What happens more often than once in this many steps, or in this many steps in a row, is a habit.
const RARE: usize = 8;
const IN_A_ROW: usize = 3;
/// A worker is named for the pauses if it has this share of their time.
const MOSTLY: f64 = 0.8;

/// One step of one worker.
struct Pause {
    worker: usize,
    step: usize,
    /// By how much it exceeds the worker's median, in each phase.
    excess: Vec<f32>,
}

impl Pause {
    fn ms(&self) -> f64 {
        f64::from(self.excess.iter().sum::<f32>())
    }
}

pub struct Pauses {
    /// Those that most workers make in the same step, and the rest.
    together: Vec<Pause>,
    alone: Vec<Pause>,
}

/// The steps that exceed the median by a whole typical step.
fn long(series: &[f64], step_ms: f64) -> Vec<usize> {
    let limit = median(series.iter().copied()).unwrap_or(0.0) + step_ms;
    (0..series.len()).filter(|&step| series[step] >= limit).collect()
}

/// The same, if they are rare.
fn rare_and_long(series: &[f64], step_ms: f64) -> Vec<usize> {
    let long = long(series, step_ms);
    let runs = long.chunk_by(|a, b| a + 1 == *b).filter(|run| run.len() < IN_A_ROW);
    let mut isolated: Vec<usize> = runs.flatten().copied().collect();
    // A habit may hide a pause that is far longer still.
    if RARE * isolated.len() > series.len() {
        let habit = median(isolated.iter().map(|&step| series[step])).unwrap_or(0.0);
        isolated.retain(|&step| series[step] >= 3.0 * habit);
    }
    if RARE * isolated.len() > series.len() { Vec::new() } else { isolated }
}

fn remove(pauses: &[Pause], own: &mut OwnTime) {
    for Pause { worker, step, excess } in pauses {
        own.step_mut(*worker, *step)
            .iter_mut()
            .zip(excess)
            .for_each(|(ms, excess)| *ms = (*ms - excess).max(0.0));
    }
}

impl Pauses {
    /// Finds the rare ones, and takes them out of `own`.
    pub fn take_rare(run: &Run, own: &mut OwnTime, step_ms: f64) -> Self {
        let pauses = Self::find(run, own, step_ms, rare_and_long);
        [&pauses.together, &pauses.alone].into_iter().for_each(|pauses| remove(pauses, own));
        pauses
    }

    /// Adds the long steps that no slow worker has explained, however frequent. Those that go from worker to worker are
    /// left in `own`, as imbalance.
    pub fn take_the_rest(&mut self, run: &Run, own: &mut OwnTime, step_ms: f64) {
        let Self { together, mut alone } = Self::find(run, own, step_ms, long);
        let worker = culprit(run, &alone);
        alone.retain(|pause| Some(pause.worker) == worker);
        [&together, &alone].into_iter().for_each(|pauses| remove(pauses, own));
        self.together.extend(together);
        self.alone.extend(alone);
    }

    fn find(run: &Run, own: &OwnTime, step_ms: f64, choose: fn(&[f64], f64) -> Vec<usize>) -> Self {
        let mut by_step = BTreeMap::<usize, Vec<Pause>>::new();
        for worker in own.workers() {
            let steps = choose(&own.totals(worker), step_ms.max(run.workers[worker].doubt_ms));
            let phases = own.phases().take_while(|_| !steps.is_empty());
            let usual: Vec<f64> = phases.filter_map(|phase| median(own.series(worker, phase))).collect();
            for step in steps {
                let excess = own.step(worker, step).iter().zip(&usual).map(|(ms, &usual)| ms - usual as f32);
                by_step.entry(step).or_default().push(Pause { worker, step, excess: excess.collect() });
            }
        }
        let mut pauses = Self { together: Vec::new(), alone: Vec::new() };
        for in_step in by_step.into_values() {
            if !run.is_async && 2 * in_step.len() > run.workers.len().max(2) {
                pauses.divide(in_step, step_ms);
            } else {
                pauses.alone.extend(in_step);
            }
        }
        pauses
    }

    /// Adds the pauses that most workers make in one step. One that is a whole step longer than the median is also a
    /// pause of that worker's own, as when all restart their loaders and one evaluates.
    fn divide(&mut self, mut in_step: Vec<Pause>, step_ms: f64) {
        in_step.sort_by(|a, b| a.ms().total_cmp(&b.ms()));
        let common = in_step[(in_step.len() - 1) / 2].excess.clone();
        for mut pause in in_step {
            let own = Pause {
                excess: pause.excess.iter().zip(&common).map(|(ms, common)| ms - common).collect(),
                ..pause
            };
            if own.ms() >= step_ms.max(pause.ms() / 2.0) {
                pause.excess.clone_from(&common);
                self.alone.push(own);
            }
            self.together.push(pause);
        }
    }

    pub fn findings(&self, diagnosis: &Diagnosis) -> Vec<Finding> {
        [&self.together, &self.alone].into_iter().filter_map(|pauses| describe(diagnosis, pauses)).collect()
    }
}

/// The worker that has most of the pauses' time, if one has.
fn culprit(run: &Run, pauses: &[Pause]) -> Option<usize> {
    let mut by_worker = vec![0.0; run.workers.len()];
    pauses.iter().for_each(|pause| by_worker[pause.worker] += pause.ms());
    let worst = largest(by_worker.iter().copied());
    (by_worker[worst] >= MOSTLY * by_worker.iter().sum::<f64>()).then_some(worst)
}

fn describe(diagnosis: &Diagnosis, pauses: &[Pause]) -> Option<Finding> {
    let run = diagnosis.run;
    let longest = pauses.iter().max_by(|a, b| a.ms().total_cmp(&b.ms()))?;
    let saving = diagnosis.change(|own| remove(pauses, own));
    if saving.ms < diagnosis.threshold {
        return None;
    }
    let culprit = culprit(run, pauses);
    let shown: Vec<&Pause> =
        pauses.iter().filter(|pause| culprit.is_none_or(|worker| worker == pause.worker)).collect();

    let in_phase = |phase: usize| shown.iter().map(|pause| f64::from(pause.excess[phase])).sum();
    let phase = advice::phase_name(run, largest((0..run.phases.len()).map(in_phase)));
    let mut steps: Vec<u32> =
        shown.iter().map(|pause| run.workers[pause.worker].steps[pause.step].number).collect();
    steps.sort_unstable();
    steps.dedup();
    let node = culprit.map(|worker| run.workers[worker].node.clone());
    let pausing = BTreeSet::from_iter(pauses.iter().map(|pause| pause.worker)).len();
    let length = mean(shown.iter().map(|pause| pause.ms()));
    let message = format!(
        "{} for {} ms in {}{}, which costs {} ms per step.{} {}",
        node.as_ref().map_or_else(|| format!("{pausing} workers pause"), |node| format!("{node} pauses")),
        human_ms(length),
        advice::list_steps(&steps),
        phase.as_deref().map(|phase| format!(", {}", advice::place(phase))).unwrap_or_default(),
        human_ms(saving.ms),
        span_during(run, longest)
            .map(|span| format!(" The time goes to its span {span:?}."))
            .unwrap_or_default(),
        advice::for_pauses(phase.as_deref(), &steps)
    );
    let usual = diagnosis.replay.own.total(longest.worker, longest.step) - longest.ms();
    let evidence =
        Evidence::pair("own time in a step with a pause", usual + length, "in another step", usual);
    Some(saving.explain(Finding {
        kind: "pauses",
        node,
        message,
        phase,
        steps,
        evidence,
        ..Finding::default()
    }))
}

/// The shortest of the program's own spans that covers most of a pause.
fn span_during(run: &Run, pause: &Pause) -> Option<String> {
    let worker = &run.workers[pause.worker];
    let step = worker.steps[pause.step];
    let spans =
        worker.process?.activity.annotations.iter().map(|(name, annotation)| (annotation.longest, name));
    let inside = spans.filter(|(span, _)| step.start <= span.start && span.end <= step.end);
    let long = inside.filter(|(span, _)| milliseconds(span.length()) >= pause.ms() / 2.0);
    long.min_by_key(|&(span, name)| (span.length(), name)).map(|(_, name)| unquote(name).into_owned())
}

/// The rare steps in which the exchange itself stood still, whatever they cost.
pub fn stalls(diagnosis: &Diagnosis, step_ms: f64) -> Option<Finding> {
    let run = diagnosis.run;
    let steps = if run.is_async { 0 } else { run.steps() };
    let transfers: Vec<f64> = (0..steps)
        .map(|step| mean(diagnosis.replay.splits.iter().map(|splits| splits[step].transfer_ms)))
        .collect();
    let stalled = rare_and_long(&transfers, step_ms);
    let usual = median(transfers.iter().copied()).filter(|_| !stalled.is_empty())?;
    let length = mean(stalled.iter().map(|&step| transfers[step] - usual));
    let saving = diagnosis.subtract(length * stalled.len() as f64 / steps as f64);
    let steps: Vec<u32> = stalled.iter().map(|&step| run.workers[0].steps[step].number).collect();
    let message = format!(
        "The exchange stalls for {} ms in {} with no worker here late, which costs {} ms per step. Look for lost packets, a \
         busy server or host, or a large transfer that only those steps make.",
        human_ms(length),
        advice::list_steps(&steps),
        human_ms(saving.ms)
    );
    let evidence =
        Evidence::pair("transfer in a step with a stall", usual + length, "in another step", usual);
    Some(saving.explain(Finding { kind: "pauses", message, steps, evidence, ..Finding::default() }))
}
