//! A program's own update rule and command handler.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use super::device::Device;
use super::guard::api;
use super::handles::{KVStoreHandle, NDArrayHandle, export, store};
use super::pointer::c_string;
use super::process::runtime;
use crate::base::{Result, bail, ensure};
use crate::engine::{Array, Engine};
use crate::protocol::Key;
use crate::server::Updater;

/// Changes `local`, the stored value of `key`, given `recv`, the sum of the pushes. It must free
/// both arrays. On a server they are that server's share, flattened. `local` is always dense.
pub type MXKVStoreUpdater =
    Option<unsafe extern "C" fn(key: c_int, recv: NDArrayHandle, local: NDArrayHandle, handle: *mut c_void)>;
/// As `MXKVStoreUpdater`, for a string key.
pub type MXKVStoreStrUpdater = Option<
    unsafe extern "C" fn(key: *const c_char, recv: NDArrayHandle, local: NDArrayHandle, handle: *mut c_void),
>;
/// Handles a command from `MXKVStoreSendCommmandToServers`. `body` lasts until it returns.
pub type MXKVStoreServerController =
    Option<unsafe extern "C" fn(head: c_int, body: *const c_char, controller_handle: *mut c_void)>;

struct CallbackUpdater {
    by_number: MXKVStoreUpdater,
    by_name: MXKVStoreStrUpdater,
    context: *mut c_void,
}

// SAFETY: the context is only handed back, on a thread that the program called the store on.
unsafe impl Send for CallbackUpdater {}
// SAFETY: as above.
unsafe impl Sync for CallbackUpdater {}

impl Updater for CallbackUpdater {
    fn engine(&self) -> &Arc<Engine> {
        &runtime().engine
    }

    fn update(&self, key: Key, number: u32, pushed: Array, stored: Array) -> Result<()> {
        let handles = || Ok([export(pushed, Device::CPU)?, export(stored, Device::CPU)?]);
        match (key, self.by_name, self.by_number) {
            (Key::Name(name), Some(update), _) => handles().map(|[pushed, stored]| unsafe {
                update(c_string(name.as_bytes()).as_ptr(), pushed, stored, self.context)
            }),
            (_, _, Some(update)) => handles()
                .map(|[pushed, stored]| unsafe { update(number as c_int, pushed, stored, self.context) }),
            _ => bail!(
                "cannot update {key}: there is no updater for integer keys, which all keys are in a stock worker's job"
            ),
        }
    }
}

/// As `MXKVStoreSetUpdaterEx` with no `str_updater`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreSetUpdater(
    handle: KVStoreHandle,
    updater: MXKVStoreUpdater,
    updater_handle: *mut c_void,
) -> c_int {
    unsafe { MXKVStoreSetUpdaterEx(handle, updater, None, updater_handle) }
}

/// Makes the store update its values through callbacks, in place of any optimizer.
///
/// A local store calls them on the thread that pushes. A server calls them on the thread in
/// `MXKVStoreRunServer`; a worker never does. A string key goes to `updater`, as its position in
/// the order of initialisation, if `str_updater` is null or the key came from a stock worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreSetUpdaterEx(
    handle: KVStoreHandle,
    updater: MXKVStoreUpdater,
    str_updater: MXKVStoreStrUpdater,
    updater_handle: *mut c_void,
) -> c_int {
    api!(MXKVStoreSetUpdater, || {
        ensure!(updater.is_some() || str_updater.is_some(), "the argument updater is a null pointer");
        store(handle)?.callbacks("set an updater")?.set_updater(Arc::new(CallbackUpdater {
            by_number: updater,
            by_name: str_updater,
            context: updater_handle,
        }))
    })
}

/// Runs this process's server or scheduler on the calling thread until the job ends. Fails if the
/// job does. `controller` may be null; otherwise it gets the workers' commands, on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreRunServer(
    handle: KVStoreHandle,
    controller: MXKVStoreServerController,
    controller_handle: *mut c_void,
) -> c_int {
    api!(MXKVStoreRunServer, || match controller {
        Some(control) => store(handle)?
            .callbacks("run a server")?
            .serve(Some(&|head, body| unsafe { control(head, c_string(body).as_ptr(), controller_handle) })),
        None => store(handle)?.callbacks("run a server")?.serve(None),
    })
}
