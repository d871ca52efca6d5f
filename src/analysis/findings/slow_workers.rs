//! Workers whose own time is habitually longer than their peers'.

use super::advice;
use crate::analysis::diagnosis::Diagnosis;
use crate::analysis::own_time::OwnTime;
use crate::analysis::report::{Evidence, Finding};
use crate::analysis::run::{Run, Worker, milliseconds};
use crate::analysis::statistics::{is_persistent, largest, mean, variance};
use crate::analysis::text::human_ms;
use crate::timeline::unquote;

/// A worker's mean must exceed its peers' by this many standard errors. Where a different worker is late in each
/// step, one of them is always the latest by chance.
const STANDARD_ERRORS: f64 = 4.0;
/// Each costs some replays, so only the slowest are named.
const MOST_NAMED: usize = 8;
/// A worker that is slow in this share of some steps is slow throughout them.
const MOSTLY: f64 = 0.75;

/// The workers that are under no suspicion, and their mean time in each phase of each step.
struct Peers {
    workers: Vec<usize>,
    /// Without rounds there is one entry, for all steps.
    steps: Vec<Vec<f64>>,
    /// Of one peer's own time from step to step.
    variance: f64,
}

impl Peers {
    fn new(run: &Run, own: &OwnTime, workers: Vec<usize>) -> Self {
        let overall = |phase| mean(workers.iter().map(|&worker| mean(own.series(worker, phase))));
        let steps = match run.is_async {
            true => vec![own.phases().map(overall).collect()],
            false => (0..run.steps()).map(|step| own.average(&workers, step)).collect(),
        };
        Self { steps, variance: mean(workers.iter().map(|&worker| variance(&own.totals(worker)))), workers }
    }

    /// Gives each peer in `changed` the mean of their `usual` times.
    fn even_out(&self, usual: &OwnTime, changed: &mut OwnTime) {
        self.workers.iter().for_each(|&worker| changed.even_out(usual, worker, &self.steps));
    }

    fn at(&self, step: usize) -> &[f64] {
        &self.steps[step.min(self.steps.len() - 1)]
    }
}

struct SlowWorker {
    worker: usize,
    /// The steps in which it is slow. With a `Habit::Throughout`, all from the first of them on.
    steps: Vec<usize>,
    habit: Habit,
    /// By how much it exceeds its peers in each phase of those steps.
    excess: Vec<f64>,
}

#[derive(PartialEq)]
enum Habit {
    Throughout,
    NowAndThen,
}

/// Finds the slow workers, and takes their excess out of `own`.
pub fn examine(diagnosis: &Diagnosis, own: &mut OwnTime) -> Vec<Finding> {
    let run = diagnosis.run;
    let stepping: Vec<usize> = own.workers().filter(|&worker| !own.steps(worker).is_empty()).collect();
    let means: Vec<f64> = own.workers().map(|worker| mean(own.totals(worker))).collect();
    let mut sorted: Vec<f64> = stepping.iter().map(|&worker| means[worker]).collect();
    sorted.sort_unstable_by(f64::total_cmp);
    // The lower median of the workers but the slowest, so that half of them may be slow.
    let Some(&usual) = sorted.get(sorted.len().saturating_sub(2) / 2) else { return Vec::new() };
    let (suspects, peers): (Vec<usize>, Vec<usize>) =
        stepping.into_iter().partition(|&worker| means[worker] - usual >= diagnosis.threshold / 2.0);
    let peers = Peers::new(run, own, peers);
    let mut slow: Vec<SlowWorker> =
        suspects.into_iter().filter_map(|worker| SlowWorker::test(diagnosis, own, &peers, worker)).collect();
    slow.sort_by(|a, b| means[b.worker].total_cmp(&means[a.worker]));

    // The latest of many uneven peers may hide a slow worker, as a slower worker does.
    let mut even = diagnosis.replay.own.clone();
    if !slow.is_empty() && !run.is_async {
        peers.even_out(own, &mut even);
    }
    let mut findings = Vec::new();
    for one in slow.iter().take(MOST_NAMED) {
        let mut others_fixed = even.clone();
        slow.iter().filter(|other| other.worker != one.worker).for_each(|other| other.fix(&mut others_fixed));
        let saving = diagnosis.change_after(&others_fixed, |own| one.fix(own));
        if saving.ms >= diagnosis.threshold {
            findings.push(saving.explain(one.describe(run, own, &peers)));
        }
    }
    slow.iter().for_each(|one| one.fix(own));
    findings
}

impl SlowWorker {
    fn test(diagnosis: &Diagnosis, own: &OwnTime, peers: &Peers, worker: usize) -> Option<Self> {
        let over = |step: usize| own.total(worker, step) - peers.at(step).iter().sum::<f64>();
        let excess: Vec<f64> = own.steps(worker).map(over).collect();
        let average = mean(excess.iter().copied());
        // The workers may vary together from step to step, or the suspect may vary only because it is slow in some.
        let by_chance = variance(&excess).min(peers.variance * (1.0 + 1.0 / peers.workers.len() as f64));
        if average < STANDARD_ERRORS * (by_chance / excess.len() as f64).sqrt() {
            return None;
        }
        let least = diagnosis.threshold.max(diagnosis.run.workers[worker].doubt_ms);
        if !is_persistent(&excess, least) {
            return None;
        }

        // The typical excess of a slow step lies between the mean and the worst, as slow steps are many or few.
        let level = mean(excess.iter().copied().filter(|&ms| ms >= average));
        let is_slow = |step: &usize| excess[*step] >= level / 2.0;
        let onset = onset(&excess);
        let is_throughout = |from: usize| {
            let after = mean(excess[from..].iter().copied());
            excess[from..].iter().filter(|&&ms| ms >= after / 3.0).count() as f64
                >= MOSTLY * (excess.len() - from) as f64
        };
        let (steps, habit): (Vec<usize>, _) =
            match [onset, Some(0)].into_iter().flatten().find(|&from| is_throughout(from)) {
                Some(from) => ((from..excess.len()).collect(), Habit::Throughout),
                None => (own.steps(worker).filter(is_slow).collect(), Habit::NowAndThen),
            };
        let in_phase = |phase| {
            mean(steps.iter().map(|&step| f64::from(own.step(worker, step)[phase]) - peers.at(step)[phase]))
        };
        Some(Self { worker, excess: own.phases().map(in_phase).collect(), steps, habit })
    }

    /// Takes the excess off its slow steps, and leaves their jitter.
    fn fix(&self, own: &mut OwnTime) {
        for &step in &self.steps {
            let cells = own.step_mut(self.worker, step).iter_mut();
            cells.zip(&self.excess).for_each(|(ms, &excess)| *ms = (*ms - excess as f32).max(0.0));
        }
    }

    fn describe(&self, run: &Run, own: &OwnTime, peers: &Peers) -> Finding {
        let worker = &run.workers[self.worker];
        let place = largest(self.excess.iter().copied());
        let phase = advice::phase_name(run, place);
        let numbers: Vec<u32> = self.steps.iter().map(|&step| worker.steps[step].number).collect();
        let from_step =
            numbers.first().copied().filter(|_| self.habit == Habit::Throughout && self.steps[0] > 0);
        let is_now_and_then = self.habit == Habit::NowAndThen;
        let excess: f64 = self.excess.iter().sum();

        let mut message = format!(
            "{} takes {} ms per step longer than the other workers",
            worker.node,
            human_ms(if is_now_and_then {
                excess * numbers.len() as f64 / worker.steps.len() as f64
            } else {
                excess
            })
        );
        message.extend(from_step.map(|step| format!(" from step {step} on")));
        message.extend(phase.as_deref().map(|phase| format!(", mostly {}", advice::place(phase))));
        message +=
            if run.is_async { ", so it contributes fewer updates." } else { ", and they wait for it." };
        if is_now_and_then {
            message += &format!(" It is slow in {} of {} steps.", numbers.len(), worker.steps.len());
        }
        let others: Vec<&Worker> = peers.workers.iter().map(|&peer| &run.workers[peer]).collect();
        let span = longer_span(worker, &others, excess, numbers.len());
        message.extend(span.map(|span| format!(" The time goes to its span {span:?}.")));
        let longer_on_gpu = gpu_wait_ms(worker) - mean(others.iter().map(|peer| gpu_wait_ms(peer)));
        let is_gpu = longer_on_gpu >= excess * numbers.len() as f64 / 2.0 && phase.as_deref() != Some("data");
        let advice =
            if is_gpu { advice::FOR_GPU } else { advice::for_slow_worker(phase.as_deref(), is_now_and_then) };
        message.extend([" ", advice]);

        let its = mean(self.steps.iter().map(|&step| f64::from(own.step(self.worker, step)[place])));
        let what = phase.as_deref().map_or_else(|| "computing".to_owned(), advice::place);
        Finding {
            kind: "slow_worker",
            node: Some(worker.node.clone()),
            evidence: Evidence::pair(
                format!("{} {what}", worker.node),
                its,
                "the other workers",
                its - self.excess[place],
            ),
            steps: if is_now_and_then { numbers } else { Vec::new() },
            message,
            phase,
            from_step,
            ..Finding::default()
        }
    }
}

/// The step that best divides an excess into a time without it and a time with it, if there is such a step.
fn onset(excess: &[f64]) -> Option<usize> {
    const LEAST_BEFORE: usize = 3;
    let total: f64 = excess.iter().sum();
    let mut before = 0.0;
    // How much of the squared error a mean for the steps from each one on removes.
    let fits = excess.iter().enumerate().map(|(step, ms)| {
        let after = total - before;
        before += ms;
        after * after.abs() / (excess.len() - step) as f64
    });
    let step = largest(fits);
    let [before, after] = [&excess[..step], &excess[step..]].map(|part| mean(part.iter().copied()));
    (step >= LEAST_BEFORE && excess.len() - step >= LEAST_BEFORE && before < after / 4.0).then_some(step)
}

/// How long a worker's copies have waited for its own GPU, in all.
fn gpu_wait_ms(worker: &Worker) -> f64 {
    let waits = worker.process.into_iter().flat_map(|process| &process.activity.gpu_waits);
    waits.map(|wait| milliseconds(wait.length())).sum()
}

/// The shortest of the program's own spans that holds half of a worker's excess, which is `ms` in so many steps.
fn longer_span(worker: &Worker, peers: &[&Worker], ms: f64, steps: usize) -> Option<String> {
    let total_ms = |worker: &Worker, name: &str| {
        let annotation = worker.process.and_then(|process| process.activity.annotations.get(name));
        annotation.map_or(0.0, |annotation| annotation.total_ns / 1e6)
    };
    let annotations = worker.process?.activity.annotations.iter();
    let longer = annotations.filter(|(name, annotation)| {
        let excess = total_ms(worker, name) - mean(peers.iter().map(|peer| total_ms(peer, name)));
        2 * annotation.count >= steps as u64 && excess >= ms * steps as f64 / 2.0
    });
    let shortest = longer.min_by(|a, b| a.1.total_ns.total_cmp(&b.1.total_ns).then(a.0.cmp(b.0)));
    shortest.map(|(name, _)| unquote(name).into_owned())
}
