//! The tables at the foot of the page. The open rounds come last, since their number changes all the time.

use crate::analysis::html::PageTable;
use crate::analysis::{Performance, Table, TableKind, human_bytes, human_ms, human_seconds};
use crate::dashboard::snapshot::Snapshot;
use crate::node::observer::{EventStatus, JobStatus, NodeStatus, ResilienceStatus};

const SHOWN_ROUNDS: usize = 20;

pub fn all(snapshot: &Snapshot) -> Vec<PageTable> {
    let Some(status) = snapshot.status() else { return Vec::new() };
    let none = Performance::default();
    let job = status.performance.as_ref().unwrap_or(&none);
    let rounds = snapshot.current().filter(|status| !status.nodes.is_empty());
    let tables = [
        workers(status, job),
        servers(status, job),
        status.growing_tables(),
        status.resilience.as_ref().map(recoveries),
        rounds.map(|status| status.open_rounds(SHOWN_ROUNDS)),
    ];
    let show = |table: Table| {
        let is_of_nodes = matches!(table.kind, TableKind::Workers | TableKind::Servers);
        let is_blamed = table.rows.iter().map(|row| is_of_nodes && job.blames(&row[0])).collect();
        PageTable::with_marks(table, is_blamed, &[])
    };
    tables.into_iter().flatten().map(show).collect()
}

/// A node's address, with its state if that is not the usual one.
fn place(node: &NodeStatus) -> String {
    let remark = match node {
        NodeStatus { stock: true, .. } => Some("stock MXNet"),
        NodeStatus { error: Some(_), .. } => Some("no answer"),
        _ => node.state.filter(|&state| state != "active"),
    };
    remark.map_or_else(|| node.address.clone(), |remark| format!("{} ({remark})", node.address))
}

fn workers(status: &JobStatus, job: &Performance) -> Option<Table> {
    let has_addresses = !status.nodes.is_empty();
    let mut header = vec!["worker", "step", "own", "blocked", "late by"];
    header.extend(has_addresses.then_some("address"));
    let rows = job.workers.iter().map(|worker| {
        let times = [worker.step_ms, worker.own_ms, worker.blocked_ms, worker.late_ms].map(human_ms);
        let node = status.nodes.iter().find(|node| node.node == worker.node);
        let address = has_addresses.then(|| node.map(place).unwrap_or_default());
        [worker.node.clone()].into_iter().chain(times).chain(address).collect()
    });
    (!job.workers.is_empty()).then(|| Table::new(TableKind::Workers, "Workers (ms per step)", &header, rows))
}

fn servers(status: &JobStatus, job: &Performance) -> Option<Table> {
    let header = ["server", "keys", "holds", "busy, ms per step", "requests/s", "in", "out", "address"];
    let rows = status.nodes.iter().filter(|node| node.node.starts_with("server")).map(|node| {
        let recent = job.servers.iter().find(|server| server.node == node.node);
        let figures = node.activity.as_ref().map(|activity| {
            [
                activity.keys.to_string(),
                human_bytes(activity.bytes as f64 + activity.table_bytes as f64),
                recent.map(|server| human_ms(server.busy_ms)).unwrap_or_default(),
                activity.requests_per_second.to_string(),
                human_bytes(activity.bytes_in_per_second) + "/s",
                human_bytes(activity.bytes_out_per_second) + "/s",
            ]
        });
        [node.node.clone()].into_iter().chain(figures.unwrap_or_default()).chain([place(node)]).collect()
    });
    Some(Table::new(TableKind::Servers, "Servers", &header, rows)).filter(|table| !table.rows.is_empty())
}

fn recoveries(job: &ResilienceStatus) -> Table {
    let row = |event: &EventStatus| {
        let times = [event.pause_ms, event.rebuild_ms].map(|ms| ms.map(human_ms).unwrap_or_default());
        let when = human_seconds(event.seconds_ago) + " ago";
        [event.text.clone(), when].into_iter().chain(times).collect()
    };
    let header = ["event", "when", "pause, ms", "rebuild, ms"];
    Table::new(TableKind::Other, "Losses and recoveries", &header, job.events.iter().rev().map(row))
}
