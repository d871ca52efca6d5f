//! Controlling this process's profiler, or through a store the servers'.

use std::ffi::{c_char, c_int};

use super::guard::guard;
use super::handles::KVStoreHandle;
use super::pointer::{self, returned_text, settings};
use super::process::runtime;
use super::server_profiler::{on_servers, switch};
use crate::base::{Result, bail};
use crate::profiler::{Config, Process};
use crate::protocol::{ProfilerCommand, StatsQuery};

/// Gives `command` to this process's profiler, or to the servers'.
fn dispatch(process: c_int, store: KVStoreHandle, command: ProfilerCommand) -> Result<()> {
    match process {
        0 => runtime().profile(&command).map(drop),
        1 => on_servers(store, command),
        _ => bail!("profile_process is {process}; expected 0 (worker) or 1 (server)"),
    }
}

/// As `MXSetProcessProfilerConfig` with no store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSetProfilerConfig(
    num_params: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
) -> c_int {
    unsafe { MXSetProcessProfilerConfig(num_params, keys, vals, std::ptr::null_mut()) }
}

/// Replaces all of the profiler's settings, and begins a new, empty trace file.
///
/// The keys are `filename`, `profile_all`, `profile_symbolic`, `profile_imperative`,
/// `profile_memory`, `profile_api`, `continuous_dump`, `dump_period`, `aggregate_stats` and
/// `profile_process`; docs/profiler.md describes them. With `profile_process` set to `server`, the
/// settings go to the servers of `kvstoreHandle`, which may otherwise be null.
///
/// With the further key `profile_servers` on, a worker's profiler takes every server's along when it
/// starts and stops. Each server writes `profile_ps_<rank>.json`. See `KVScopeCollectProfile`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSetProcessProfilerConfig(
    num_params: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
    kvstoreHandle: KVStoreHandle,
) -> c_int {
    guard(|| {
        let settings = unsafe { settings(num_params, keys, vals) }?;
        let config = Config::parse(&settings)?;
        match config.process {
            Process::Worker => runtime().configure_profiler(config),
            Process::Server => on_servers(kvstoreHandle, ProfilerCommand::Config(settings)),
        }
    })
}

/// As `MXSetProcessProfilerState` for this process.
#[unsafe(no_mangle)]
pub extern "C" fn MXSetProfilerState(state: c_int) -> c_int {
    MXSetProcessProfilerState(state, 0, std::ptr::null_mut())
}

/// Starts the profiler with `state` 1, or stops it with 0. When a stop returns, the file is
/// complete and holds the operations issued before it. `profile_process` is 0 for this process, or
/// 1 for the servers of `kvStoreHandle`.
#[unsafe(no_mangle)]
pub extern "C" fn MXSetProcessProfilerState(
    state: c_int,
    profile_process: c_int,
    kvStoreHandle: KVStoreHandle,
) -> c_int {
    guard(|| dispatch(profile_process, kvStoreHandle, ProfilerCommand::State(switch(state)?)))
}

/// As `MXProcessProfilePause` for this process.
#[unsafe(no_mangle)]
pub extern "C" fn MXProfilePause(paused: c_int) -> c_int {
    MXProcessProfilePause(paused, 0, std::ptr::null_mut())
}

/// Pauses recording and flushes, or with `paused` 0 resumes. The other arguments are those of
/// `MXSetProcessProfilerState`.
#[unsafe(no_mangle)]
pub extern "C" fn MXProcessProfilePause(
    paused: c_int,
    profile_process: c_int,
    kvStoreHandle: KVStoreHandle,
) -> c_int {
    guard(|| dispatch(profile_process, kvStoreHandle, ProfilerCommand::Pause(paused != 0)))
}

/// As `MXDumpProcessProfile` for this process.
#[unsafe(no_mangle)]
pub extern "C" fn MXDumpProfile(finished: c_int) -> c_int {
    MXDumpProcessProfile(finished, 0, std::ptr::null_mut())
}

/// Writes what has been recorded to the file, and unless `finished` is 0 also stops. The other
/// arguments are those of `MXSetProcessProfilerState`.
#[unsafe(no_mangle)]
pub extern "C" fn MXDumpProcessProfile(
    finished: c_int,
    profile_process: c_int,
    kvStoreHandle: KVStoreHandle,
) -> c_int {
    guard(|| dispatch(profile_process, kvStoreHandle, ProfilerCommand::Dump(finished != 0)))
}

/// As `MXAggregateProfileStatsPrintEx`, for a table in descending order of total time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXAggregateProfileStatsPrint(out_str: *mut *const c_char, reset: c_int) -> c_int {
    unsafe { MXAggregateProfileStatsPrintEx(out_str, reset, 0, 0, 0) }
}

/// Stores this process's statistics in `*out_str`, and unless `reset` is 0 clears them. The text is
/// empty unless `aggregate_stats` is on, and stays valid until this thread next gets some.
///
/// `format` is 0 for a table or 1 for JSON. `sort_by` is 0 total, 1 average, 2 minimum, 3 maximum or
/// 4 count, in descending order unless `ascending` is set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXAggregateProfileStatsPrintEx(
    out_str: *mut *const c_char,
    reset: c_int,
    format: c_int,
    sort_by: c_int,
    ascending: c_int,
) -> c_int {
    guard(|| {
        let query = StatsQuery { reset: reset != 0, format, sort_by, ascending: ascending != 0 };
        unsafe { pointer::out(out_str, "out_str") }?
            .set(returned_text(&runtime().profile(&ProfilerCommand::Stats(query))?))
    })
}
