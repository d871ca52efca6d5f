//! Estimates for `steps` when replies really reach workers that have no trace of their own.
//!
//! A server's reply ends when the socket takes it, and on a narrow link that is long before it arrives. The
//! link is taken to be as fast outward as large pushes show it to be inward.

use std::collections::BTreeMap;

use super::job::{JobRequest, RecordedJob};
use crate::analysis::statistics::median;
use crate::timeline::RequestRecord;

/// A smaller push may arrive in one read, and so says nothing of the rate.
pub const TIMED_BYTES: f32 = 100e3;
/// The most that Linux lets a socket hold unsent, by default.
pub const SOCKET_BYTES: f64 = 4.2e6;

/// When the last reply of each round arrives, on the timeline's clock.
pub struct ReplyArrivals {
    /// By round, server and worker. With rounds, workers share a link and so all count as the first.
    arrivals: BTreeMap<(u32, usize, usize), i64>,
    is_async: bool,
}

impl ReplyArrivals {
    /// Follows the replies that are `wanted` through each server's link.
    pub fn estimate(job: &RecordedJob, wanted: impl Fn(&JobRequest) -> bool) -> Self {
        let mut estimate = Self { arrivals: BTreeMap::new(), is_async: job.is_async };
        let mut served = vec![Vec::new(); job.servers.len()];
        job.at_servers().filter(wanted).for_each(|record| served[record.server].push(record));
        for mut served in served {
            let Some(rate) = inward_rate(&served) else { continue };
            let most_hidden = (SOCKET_BYTES * job.workers.len() as f64 / rate) as i64;
            served.retain(|record| record.request.operation.pulls());
            served.sort_unstable_by_key(|JobRequest { request, .. }| request.at(request.reply));
            let mut free = i64::MIN;
            for record @ JobRequest { request, .. } in served {
                let sending = (f64::from(request.bytes) / rate) as i64;
                free = free.max(request.at(request.reply)).saturating_add(sending);
                free = free.min(request.at(request.end).saturating_add(most_hidden));
                let arrival = estimate.arrivals.entry(estimate.place(&record)).or_insert(free);
                *arrival = free.max(*arrival);
            }
        }
        estimate
    }

    /// When the worker has all of this server's replies in the request's round, if that is known.
    pub fn arrival(&self, record: &JobRequest) -> Option<i64> {
        self.arrivals.get(&self.place(record)).copied()
    }

    fn place(&self, record: &JobRequest) -> (u32, usize, usize) {
        (record.request.round, record.server, if self.is_async { record.worker } else { 0 })
    }
}

/// The bytes per nanosecond that one server takes in: from all workers at once, or from the fastest.
fn inward_rate(served: &[JobRequest]) -> Option<f64> {
    let mut pushes = BTreeMap::<Option<usize>, Vec<&RequestRecord>>::new();
    for record in
        served.iter().filter(|record| record.request.is_push() && record.request.bytes >= TIMED_BYTES)
    {
        for from in [None, Some(record.worker)] {
            pushes.entry(from).or_default().push(record.request);
        }
    }
    pushes.into_values().filter_map(typical_rate).reduce(f64::max)
}

/// The median rate of the bursts in which some of these pushes were arriving.
fn typical_rate(mut pushes: Vec<&RequestRecord>) -> Option<f64> {
    pushes.sort_unstable_by_key(|push| push.start);
    let mut bursts: Vec<(i64, i64, f64)> = Vec::new();
    for push in pushes {
        let whole = push.at(push.ready);
        let size = f64::from(push.bytes);
        match bursts.last_mut().filter(|(_, end, _)| push.start <= *end) {
            Some((_, end, bytes)) => (*end, *bytes) = (whole.max(*end), *bytes + size),
            None => bursts.push((push.start, whole, size)),
        }
    }
    median(bursts.into_iter().map(|(start, end, bytes)| bytes / end.saturating_sub(start).max(1) as f64))
}
