//! The calls about the library as a whole: its version, its settings and its end.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use super::guard::{api, guard};
use super::pointer::{self, settings, text};
use super::process::runtime;

/// The version of MXNet whose API this library has.
const MXNET_VERSION: c_int = 10901;

/// Stores the version of MXNet whose API this library has, 10901, in `*out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXGetVersion(out: *mut c_int) -> c_int {
    guard(|| unsafe { pointer::out(out, "out") }?.set(MXNET_VERSION))
}

/// Stores kvscope's own version, such as "1.2.3", in `*out`. The text is never freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetVersion(out: *mut *const c_char) -> c_int {
    guard(|| {
        unsafe { pointer::out(out, "out") }?.set(concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast())
    })
}

/// Waits for every operation issued so far, and flushes the profiler. The library stays usable.
#[unsafe(no_mangle)]
pub extern "C" fn MXNotifyShutdown() -> c_int {
    guard(|| runtime().engine.wait_all().and(runtime().profiler.flush()))
}

/// Ends this worker's job as a failure, and tells the other nodes the `reason`. Every unfinished
/// operation fails, and none touches an array once this has succeeded. Without a distributed store it
/// does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeAbort(reason: *const c_char) -> c_int {
    guard(|| unsafe { text(reason, "reason") }.and_then(|reason| runtime().engine.abort(reason)))
}

/// Has every call that waits for a job run `check` on its own thread, about every 50 ms. A result
/// other than 0 acts as `KVScopeAbort("interrupted")`. A null `check` removes the last one.
#[unsafe(no_mangle)]
pub extern "C" fn KVScopeSetInterruptCheck(check: Option<extern "C" fn() -> c_int>) -> c_int {
    guard(|| {
        runtime().engine.set_interrupt_check(check.map(|check| Arc::new(move || check() != 0) as _));
        Ok(())
    })
}

/// Sets `num_vars` settings, such as `DMLC_ROLE`, in place of the environment variables of the
/// same names. Call it before creating a store. The process's environment does not change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXInitPSEnv(
    num_vars: u32,
    keys: *mut *const c_char,
    vals: *mut *const c_char,
) -> c_int {
    api!(MXInitPSEnv, || unsafe { settings(num_vars, keys, vals) }
        .map(|variables| runtime().set_variables(&variables)))
}
