//! The report's row for each growing table, from the counters in a recording.

use std::collections::BTreeMap;

use super::summary::TableParts;
use crate::analysis::report::{TableRow, TableSummary};
use crate::timeline::{JobHistory, ProcessTrace, Recording};
use crate::trace::TableSample;

/// The servers' tables, and those of the first worker's local stores.
pub fn tabulate(recording: &Recording) -> Vec<TableRow> {
    let current = &recording.current;
    let history = recording.resilient_member().map(|member| JobHistory::of(&recording.processes, member));
    // A server that has lost its shards has left its rows to others.
    let shards = |server: &ProcessTrace| server.recoveries.count_at(i64::MAX);
    let has_rows = |node: &&ProcessTrace| {
        let has_left = history.as_ref().is_some_and(|history| history.has_outlived(node));
        node.rank_as("server").is_some() && !has_left && shards(node) != Some(0)
    };
    let servers: Vec<&ProcessTrace> = recording.processes_at(&current.store_nodes).filter(has_rows).collect();
    let are_even = servers.windows(2).all(|pair| shards(pair[0]) == shards(pair[1]));
    let mut parts = TableParts::new();
    let mut growth = BTreeMap::<&str, Vec<TableSample>>::new();
    for node in servers.into_iter().chain(recording.processes_at(&current.workers).take(1)) {
        for (table, history) in &node.tables.0 {
            let is_hidden = node.rank_as("server").is_none() && parts.contains_key(table.as_str());
            if let Some((_, latest)) = history.latest.filter(|_| !is_hidden) {
                parts.entry(table).or_default().push((&node.origin.node, latest));
                growth.entry(table).or_default().push(history.growth);
            }
        }
    }
    let row = |mut summary: TableSummary| {
        summary.hot_server.take_if(|_| !are_even);
        // The servers' captures may differ by a step or two, so each has a rate of its own.
        let per_step = |figure: fn(&TableSample) -> u64| {
            let stepping = growth[summary.table.as_str()].iter().filter(|part| part.steps > 0);
            stepping.map(|part| figure(part) as f64 / part.steps as f64).reduce(|a, b| a + b)
        };
        TableRow {
            created_per_step: per_step(|part| part.created),
            evicted_per_step: per_step(|part| part.evicted),
            expired_per_step: per_step(|part| part.expired),
            fetched_per_step: per_step(|part| part.fetched),
            summary,
        }
    };
    TableSummary::of_all(&parts).into_iter().map(row).collect()
}
