//! Puts every scanned file on one clock: nanoseconds since 1970, as one node of each job tells them.
//! `causal` then corrects what error is left.

use super::event::MAX_TIME;
use super::scan::FileScan;
use crate::trace::{Alignment, Description};

/// A timestamp under this many nanoseconds, about three years, does not count from 1970.
const LONGEST_UPTIME: i64 = 100_000_000_000_000_000;

/// Converts one file's timestamps.
#[derive(Clone)]
pub struct Timebase {
    alignment: Option<Alignment>,
    shift: i64,
}

impl Timebase {
    pub fn convert(&self, time: i64) -> i64 {
        let offset = self.alignment.as_ref().map_or(0, |alignment| alignment.offset(time));
        time.saturating_add(offset).saturating_add(self.shift).clamp(0, MAX_TIME)
    }

    /// Makes a companion file, which knows only its host's wall clock, agree with the node's own file.
    pub fn follow(&mut self, node: &Timebase, description: &Description) {
        let Some((sample, wall)) = description.clock.last().zip(own_timebase(description)) else { return };
        let moment = sample.monotonic_us.saturating_mul(1000).min(MAX_TIME as u64) as i64;
        self.shift = self.shift.saturating_add(node.convert(moment) - wall.convert(moment));
    }
}

/// The timebase that a file's own readings of the wall clock give.
fn own_timebase(description: &Description) -> Option<Timebase> {
    let sample = description.clock.last()?;
    let [monotonic, unix] =
        [sample.monotonic_us, sample.unix_us].map(|us| us.saturating_mul(1000).min(MAX_TIME as u64) as i64);
    let alignment = description.alignment.clone();
    let offset = alignment.as_ref().map_or(0, |alignment| alignment.offset(monotonic));
    Some(Timebase { alignment, shift: (unix - monotonic).saturating_sub(offset) })
}

/// A timebase for each file. Wall clocks disagree by milliseconds at best, so files that can be
/// aligned more closely all take the wall clock of one among them.
pub fn timebases(files: &[&FileScan]) -> Vec<Timebase> {
    let mut described: Vec<&Description> =
        files.iter().filter_map(|file| file.description.as_ref()).collect();
    described.sort_by_key(|description| (description.origin.role.as_deref(), description.origin.rank));
    let on_schedulers_clock = |description: &Description| {
        description.alignment.is_some() || description.origin.role.as_deref() == Some("scheduler")
    };
    let shares_clock =
        |a: &Description, b: &Description| match (on_schedulers_clock(a), on_schedulers_clock(b)) {
            (true, true) => {
                (&a.origin.job, a.origin.scheduler_started_ms)
                    == (&b.origin.job, b.origin.scheduler_started_ms)
            }
            // Under a stock scheduler there are no round trips, but one host has one monotonic clock.
            (false, false) => {
                let shifts = own_timebase(a).zip(own_timebase(b));
                a.origin.host == b.origin.host
                    && shifts.is_some_and(|(a, b)| a.shift.abs_diff(b.shift) < 1_000_000)
            }
            _ => false,
        };
    let timebase = |file: &&FileScan| {
        let ours = file.description.as_ref().and_then(|own| {
            let leader = described.iter().find(|other| shares_clock(own, other)).copied().unwrap_or(own);
            Some(Timebase { alignment: own.alignment.clone(), ..own_timebase(leader)? })
        });
        // A clock that counts from boot is taken to be that of the first kvscope node.
        let counts_from_boot =
            file.base_time.is_none() && file.earliest().is_some_and(|time| time < LONGEST_UPTIME);
        let borrowed = || described.iter().find_map(|other| own_timebase(other)).filter(|_| counts_from_boot);
        let unknown = || Timebase {
            alignment: None,
            shift: file.base_time.unwrap_or(-file.earliest().unwrap_or(0).min(0)),
        };
        ours.or_else(borrowed).unwrap_or_else(unknown)
    };
    files.iter().map(timebase).collect()
}
