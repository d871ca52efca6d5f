//! How a node's clock stands to its scheduler's, worked out from round trips.
//!
//! The scheduler read its clock at some moment of each round trip. So a round trip pins the offset
//! down to within half its length, and the shortest ones are the best.

use serde::{Deserialize, Serialize};

/// Round trips this close together count as one.
const BURST_NS: u64 = 20_000_000;
const MAX_ROUND_TRIPS: usize = 512;
/// The drift to allow for where it could not be measured. It is the most that NTP corrects.
const UNMEASURED_DRIFT: f64 = 500e-6;
/// How far from a capture a round trip may lie and still be used for it.
const REACH_NS: u64 = 3_000_000_000;
/// An offset that changes by this much more than drift explains is that of another scheduler's clock.
const JUMP_NS: u64 = 100_000_000;

/// One question and its answer, in monotonic nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct RoundTrip {
    pub sent: u64,
    /// On the scheduler's clock.
    pub answered: u64,
    pub received: u64,
}

impl RoundTrip {
    fn error(&self) -> u64 {
        self.received.saturating_sub(self.sent).div_ceil(2)
    }

    fn at(&self) -> u64 {
        self.sent + self.error()
    }

    fn offset(&self) -> i64 {
        self.answered.wrapping_sub(self.at()) as i64
    }

    fn is_on_clock_of(&self, earlier: &Self) -> bool {
        let drift = 2.0 * UNMEASURED_DRIFT * self.at().saturating_sub(earlier.at()) as f64;
        self.offset().abs_diff(earlier.offset()) <= self.error() + earlier.error() + drift as u64 + JUMP_NS
    }

    fn better(self, other: Self) -> Self {
        if other.error() < self.error() { other } else { self }
    }
}

/// The best round trips so far. Older ones are kept more and more thinly.
#[derive(Default)]
pub struct RoundTrips(Vec<RoundTrip>);

/// What to add to a node's monotonic time to get its scheduler's.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Alignment {
    /// Pairs of the node's time and the offset then, in nanoseconds. The offset is linear between them.
    pub offsets: Vec<(i64, i64)>,
    /// How fast the offset grows before the first pair and after the last, in parts per million.
    pub drift_ppm: f64,
    /// The most by which the offset can be wrong during the capture, if the drift is steady.
    pub error_us: f64,
}

impl RoundTrips {
    pub fn add(&mut self, trip: RoundTrip) {
        if self.0.last().is_some_and(|last| !trip.is_on_clock_of(last)) {
            self.0.clear();
        }
        match self.0.last_mut() {
            Some(last) if trip.sent < last.received + BURST_NS => *last = last.better(trip),
            _ => self.0.push(trip),
        }
        if self.0.len() == MAX_ROUND_TRIPS {
            let older: Vec<_> =
                self.0[..MAX_ROUND_TRIPS / 2].chunks(2).map(|pair| pair[0].better(pair[1])).collect();
            self.0.splice(..MAX_ROUND_TRIPS / 2, older);
        }
    }

    /// The alignment for a capture that ran from `start` to `end`.
    pub fn fit(&self, start: u64, end: u64) -> Option<Alignment> {
        let first =
            self.0.partition_point(|trip| trip.at() + REACH_NS < start).min(self.0.len().checked_sub(1)?);
        let last = self.0.partition_point(|trip| trip.at() < end + REACH_NS).max(first + 1);
        let trips = &self.0[first..last];
        // Each stretch offers its best, and those slowed by a busy moment are passed over.
        let best_of = |trips: &[RoundTrip]| trips.iter().copied().reduce(RoundTrip::better);
        let tolerable = 2 * best_of(trips)?.error() + 20_000;
        let stretches = trips.chunks((trips.len() / 4).clamp(1, 16)).filter_map(best_of);
        let knots: Vec<RoundTrip> = stretches.filter(|trip| trip.error() <= tolerable).collect();

        let (first, last) = (knots.first()?, knots.last()?);
        let span = last.at().saturating_sub(first.at()).max(1) as f64;
        let measured =
            ((last.offset() - first.offset()) as f64 / span, (first.error() + last.error()) as f64 / span);
        let (drift, doubt) = if measured.1 < UNMEASURED_DRIFT { measured } else { (0.0, UNMEASURED_DRIFT) };
        let overhang = first.at().saturating_sub(start).max(end.saturating_sub(last.at()));
        let error_us =
            (knots.iter().map(RoundTrip::error).max()? as f64 + doubt * overhang as f64).ceil() / 1000.0;
        // Processes of one host share their clock, and an estimate would only add noise to that.
        if trips.iter().all(|trip| trip.offset().unsigned_abs() <= trip.error()) {
            let own_error =
                knots.iter().map(|knot| knot.offset().abs()).max()? as f64 + drift.abs() * overhang as f64;
            return Some(Alignment {
                offsets: Vec::new(),
                drift_ppm: 0.0,
                error_us: error_us + own_error.ceil() / 1000.0,
            });
        }
        let offsets = knots.iter().map(|knot| (knot.at() as i64, knot.offset())).collect();
        Some(Alignment { offsets, drift_ppm: drift * 1e6, error_us })
    }
}

impl Alignment {
    /// The offset at a time on the node's clock.
    pub fn offset(&self, at: i64) -> i64 {
        let after = self.offsets.partition_point(|&(time, _)| time <= at);
        let Some(&(time, offset)) = self.offsets.get(after.saturating_sub(1)) else { return 0 };
        let slope = match self.offsets.get(after).filter(|&&(next, _)| next > time) {
            Some(&(next, next_offset)) => {
                next_offset.saturating_sub(offset) as f64 / next.saturating_sub(time) as f64
            }
            None => self.drift_ppm / 1e6,
        };
        offset.saturating_add((slope * at.saturating_sub(time) as f64) as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_follows_a_skewed_drifting_clock_within_its_own_bound() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (skew, drift) = (random.i64(-9_000_000_000..9_000_000_000), (random.f64() - 0.5) * 8e-4);
            let truth = |at: u64| skew + (drift * at as f64) as i64;
            let (start, end) = (10_000_000_000, 10_000_000_000 + random.u64(1..3000).pow(3));
            let mut trips = RoundTrips::default();
            for sent in
                (start..end).step_by(100_000_000).flat_map(|burst| (0..4).map(move |n| burst + n * 5_000_000))
            {
                let [there, back] =
                    [(); 2].map(|()| 8_000 + random.u64(..if seed % 2 == 0 { 60 } else { 1500 }).pow(2));
                let answered = (sent + there).wrapping_add_signed(truth(sent + there));
                trips.add(RoundTrip { sent, answered, received: sent + there + back });
            }
            let alignment = trips.fit(start, end).unwrap();
            for at in (0..=50).map(|step| start + (end - start) * step / 50) {
                let error_us = (alignment.offset(at as i64) - truth(at)).abs() as f64 / 1000.0;
                assert!(error_us <= alignment.error_us, "seed {seed}: off by {error_us} in {alignment:?}");
            }
            assert!(seed % 2 == 1 || alignment.error_us < 100.0, "seed {seed}: {alignment:?}");
        }
    }

    #[test]
    fn a_scheduler_with_another_clock_replaces_the_last() {
        let mut trips = RoundTrips::default();
        for (second, offset) in [(1, 7), (2, 7), (3, 500), (4, 500)] {
            let [sent, offset] = [second, offset].map(|seconds| seconds * 1_000_000_000);
            trips.add(RoundTrip { sent, answered: sent + offset + 5_000, received: sent + 10_000 });
        }
        assert_eq!(trips.fit(0, 4_000_000_000).unwrap().offset(1_000_000_000), 500_000_000_000);
    }

    #[test]
    fn a_shared_clock_needs_no_offset() {
        let mut trips = RoundTrips::default();
        trips.add(RoundTrip { sent: 1_000, answered: 9_000, received: 11_000 });
        assert_eq!(trips.fit(0, 20_000).unwrap().offset(5_000), 0);
    }
}
