//! What a process's trace says of its job's losses and recoveries. `scan` feeds it, `steady` cuts a recording by it, and
//! `analysis` adds up the cost.

use super::activity::Span;
use crate::trace::recovery::{
    EventName, PAUSE_CATEGORY, REBUILD_CATEGORY, SHARDS_GAUGE, WORKERS_GAUGE, split_number,
};

#[derive(Default)]
pub struct Recoveries {
    /// When it learned of each event.
    pub events: Vec<(i64, EventName)>,
    /// Each with the number of its event.
    pub pauses: Vec<(u64, Span)>,
    pub rebuilds: Vec<(u64, Span)>,
    /// The changes of a server's count of its shards, or of a worker's count of the workers.
    counts: Vec<(i64, u32)>,
}

impl Recoveries {
    pub(super) fn take_event(&mut self, name: &str, time: i64) {
        self.events.extend(EventName::parse(name).map(|event| (time, event)));
    }

    /// Returns whether the span is one for this.
    pub(super) fn take_span(&mut self, category: &str, name: &str, span: Span) -> bool {
        let spans = match category.trim_matches('"') {
            PAUSE_CATEGORY => &mut self.pauses,
            REBUILD_CATEGORY => &mut self.rebuilds,
            _ => return false,
        };
        spans.extend(split_number(name.trim_matches('"')).map(|(_, event)| (event, span)));
        true
    }

    pub(super) fn is_gauge(name: &str) -> bool {
        [SHARDS_GAUGE, WORKERS_GAUGE].contains(&name.trim_matches('"'))
    }

    /// Returns whether the count has changed.
    pub(super) fn take_count(&mut self, time: i64, count: u32) -> bool {
        let before = self.counts.last().map(|&(_, count)| count);
        // Two threads may record in turn, so only a sample that comes later repeats the last.
        if self.counts.last().is_none_or(|&(since, last)| last != count || time < since) {
            self.counts.push((time, count));
        }
        before.is_some_and(|before| before != count)
    }

    /// What its gauge showed at some time.
    pub fn count_at(&self, time: i64) -> Option<u32> {
        let earlier = self.counts.iter().filter(|&&(since, _)| since <= time);
        earlier.max().or(self.counts.iter().min()).map(|&(_, count)| count)
    }

    /// Adds another capture of the same process.
    pub(super) fn absorb(&mut self, other: Self) {
        self.events.extend(other.events);
        self.pauses.extend(other.pauses);
        self.rebuilds.extend(other.rebuilds);
        self.counts.extend(other.counts);
    }

    /// Moves it to another clock.
    pub(super) fn convert(&mut self, convert: impl Fn(i64) -> i64) {
        let events = self.events.iter_mut().map(|(time, _)| time);
        events.chain(self.counts.iter_mut().map(|(time, _)| time)).for_each(|time| *time = convert(*time));
        self.pauses.iter_mut().chain(&mut self.rebuilds).for_each(|(_, span)| span.convert(&convert));
    }
}
