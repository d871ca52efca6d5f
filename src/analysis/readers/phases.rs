//! Which of the workers' phases a run has, and in what order.

use std::collections::BTreeMap;

use crate::analysis::run::OTHER_PHASE;
use crate::timeline::activity::GC_PHASE;

/// The phases that come first in a report, if a job has them.
const USUAL_PHASES: [&str; 4] = ["data", "forward", "backward", "optimizer"];
/// Those with less time than these count as [`OTHER_PHASE`].
const MOST_PHASES: usize = 12;

/// A run's phases, given the time in each that its workers have.
pub fn choose_phases(totals: BTreeMap<&str, f64>) -> Vec<String> {
    let mut chosen: Vec<&str> = totals.keys().copied().filter(|&name| name != OTHER_PHASE).collect();
    chosen.sort_by(|a, b| totals[b].total_cmp(&totals[a]));
    chosen.truncate(MOST_PHASES);
    chosen.sort_by_key(|&name| {
        (USUAL_PHASES.iter().position(|&phase| phase == name).unwrap_or(usize::MAX), name == GC_PHASE, name)
    });
    chosen.into_iter().chain([OTHER_PHASE]).map(str::to_owned).collect()
}
