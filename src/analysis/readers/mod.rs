//! Builds the model of a `run` from whatever a recording holds.
//!
//! `activity` reads workers that recorded what they did, in our traces or in PyTorch's. `requests` makes do with a
//! store's requests, as servers alone see them or as earlier releases recorded them. `summaries` reads what workers keep
//! with no capture.

mod activity;
mod phases;
pub mod requests;
pub mod summaries;

use super::run::Run;
use super::store::RecordedStore;
use crate::base::{Result, error};
use crate::timeline::{ProcessTrace, Recording};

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
