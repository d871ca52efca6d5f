//! One GPU, and its primary context.

use std::fmt;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUctx_st, CUevent_st, CUstreamCaptureMode};
use parking_lot::Mutex;

use super::driver::{Handle, call, count_gpus};
use crate::base::{Context, Result, ensure};

/// Once it has been opened, it stays open.
pub struct Gpu {
    id: i32,
    context: Handle<CUctx_st>,
    pub(super) spare_events: Mutex<Vec<Handle<CUevent_st>>>,
}

impl Gpu {
    /// The GPU that CUDA numbers `id`.
    pub fn open(id: i32) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.id == id) {
            return Ok(gpu);
        }
        let context = primary_context(id).context(|| format!("cannot use GPU {id}"))?;
        let gpu = Box::leak(Box::new(Self { id, context, spare_events: Mutex::default() }));
        open.push(gpu);
        Ok(gpu)
    }

    pub fn id(&self) -> i32 {
        self.id
    }

    /// Runs `work` with this GPU's context current, and so that it spoils no graph that another thread is capturing.
    pub(super) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let mut swap_mode = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        // SAFETY: the context is never released.
        let entered = unsafe { call!(cuCtxPushCurrent_v2(self.context.0)) };
        let outcome = entered.and_then(|()| {
            let outcome = swap_mode().and_then(|()| {
                let outcome = work();
                swap_mode().ok();
                outcome
            });
            // SAFETY: the pointer is to a temporary.
            unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) }.ok();
            outcome
        });
        outcome.context(|| self)
    }
}

fn primary_context(id: i32) -> Result<Handle<CUctx_st>> {
    let count = count_gpus()?;
    ensure!((0..count).contains(&id), "CUDA sees {count}, numbered from 0");
    let (mut device, mut context) = (0, null_mut());
    // SAFETY: the pointers are to locals.
    unsafe {
        call!(cuDeviceGet(&mut device, id))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
    }
    Ok(Handle(context))
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.id)
    }
}
