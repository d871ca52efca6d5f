//! A job's status, with rates measured over a short interval.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::client::NodeClient;
use super::job::{Observer, at_once};
use super::performance;
use super::resilience::{ResilienceStatus, has_uneven_owners, state_of};
use crate::analysis::{Performance, TableParts, TableSummary};
use crate::base::{Result, error};
use crate::protocol::{Registration, Status};
use crate::table::TableStats;
use crate::trace::flight::OpenRound;

/// A whole job at one moment.
#[derive(Default, Serialize)]
pub struct JobStatus {
    /// The scheduler, the servers and the workers.
    pub nodes: Vec<NodeStatus>,
    /// How many nodes the job is still waiting for.
    pub unregistered: u32,
    /// The nodes that others are waiting for in a barrier.
    pub barrier_waits_for: Vec<String>,
    /// The growing tables over the servers that answered, the largest first.
    pub tables: Vec<TableSummary>,
    /// Only in a job that survives losses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resilience: Option<ResilienceStatus>,
    /// The step time and the findings. There is none if no node keeps a summary, or none has seen a step.
    pub performance: Option<Performance>,
}

/// One node. Nothing is known of a stock node, or of one that does not answer, but where it is.
#[derive(Serialize)]
pub struct NodeStatus {
    /// Its name, such as `server0`.
    pub node: String,
    /// Where it listens.
    pub address: String,
    /// Whether it is stock MXNet's.
    pub stock: bool,
    /// A server's or a worker's part in a job that survives losses, such as `active`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<&'static str>,
    /// Why it could not be asked.
    pub error: Option<String>,
    /// What it said.
    #[serde(flatten)]
    pub activity: Option<Activity>,
}

/// What a node holds and does.
#[derive(Serialize)]
pub struct Activity {
    pub keys: u64,
    /// Of its keys' values, and of its parts of growing tables.
    pub bytes: u64,
    pub table_bytes: u64,
    pub unfinished_operations: u64,
    pub requests_per_second: f64,
    pub bytes_in_per_second: f64,
    pub bytes_out_per_second: f64,
    pub open_rounds: Vec<OpenRound>,
    #[serde(skip)]
    tables: Vec<TableStats>,
}

impl Observer {
    /// Asks every node twice, `interval` apart.
    pub fn status(&mut self, interval: Duration) -> Result<JobStatus> {
        let (scheduler, nodes) = self.survey()?;
        let resilience = ResilienceStatus::of(&scheduler);
        let Status { unregistered, barrier_waits_for, view, .. } = scheduler;
        let transport = &self.transport;
        let patience = self.patience();
        let asked = at_once(nodes, |Registration { node, address, stock }| {
            let ask = || -> Result<_> {
                let client = NodeClient::open(&address, transport, patience)?;
                let mut client = client.ok_or_else(|| error!("it is a stock node"))?;
                Ok((measure(&mut client, interval)?, client))
            };
            let asked = (!stock).then(ask);
            let error = asked.as_ref().and_then(|asked| asked.as_ref().err()).map(ToString::to_string);
            let (activity, client) = asked.and_then(Result::ok).unzip();
            let state = view.as_ref().and_then(|view| state_of(view, &node));
            (NodeStatus { node, address: address.to_string(), stock, state, error, activity }, client)
        });
        let (nodes, clients): (Vec<_>, Vec<_>) = asked.into_iter().unzip();
        let mut tables = summarize_tables(&nodes);
        // A server that owns more shards than another is meant to have more rows.
        if view.as_ref().is_some_and(has_uneven_owners) {
            tables.iter_mut().for_each(|table| table.hot_server = None);
        }
        // A worker keeps few steps, so nobody is asked for them until the slowest node is ready too.
        let summaries = nodes
            .iter()
            .map(|node| node.node.as_str())
            .zip(at_once(clients, |client| client?.summary().ok()));
        let performance = performance::explain(summaries).filter(|performance| performance.steps > 0);
        Ok(JobStatus { tables, nodes, unregistered, barrier_waits_for, resilience, performance })
    }
}

fn summarize_tables(nodes: &[NodeStatus]) -> Vec<TableSummary> {
    let mut parts = TableParts::new();
    for NodeStatus { node, activity, .. } in nodes {
        for stats in activity.iter().flat_map(|activity| &activity.tables) {
            parts.entry(&stats.name).or_default().push((node, stats.into()));
        }
    }
    TableSummary::of_all(&parts)
}

fn measure(client: &mut NodeClient, interval: Duration) -> Result<Activity> {
    let (before, started) = (client.status()?.traffic, Instant::now());
    std::thread::sleep(interval);
    let Status { traffic, keys, bytes, open_rounds, unfinished, tables, .. } = client.status()?;
    let rate =
        |now: u64, before: u64| (now.saturating_sub(before) as f64 / started.elapsed().as_secs_f64()).round();
    Ok(Activity {
        keys,
        bytes,
        table_bytes: tables.iter().map(|table| table.bytes).fold(0, u64::saturating_add),
        unfinished_operations: unfinished,
        requests_per_second: rate(traffic.requests, before.requests),
        bytes_in_per_second: rate(traffic.bytes_in, before.bytes_in),
        bytes_out_per_second: rate(traffic.bytes_out, before.bytes_out),
        open_rounds,
        tables,
    })
}
