//! A whole run's steps in a bounded number of ranges. The ranges cover equal times, which double as the run goes on.

use super::messages::RangeSummary;

/// The most ranges in a history.
pub const MAX_RANGES: usize = 240;
/// A range first covers 2 to the power of this many units of time: a quarter of a second in nanoseconds.
const FIRST_WIDTH: u32 = 28;

/// Some steps in a row. Times are in the units of the clock that is used.
#[derive(Clone, Copy)]
struct Range {
    first_step: u64,
    steps: u64,
    end: u64,
    length: u64,
    longest: u64,
    blocked: u64,
}

impl Range {
    fn absorb(&mut self, later: Range) {
        self.steps += later.steps;
        self.end = later.end;
        self.length += later.length;
        self.longest = self.longest.max(later.longest);
        self.blocked += later.blocked;
    }
}

pub struct History {
    ranges: Vec<Range>,
    width: u32,
}

impl History {
    pub const fn new() -> Self {
        Self { ranges: Vec::new(), width: FIRST_WIDTH }
    }

    /// When the last step ended, or 0.
    pub fn end(&self) -> u64 {
        self.ranges.last().map_or(0, |range| range.end)
    }

    /// Adds a step that follows those before it.
    pub fn add(&mut self, number: u64, end: u64, length: u64, blocked: u64) {
        let step = Range { first_step: number, steps: 1, end, length, longest: length, blocked };
        match self.ranges.last_mut().filter(|last| last.end >> self.width == end >> self.width) {
            Some(last) => last.absorb(step),
            None => self.ranges.push(step),
        }
        while self.ranges.len() > MAX_RANGES {
            self.width += 1;
            let width = self.width;
            self.ranges.dedup_by(|later, kept| {
                let is_same = later.end >> width == kept.end >> width;
                if is_same {
                    kept.absorb(*later);
                }
                is_same
            });
        }
    }

    /// `ns` converts a length of time, and `now` is the time from which ages count.
    pub fn summarize(&self, now: u64, ns: impl Fn(u64) -> u64) -> Vec<RangeSummary> {
        let summarize = |range: &Range| RangeSummary {
            first_step: range.first_step,
            steps: range.steps,
            age: ns(now.saturating_sub(range.end)),
            length: ns(range.length),
            longest: ns(range.longest),
            blocked: ns(range.blocked),
        };
        self.ranges.iter().map(summarize).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_of_steps_keeps_its_totals_and_its_longest_step() {
        const SECOND: u64 = 1_000_000_000;
        let mut history = History::new();
        let mut now = 0;
        for number in 0..2_600_000 {
            let length = if number == 1234 { 90 * SECOND } else { SECOND };
            now += length;
            history.add(number, now, length, SECOND / 4);
        }
        let ranges = history.summarize(now, |ns| ns);
        assert!((MAX_RANGES / 2..=MAX_RANGES).contains(&ranges.len()));
        assert!(ranges.windows(2).all(|pair| pair[0].first_step + pair[0].steps == pair[1].first_step));
        assert_eq!(ranges.iter().map(|range| range.length).sum::<u64>(), now);
        assert_eq!(ranges.iter().map(|range| range.blocked).sum::<u64>(), 650_000 * SECOND);
        assert_eq!([ranges[0].longest, ranges[1].longest], [90 * SECOND, SECOND]);
    }
}
