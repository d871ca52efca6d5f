//! Builds the model of a `run` from whatever a recording holds.
//!
//! `activity` reads workers that recorded what they did, in our traces or in PyTorch's. `requests` makes do with a
//! store's requests, as servers alone see them or as earlier releases recorded them. `summaries` reads what workers keep
//! with no capture.

mod activity;
pub mod requests;
pub mod summaries;

use std::collections::BTreeMap;

use super::run::{OTHER_PHASE, Run};
use super::store::RecordedStore;
use crate::base::{Result, error};
use crate::timeline::activity::GC_PHASE;
use crate::timeline::{ProcessTrace, Recording};

/// The phases that come first in a report, if a job has them.
const USUAL_PHASES: [&str; 4] = ["data", "forward", "backward", "optimizer"];
/// Those with less time than these count as [`OTHER_PHASE`].
const MOST_PHASES: usize = 12;

pub fn read<'a>(recording: &'a Recording, store: Option<&RecordedStore<'a>>) -> Result<Run<'a>> {
    let Some(store) = store else {
        let workers: Vec<&ProcessTrace> = recording.processes_at(&recording.current.workers).collect();
        if workers.is_empty() {
            return Err(error!(
                "these traces have no step, collective or push to report on. Record a PyTorch job with `kvscope record \
                 -o DIR -- COMMAND` or with torch.profiler on each rank, or a store's job with `kvscope launch --profile DIR`"
            ));
        }
        return Ok(activity::read(recording, &workers, None));
    };
    let is_watched = |process: &&ProcessTrace| !process.activity.blocked.is_empty();
    let traces: Option<Vec<&ProcessTrace>> = (0..store.job.workers.len())
        .map(|worker| store.job.worker_trace(worker).filter(is_watched))
        .collect();
    Ok(traces
        .map_or_else(|| requests::read(store), |workers| activity::read(recording, &workers, Some(store))))
}

/// A run's phases, given the time in each that its workers have.
fn choose_phases(totals: BTreeMap<&str, f64>) -> Vec<String> {
    let mut chosen: Vec<&str> = totals.keys().copied().filter(|&name| name != OTHER_PHASE).collect();
    chosen.sort_by(|a, b| totals[b].total_cmp(&totals[a]));
    chosen.truncate(MOST_PHASES);
    chosen.sort_by_key(|&name| {
        (USUAL_PHASES.iter().position(|&phase| phase == name).unwrap_or(usize::MAX), name == GC_PHASE, name)
    });
    chosen.into_iter().chain([OTHER_PHASE]).map(str::to_owned).collect()
}
