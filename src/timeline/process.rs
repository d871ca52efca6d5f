//! One process of a `recording`: who it was, the requests that it recorded, and what else it did.

use std::collections::BTreeMap;

use super::activity::Activity;
use super::correction::Correction;
use super::request::RequestRecord;
use crate::trace::Origin;

/// One process of the timeline.
#[derive(Default)]
pub struct ProcessTrace {
    pub origin: Origin,
    /// On the timeline's clock, in order of peer and id.
    pub requests: Vec<RequestRecord>,
    /// On the timeline's clock, and in order.
    pub activity: Activity,
    /// The time of its first event.
    pub earliest: Option<i64>,
    /// A server's shortest round trip to each worker, in nanoseconds.
    pub round_trips: BTreeMap<u32, f64>,
    /// What was added to its times to make them agree with the other processes'.
    pub corrections: Vec<Correction>,
}

impl ProcessTrace {
    /// The process's rank, if it has this role.
    pub fn rank_as(&self, role: &str) -> Option<u32> {
        self.origin.rank.filter(|_| self.origin.role.as_deref() == Some(role))
    }

    /// Moves all its times.
    pub fn correct(&mut self, correction: Correction) {
        self.requests.iter_mut().for_each(|request| request.convert(|time| correction.apply(time)));
        self.activity.convert(|time| correction.apply(time));
        self.corrections.push(correction);
    }
}

/// The places of the workers of one PyTorch job, among processes that may be from several runs or restarts. It is
/// the job with the most phases, and of each rank the process that began nearest to that one.
pub fn busiest_workers(processes: &[ProcessTrace]) -> Vec<usize> {
    let workers = || (0..processes.len()).filter(|&at| !processes[at].activity.is_empty());
    let Some(busiest) =
        workers().map(|at| &processes[at]).max_by_key(|process| process.activity.phases.len())
    else {
        return Vec::new();
    };
    let distance = |at: usize| processes[at].earliest.unwrap_or(0).abs_diff(busiest.earliest.unwrap_or(0));
    let is_alike = |&at: &usize| {
        let origin = &processes[at].origin;
        (origin.workers, origin.rank.is_some()) == (busiest.origin.workers, busiest.origin.rank.is_some())
    };
    let mut chosen: Vec<usize> = workers().filter(is_alike).collect();
    chosen.sort_by_key(|&at| processes[at].origin.rank.map(|rank| (rank, distance(at))));
    chosen.dedup_by(|a, b| {
        processes[*a].origin.rank.is_some_and(|rank| Some(rank) == processes[*b].origin.rank)
    });
    chosen
}
