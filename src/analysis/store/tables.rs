//! The report's figures for each server and key.

use std::collections::BTreeMap;

use super::RecordedStore;
use super::job::{JobRequest, RecordedJob};
use super::steps::{ServerStep, Steps};
use crate::analysis::report::{KeyRow, KeySizes, ServerRow};
use crate::analysis::statistics::{median, steady_mean};
use crate::trace::summary::SMALL_KEY_BYTES;

/// The pushes of one key to one server, added up.
#[derive(Default)]
struct PushTotals {
    pushes: f64,
    bytes: f64,
    wait_ns: f64,
    update_ns: f64,
}

pub fn tabulate(RecordedStore { job, steps, .. }: &RecordedStore) -> (Vec<ServerRow>, Vec<KeyRow>) {
    let mut totals = BTreeMap::<(u32, usize), PushTotals>::new();
    let mut last = None;
    for JobRequest { worker, server, request } in job.at_servers().filter(|record| record.request.is_push()) {
        let total = totals.entry((request.key, server)).or_default();
        // A server that owns several shards of a key has a record of one push for each.
        let push = (worker, server, request.id);
        if last.replace(push) != Some(push) || !job.survives_losses {
            total.pushes += 1.0;
            total.wait_ns += f64::from(request.wait);
        }
        total.bytes += f64::from(request.bytes);
        total.update_ns += f64::from(request.update);
    }
    (server_rows(job, steps, &totals), key_rows(job, &totals))
}

pub fn measure_sizes(keys: &[KeyRow]) -> KeySizes {
    let small = || keys.iter().filter(|key| key.bytes < SMALL_KEY_BYTES && !key.is_tables);
    KeySizes {
        bytes: keys.iter().map(|key| key.bytes as f64).sum(),
        small_keys: small().count(),
        small_key_bytes: median(small().map(|key| key.bytes as f64)).unwrap_or(0.0),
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
        lookup_ms: steady_mean(steps.iter().map(|step| step.lookup)),
        table_bytes: 0,
    };
    let mut rows: Vec<_> = steps.servers.iter().enumerate().map(row).collect();
    // A key that is pushed in fewer steps than the rest weighs that much less.
    let every_step = totals.values().map(|total| total.pushes).fold(1.0, f64::max);
    for (&(key, server), total) in totals {
        rows[server].keys += 1;
        let pushes = if total.pushes > 0.75 * every_step { total.pushes } else { every_step };
        let bytes = (total.bytes / pushes).round() as u64;
        rows[server].bytes = rows[server].bytes.saturating_add(bytes);
        if job.is_tables[key as usize] {
            rows[server].table_bytes = rows[server].table_bytes.saturating_add(bytes);
        }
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
            is_tables: job.is_tables[key as usize],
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
