//! Tells jobs apart in a folder that holds several runs, or the attempts of a job that was restarted. A report is
//! about the latest that got going.

use super::process::ProcessTrace;

/// A job with fewer rounds or steps than this has hardly begun.
const LEAST_STEPS: usize = 4;
/// How far two hosts' wall clocks may be apart.
const CLOCK_ERROR_NS: i64 = 60_000_000_000;

/// Among the processes that pushed, the busiest of the latest job.
pub fn latest_pusher(processes: &[ProcessTrace]) -> Option<&ProcessTrace> {
    let rounds = |process: &ProcessTrace| {
        let pushes = process.requests.iter().filter(|request| request.is_push());
        pushes.map(|request| request.round as usize).max()
    };
    let pushers: Vec<_> = processes
        .iter()
        .filter(|process| process.origin.rank.is_some())
        .filter_map(|process| Some((process, rounds(process)?)))
        .collect();
    let (latest, _) =
        pushers.iter().max_by_key(|(process, rounds)| (*rounds >= LEAST_STEPS, process.earliest))?;
    let members =
        pushers.iter().map(|&(process, _)| process).filter(|process| process.origin.job == latest.origin.job);
    members.max_by_key(|process| process.requests.len())
}

/// Whether another store's job began after this process did.
pub fn is_superseded(process: &ProcessTrace, processes: &[ProcessTrace]) -> bool {
    let is_later = |other: &ProcessTrace| {
        let are_apart =
            process.origin.job.as_ref().zip(other.origin.job.as_ref()).is_some_and(|(a, b)| a != b);
        are_apart && process.earliest.zip(other.earliest).is_some_and(|(own, other)| own < other)
    };
    processes.iter().any(is_later)
}

/// The places of the workers of the latest job, for those that have no store to give them a job's id. Its members ran at
/// the same time, as far as their clocks can tell.
pub fn latest_workers(processes: &[ProcessTrace]) -> Vec<usize> {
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
