//! Tells jobs apart in a folder that holds several runs, or the attempts of a job that was restarted. `recording`
//! chooses once, and `analysis` reads only the processes that were chosen.
//!
//! The steps that are measured are those of the latest job that got going. A fault may be that of a later attempt,
//! which broke before it got so far.

use super::history::JobHistory;
use super::process::ProcessTrace;
use crate::trace::Origin;

/// A job with fewer rounds or steps than this has hardly begun.
const LEAST_STEPS: usize = 4;
/// How far two hosts' wall clocks may be apart.
const CLOCK_ERROR_NS: i64 = 60_000_000_000;

/// The processes that a report is about, as places in the recording's list.
#[derive(Default)]
pub struct CurrentJob {
    /// The workers that recorded their activity, by rank.
    pub workers: Vec<usize>,
    /// If a store's job pushed: its workers and servers, and the one with the most requests.
    pub store_nodes: Vec<usize>,
    pub busiest_node: Option<usize>,
    /// Those that say that the job failed, that it hangs, or that a value was not finite.
    pub failed: Vec<usize>,
    pub hung: Vec<usize>,
    pub non_finite: Vec<usize>,
}

impl CurrentJob {
    /// `workers` are the [`latest_workers`]. They are chosen first, because their clocks are aligned with each other,
    /// and the rest is chosen by the aligned clocks.
    pub(super) fn choose(processes: &[ProcessTrace], workers: Vec<usize>) -> Self {
        let busiest_node = latest_pusher(processes);
        Self {
            workers,
            store_nodes: busiest_node.map(|at| store_nodes(processes, &processes[at])).unwrap_or_default(),
            busiest_node,
            failed: latest_failures(processes),
            hung: with_current_fault(processes, |origin| origin.hang.is_some()),
            non_finite: with_current_fault(processes, |origin| !origin.non_finite.is_empty()),
        }
    }
}

fn places(processes: &[ProcessTrace], is_wanted: impl Fn(&ProcessTrace) -> bool) -> Vec<usize> {
    (0..processes.len()).filter(|&at| is_wanted(&processes[at])).collect()
}

/// Under a stock scheduler a job has no id, and so may be any.
fn are_of_different_jobs(a: &ProcessTrace, b: &ProcessTrace) -> bool {
    a.origin.job.as_ref().zip(b.origin.job.as_ref()).is_some_and(|(a, b)| a != b)
}

/// Among the processes that pushed, the busiest of the latest job.
fn latest_pusher(processes: &[ProcessTrace]) -> Option<usize> {
    let rounds = |at: usize| {
        let pushes = processes[at].requests.iter().filter(|request| request.is_push());
        Some((at, pushes.map(|request| request.round as usize).max()?))
    };
    let ranked = places(processes, |process| process.origin.rank.is_some());
    let pushers: Vec<_> = ranked.into_iter().filter_map(rounds).collect();
    let &(latest, _) =
        pushers.iter().max_by_key(|&&(at, rounds)| (rounds >= LEAST_STEPS, processes[at].earliest))?;
    let is_member = |&at: &usize| processes[at].origin.job == processes[latest].origin.job;
    pushers.iter().map(|&(at, _)| at).filter(is_member).max_by_key(|&at| processes[at].requests.len())
}

fn store_nodes(processes: &[ProcessTrace], member: &ProcessTrace) -> Vec<usize> {
    places(processes, |process| process.is_worker_or_server() && !are_of_different_jobs(process, member))
}

/// A fault is over once another store's job has begun.
fn with_current_fault(processes: &[ProcessTrace], has_fault: fn(&Origin) -> bool) -> Vec<usize> {
    places(processes, |process| {
        let is_later = |other: &ProcessTrace| {
            are_of_different_jobs(process, other)
                && process.earliest.zip(other.earliest).is_some_and(|(own, other)| own < other)
        };
        has_fault(&process.origin) && !processes.iter().any(is_later)
    })
}

/// The survivors of the job that failed last.
fn latest_failures(processes: &[ProcessTrace]) -> Vec<usize> {
    let last_start = processes.iter().filter_map(|process| process.earliest).max();
    let last_start_ms = last_start.unwrap_or(0) as u64 / 1_000_000;
    // A job that survives losses has not failed with a node that it went on without.
    let was_outlived = |process: &&ProcessTrace| {
        process.origin.incarnation.is_some() && JobHistory::of(processes, process).has_outlived(process)
    };
    let with_failure = processes.iter().filter(|process| process.origin.failure.is_some());
    let outlived: Vec<_> =
        with_failure.filter(was_outlived).map(|process| process.origin.incarnation).collect();
    // That of a recorded command, which has no role, is over once a later run has begun.
    let failed_at = |origin: &Origin| {
        let failure = origin.failure.as_ref().filter(|_| !outlived.contains(&origin.incarnation))?;
        Some(failure.unix_ms).filter(|&ms| origin.role.is_some() || ms >= last_start_ms)
    };
    let failed =
        || processes.iter().map(|process| &process.origin).filter(|origin| failed_at(origin).is_some());
    let Some(latest) = failed().max_by_key(|origin| failed_at(origin)) else { return Vec::new() };
    // Where jobs have no id to tell by, only each node's last failure counts.
    let has_failed_again = |origin: &Origin| {
        origin.job.is_none()
            && failed().any(|other| other.node == origin.node && failed_at(other) > failed_at(origin))
    };
    places(processes, |ProcessTrace { origin, .. }| {
        failed_at(origin).is_some() && origin.job == latest.job && !has_failed_again(origin)
    })
}

/// The places of the workers of the latest job, for those that have no store to give them a job's id. Its members ran at
/// the same time, as far as their clocks can tell.
pub(super) fn latest_workers(processes: &[ProcessTrace]) -> Vec<usize> {
    let workers = || processes.iter().enumerate().filter(|(_, process)| !process.activity.is_empty());
    let has_begun = |process: &ProcessTrace| process.activity.phases.len() >= 3 * LEAST_STEPS;
    let Some((_, latest)) = workers().max_by_key(|(_, process)| (has_begun(process), process.earliest))
    else {
        return Vec::new();
    };
    let count = workers().count() as u32;
    let latest_time = latest.activity.extent();
    let is_member = |(_, process): &(usize, &ProcessTrace)| {
        let [own, other] = [process, latest].map(|process| &process.origin);
        let time = process.activity.extent();
        let gap = time.start.max(latest_time.start) - time.end.min(latest_time.end);
        let is_alike = (own.workers, own.rank.is_some()) == (other.workers, other.rank.is_some());
        // If each rank has one trace and none is missing, they belong together whatever their clocks say.
        is_alike && (gap <= CLOCK_ERROR_NS || own.workers == Some(count))
    };
    let mut chosen: Vec<_> = workers().filter(is_member).collect();
    let distance =
        |process: &ProcessTrace| process.earliest.unwrap_or(0).abs_diff(latest.earliest.unwrap_or(0));
    chosen.sort_by_key(|(_, process)| process.origin.rank.map(|rank| (rank, distance(process))));
    chosen.dedup_by(|(_, a), (_, b)| a.origin.rank.is_some() && a.origin.rank == b.origin.rank);
    chosen.into_iter().map(|(at, _)| at).collect()
}
