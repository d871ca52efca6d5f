//! Loads the driver, and turns its status codes into errors.

use std::ffi::CStr;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};

use crate::base::{ErrorKind, Result, ensure, error};

/// Calls a function of the driver. The caller's `unsafe` block answers for the arguments.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use call;

/// How many GPUs there are, or why the driver cannot be used. Nothing else may call the driver before this.
pub fn count_gpus() -> Result<i32> {
    static COUNT: LazyLock<Result<i32>> = LazyLock::new(|| {
        // SAFETY: loading the driver has no precondition.
        ensure!(unsafe { sys::is_culib_present() }, "the CUDA driver, libcuda.so.1, is not installed");
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) }?;
        Ok(count)
    });
    COUNT.clone()
}

pub fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver stores null, or the address of a constant string.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let (function, text) = (function.trim_end_matches("_v2"), text.to_string_lossy());
    let is_exhausted = status == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    let kind = if is_exhausted { ErrorKind::Exhausted } else { ErrorKind::Refused };
    Err(error!("{function} failed: {text} (CUDA error {})", status as u32).with_kind(kind))
}

/// One of the driver's handles. Any thread may use it.
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver is thread-safe, and we never dereference a handle.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}
