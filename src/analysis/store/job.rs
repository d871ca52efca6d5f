//! The requests of a recording's current job. The rest of `store` reads them through it, whichever end
//! recorded them.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::run::SEVERAL_JOBS_NOTE;
use crate::timeline::{NodePair, ProcessTrace, Recording, RequestRecord};

/// A request, with its two ends as places in the job's lists of workers and servers.
#[derive(Clone, Copy)]
pub struct JobRequest<'a> {
    pub worker: usize,
    pub server: usize,
    pub request: &'a RequestRecord,
}

#[derive(Default)]
pub struct RecordedJob<'a> {
    pub keys: &'a [String],
    /// Which of those stand for some growing tables.
    pub is_tables: Vec<bool>,
    /// The ranks that appear in the recording.
    pub workers: Vec<u32>,
    pub servers: Vec<u32>,
    pub is_async: bool,
    /// Whether a server's share is the number of shards that it owns, of keys and of tables alike.
    pub survives_losses: bool,
    /// The shortest round trip between a worker and a server, in milliseconds.
    pub round_trips: BTreeMap<(usize, usize), f64>,
    pub notes: Vec<String>,
    /// By rank, as its nodes say. Empty if they are even.
    shares: BTreeMap<u32, f64>,
    processes: Vec<&'a ProcessTrace>,
    has_server_traces: bool,
}

/// A request for tables is named after the first, as in `user` and `user+25`.
fn find_tables(keys: &[String], processes: &[&ProcessTrace]) -> Vec<bool> {
    let servers = processes.iter().filter(|process| process.rank_as("server").is_some());
    let tables: BTreeSet<&str> =
        servers.flat_map(|server| server.tables.0.keys()).map(String::as_str).collect();
    let is_several = |(first, more): (&str, &str)| tables.contains(first) && more.parse::<u32>().is_ok();
    keys.iter()
        .map(|key| tables.contains(key.as_str()) || key.rsplit_once('+').is_some_and(is_several))
        .collect()
}

impl<'a> RecordedJob<'a> {
    /// None if no job pushed.
    pub fn new(recording: &'a Recording) -> Option<Self> {
        let busiest = &recording.processes[recording.current.busiest_node?];
        let processes: Vec<&ProcessTrace> = recording.processes_at(&recording.current.store_nodes).collect();
        let recorded = |role| processes.iter().filter(move |process| process.rank_as(role).is_some());
        let ranks = |role, other| {
            let peers = recorded(other)
                .flat_map(|process| process.requests.iter().map(|request| u32::from(request.peer)));
            let mut ranks = BTreeSet::new();
            // A worker whose trace is empty tells nothing, but a server with nothing to do does.
            let own = recorded(role).filter(|process| role == "server" || !process.requests.is_empty());
            ranks.extend(own.filter_map(|process| process.origin.rank).chain(peers));
            Vec::from_iter(ranks)
        };
        let mut job = Self {
            keys: &recording.keys,
            is_tables: find_tables(&recording.keys, &processes),
            workers: ranks("worker", "server"),
            servers: ranks("server", "worker"),
            is_async: busiest.requests.iter().any(|request| request.is_async && request.is_push()),
            survives_losses: busiest.origin.incarnation.is_some(),
            round_trips: BTreeMap::new(),
            notes: Vec::new(),
            shares: (0..).zip(busiest.origin.shares.iter().copied()).collect(),
            has_server_traces: recorded("server").any(|process| !process.requests.is_empty()),
            processes: processes.clone(),
        };
        if processes.len()
            < recording.processes.iter().filter(|process| process.is_worker_or_server()).count()
        {
            job.notes.push(SEVERAL_JOBS_NOTE.to_owned());
        }
        match (recorded("server").count(), busiest.origin.servers) {
            _ if !job.has_server_traces => job
                .notes
                .push("there is no server's trace, so the servers' work counts as transfer".to_owned()),
            (count, Some(all)) if count < all as usize => {
                job.notes.push(format!("only {count} of the {all} servers have a trace here"))
            }
            _ => {}
        }
        job.measure_round_trips(recording);
        Some(job)
    }

    /// A job of these ranks. Each server comes with its share.
    pub fn without_requests(workers: &[u32], servers: impl Iterator<Item = (u32, f64)>) -> Self {
        let shares: BTreeMap<u32, f64> =
            servers.map(|(rank, share)| (rank, if share > 0.0 { share.min(1e9) } else { 0.0 })).collect();
        Self {
            workers: workers.to_vec(),
            servers: shares.keys().copied().collect(),
            shares,
            ..Self::default()
        }
    }

    /// The kernel's figure serves where there is one. That from the requests also includes the time
    /// that a busy node takes to notice a message.
    fn measure_round_trips(&mut self, recording: &Recording) {
        let all = &recording.processes;
        let belongs = |at: usize| recording.current.store_nodes.binary_search(&at).is_ok();
        let timed = NodePair::all(all)
            .into_iter()
            .filter(|pair| belongs(pair.worker) && belongs(pair.server))
            .filter_map(|pair| {
                let (there, back) = pair.least_delays(all)?;
                Some((
                    all[pair.worker].origin.rank?,
                    all[pair.server].origin.rank?,
                    there as f64 + back as f64,
                ))
            });
        let gauged = self.processes.iter().flat_map(|server| {
            server
                .round_trips
                .iter()
                .filter_map(|(&worker, &ns)| Some((worker, server.rank_as("server")?, ns)))
        });
        for (worker, server, ns) in timed.chain(gauged) {
            if let (Ok(worker), Ok(server)) =
                (self.workers.binary_search(&worker), self.servers.binary_search(&server))
            {
                self.round_trips.insert((worker, server), ns.max(0.0) / 1e6);
            }
        }
    }

    /// The requests that workers recorded.
    pub fn at_workers(&self) -> impl Iterator<Item = JobRequest<'a>> {
        self.recorded_by("worker")
    }

    /// The requests that servers recorded or, if none did, those that workers did.
    pub fn at_servers(&self) -> impl Iterator<Item = JobRequest<'a>> {
        self.recorded_by(if self.has_server_traces { "server" } else { "worker" })
    }

    /// The part of the bytes that a server is meant to get, among those in the recording.
    pub fn fair_share(&self, server: usize) -> f64 {
        let share = |rank: &u32| self.shares.get(rank).copied().unwrap_or(1.0);
        share(&self.servers[server]) / self.servers.iter().map(share).sum::<f64>()
    }

    /// A worker's shortest round trips to its nearest server and to its farthest.
    pub fn round_trip_range(&self, worker: usize) -> Option<(f64, f64)> {
        let trips = self.round_trips.range((worker, 0)..(worker + 1, 0)).map(|(_, &ms)| ms);
        trips.clone().reduce(f64::min).zip(trips.reduce(f64::max))
    }

    pub fn has_server_traces(&self) -> bool {
        self.has_server_traces
    }

    fn recorded_by(&self, role: &'static str) -> impl Iterator<Item = JobRequest<'a>> {
        let recorders = self
            .processes
            .iter()
            .filter_map(move |&process| Some((process.rank_as(role)?, &process.requests)));
        recorders.flat_map(move |(own, requests)| {
            requests.iter().filter_map(move |request| {
                let (worker, server) =
                    if role == "worker" { (own, request.peer.into()) } else { (request.peer.into(), own) };
                Some(JobRequest {
                    worker: self.workers.binary_search(&worker).ok()?,
                    server: self.servers.binary_search(&server).ok()?,
                    request,
                })
            })
        })
    }

    /// A worker's own trace of its requests.
    pub fn worker_trace(&self, worker: usize) -> Option<&'a ProcessTrace> {
        let traces =
            self.processes.iter().filter(|process| process.rank_as("worker") == Some(self.workers[worker]));
        traces.max_by_key(|process| process.requests.len()).copied()
    }

    pub fn worker_name(&self, worker: usize) -> String {
        format!("worker{}", self.workers[worker])
    }

    pub fn server_name(&self, server: usize) -> String {
        format!("server{}", self.servers[server])
    }
}
