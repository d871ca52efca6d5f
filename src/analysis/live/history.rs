//! The whole run's step time, from the histories that the nodes keep.

use super::window::{JobSummaries, moment, nanoseconds};
use crate::analysis::performance::{HistoryRange, Performance};
use crate::analysis::run::milliseconds;
use crate::trace::summary::{RangeSummary, Summary};

fn ranges(summary: &Summary) -> &[RangeSummary] {
    &summary.history[summary.history.len().saturating_sub(Performance::MAX_HISTORY)..]
}

/// The nodes whose histories count: the workers or, if none has one, the servers.
fn witnesses(job: &JobSummaries) -> Vec<&Summary> {
    let with_history = [&job.workers, &job.servers]
        .map(|nodes| Vec::from_iter(nodes.values().filter(|summary| !summary.history.is_empty())));
    with_history.into_iter().find(|nodes| !nodes.is_empty()).unwrap_or_default()
}

/// How many steps the foremost node has seen.
pub fn count_steps(job: &JobSummaries) -> u64 {
    let last = witnesses(job).into_iter().filter_map(|summary| summary.history.last());
    last.map(|range| range.first_step.saturating_add(range.steps).saturating_sub(1)).max().unwrap_or(0)
}

/// The ranges of the node that has seen the most steps. The blocked share of each is that of all the nodes.
pub fn read(job: &JobSummaries) -> Vec<HistoryRange> {
    let witnesses = witnesses(job);
    let steps_of =
        |summary: &&&Summary| ranges(summary).iter().map(|range| range.steps).fold(0, u64::saturating_add);
    let Some(&longest) = witnesses.iter().rev().max_by_key(steps_of) else { return Vec::new() };
    let ends: Vec<i64> = ranges(longest).iter().map(|range| moment(longest, range.age)).collect();
    // For each of its ranges: the blocked time of those that have their middle in it, and their length.
    let mut times = vec![[0.0; 2]; ends.len()];
    for (summary, range) in
        witnesses.iter().flat_map(|summary| ranges(summary).iter().map(move |range| (summary, range)))
    {
        let middle = moment(summary, range.age) - nanoseconds(range.length) / 2;
        let [blocked, length] = &mut times[ends.partition_point(|&end| end < middle).min(ends.len() - 1)];
        *blocked += range.blocked.min(range.length) as f64;
        *length += range.length as f64;
    }
    let describe = |(range, [blocked, length]): (&RangeSummary, [f64; 2])| {
        let step_ms = milliseconds(nanoseconds(range.length)) / range.steps.max(1) as f64;
        let unix_ms = |age: u64| longest.unix_ms.saturating_sub(age / 1_000_000);
        HistoryRange {
            start_unix_ms: unix_ms(range.age.saturating_add(range.length)),
            end_unix_ms: unix_ms(range.age),
            first_step: range.first_step,
            steps: range.steps,
            step_ms,
            max_step_ms: milliseconds(nanoseconds(range.longest)),
            blocked_ms: step_ms * blocked / length.max(1.0),
        }
    };
    ranges(longest).iter().zip(times).map(describe).collect()
}
