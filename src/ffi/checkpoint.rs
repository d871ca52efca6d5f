//! Saving and loading a store.

use std::ffi::{c_char, c_int};

use super::guard::api;
use super::handles::{KVStoreHandle, store};
use super::pointer::{self, text};

const ABILITY: &str = "save or load its values";

/// Saves every key's value, and every optimizer with its settings, state and counts, to a safetensors
/// file on this machine. The file replaces any earlier one only once it is whole and on disk.
///
/// One worker makes the call. It waits for that worker's operations, so in a synchronous store the
/// file shows every key after that worker's last push. Stock MXNet servers cannot do this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeSaveCheckpoint(handle: KVStoreHandle, path: *const c_char) -> c_int {
    api!(KVScopeSaveCheckpoint, || store(handle)?.checkpoints(ABILITY)?.save(unsafe { text(path, "path") }?))
}

/// Loads a file from `KVScopeSaveCheckpoint`, on any number of servers. The store must have the same
/// keys, with the same shapes and types. A damaged or mismatched file changes nothing.
///
/// One worker makes the call. The others should wait for it in `MXKVStoreBarrier`, and then pull.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeLoadCheckpoint(handle: KVStoreHandle, path: *const c_char) -> c_int {
    api!(KVScopeLoadCheckpoint, || store(handle)?.checkpoints(ABILITY)?.load(unsafe { text(path, "path") }?))
}

/// Waits for this worker's operations, and stores in `*out` how many times `key` has been updated,
/// counting the updates before a loaded checkpoint. Write an integer key in decimal. After a load,
/// this tells every worker which step to resume from.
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
