//! The step time over a whole recording, from a bounded number of places in one worker's `file`.
//!
//! Steps are numbered. So the last step before each of two places gives the exact mean of all the steps between them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::file::{RecorderFile, Step};
use crate::analysis::{HistoryRange, Performance};

/// How far before a place its step is looked for.
const REACH: u64 = 512 << 10;

#[derive(Default)]
pub struct History {
    path: PathBuf,
    /// By offset in the file. The offsets are the multiples of a power of two, so they serve again as the file grows.
    samples: BTreeMap<u64, Option<Step>>,
}

impl History {
    /// The ranges up to the step `last`.
    pub fn ranges(&mut self, file: &RecorderFile, last: Step) -> Vec<HistoryRange> {
        if self.path != file.path {
            *self = Self { path: file.path.clone(), samples: BTreeMap::new() };
        }
        let stride = file.length.div_ceil(Performance::MAX_HISTORY as u64).next_power_of_two();
        self.samples.retain(|&offset, _| offset.is_multiple_of(stride) && offset < file.length);
        for offset in (0..file.length).step_by(stride as usize) {
            self.samples.entry(offset).or_insert_with(|| file.last_step_before(offset, REACH));
        }
        let earlier = self.samples.values().flatten().filter(|step| step.number < last.number);
        let mut steps: Vec<Step> = earlier.copied().chain([last]).collect();
        steps.dedup_by(|next, kept| next.number <= kept.number);
        steps.windows(2).map(|pair| range(pair[0], pair[1])).collect()
    }
}

/// Only the last step's own length is known, and nothing of the time that was blocked.
fn range(before: Step, last: Step) -> HistoryRange {
    let steps = last.number - before.number;
    let step_ms = (last.end_unix_ms - before.end_unix_ms).max(0.0) / f64::from(steps);
    HistoryRange {
        start_unix_ms: before.end_unix_ms as u64,
        end_unix_ms: last.end_unix_ms as u64,
        first_step: u64::from(before.number) + 1,
        steps: steps.into(),
        step_ms,
        max_step_ms: step_ms.max(last.ms),
        blocked_ms: 0.0,
    }
}
