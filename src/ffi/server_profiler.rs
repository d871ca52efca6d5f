//! Controlling the servers' profilers from a worker.

use std::ffi::{c_char, c_int};

use super::guard::guard;
use super::handles::{KVStoreHandle, store};
use super::pointer::{self, returned_text, settings, text};
use crate::base::{Context, Result, ensure};
use crate::profiler::combine_stats;
use crate::protocol::{ProfilerCommand, StatsQuery};

pub(super) fn on_servers(handle: KVStoreHandle, command: ProfilerCommand) -> Result<()> {
    store(handle)
        .context(|| "profiling the servers needs a distributed store")?
        .profilers("profile servers")?
        .profile_servers(command)
        .map(drop)
}

pub(super) fn switch(state: c_int) -> Result<bool> {
    ensure!(matches!(state, 0 | 1), "the profiler state is {state}; expected 0 (stop) or 1 (run)");
    Ok(state == 1)
}

/// Has every server's profiler carry out a command, and returns once all have, or with the error
/// of one that could not.
///
/// `command` is 0 to configure, with `params` as `key:value,key:value`; or 1 for the state, 2 to
/// pause and 3 to dump, with `params` "0" or "1". Each server writes `rank<r>_<filename>` under its
/// `KVSCOPE_PROFILE_DIR`. Any worker may profile the servers. If several do, the capture belongs to
/// the lowest rank, and the others' commands only flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreSetServerProfilerCommand(
    handle: KVStoreHandle,
    command: c_int,
    params: *const c_char,
) -> c_int {
    guard(|| on_servers(handle, ProfilerCommand::new(command, unsafe { text(params, "params") }?)?))
}

/// Configures the servers' profilers with the settings of `MXSetProcessProfilerConfig`. The values
/// may hold any text. See `MXKVStoreSetServerProfilerCommand`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreSetServerProfilerConfig(
    handle: KVStoreHandle,
    num_params: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
) -> c_int {
    guard(|| on_servers(handle, ProfilerCommand::Config(unsafe { settings(num_params, keys, vals) }?)))
}

/// Starts the servers' profilers with `state` 1, or stops and flushes them with 0. See
/// `MXKVStoreSetServerProfilerCommand`.
#[unsafe(no_mangle)]
pub extern "C" fn MXKVStoreSetServerProfilerState(handle: KVStoreHandle, state: c_int) -> c_int {
    guard(|| on_servers(handle, ProfilerCommand::State(switch(state)?)))
}

/// Pauses and flushes the servers' profilers, or with `paused` 0 resumes them. See
/// `MXKVStoreSetServerProfilerCommand`.
#[unsafe(no_mangle)]
pub extern "C" fn MXKVStoreSetServerProfilerPause(handle: KVStoreHandle, paused: c_int) -> c_int {
    guard(|| on_servers(handle, ProfilerCommand::Pause(paused != 0)))
}

/// Flushes the servers' profilers, and unless `finished` is 0 also stops them. See
/// `MXKVStoreSetServerProfilerCommand`.
#[unsafe(no_mangle)]
pub extern "C" fn MXKVStoreSetServerProfilerDump(handle: KVStoreHandle, finished: c_int) -> c_int {
    guard(|| on_servers(handle, ProfilerCommand::Dump(finished != 0)))
}

/// As `MXAggregateProfileStatsPrintEx`, for the servers. The table form has each server's table
/// under its name, and the JSON form is an object with a member for each server.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetServerProfileStats(
    handle: KVStoreHandle,
    out_str: *mut *const c_char,
    reset: c_int,
    format: c_int,
    sort_by: c_int,
    ascending: c_int,
) -> c_int {
    guard(|| {
        let out = unsafe { pointer::out(out_str, "out_str") }?;
        let query = StatsQuery { reset: reset != 0, format, sort_by, ascending: ascending != 0 };
        out.set(returned_text(&combine_stats(
            &store(handle)?.profilers("profile servers")?.profile_servers(ProfilerCommand::Stats(query))?,
            format == 1,
        )))
    })
}

/// Fetches the latest capture of every node that has one, over the job's network, and writes them
/// to `path` as one timeline with aligned clocks. The captures may still be running. Stock MXNet
/// nodes are left out, as are workers that have left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeCollectProfile(handle: KVStoreHandle, path: *const c_char) -> c_int {
    guard(|| {
        store(handle)?
            .profilers("collect the profiles of a job")?
            .collect_profile(unsafe { text(path, "path") }?.as_ref())
    })
}
