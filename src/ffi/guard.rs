//! The guard around every exported function: it turns errors and panics into -1 and a message.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use super::process::{check_usable, runtime};
use crate::base::{Error, ErrorKind, Result};
use crate::engine::run_deleters;
use crate::trace::{API_CATEGORY, Event, Name, recorder};

/// The kind of a call that was wrong, and would be again. Everything else goes on.
pub const KVSCOPE_ERROR_REFUSED: c_int = 1;
/// The kind of a call that has had no effect, and may succeed if it is made again.
pub const KVSCOPE_ERROR_TRY_AGAIN: c_int = 2;
/// The kind of a call that failed because its job has ended. So will every later one.
pub const KVSCOPE_ERROR_JOB_FAILED: c_int = 3;
/// The kind of a call for which this process, or a server, had too little memory or too few descriptors.
pub const KVSCOPE_ERROR_EXHAUSTED: c_int = 4;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_KIND: Cell<c_int> = const { Cell::new(0) };
}

/// An exported function's name.
pub struct Function {
    pub text: &'static str,
    pub name: OnceLock<Name>,
}

/// Runs the body of an exported function, as a span if the profiler records API calls.
macro_rules! api {
    ($function:ident, $body:expr) => {{
        use $crate::ffi::guard::{Function, recorded};
        static FUNCTION: Function =
            Function { text: stringify!($function), name: std::sync::OnceLock::new() };
        recorded(&FUNCTION, $body)
    }};
}
pub(super) use api;

pub fn recorded(function: &Function, body: impl FnOnce() -> Result<()>) -> c_int {
    guard(|| {
        let start = if runtime().profiler.records_api() { recorder::now() } else { 0 };
        let outcome = body();
        if start != 0 {
            let name = *function.name.get_or_init(|| Name::new(API_CATEGORY, function.text));
            recorder::record(Event::Span { name, start, end: recorder::now() });
        }
        outcome
    })
}

/// Runs the body of an exported function that is never recorded.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(|| check_usable().and_then(|()| body())));
    run_deleters();
    match outcome {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => report(&error),
        Err(panic) => report(&Error::from_panic(&*panic)),
    }
}

#[cold]
fn report(error: &Error) -> c_int {
    let message = error.to_string().replace('\0', "\\0");
    LAST_KIND.set(match error.kind() {
        ErrorKind::Refused => KVSCOPE_ERROR_REFUSED,
        ErrorKind::TryAgain => KVSCOPE_ERROR_TRY_AGAIN,
        ErrorKind::JobFailed => KVSCOPE_ERROR_JOB_FAILED,
        ErrorKind::Exhausted => KVSCOPE_ERROR_EXHAUSTED,
    });
    log::debug!("a call failed: {message}");
    // The thread's storage is gone if this call comes from one of its last destructors.
    LAST_ERROR.try_with(|last| last.replace(CString::new(message).unwrap_or_default())).ok();
    -1
}

/// Returns the message of this thread's latest failed call, or an empty string. It stays valid
/// until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn MXGetLastError() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Returns the kind of this thread's latest failed call, as one of `KVSCOPE_ERROR_...`, or 0 if none has
/// failed. Later versions may add kinds.
#[unsafe(no_mangle)]
pub extern "C" fn KVScopeGetLastErrorKind() -> c_int {
    LAST_KIND.get()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(guard(|| panic!("out of turn")), -1);
        let message = LAST_ERROR.with_borrow(|last| last.to_str().unwrap().to_owned());
        assert_eq!(message, "internal error in kvscope: out of turn");
    }
}
