//! Acts on what a machine's `KVSCOPE_CHECK_FINITE` finds: tells the profiler, and logs it or fails the job.
//!
//! A round after one worker has pushed NaN, all of them do. Only the first is worth a warning.

use crate::base::clock::unix_time;
use crate::base::settings::OnNonFinite;
use crate::base::{Error, error};
use crate::profiler::Profiler;
use crate::trace::NonFinite;

pub struct NonFiniteLog {
    action: OnNonFinite,
    first: Option<NonFinite>,
}

impl NonFiniteLog {
    pub fn new(action: OnNonFinite) -> Self {
        Self { action, first: None }
    }

    /// Returns why the job must fail, if it must.
    pub fn report(&mut self, mut found: NonFinite, profiler: &Profiler) -> Option<Error> {
        found.unix_us = unix_time().as_micros() as u64;
        profiler.note_non_finite(&found);
        let first = self.first.get_or_insert_with(|| found.clone());
        if found.pulled {
            // Every worker gets the same values, so one speaks for all.
            let level = if found.node == "worker0" { log::Level::Warn } else { log::Level::Info };
            log::log!(
                level,
                "round {} of key {:?} came back with {}; if no worker is named as its source, \
                 the sum or the optimizer overflowed",
                found.round,
                found.key,
                found.value
            );
            return None;
        }
        let cause = if first.pulled { format!(", after {first}") } else { String::new() };
        if self.action == OnNonFinite::Abort {
            // A launcher may kill this process as soon as the others know.
            profiler.flush().unwrap_or_else(|error| log::warn!("{error}"));
            return Some(error!("{found}{cause} (KVSCOPE_CHECK_FINITE=abort)"));
        }
        let is_first = !first.pulled && (&first.key, first.round) == (&found.key, found.round);
        log::log!(if is_first { log::Level::Warn } else { log::Level::Info }, "{found}{cause}");
        None
    }
}
