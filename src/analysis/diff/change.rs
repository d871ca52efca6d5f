//! One time or size in both runs, with its verdict. `threshold` says how much of a change is noise.

use serde::Serialize;

use crate::analysis::report::{KeyRow, ServerRow};

/// Sparse pushes vary in size, so a size has changed only if it is off by more than this share.
const SIZE_TOLERANCE: f64 = 0.05;

/// One time in both runs.
#[derive(Serialize)]
pub struct Change<'a> {
    /// What takes the time.
    pub name: &'a str,
    /// The earlier mean, which is zero for a phase that is new.
    pub before_ms: f64,
    /// The later mean.
    pub after_ms: f64,
    /// The later less the earlier.
    pub change_ms: f64,
    /// The largest change of the mean that counts as noise.
    pub noise_ms: Option<f64>,
    /// As much of the change as is established: all of it, or the change of the medians, or zero.
    pub established_ms: f64,
    /// Which way it went.
    pub verdict: ChangeVerdict,
}

/// Whether a time changed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeVerdict {
    /// It takes longer, beyond noise.
    Slower,
    /// It takes less time, beyond noise.
    Faster,
    /// Chance could explain the difference.
    WithinNoise,
    /// The noise cannot be estimated.
    TooFewSteps,
}

/// A server's sums, updates and lookups, or a key's update, and what one worker pushes to it.
#[derive(Serialize)]
pub struct LoadChange<'a> {
    /// The name and the time.
    #[serde(flatten)]
    pub time: Change<'a>,
    /// The earlier size.
    pub before_bytes: u64,
    /// The later size.
    pub after_bytes: u64,
    /// Whether the sizes differ by more than sparse pushes do.
    pub resized: bool,
    /// Whether it is a key that is now on other servers.
    pub moved: bool,
}

impl<'a> Change<'a> {
    pub(super) fn new(name: &'a str, before_ms: f64, after_ms: f64, noise_ms: Option<f64>) -> Self {
        let change_ms = after_ms - before_ms;
        let verdict = noise_ms.map_or(ChangeVerdict::TooFewSteps, |_| ChangeVerdict::WithinNoise);
        let mut change =
            Self { name, before_ms, after_ms, change_ms, noise_ms, established_ms: 0.0, verdict };
        if noise_ms.is_some_and(|noise_ms| change_ms.abs() > noise_ms) {
            change.establish(change_ms);
        }
        change
    }

    pub(super) fn establish(&mut self, ms: f64) {
        self.established_ms = ms;
        self.verdict = if ms > 0.0 { ChangeVerdict::Slower } else { ChangeVerdict::Faster };
    }

    /// Whether it is slower or faster, beyond noise.
    pub fn is_real(&self) -> bool {
        matches!(self.verdict, ChangeVerdict::Slower | ChangeVerdict::Faster)
    }
}

impl<'a> LoadChange<'a> {
    fn new(time: Change<'a>, before_bytes: u64, after_bytes: u64, moved: bool) -> Self {
        let resized = before_bytes.abs_diff(after_bytes) as f64 > SIZE_TOLERANCE * before_bytes as f64;
        Self { time, before_bytes, after_bytes, resized, moved }
    }

    pub(super) fn of_server(old: &'a ServerRow, new: &ServerRow, noise_ms: Option<f64>) -> Self {
        let time = Change::new(&old.node, old.work_ms(), new.work_ms(), noise_ms);
        Self::new(time, old.bytes, new.bytes, false)
    }

    pub(super) fn of_key(old: &'a KeyRow, new: &KeyRow, noise_ms: Option<f64>) -> Self {
        let time = Change::new(&old.key, old.update_ms, new.update_ms, noise_ms);
        Self::new(time, old.bytes, new.bytes, old.servers != new.servers)
    }
}
