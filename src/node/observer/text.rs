//! The words and tables that `kvscope status` and the dashboard have in common.

use super::resilience::ResilienceStatus;
use super::status::JobStatus;
use crate::analysis::{Table, TableKind, TableSummary, short_list};

/// How many nodes a list spells out.
const SHOWN_NODES: usize = 16;

impl JobStatus {
    /// The growing tables, if there are any.
    pub fn growing_tables(&self) -> Option<Table> {
        let cells = |table: &TableSummary| {
            table.cells([table.created, table.evicted, table.expired].map(|ids| ids.to_string()))
        };
        let title = "Tables (ids since the job began)";
        let rows = self.tables.iter().map(cells);
        (!self.tables.is_empty())
            .then(|| Table::new(TableKind::GrowingTables, title, &TableSummary::HEADER, rows))
    }

    /// The first `most` of them.
    pub fn open_rounds(&self, most: usize) -> Table {
        let rounds = self.nodes.iter().flat_map(|node| {
            node.activity.iter().flat_map(|activity| &activity.open_rounds).map(|open| (&node.node, open))
        });
        let title = match rounds.clone().count() {
            count if count > most => format!("{most} of {count} open rounds"),
            _ => "Open rounds".to_owned(),
        };
        let rows = rounds.take(most).map(|(node, open)| {
            vec![open.key.clone(), node.clone(), open.round.to_string(), listed(&open.waiting_for)]
        });
        Table::new(TableKind::Other, title, &["key", "on", "round", "waiting for"], rows)
    }

    /// Says what the job or a barrier is waiting for, if anything.
    pub fn wait_sentence(&self) -> Option<String> {
        if self.unregistered > 0 {
            return Some(format!(
                "The job has not begun: it is waiting for {} more nodes.",
                self.unregistered
            ));
        }
        let awaited = &self.barrier_waits_for;
        (!awaited.is_empty()).then(|| format!("A barrier is waiting for {}.", listed(awaited)))
    }

    /// One for each node that could not be asked, without its full stop.
    pub fn silence_sentences(&self) -> impl Iterator<Item = String> {
        self.nodes
            .iter()
            .filter_map(|node| Some(format!("{} does not answer: {}", node.node, node.error.as_ref()?)))
    }
}

fn listed(nodes: &[String]) -> String {
    if nodes.len() > SHOWN_NODES { short_list(nodes, SHOWN_NODES / 4) } else { nodes.join(", ") }
}

impl ResilienceStatus {
    /// A sentence for each thing that the job lacks.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let copies = self.missing_copies().map(|warning| format!("Warning: {warning}."));
        let workers = self.min_workers.filter(|_| self.below_minimum);
        let workers = workers
            .map(|least| format!("The job is waiting for workers: it needs {least} (KVSCOPE_MIN_WORKERS)."));
        let members = "The scheduler was restarted, and is waiting to hear from every member.";
        [copies, workers, self.scheduler_rebuilding.then(|| members.to_owned())].into_iter().flatten()
    }

    /// Says which shards have fewer copies than they should, if any do.
    pub fn missing_copies(&self) -> Option<String> {
        let numbers: Vec<String> = self.short_shards().map(|shard| shard.shard.to_string()).collect();
        let shards = match &numbers[..] {
            [] => return None,
            [one] => format!("shard {one} has"),
            several => format!("shards {} have", several.join(", ")),
        };
        let remedy = if self.short_shards().all(|shard| !shard.building.is_empty()) {
            "more are being built"
        } else {
            "start another server to restore them"
        };
        Some(format!("{shards} fewer than {} copies (KVSCOPE_REPLICAS); {remedy}", self.replicas))
    }
}
