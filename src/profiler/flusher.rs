//! The thread that flushes once a period, and whenever the recorder says that much has gathered.

use std::sync::{Arc, Weak};

use super::Profiler;
use super::state::State;
use crate::base::{Context, Result};
use crate::trace::recorder;

/// Starts the thread, unless it runs already.
pub fn ensure_running(profiler: &Arc<Profiler>, state: &mut State) -> Result<()> {
    if state.flusher.is_none() {
        let profiler = Arc::downgrade(profiler);
        let spawned =
            std::thread::Builder::new().name("kvscope-flush".into()).spawn(|| keep_flushing(profiler));
        let flusher = spawned.context(|| "cannot start the profiler's thread")?.thread().clone();
        recorder::set_reader(state.flusher.insert(flusher).clone());
    }
    Ok(())
}

fn keep_flushing(profiler: Weak<Profiler>) {
    let mut failing = false;
    while let Some((outcome, period)) = profiler.upgrade().map(|profiler| {
        let mut state = profiler.state.lock();
        let outcome = state.drain();
        state.unreported = state.unreported.take().or(outcome.clone().err());
        (outcome, state.period())
    }) {
        if let Some(error) = outcome.as_ref().err().filter(|_| !failing) {
            log::warn!("{error}");
        }
        failing = outcome.is_err();
        period.map_or_else(std::thread::park, std::thread::park_timeout);
    }
}
