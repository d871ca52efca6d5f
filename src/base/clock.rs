//! A clock cheap enough to read twice per span, and its conversion to nanoseconds.
//!
//! Ticks are the processor's cycle counter where that is steady, and monotonic nanoseconds
//! elsewhere. Their rate comes from two [`Anchor`]s, so nothing ever waits for a calibration.

use std::time::{Duration, UNIX_EPOCH};

/// A reading of a [`Clock`]. Zero stands for "not measured".
pub type Ticks = u64;

/// The time since 1970.
pub fn unix_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A source of ticks.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    #[cfg(target_arch = "x86_64")]
    steady_counter: bool,
}

/// One moment, read on all three clocks.
#[derive(Clone, Copy, Debug)]
pub struct Anchor {
    /// The tick clock.
    pub ticks: Ticks,
    /// The host's monotonic clock, which all its processes share.
    pub monotonic_ns: u64,
    /// Time since 1970.
    pub unix_ns: u64,
}

/// Converts ticks to monotonic nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    latest: Anchor,
    ns_per_tick: f64,
}

impl Clock {
    /// The best clock on this machine.
    pub fn detect() -> Self {
        Self {
            // The kernel lists the counter only while it finds it steady and equal on all cores.
            #[cfg(target_arch = "x86_64")]
            steady_counter: std::fs::read_to_string(
                "/sys/devices/system/clocksource/clocksource0/available_clocksource",
            )
            .is_ok_and(|sources| sources.split_whitespace().any(|source| source == "tsc")),
        }
    }

    /// The current ticks.
    #[inline]
    pub fn now(self) -> Ticks {
        #[cfg(target_arch = "x86_64")]
        if self.steady_counter {
            // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
            return unsafe { std::arch::x86_64::_rdtsc() };
        }
        monotonic_ns()
    }

    /// The current moment. Takes the tightest of a few readings, since any one may be preempted.
    pub fn anchor(self) -> Anchor {
        let read = || {
            let before = self.now();
            let monotonic_ns = monotonic_ns();
            let unix = unix_time();
            let spread = self.now().saturating_sub(before);
            (spread, Anchor { ticks: before, monotonic_ns, unix_ns: unix.as_nanos() as u64 })
        };
        let tighter = |best: (u64, Anchor), next: (u64, Anchor)| if next.0 < best.0 { next } else { best };
        (0..3).map(|_| read()).fold(read(), tighter).1
    }
}

impl Scale {
    /// The scale that passes through both anchors.
    pub fn between(first: Anchor, latest: Anchor) -> Self {
        let ticks = latest.ticks.saturating_sub(first.ticks).max(1);
        let ns = latest.monotonic_ns.saturating_sub(first.monotonic_ns);
        Self { latest, ns_per_tick: ns as f64 / ticks as f64 }
    }

    /// The monotonic time of `ticks`.
    #[inline]
    pub fn ns(&self, ticks: Ticks) -> u64 {
        let ahead = ticks.wrapping_sub(self.latest.ticks) as i64;
        self.latest.monotonic_ns.saturating_add_signed((ahead as f64 * self.ns_per_tick) as i64)
    }

    /// A number of ticks in nanoseconds.
    pub fn length(&self, ticks: Ticks) -> u64 {
        (ticks as f64 * self.ns_per_tick) as u64
    }

    /// The monotonic times of a start and an end, of which the second is never the earlier.
    #[inline]
    pub fn interval(&self, start: Ticks, end: Ticks) -> (u64, u64) {
        let start_ns = self.ns(start);
        (start_ns, self.ns(end.max(start)).max(start_ns))
    }
}

/// `Instant` reads the same clock but hides its value, which traces must share across processes.
/// rustix would go straight to the vDSO, and disagree with `Instant` under a preloaded clock.
pub fn monotonic_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_interpolates_and_extrapolates() {
        let anchor = |ticks, monotonic_ns| Anchor { ticks, monotonic_ns, unix_ns: 0 };
        let scale = Scale::between(anchor(1_000, 50_000), anchor(5_000, 52_000));
        assert_eq!([0, 1_000, 3_000, 7_000].map(|t| scale.ns(t)), [49_500, 50_000, 51_000, 53_000]);
    }
}
