//! Reduces `steps` to the report's figures for each worker, server and key.

use std::collections::BTreeMap;

use super::job::{JobRequest, RecordedJob};
use super::steps::{ServerStep, Steps, WorkerStep};
use crate::analysis::report::{KeyRow, Report, ServerRow, Split, StepRange, VERSION, WorkerRow};
use crate::analysis::statistics::steady_mean;

const MAX_RANGES: usize = 240;

/// The pushes of one key to one server, added up.
#[derive(Default)]
struct PushTotals {
    pushes: f64,
    bytes: f64,
    wait_ns: f64,
    update_ns: f64,
}

/// A report without findings or notes.
pub fn tabulate(job: &RecordedJob, steps: &Steps) -> Report {
    let mut totals = BTreeMap::<(u32, usize), PushTotals>::new();
    for JobRequest { server, request, .. } in job.at_servers().filter(|record| record.request.is_push()) {
        let total = totals.entry((request.key, server)).or_default();
        total.pushes += 1.0;
        total.bytes += f64::from(request.bytes);
        total.wait_ns += f64::from(request.wait);
        total.update_ns += f64::from(request.update);
    }
    let lateness = steps.lateness();
    let workers: Vec<_> =
        (0..job.workers.len()).map(|worker| worker_row(job, steps, worker, &lateness[worker])).collect();
    let mean = |figure: fn(&WorkerRow) -> f64| workers.iter().map(figure).sum::<f64>() / workers.len() as f64;
    Report {
        findings: Vec::new(),
        version: VERSION,
        mode: if job.is_async { "async" } else { "sync" },
        steps: steps.count(),
        step_ms: mean(|row| row.step_ms),
        split: Split {
            compute_ms: mean(|row| row.split.compute_ms),
            transfer_ms: mean(|row| row.split.transfer_ms),
            wait_ms: mean(|row| row.split.wait_ms),
            server_ms: mean(|row| row.split.server_ms),
        },
        servers: server_rows(job, steps, &totals),
        keys: key_rows(job, &totals),
        history: history(steps, &lateness),
        workers,
        ..Report::default()
    }
}

fn worker_row(job: &RecordedJob, steps: &Steps, worker: usize, lateness: &[f64]) -> WorkerRow {
    let last_push = |at: usize| steps.workers.iter().map(|other| other[at].pushed).fold(f64::MIN, f64::max);
    // Each part is taken from what is left of the step, so that they add up to it.
    let divide = |(at, step): (usize, &WorkerStep)| {
        let mut left = step.period.max(0.0);
        let mut take = |part: f64| {
            let taken = part.clamp(0.0, left);
            left -= taken;
            taken
        };
        let compute_ms = take(step.to_first_push);
        let wait_ms = take(if job.is_async { 0.0 } else { step.early_wait.max(last_push(at) - step.pushed) });
        Split { compute_ms, wait_ms, server_ms: take(step.server_work), transfer_ms: take(f64::MAX) }
    };
    let splits: Vec<Split> = steps.workers[worker].iter().enumerate().map(divide).collect();
    let [compute_ms, transfer_ms, wait_ms, server_ms] =
        [0, 1, 2, 3].map(|part| steady_mean(splits.iter().map(|split| split.parts()[part].1)));
    WorkerRow {
        node: job.worker_name(worker),
        step_ms: compute_ms + transfer_ms + wait_ms + server_ms,
        split: Split { compute_ms, transfer_ms, wait_ms, server_ms },
        late_ms: steady_mean(lateness.iter().copied()),
        round_trip_ms: job
            .round_trips
            .range((worker, 0)..(worker + 1, 0))
            .map(|(_, &ms)| ms)
            .reduce(f64::max),
        phases: Vec::new(),
        series: Default::default(),
    }
}

fn server_rows(
    job: &RecordedJob,
    steps: &Steps,
    totals: &BTreeMap<(u32, usize), PushTotals>,
) -> Vec<ServerRow> {
    let row = |(server, steps): (usize, &Vec<ServerStep>)| ServerRow {
        node: job.server_name(server),
        keys: 0,
        bytes: 0,
        sum_ms: steady_mean(steps.iter().map(|step| step.sum)),
        update_ms: steady_mean(steps.iter().map(|step| step.update)),
    };
    let mut rows: Vec<_> = steps.servers.iter().enumerate().map(row).collect();
    // A key that is pushed in fewer steps than the rest weighs that much less.
    let every_step = totals.values().map(|total| total.pushes).fold(1.0, f64::max);
    for (&(_, server), total) in totals {
        rows[server].keys += 1;
        let pushes = if total.pushes > 0.75 * every_step { total.pushes } else { every_step };
        rows[server].bytes = rows[server].bytes.saturating_add((total.bytes / pushes).round() as u64);
    }
    rows
}

fn key_rows(job: &RecordedJob, totals: &BTreeMap<(u32, usize), PushTotals>) -> Vec<KeyRow> {
    let mut rows = BTreeMap::new();
    for (&(key, server), total) in totals {
        let blank = || KeyRow {
            key: job.keys[key as usize].clone(),
            servers: Vec::new(),
            bytes: 0,
            wait_ms: 0.0,
            update_ms: 0.0,
        };
        let row: &mut KeyRow = rows.entry(key).or_insert_with(blank);
        row.servers.push(job.server_name(server));
        row.bytes = row.bytes.saturating_add((total.bytes / total.pushes).round() as u64);
        row.wait_ms = row.wait_ms.max(total.wait_ns / total.pushes / 1e6);
        row.update_ms += total.update_ns / total.pushes / 1e6;
    }
    let mut rows: Vec<KeyRow> = rows.into_values().collect();
    rows.sort_by(|a, b| b.bytes.cmp(&a.bytes).then_with(|| a.key.cmp(&b.key)));
    rows
}

fn history(steps: &Steps, lateness: &[Vec<f64>]) -> Vec<StepRange> {
    let mut numbers: Vec<u32> = steps.workers.iter().flatten().map(|step| step.number).collect();
    numbers.sort_unstable();
    numbers.dedup();
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len().max(1) as f64;
    let range = |numbers: &[u32]| {
        let within = |steps: &[WorkerStep]| {
            steps.partition_point(|step| step.number < numbers[0])
                ..steps.partition_point(|step| step.number <= numbers[numbers.len() - 1])
        };
        let periods: Vec<f64> =
            steps.workers.iter().flat_map(|steps| &steps[within(steps)]).map(|step| step.period).collect();
        let late_ms =
            steps.workers.iter().zip(lateness).map(|(steps, late)| mean(&late[within(steps)])).collect();
        StepRange { first_step: numbers[0], step_ms: mean(&periods), late_ms }
    };
    numbers.chunks(numbers.len().div_ceil(MAX_RANGES).max(1)).map(range).collect()
}
