//! Records the figures of a server's or a local store's growing tables as counters, once for each step.

use std::borrow::Borrow;

use rustc_hash::FxHashMap;

use crate::base::clock::Ticks;
use crate::table::TableStats;
use crate::trace::{Event, HOT_ID_SHARE, Label, NameRef, TABLE_CATEGORY, TableSample, recorder};

/// A table that makes no steps is recorded after this many changes for each worker.
const CHANGES_PER_SAMPLE: u32 = 16;

pub struct TableCounters {
    workers: u32,
    /// Empty while nothing records.
    tables: FxHashMap<String, Counters>,
}

/// One table's.
struct Counters {
    /// In the order of [`TableSample::FIGURES`]. A figure gets its name when it is first recorded.
    names: [Option<NameRef>; TableSample::FIGURES.len()],
    hot_id: Option<(u64, NameRef)>,
    seen: TableSample,
    unrecorded_changes: u32,
}

impl From<&TableStats> for TableSample {
    fn from(stats: &TableStats) -> Self {
        let &TableStats { rows, bytes, steps, created, evicted, expired, candidates, fetched, uses, .. } =
            stats;
        let hot_id = stats.hot_id.map(|id| (id, stats.hot_uses));
        Self { rows, bytes, steps, created, evicted, expired, candidates, fetched, uses, hot_id }
    }
}

impl TableCounters {
    pub fn new(workers: u32) -> Self {
        Self { workers, tables: FxHashMap::default() }
    }

    /// Call it after each piece of work on the tables. It asks for their figures only during a capture.
    pub fn observe<Tables>(&mut self, tables: impl FnOnce() -> Tables)
    where
        Tables: IntoIterator<Item: Borrow<TableStats>>,
    {
        let now = recorder::now();
        if now == 0 {
            return self.tables.clear();
        }
        for stats in tables() {
            let stats = stats.borrow();
            let sample = TableSample::from(stats);
            let Some(counters) = self.tables.get_mut(&stats.name) else {
                let mut counters =
                    Counters { names: Default::default(), hot_id: None, seen: sample, unrecorded_changes: 0 };
                // A capture may begin in mid-step, and part of a step would skew the figures per step.
                if sample.steps == 0 {
                    counters.record(&stats.name, now);
                }
                self.tables.insert(stats.name.clone(), counters);
                continue;
            };
            let before = std::mem::replace(&mut counters.seen, sample);
            counters.unrecorded_changes += u32::from(sample != before);
            if sample.steps != before.steps
                || counters.unrecorded_changes >= CHANGES_PER_SAMPLE * self.workers
            {
                counters.record(&stats.name, now);
            }
        }
    }
}

impl Counters {
    fn record(&mut self, table: &str, at: Ticks) {
        self.unrecorded_changes = 0;
        let intern = |figure: &str| {
            let text = TableSample::counter_name(table, figure).into();
            NameRef::new(Label { category: TABLE_CATEGORY.into(), text })
        };
        let record = |name: &NameRef, value: u64| {
            recorder::record(Event::Counter { name: name.name(), at, value: value.cast_signed() })
        };
        // An id that is not hot among one server's uses cannot be so among all.
        let hot_id =
            self.seen.hot_id.filter(|&(_, uses)| uses as f64 >= HOT_ID_SHARE * self.seen.uses as f64);
        self.hot_id.take_if(|(named, _)| hot_id.is_none_or(|(id, _)| id != *named));
        let last = self.names.len() - 1;
        for (place, (name, value)) in self.names.iter_mut().zip(self.seen.figures()).enumerate() {
            if let Some((id, uses)) = hot_id.filter(|_| place == last) {
                let (_, name) =
                    self.hot_id.get_or_insert_with(|| (id, intern(&TableSample::hot_id_figure(id))));
                record(name, uses);
            }
            if value > 0 || name.is_some() || place == 0 || place == last {
                record(name.get_or_insert_with(|| intern(TableSample::FIGURES[place])), value);
            }
        }
    }
}
