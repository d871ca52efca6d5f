//! How fast the job is, and why, as the program itself can ask with no capture.

use std::ffi::{c_char, c_int};

use super::guard::guard;
use super::handles::{KVStoreHandle, store};
use super::pointer::{self, returned_text};
use crate::base::Error;

/// Stores in `*out_json` the job's recent step time, its split, the current findings and the whole run's history, as
/// the `performance` of `kvscope status --json`. The text stays valid until this thread's next call that returns text.
///
/// It asks every worker and server, and no other worker needs to call it. It fails for a store that is not distributed,
/// and if no node keeps a summary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetStats(handle: KVStoreHandle, out_json: *mut *const c_char) -> c_int {
    guard(|| {
        let out = unsafe { pointer::out(out_json, "out_json") }?;
        let performance = store(handle)?.profilers("give the statistics of a job")?.performance()?;
        out.set(returned_text(&serde_json::to_string(&performance).map_err(Error::new)?))
    })
}
