//! Reduces a `run` and its `replay` to the report's figures.

use super::replay::Replay;
use super::report::{PhaseTime, Report, Series, Split, StepRange, VERSION, WorkerRow};
use super::run::{Run, milliseconds};
use super::statistics::{mean, of_the_others, quantile, steady_mean};
use super::store::{RecordedStore, tables};

const MAX_RANGES: usize = 240;

/// A report without findings or notes.
pub fn summarize(run: &Run, replay: &Replay, store: Option<&RecordedStore>) -> Report {
    let lateness = lateness(run, replay);
    let workers: Vec<WorkerRow> = (0..run.workers.len())
        .map(|worker| worker_row(run, replay, store, worker, &lateness[worker]))
        .collect();
    let stepping = || workers.iter().filter(|row| !row.series.step_ms.is_empty());
    let mut lengths: Vec<f64> = stepping().flat_map(|row| row.series.step_ms.iter().copied()).collect();
    let phase = |(at, PhaseTime { phase, .. }): (usize, &PhaseTime)| PhaseTime {
        phase: phase.clone(),
        ms: mean(stepping().map(|row| row.phases[at].ms)),
    };
    let (servers, keys) = store.map(tables::tabulate).unwrap_or_default();
    Report {
        version: VERSION,
        mode: if run.is_async { "async" } else { "sync" },
        steps: run.steps(),
        step_ms: mean(stepping().map(|row| row.step_ms)),
        median_step_ms: quantile(&mut lengths, 0.5).unwrap_or(0.0),
        p99_step_ms: quantile(&mut lengths, 0.99).unwrap_or(0.0),
        split: mean_split(&stepping().map(|row| row.split).collect::<Vec<_>>()),
        phases: workers.iter().take(1).flat_map(|row| row.phases.iter().enumerate().map(phase)).collect(),
        history: history(run, &lateness),
        workers,
        servers,
        key_sizes: tables::measure_sizes(&keys),
        keys,
        ..Report::default()
    }
}

fn mean_split(splits: &[Split]) -> Split {
    let [compute_ms, transfer_ms, wait_ms, server_ms] =
        [0, 1, 2, 3].map(|part| mean(splits.iter().map(|split| split.parts()[part].1)));
    Split { compute_ms, transfer_ms, wait_ms, server_ms }
}

fn worker_row(
    run: &Run,
    replay: &Replay,
    store: Option<&RecordedStore>,
    at: usize,
    lateness: &[f64],
) -> WorkerRow {
    let worker = &run.workers[at];
    let step_ms: Vec<f64> = worker.steps.iter().map(|step| milliseconds(step.length())).collect();
    // A store's workers are the run's, in the same order.
    let server_ms = store.map_or(0.0, |RecordedStore { steps, .. }| {
        steady_mean(steps.workers[at].iter().map(|step| step.server_work))
            * steps.rounds_in(mean(step_ms.iter().copied()))
    });
    let servers_share = (server_ms / replay.transfer_ms[at].max(1e-9)).min(1.0);
    let divide = |split: &Split| {
        let server_ms = servers_share * split.transfer_ms;
        // Without rounds nobody waits for another worker.
        let wait_ms = if run.is_async { 0.0 } else { split.wait_ms };
        Split { server_ms, wait_ms, transfer_ms: split.blocked_ms() - server_ms - wait_ms, ..*split }
    };
    let phases = if run.phases.len() > 1 { &run.phases[..] } else { &[] };
    let series = Series {
        splits: replay.splits[at].iter().map(divide).collect(),
        phase_ms: (0..phases.len()).map(|phase| replay.own.series(at, phase).collect()).collect(),
        step_ms,
    };
    let phase = |(phase, times): (&String, &Vec<f64>)| PhaseTime {
        phase: phase.clone(),
        ms: mean(times.iter().copied()),
    };
    WorkerRow {
        node: worker.node.clone(),
        step_ms: mean(series.step_ms.iter().copied()),
        split: mean_split(&series.splits),
        late_ms: mean(lateness.iter().copied()),
        round_trip_ms: store.and_then(|store| Some(store.job.round_trip_range(at)?.1)),
        phases: phases.iter().zip(&series.phase_ms).map(phase).collect(),
        series,
    }
}

/// For each worker and step: how much less it waited than the others did, or without rounds how much longer it took.
fn lateness(run: &Run, replay: &Replay) -> Vec<Vec<f64>> {
    if run.is_async {
        let lengths = |at: usize| run.workers[at].steps.iter().map(|step| milliseconds(step.length()));
        let usual = of_the_others(&(0..run.workers.len()).map(|at| mean(lengths(at))).collect::<Vec<_>>());
        return usual
            .iter()
            .enumerate()
            .map(|(at, usual)| lengths(at).map(|ms| ms - usual).collect())
            .collect();
    }
    let mut lateness = vec![Vec::new(); run.workers.len()];
    for step in 0..run.steps() {
        let waits: Vec<f64> = replay.splits.iter().map(|splits| splits[step].wait_ms).collect();
        for ((late, usual), wait) in lateness.iter_mut().zip(of_the_others(&waits)).zip(&waits) {
            late.push(usual - wait);
        }
    }
    lateness
}

fn history(run: &Run, lateness: &[Vec<f64>]) -> Vec<StepRange> {
    let mut numbers: Vec<u32> =
        run.workers.iter().flat_map(|worker| &worker.steps).map(|step| step.number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    let range = |numbers: &[u32]| {
        let within = |at: usize| {
            let steps = &run.workers[at].steps;
            steps.partition_point(|step| step.number < numbers[0])
                ..steps.partition_point(|step| step.number <= numbers[numbers.len() - 1])
        };
        let steps = (0..lateness.len()).flat_map(|at| &run.workers[at].steps[within(at)]);
        StepRange {
            first_step: numbers[0],
            step_ms: mean(steps.map(|step| milliseconds(step.length()))),
            late_ms: (0..lateness.len()).map(|at| mean(lateness[at][within(at)].iter().copied())).collect(),
        }
    };
    numbers.chunks(numbers.len().div_ceil(MAX_RANGES).max(1)).map(range).collect()
}
