//! Counts a worker's pushes for its summary, and tells from them where the steps of a program that marks none end.
//!
//! A round ends when a key that has been pushed in it is pushed again. Several rounds before one pull are one step.

use rustc_hash::FxHashMap;

use crate::protocol::StoreId;
use crate::trace::summary::steps::Progress;

/// A key that is 2 to the power of this many times smaller than the round's largest ends no round, because a loss or
/// a metric may be summed several times in a step.
const MUCH_SMALLER: u8 = 10;
/// Unless such keys have come again this many times more than the round has had other pushes.
const MOST_REPEATS: u64 = 32;
/// A program that has not pulled in this many rounds makes a step of each.
const MOST_ROUNDS: u32 = 64;

/// What the counter keeps with each key.
#[derive(Clone, Copy)]
pub struct LastPush {
    round: u16,
    /// The logarithm of the key's size.
    size: u8,
}

impl LastPush {
    pub fn never(bytes: usize) -> Self {
        Self { round: 0, size: bytes.max(1).ilog2() as u8 }
    }
}

#[derive(Default)]
pub struct PushCounter {
    pub issued: u64,
    pub progress: Progress,
    /// If a step has ended since this was last taken: how many pushes had been issued then.
    pub step_end: Option<u64>,
    pub has_pulled: bool,
    rounds: u16,
    /// Of this round: the pushes before it, its largest key's size, and how often a much smaller one has come again.
    issued_before: u64,
    largest: u8,
    repeats: u64,
    rounds_without_pull: u32,
    /// By the first table of a request: the number of its last step, which goes to several servers.
    tables: FxHashMap<(StoreId, usize), (u64, LastPush)>,
}

impl PushCounter {
    /// The round as keys note it. It is never 0.
    fn round(&self) -> u16 {
        self.rounds | 1 << 15
    }

    #[inline]
    pub fn count(&mut self, last: &mut LastPush, is_async: bool) {
        if last.round == self.round() {
            self.count_repeat(last.size);
        }
        last.round = self.round();
        self.largest = self.largest.max(last.size);
        self.issued += 1;
        self.progress.has_rounds |= !is_async;
    }

    /// Counts one server's part of a step of some tables. It leaves as soon as the step before has been answered.
    pub fn count_table_step(&mut self, table: (StoreId, usize), step: u64, bytes: usize, is_async: bool) {
        let known = self.tables.get(&table).filter(|(known, _)| *known != step);
        let round = known.map_or(0, |(_, last)| last.round);
        let mut last = LastPush { round, ..LastPush::never(bytes) };
        self.count(&mut last, is_async);
        self.tables.insert(table, (step, last));
        self.progress.sent += 1;
    }

    /// Forgets a store's tables.
    pub fn forget(&mut self, store: StoreId) {
        self.tables.retain(|&(other, _), _| other != store);
    }

    fn count_repeat(&mut self, size: u8) {
        self.repeats += 1;
        let others = (self.issued - self.issued_before).saturating_sub(self.repeats);
        if size + MUCH_SMALLER < self.largest && self.repeats <= others + MOST_REPEATS {
            return;
        }
        self.rounds = self.rounds.wrapping_add(1);
        self.issued_before = self.issued;
        self.largest = 0;
        self.repeats = 0;
        let has_pulled = std::mem::take(&mut self.has_pulled);
        self.rounds_without_pull = if has_pulled { 0 } else { MOST_ROUNDS.min(self.rounds_without_pull + 1) };
        if has_pulled || self.rounds_without_pull == MOST_ROUNDS {
            self.step_end = Some(self.issued);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many steps end in 100 runs of a loop. A capital letter pushes a large key, a small one a scalar, and `.` pulls.
    fn steps_of(body: &str) -> usize {
        let mut counter = PushCounter::default();
        let mut keys = FxHashMap::default();
        let mut run = |key: char| {
            match key {
                '.' => counter.has_pulled = true,
                _ => {
                    let first = LastPush::never(if key.is_uppercase() { 1 << 20 } else { 4 });
                    counter.count(keys.entry(key).or_insert(first), false);
                }
            }
            counter.step_end.take()
        };
        body.repeat(100).chars().filter_map(&mut run).count()
    }

    #[test]
    fn a_loop_makes_one_step_whatever_its_shape() {
        for body in ["AB.", "A.B.", ".AB", "abA.", "A.m.m.m.", "ABABAB.", "a."] {
            assert_eq!(steps_of(body), 99, "{body}");
        }
        assert_eq!(steps_of("AB"), 100 - MOST_ROUNDS as usize);
    }
}
