//! What a process's counters say of each of its growing tables. `scan` feeds it, and it keeps only totals.

use std::collections::BTreeMap;

use crate::trace::TableSample;

/// One node's part of a table, over the recorded time.
#[derive(Clone, Default)]
pub struct TableHistory {
    /// The last whole sample, and its time by the node's own clock.
    pub latest: Option<(i64, TableSample)>,
    /// By how much each count grew, in the steps that were recorded whole.
    pub growth: TableSample,
    /// The sample whose counters are being read.
    partial: Option<TableSample>,
    /// Whether the server has gained or lost a shard since the last sample.
    has_moved: bool,
}

/// By name.
#[derive(Clone, Default)]
pub struct TableHistories(pub BTreeMap<String, TableHistory>);

impl TableHistories {
    pub(super) fn take(&mut self, counter: &str, time: i64, value: u64) {
        let Some((table, figure)) = TableSample::split_counter_name(counter) else { return };
        match self.0.get_mut(table) {
            Some(history) => history.take(figure, time, value),
            None => self.0.entry(table.to_owned()).or_default().take(figure, time, value),
        }
    }

    /// Notes that the next samples count other shards, so that the difference is no growth.
    pub(super) fn note_move(&mut self) {
        self.0.values_mut().for_each(|history| history.has_moved = true);
    }

    /// Adds another capture of the same process.
    pub(super) fn absorb(&mut self, other: Self) {
        for (table, TableHistory { latest, growth, .. }) in other.0 {
            let history = self.0.entry(table).or_default();
            history.latest = history.latest.into_iter().chain(latest).max_by_key(|&(time, _)| time);
            history.grow(TableSample::default(), growth);
        }
    }
}

impl TableHistory {
    fn take(&mut self, figure: &str, time: i64, value: u64) {
        let [first, .., last] = TableSample::FIGURES;
        if figure == first {
            self.partial = Some(TableSample::default());
        }
        self.partial.iter_mut().for_each(|sample| sample.set(figure, value));
        let Some(sample) = self.partial.take_if(|_| figure == last) else { return };
        // A load or a pause in the capture makes the steps jump, and the first step includes the table's setting up.
        if let Some((_, before)) = self.latest.replace((time, sample))
            && !std::mem::take(&mut self.has_moved)
            && before.steps > 0
            && sample.steps.checked_sub(before.steps).is_some_and(|steps| steps <= 1)
        {
            self.grow(before, sample);
        }
    }

    fn grow(&mut self, from: TableSample, to: TableSample) {
        for (total, (from, to)) in
            self.growth.figures_mut().into_iter().zip(from.figures().into_iter().zip(to.figures()))
        {
            *total = total.saturating_add(to.saturating_sub(from));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_jump_in_the_steps_nor_a_sample_that_was_cut_counts_as_growth() {
        let mut tables = TableHistories::default();
        tables.take("a: b: steps", 0, 4);
        for (steps, created) in [(5, 500), (6, 510), (900, 7000), (901, 7010), (7, 9000)] {
            for (figure, value) in [("rows", 1), ("created", created), ("steps", steps)] {
                tables.take(&TableSample::counter_name("a: b", figure), 1, value);
            }
        }
        let growth = tables.0["a: b"].growth;
        assert_eq!((growth.steps, growth.created), (2, 20));
    }
}
