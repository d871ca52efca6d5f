//! Gives each round of a `steady` stretch one number in every process.
//!
//! A worker that joined late only estimates how many rounds it has missed, and a server counts an asynchronous worker's
//! pushes from when it got the shard. But the records of one round all end at about the same time.

use rustc_hash::FxHashMap;

use super::process::ProcessTrace;
use super::request::RequestRecord;

/// The requests that are counted together: those for one key, and without rounds those of one worker.
type Counter = (u32, Option<u32>);
/// One worker's pushes for a counter, as one process saw them: when each ended, and its round.
type Pushes = Vec<(i64, u32)>;

fn counter_of(request: &RequestRecord, worker: u32) -> Counter {
    (request.key, request.is_async.then_some(worker))
}

pub fn renumber(processes: &mut [ProcessTrace]) {
    let mut seen = FxHashMap::<Counter, FxHashMap<(usize, u32), Pushes>>::default();
    for (at, process) in processes.iter_mut().enumerate() {
        unify_shards(process);
        for push in process.requests.iter().filter(|request| request.is_push()) {
            let worker = process.worker_of(push);
            let pushes = seen.entry(counter_of(push, worker)).or_default().entry((at, worker)).or_default();
            pushes.push((push.at(push.end), push.round));
        }
    }
    let mut shifts = FxHashMap::default();
    for (counter, mut series) in seen {
        series.values_mut().for_each(|pushes| pushes.sort_unstable());
        // A worker that has counted from the start has the highest numbers.
        let rank = |&(&(at, worker), pushes): &(&(usize, u32), &Pushes)| {
            (processes[at].rank_as("worker").is_some(), pushes.last().map(|&(_, round)| round), at, worker)
        };
        let Some((_, reference)) = series.iter().max_by_key(rank) else { continue };
        shifts.extend(series.iter().map(|(&place, pushes)| ((place, counter), shift(pushes, reference))));
    }
    for (at, process) in processes.iter_mut().enumerate() {
        let own = process.rank_as("worker");
        for request in &mut process.requests {
            let worker = own.unwrap_or(request.peer.into());
            let shift = shifts.get(&((at, worker), counter_of(request, worker))).copied().unwrap_or(0);
            request.round = (i64::from(request.round) + shift).clamp(0, u32::MAX.into()) as u32;
        }
    }
}

/// A server that owns two shards of a key has two records of each request, which it may have counted differently.
fn unify_shards(process: &mut ProcessTrace) {
    for records in process.requests.chunk_by_mut(|a, b| (a.peer, a.id, a.key) == (b.peer, b.id, b.key)) {
        let round = records.iter().map(|record| record.round).max().unwrap_or(0);
        records.iter_mut().for_each(|record| record.round = round);
    }
}

/// What to add to the rounds of `pushes`, so that most have that of the `reference` push that ended nearest to them.
fn shift(pushes: &Pushes, reference: &Pushes) -> i64 {
    let (Some(&(first, _)), Some(&(last, _))) = (reference.first(), reference.last()) else { return 0 };
    let difference = |&(end, round): &(i64, u32)| {
        let after = reference.partition_point(|&(time, _)| time < end);
        let around = &reference[after.saturating_sub(1)..reference.len().min(after + 1)];
        let &(_, nearest) = around.iter().min_by_key(|(time, _)| time.abs_diff(end))?;
        Some(i64::from(nearest) - i64::from(round))
    };
    let mut differences: Vec<i64> =
        pushes.iter().filter(|(end, _)| (first..=last).contains(end)).filter_map(difference).collect();
    differences.sort_unstable();
    differences.get(differences.len() / 2).copied().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_are_matched_by_their_ends_despite_a_straggler_and_a_capture_that_ends_early() {
        let reference: Pushes = (0..6).map(|at| (100 * i64::from(at), 40 + at)).collect();
        let mut late: Pushes = (1..20).map(|at| (100 * i64::from(at) + 7, at)).collect();
        late[1].0 += 80;
        assert_eq!(shift(&late, &reference), 40);
    }
}
