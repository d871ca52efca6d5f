//! What a program tells the report about itself: its steps, its phases, and spans that it has timed.

use std::ffi::{c_char, c_int};

use super::guard::guard;
use super::pointer::{self, text};
use super::process::runtime;
use crate::base::Result;
use crate::trace::summary::steps::{self, Wait};
use crate::trace::{marks, recorder};

/// Any of these may be the program's first call, which `MXNET_PROFILER_AUTOSTART` must not miss.
fn with_runtime(body: impl FnOnce() -> Result<()>) -> c_int {
    guard(|| {
        runtime();
        body()
    })
}

/// Ends a training step, and the calling thread's phase. The step is recorded as a span from the
/// process's previous mark, named `step N`. N counts the marks from 0, whether or not anything records,
/// so mark once before the first step to make that `step 1`.
#[unsafe(no_mangle)]
pub extern "C" fn KVScopeMarkStep() -> c_int {
    with_runtime(|| {
        marks::mark_step();
        Ok(())
    })
}

/// Ends the calling thread's phase, and begins one with this name, such as `data`, `forward`, `backward`
/// or `optimizer`. A null `name` only ends it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeMarkPhase(name: *const c_char) -> c_int {
    with_runtime(|| {
        let name = (!name.is_null()).then(|| unsafe { text(name, "name") }).transpose()?;
        marks::mark_phase(name);
        Ok(())
    })
}

/// Says that training goes on while the calling thread waits, as it does beside a thread that only completes
/// futures. From now on that thread's waits and barriers are not recorded as time that the worker is blocked.
#[unsafe(no_mangle)]
pub extern "C" fn KVScopeMarkBackgroundThread() -> c_int {
    with_runtime(|| {
        marks::mark_background_thread();
        Ok(())
    })
}

/// Says that the worker begins to wait for other workers outside the library, as in another library's collective, or
/// with `is_blocked` 0 that such a wait has ended. Its summary counts that time as blocked, and not as its own. Waits may
/// overlap, and any thread may end one. It adds nothing to a capture.
#[unsafe(no_mangle)]
pub extern "C" fn KVScopeMarkBlocked(is_blocked: c_int) -> c_int {
    with_runtime(|| {
        steps::set_waiting(Wait::Others, is_blocked != 0);
        Ok(())
    })
}

/// Says that the program's own optimizer has updated its weights. If the program marks no steps, its summary then ends a
/// step only at such an update, however often a key has been pushed in between. It adds nothing to a capture.
#[unsafe(no_mangle)]
pub extern "C" fn KVScopeMarkUpdate() -> c_int {
    with_runtime(|| {
        steps::mark_update();
        Ok(())
    })
}

/// Gives the time on the profiler's clock, or 0 while nothing records. It has no unit, and is only
/// for `KVScopeRecordSpan`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetProfilerTime(out: *mut u64) -> c_int {
    with_runtime(|| unsafe { pointer::out(out, "out") }?.set(recorder::now()))
}

/// Records a span on the calling thread, between two times that `KVScopeGetProfilerTime` gave any
/// threads. It succeeds and records nothing if either time is 0, if recording has stopped since
/// `start`, or if `end` is before `start` or in the future.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeRecordSpan(
    category: *const c_char,
    name: *const c_char,
    start: u64,
    end: u64,
) -> c_int {
    with_runtime(|| {
        let category = unsafe { text(category, "category") }?;
        marks::record_span(category, unsafe { text(name, "name") }?, start, end);
        Ok(())
    })
}
