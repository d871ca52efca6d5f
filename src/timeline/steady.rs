//! Cuts the recording of a job that survives losses down to its longest *steady stretch*, which `analysis` measures.
//!
//! In such a stretch no node comes or goes, no shard moves and no copy is built. So it looks like the recording of an
//! ordinary job, and no node can be blamed for the time that a loss took.

use rustc_hash::{FxHashMap, FxHashSet};

use super::activity::{Span, difference, union};
use super::history::JobHistory;
use super::jobs::{CurrentJob, latest_workers};
use super::process::ProcessTrace;
use super::recording::Recording;
use super::request::RequestRecord;
use super::rounds;
use crate::trace::Origin;

impl Recording {
    /// A member of the current job, if that survives losses.
    pub(crate) fn resilient_member(&self) -> Option<&ProcessTrace> {
        Some(&self.processes[self.current.busiest_node?]).filter(|node| node.origin.incarnation.is_some())
    }

    /// From the start of the current job's first push to the end of its last.
    pub(crate) fn training_time(&self) -> Option<Span> {
        let requests = self.processes_at(&self.current.store_nodes).flat_map(|node| &node.requests);
        let pushes = requests.filter(|request| request.is_push()).map(span_of);
        pushes.reduce(|a, b| Span::unnamed(a.start.min(b.start), a.end.max(b.end)))
    }

    /// The stretch in which the current job made the most pushes, and a recording of only that. It has no files.
    pub(crate) fn steady_stretch(&self, history: &JobHistory) -> Option<(Span, Recording)> {
        let nodes: Vec<&ProcessTrace> = self.processes_at(&self.current.store_nodes).collect();
        let stretches = difference(&[Span::unnamed(0, i64::MAX)], &disturbances(&nodes, history));
        let stretch = busiest(&stretches, &nodes)?;
        let mut processes: Vec<ProcessTrace> = nodes.iter().map(|node| cut(node, stretch)).collect();
        keep_participants(&mut processes);
        describe_job(&mut processes, &nodes);
        rounds::renumber(&mut processes);
        let recording = Recording {
            files: Vec::new(),
            current: CurrentJob::choose(&processes, latest_workers(&processes)),
            processes,
            keys: self.keys.clone(),
            span_names: self.span_names.clone(),
            origin: self.origin,
            warnings: Vec::new(),
        };
        Some((stretch, recording))
    }
}

fn span_of(request: &RequestRecord) -> Span {
    Span::unnamed(request.start, request.at(request.end))
}

/// The times in which something happened to the job, apart and in order.
fn disturbances(nodes: &[&ProcessTrace], history: &JobHistory) -> Vec<Span> {
    let spans = nodes.iter().flat_map(|node| node.recoveries.pauses.iter().chain(&node.recoveries.rebuilds));
    let moments = history.0.iter().map(|event| Span::unnamed(event.time, event.time + 1));
    union(spans.map(|&(_, span)| span).chain(moments).collect(), 1)
}

/// The one in which some node saw the most pushes of one worker.
fn busiest(stretches: &[Span], nodes: &[&ProcessTrace]) -> Option<Span> {
    let mut most = vec![0; stretches.len()];
    for node in nodes {
        let mut ids = FxHashMap::<_, FxHashSet<u32>>::default();
        for push in node.requests.iter().filter(|request| request.is_push()) {
            let at = stretches.partition_point(|stretch| stretch.end < push.start);
            if stretches.get(at).is_some_and(|stretch| stretch.contains(span_of(push))) {
                ids.entry((at, node.worker_of(push))).or_default().insert(push.id);
            }
        }
        ids.iter().for_each(|(&(at, _), ids)| most[at] = ids.len().max(most[at]));
    }
    stretches
        .iter()
        .zip(most)
        .filter(|&(_, pushes)| pushes > 0)
        .max_by_key(|&(_, pushes)| pushes)
        .map(|best| *best.0)
}

fn cut(node: &ProcessTrace, stretch: Span) -> ProcessTrace {
    ProcessTrace {
        origin: node.origin.clone(),
        requests: node
            .requests
            .iter()
            .filter(|request| stretch.contains(span_of(request)))
            .copied()
            .collect(),
        activity: node.activity.within(stretch),
        earliest: node.earliest,
        round_trips: node.round_trips.clone(),
        tables: node.tables.clone(),
        ..ProcessTrace::default()
    }
}

/// Leaves out the nodes that had no part in the stretch, such as a worker that was only setting itself up.
fn keep_participants(processes: &mut Vec<ProcessTrace>) {
    let pushers = |node: &ProcessTrace| -> FxHashSet<u32> {
        node.requests.iter().filter(|request| request.is_push()).map(|push| node.worker_of(push)).collect()
    };
    let workers: FxHashSet<u32> = processes.iter().flat_map(pushers).collect();
    for server in processes.iter_mut().filter(|node| node.rank_as("server").is_some()) {
        server.requests.retain(|request| workers.contains(&request.peer.into()));
    }
    processes.retain(|node| node.requests.iter().any(RequestRecord::is_push));
}

/// Gives each process the size that the job had in the stretch, and the servers' shares by the shards that they owned.
fn describe_job(processes: &mut [ProcessTrace], nodes: &[&ProcessTrace]) {
    let count = |process: &ProcessTrace| {
        let is_same = |node: &&&ProcessTrace| {
            (&node.origin.node, node.origin.incarnation) == (&process.origin.node, process.origin.incarnation)
        };
        let starts = process.requests.iter().map(|request| request.start);
        nodes.iter().find(is_same)?.recoveries.count_at(starts.clone().min()?.midpoint(starts.max()?))
    };
    let with_role = |role| processes.iter().filter_map(move |node| Some((node.rank_as(role)?, node)));
    let workers = with_role("worker").filter_map(|(_, worker)| count(worker)).min();
    let asked =
        with_role("worker").flat_map(|(_, worker)| &worker.requests).map(|request| request.peer.into());
    let servers: FxHashSet<u32> = with_role("server").map(|(rank, _)| rank).chain(asked).collect();
    let mut shares =
        vec![1.0; servers.iter().max().map_or(0, |&rank| rank.min(u16::MAX.into()) as usize + 1)];
    for (rank, server) in with_role("server") {
        if let Some(share) = shares.get_mut(rank as usize) {
            *share = count(server).map_or(1.0, |shards| shards.max(1).into());
        }
    }
    for ProcessTrace { origin, .. } in processes {
        let servers = Some(servers.len() as u32);
        *origin = Origin { workers, servers, shares: shares.clone(), ..std::mem::take(origin) };
    }
}
