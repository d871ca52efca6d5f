//! The library's one runtime in its host process, and what becomes of that at a fork and at exit.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::base::{Result, bail};
use crate::shm::ForkCopy;
use crate::store::Runtime;

/// The runtime, and the process that started it.
static RUNTIME: OnceLock<(Runtime, u32)> = OnceLock::new();

/// Why this process, which is a forked child, cannot use the library. 0 if it can.
static DISABLED: AtomicU8 = AtomicU8::new(0);
/// The library had threads in the parent. Their locks may be held for ever, and their sockets are still the parent's.
const HAD_THREADS: u8 = 1;
/// Some of its arrays are not all its own.
const LACKS_COPIES: u8 = 2;

thread_local! {
    /// While this thread forks: the child's own copies of the arrays that are in shared memory.
    static FORK_COPIES: Cell<Vec<ForkCopy>> = const { Cell::new(Vec::new()) };
}

/// This process's runtime. It starts at the first call that needs it.
#[inline]
pub fn runtime() -> &'static Runtime {
    let start = || {
        // SAFETY: the library is linked so that `dlclose` never unloads the handlers.
        unsafe {
            libc::atexit(at_exit);
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        }
        (Runtime::start(), std::process::id())
    };
    &RUNTIME.get_or_init(start).0
}

/// Fails in a forked child that cannot use the library.
#[inline]
pub fn check_usable() -> Result<()> {
    match DISABLED.load(Relaxed) {
        0 => Ok(()),
        HAD_THREADS => bail!(
            "kvscope cannot be used in a process forked from one that has joined a job or run the profiler, \
             or that has arrays on a GPU"
        ),
        _ => bail!(
            "out of memory: this process was forked with no room for its own copies of the shared arrays"
        ),
    }
}

extern "C" fn before_fork() {
    if let Some((runtime, _)) = RUNTIME.get().filter(|_| DISABLED.load(Relaxed) == 0) {
        FORK_COPIES
            .try_with(|copies| copies.set(runtime.engine.allocator.fork_copies(!runtime.has_had_threads())))
            .ok();
    }
}

extern "C" fn in_parent() {
    let copies = FORK_COPIES.try_with(Cell::take).unwrap_or_default();
    if let Some(cause) = copies.iter().find_map(ForkCopy::failure) {
        log::error!(
            "cannot copy a shared array for a forked child, which will see this process's writes to it: {cause}"
        );
    }
}

extern "C" fn in_child() {
    if let Some((runtime, _)) = RUNTIME.get().filter(|(runtime, _)| runtime.has_had_threads()) {
        DISABLED.fetch_max(HAD_THREADS, Relaxed);
        // SAFETY: from here on every call is refused, and the node's thread is not in this process.
        runtime.job.descriptors().iter().for_each(|descriptors| unsafe { descriptors.close_all() });
    }
    for copy in FORK_COPIES.try_with(Cell::take).unwrap_or_default() {
        // SAFETY: this is the child's handler.
        if unsafe { copy.install() }.is_err() {
            DISABLED.store(LACKS_COPIES, Relaxed);
        }
    }
}

extern "C" fn at_exit() {
    // A forked child has a copy of its parent's events, and perhaps of a held lock.
    if let Some((runtime, _)) = RUNTIME.get().filter(|&&(_, owner)| owner == std::process::id()) {
        let finish = || {
            runtime.job.leave_if_idle();
            runtime.profiler.flush().unwrap_or_else(|error| log::warn!("{error}"));
        };
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(finish)).ok();
    }
}
