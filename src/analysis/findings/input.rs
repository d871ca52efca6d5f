//! The wait for data that the workers have in common, and that no one of them is to blame for.

use crate::analysis::diagnosis::Diagnosis;
use crate::analysis::own_time::OwnTime;
use crate::analysis::report::{Evidence, Finding};
use crate::analysis::statistics::{mean, median};
use crate::analysis::text::human_ms;

pub struct SharedInput {
    phase: usize,
    /// The common wait in a step.
    ms: f64,
    /// Each worker's part of it in each step.
    waits: Vec<Vec<f32>>,
}

impl SharedInput {
    /// Takes it out of `own`, if it matters. That is the median worker's wait. But loaders prefetch while their workers
    /// are blocked, so of equally slow ones only the last is waited for. If most are busy, it is the longest wait.
    pub fn take(diagnosis: &Diagnosis, own: &mut OwnTime) -> Option<Self> {
        let run = diagnosis.run;
        let phase = run.phase("data")?;
        let means: Vec<f64> = own.workers().map(|worker| mean(own.series(worker, phase))).collect();
        let are_busy =
            2 * run.workers.iter().filter(|worker| worker.has_busy_loader).count() > run.workers.len();
        let ms =
            if are_busy { means.iter().copied().reduce(f64::max) } else { median(means.iter().copied()) }?;
        if ms < if are_busy { diagnosis.threshold } else { diagnosis.shared_threshold() } {
            return None;
        }
        let waits = |worker: usize| {
            let share = (ms / means[worker].max(1e-9)).min(1.0);
            own.series(worker, phase).map(|wait| (share * wait) as f32).collect()
        };
        let input = Self { phase, ms, waits: own.workers().map(waits).collect() };
        input.add(own, -1.0);
        Some(input)
    }

    fn add(&self, own: &mut OwnTime, times: f32) {
        for (worker, waits) in self.waits.iter().enumerate() {
            for (step, wait) in waits.iter().enumerate() {
                let ms = &mut own.step_mut(worker, step)[self.phase];
                *ms = (*ms + times * wait).max(0.0);
            }
        }
    }

    /// `rest` is the own time without this, the pauses and the slow workers' excess.
    pub fn finding(&self, diagnosis: &Diagnosis, rest: &OwnTime) -> Option<Finding> {
        let mut with_it = rest.clone();
        self.add(&mut with_it, 1.0);
        let saving = diagnosis.change_after(&with_it, |own| self.add(own, -1.0));
        let message = format!(
            "The workers wait {} ms per step for their data. Give the loaders more workers, prefetch more, or make \
             reading and decoding cheaper.",
            human_ms(self.ms)
        );
        let other_ms = mean(rest.workers().flat_map(|worker| rest.totals(worker)));
        let evidence = Evidence::pair("waiting for data", self.ms, "all other own time", other_ms);
        let phase = Some(diagnosis.run.phases[self.phase].clone());
        let finding = Finding { kind: "input_bound", phase, message, evidence, ..Finding::default() };
        (saving.ms >= diagnosis.threshold).then(|| saving.explain(finding))
    }
}
