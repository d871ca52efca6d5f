//! One process of a `recording`: who it was, the requests that it recorded, and what else it did.

use std::collections::BTreeMap;

use super::activity::Activity;
use super::correction::Correction;
use super::recoveries::Recoveries;
use super::request::RequestRecord;
use super::table_history::TableHistories;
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
    /// Its parts of growing tables.
    pub tables: TableHistories,
    pub recoveries: Recoveries,
    /// What was added to its times to make them agree with the other processes'.
    pub corrections: Vec<Correction>,
}

impl ProcessTrace {
    /// The process's rank, if it has this role.
    pub fn rank_as(&self, role: &str) -> Option<u32> {
        self.origin.rank.filter(|_| self.origin.role.as_deref() == Some(role))
    }

    pub fn is_worker_or_server(&self) -> bool {
        self.rank_as("worker").or(self.rank_as("server")).is_some()
    }

    /// The rank of the worker that made one of its requests.
    pub fn worker_of(&self, request: &RequestRecord) -> u32 {
        self.rank_as("worker").unwrap_or(request.peer.into())
    }

    /// Moves all its times.
    pub fn correct(&mut self, correction: Correction) {
        self.requests.iter_mut().for_each(|request| request.convert(|time| correction.apply(time)));
        self.activity.convert(|time| correction.apply(time));
        self.recoveries.convert(|time| correction.apply(time));
        self.corrections.push(correction);
    }
}
