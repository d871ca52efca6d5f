//! A piecewise linear shift of one process's clock. `causal` or `collectives` finds it, and `merge` applies it to
//! every event.

use super::event::MAX_TIME;

/// What is added to one process's times: a value for each of some evenly spaced moments.
#[derive(Clone)]
pub struct Correction {
    pub start: i64,
    pub step: i64,
    pub knots: Vec<i64>,
}

impl Correction {
    /// The knots on either side of a time, and how far it lies from the first to the second.
    pub fn locate(&self, time: i64) -> ([usize; 2], f64) {
        let last = self.knots.len().saturating_sub(1);
        let place =
            (time.saturating_sub(self.start) as f64 / self.step.max(1) as f64).clamp(0.0, last as f64);
        ([place as usize, place.ceil() as usize], place.fract())
    }

    /// Whether it changes so fast that it would bend the spans, or even turn time round.
    pub fn is_steep(&self) -> bool {
        self.knots.windows(2).any(|pair| pair[0].abs_diff(pair[1]) > self.step as u64 / 16)
    }

    pub fn apply(&self, time: i64) -> i64 {
        let (knots, share) = self.locate(time);
        let [before, after] = knots.map(|knot| self.knots[knot]);
        time.saturating_add(before)
            .saturating_add((after.saturating_sub(before) as f64 * share) as i64)
            .clamp(0, MAX_TIME)
    }
}
