//! One process of a `recording`: who it was, and the requests that it recorded.

use std::collections::BTreeMap;

use super::correction::Correction;
use super::request::RequestRecord;
use crate::trace::Origin;

/// One process of the timeline.
pub struct ProcessTrace {
    pub origin: Origin,
    /// On the timeline's clock, in order of peer and id.
    pub requests: Vec<RequestRecord>,
    /// A server's shortest round trip to each worker, in nanoseconds.
    pub round_trips: BTreeMap<u32, f64>,
    /// What was added to its times to keep replies after their requests.
    pub corrections: Vec<Correction>,
}

impl ProcessTrace {
    /// The process's rank, if it has this role.
    pub fn rank_as(&self, role: &str) -> Option<u32> {
        self.origin.rank.filter(|_| self.origin.role.as_deref() == Some(role))
    }
}
