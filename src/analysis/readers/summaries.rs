//! A run as its workers' summaries show it. Those hold totals, so each step is laid out in one order: the own time
//! before the last push, the rest of the own time, and the blocked time. The step's pushes are one exchange, which ends with it.

use std::collections::BTreeMap;

use super::phases::choose_phases;
use crate::analysis::live::window::{RecentWorker, nanoseconds};
use crate::analysis::run::{Run, Transfer, Worker};
use crate::analysis::statistics::{mean, median};
use crate::timeline::activity::Span;
use crate::trace::summary::{MAX_PHASES, StepSummary};

/// Two workers' steps with one number are the same step if they end within this share of a step, or this many nanoseconds.
const NEAR_SHARE: f64 = 0.9;
const NEAR_NS: f64 = 1e6;
/// Workers whose steps differ by this factor do not mean the same by a step.
const UNLIKE: f64 = 1.5;

type Steps<'a> = Vec<(Span, &'a StepSummary)>;

/// None if there is no worker, or if the workers of a synchronous job have no steps in common.
pub fn read(workers: &[RecentWorker]) -> Option<Run<'static>> {
    let is_async = workers.iter().all(|worker| worker.summary.is_async);
    let mut steps: Vec<Steps> = workers.iter().map(|worker| worker.steps.clone()).collect();
    if !is_async {
        match_steps(&mut steps)?;
    }
    // When each step first ended for anyone. Every push had left by then.
    let earliest_end = |at: usize| steps.iter().map(|steps| steps[at].0.end).min().unwrap_or(0);
    let ends: Vec<i64> = (0..steps.first()?.len()).take_while(|_| !is_async).map(earliest_end).collect();

    let mut run = Run { phases: list_phases(workers), is_async, has_exact_waits: true, ..Run::default() };
    let mut exchanges = 0;
    for (recent, steps) in workers.iter().zip(&steps) {
        let place = |name: &String| run.phase(name).map(|place| place as u32);
        let places: Vec<Option<u32>> = recent.summary.phases.iter().take(MAX_PHASES).map(place).collect();
        let mut worker = Worker { node: format!("worker{}", recent.rank), ..Worker::default() };
        for (at, &(span, step)) in steps.iter().enumerate() {
            let exchange = if is_async { exchanges } else { at as u32 };
            exchanges += 1;
            add_step(&mut worker, span, step, &places, exchange, ends.get(at).copied().unwrap_or(span.end));
        }
        run.workers.push(worker);
    }
    Some(run)
}

fn list_phases(workers: &[RecentWorker]) -> Vec<String> {
    let mut totals = BTreeMap::<&str, f64>::new();
    for worker in workers {
        for (at, name) in worker.summary.phases.iter().take(MAX_PHASES).enumerate() {
            let times = worker.steps.iter().flat_map(|(_, step)| [&step.phases_before, &step.phases_after]);
            *totals.entry(name).or_default() +=
                times.filter_map(|times| Some(*times.get(at)? as f64)).sum::<f64>();
        }
    }
    totals.retain(|_, total| *total > 0.0);
    choose_phases(totals)
}

/// `places` has the place in the run of each of the worker's phases. The exchange has all its launches before `all_sent`.
fn add_step(
    worker: &mut Worker,
    span: Span,
    step: &StepSummary,
    places: &[Option<u32>],
    exchange: u32,
    all_sent: i64,
) {
    let blocks = (span.end - nanoseconds(step.blocked)).clamp(span.start + 1, span.end - 1);
    let pushes = step.own_before_push.map_or(blocks, |own| blocks.min(span.start + nanoseconds(own)));
    for (times, mut start, limit) in
        [(&step.phases_before, span.start, pushes), (&step.phases_after, pushes, blocks)]
    {
        for (&time, place) in times.iter().zip(places) {
            let end = limit.min(start + nanoseconds(time));
            worker.phases.extend(place.filter(|_| end > start).map(|number| Span { start, end, number }));
            start = end;
        }
    }
    worker.steps.push(span);
    worker.blocked.push(Span::unnamed(blocks, span.end));
    if step.own_before_push.is_some() {
        let launch = pushes.min(all_sent - 1).max(span.start + 1);
        worker.transfers.push(Transfer { exchange, contributes: true, launch, end: span.end });
    }
}

/// Gives the workers' steps the numbers and the clock of the worker that has counted furthest, and keeps those that all have.
fn match_steps(workers: &mut [Steps]) -> Option<()> {
    let reference = workers.iter().rev().max_by_key(|steps| steps.last().map(|(span, _)| span.number))?;
    let reference: Vec<Span> = reference.iter().map(|&(span, _)| span).collect();
    let mut counts = BTreeMap::<u32, usize>::new();
    for steps in workers.iter_mut() {
        let shift = number_shift(steps, &reference)?;
        steps.retain_mut(|(span, _)| {
            span.number.checked_add_signed(shift).map(|number| span.number = number).is_some()
        });
        let lag = lag_behind(steps, &reference)? as i64;
        for (span, _) in steps {
            span.convert(|time| time - lag);
            *counts.entry(span.number).or_default() += 1;
        }
    }
    let all = workers.len();
    workers.iter_mut().for_each(|steps| steps.retain(|(span, _)| counts[&span.number] == all));
    let lengths = || workers.iter().map(|steps| mean(steps.iter().map(|(span, _)| span.length() as f64)));
    (lengths().fold(0.0, f64::max) < UNLIKE * lengths().fold(f64::MAX, f64::min)).then_some(())
}

/// How much later than the reference's the steps with the same numbers end, in nanoseconds.
fn lag_behind(steps: &Steps, reference: &[Span]) -> Option<f64> {
    median(steps.iter().filter_map(|(span, _)| {
        let same = reference.binary_search_by_key(&span.number, |other| other.number).ok()?;
        Some((span.end - reference[same].end) as f64)
    }))
}

/// What to add to a worker's numbers. One that has joined late has counted fewer steps, but they end when the others' do.
fn number_shift(steps: &Steps, reference: &[Span]) -> Option<i32> {
    let step = median(reference.iter().map(|span| span.length() as f64))?;
    if lag_behind(steps, reference).is_some_and(|lag| lag.abs() <= NEAR_NS.max(NEAR_SHARE * step)) {
        return Some(0);
    }
    let shift = median(steps.iter().filter_map(|(span, _)| {
        let holder =
            reference.get(reference.partition_point(|other| other.end < span.end - span.length() / 2))?;
        (holder.start < span.end).then(|| f64::from(holder.number) - f64::from(span.number))
    }));
    shift.map(|shift| shift as i32)
}
