//! Saving and loading a store.

use std::ffi::{c_char, c_int};

use super::guard::api;
use super::handles::{KVStoreHandle, store};
use super::pointer::{self, optional_texts, returned_text, text};
use crate::base::{Error, ensure};

const ABILITY: &str = "save or load its values";

/// The flag of a save that adds to the checkpoint at its path only the tables' rows that have changed or gone since then.
pub const KVSCOPE_SAVE_DELTA: c_int = 1;
/// The flag of a load that takes what fits, and leaves the rest of the store as it is.
pub const KVSCOPE_LOAD_PARTIAL: c_int = 1;

/// Saves every key's value, and every optimizer with its settings, state and counts, to a safetensors
/// file on this machine. The file replaces any earlier one only once it is whole and on disk. The servers write the
/// rows of growing tables into the directory `PATH.tables`, which they must share with this worker.
///
/// One worker makes the call. It waits for that worker's operations, so in a synchronous store the
/// file shows every key and table after that worker's last push or step. Stock MXNet servers cannot do this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeSaveCheckpoint(handle: KVStoreHandle, path: *const c_char) -> c_int {
    api!(KVScopeSaveCheckpoint, || {
        store(handle)?.checkpoints(ABILITY)?.save(unsafe { text(path, "path") }?, None, false)
    })
}

/// As `KVScopeSaveCheckpoint`, for the `num` keys and tables in `names`, or for all if that is null.
///
/// `flags` is 0 or `KVSCOPE_SAVE_DELTA`. Keys are always written whole. So is a table that was not last saved to this
/// path or loaded from it, and one whose deltas have outgrown it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeSaveCheckpointEx(
    handle: KVStoreHandle,
    path: *const c_char,
    num: u32,
    names: *const *const c_char,
    flags: c_int,
) -> c_int {
    api!(KVScopeSaveCheckpointEx, || unsafe {
        ensure!(flags & !KVSCOPE_SAVE_DELTA == 0, "unknown flags {flags}");
        let names = optional_texts(num, names, "names")?;
        store(handle)?.checkpoints(ABILITY)?.save(text(path, "path")?, names.as_deref(), flags != 0)
    })
}

/// Loads a file from `KVScopeSaveCheckpoint`, on any number of servers. The store must have the same
/// keys and tables, with the same shapes and types. A damaged or mismatched checkpoint changes nothing.
///
/// One worker makes the call. The others should wait for it in `MXKVStoreBarrier`, and then pull.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeLoadCheckpoint(handle: KVStoreHandle, path: *const c_char) -> c_int {
    api!(KVScopeLoadCheckpoint, || {
        store(handle)?.checkpoints(ABILITY)?.load(unsafe { text(path, "path") }?, None, false).map(drop)
    })
}

/// As `KVScopeLoadCheckpoint`, for the `num` keys and tables in `names`, or for all if that is null.
///
/// `flags` is 0 or `KVSCOPE_LOAD_PARTIAL`. Unless it is null, `*differences` gets a JSON object with three lists of
/// names: `missing` from the checkpoint, `unexpected` in it, and `mismatched` in shape or type. The text stays
/// valid until this thread's next call that returns text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeLoadCheckpointEx(
    handle: KVStoreHandle,
    path: *const c_char,
    num: u32,
    names: *const *const c_char,
    flags: c_int,
    differences: *mut *const c_char,
) -> c_int {
    api!(KVScopeLoadCheckpointEx, || unsafe {
        ensure!(flags & !KVSCOPE_LOAD_PARTIAL == 0, "unknown flags {flags}");
        let names = optional_texts(num, names, "names")?;
        let out = (!differences.is_null()).then(|| pointer::out(differences, "differences")).transpose()?;
        let found =
            store(handle)?.checkpoints(ABILITY)?.load(text(path, "path")?, names.as_deref(), flags != 0)?;
        let json = serde_json::to_string(&found).map_err(Error::new)?;
        out.map_or(Ok(()), |out| out.set(returned_text(&json)))
    })
}

/// Waits for this worker's operations, and stores in `*out` how many times `key` has been updated,
/// counting the updates before a loaded checkpoint. Write an integer key in decimal. For a table it is the
/// number of steps. After a load, this tells every worker which step to resume from.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetUpdateCount(
    handle: KVStoreHandle,
    key: *const c_char,
    out: *mut u64,
) -> c_int {
    api!(KVScopeGetUpdateCount, || {
        let (key, out) = unsafe { (text(key, "key")?, pointer::out(out, "out")?) };
        out.set(store(handle)?.checkpoints(ABILITY)?.update_count(key)?)
    })
}
