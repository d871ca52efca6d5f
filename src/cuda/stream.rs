//! Streams, the events that order work between them, and copies.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUevent_flags, CUevent_st, CUresult, CUstream_flags, CUstream_st, CUstreamCaptureStatus as CaptureStatus,
    cuEventQuery,
};
use rustc_hash::FxHashMap;

use super::driver::{Handle, call, check};
use super::gpu::Gpu;
use crate::base::{Result, ensure};

/// A thread sleeps while it waits for one of our events, and leaves its core to the program.
const EVENT_FLAGS: u32 =
    CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;

thread_local! {
    /// By the GPU's number. A GPU that is not listed has the default stream.
    static CALLERS_STREAMS: RefCell<FxHashMap<i32, *mut CUstream_st>> = RefCell::default();
}

/// Names the stream on which this thread queues its own work for a GPU.
///
/// # Safety
/// `stream` must be null or a stream of that GPU, for as long as it stays named.
pub unsafe fn set_callers_stream(gpu: i32, stream: *mut c_void) {
    CALLERS_STREAMS.try_with(|streams| streams.borrow_mut().insert(gpu, stream.cast())).ok();
}

/// A copy between host memory and an address on a GPU. The driver refuses an address that is none.
pub enum Memcpy<'a> {
    ToHost(u64, &'a mut [u8]),
    ToGpu(&'a [u8], u64),
}

/// A queue of work on a GPU. It is never destroyed.
pub struct Stream {
    gpu: &'static Gpu,
    handle: Handle<CUstream_st>,
}

impl Stream {
    /// A stream of our own. It neither waits for the default stream nor holds that up.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (mut stream, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a local.
        gpu.enter(|| unsafe { call!(cuStreamCreate(&mut stream, flags)) })?;
        Ok(Self { gpu, handle: Handle(stream) })
    }

    /// The stream that this thread has named.
    pub fn callers(gpu: &'static Gpu) -> Result<Self> {
        let named = CALLERS_STREAMS.try_with(|streams| streams.borrow().get(&gpu.id()).copied());
        let stream = named.ok().flatten().unwrap_or_default();
        let mut status = CaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: whoever named the stream keeps it valid, and the pointer is to a local.
        gpu.enter(|| unsafe { call!(cuStreamIsCapturing(stream, &mut status)) })?;
        ensure!(
            status == CaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            "{gpu}: the stream is capturing a CUDA graph, which cannot hold kvscope's calls"
        );
        Ok(Self { gpu, handle: Handle(stream) })
    }

    /// Tells it from the GPU's other streams.
    pub fn id(&self) -> usize {
        self.handle.0.addr()
    }

    /// An event that happens when all the work queued so far has ended.
    pub fn mark(&self) -> Result<Event> {
        let gpu = self.gpu;
        let spare = gpu.spare_events.lock().pop();
        gpu.enter(|| {
            let mut handle = spare.map_or(null_mut(), |spare| spare.0);
            if handle.is_null() {
                // SAFETY: the pointer is to a local.
                unsafe { call!(cuEventCreate(&mut handle, EVENT_FLAGS)) }?;
            }
            let event = Event { gpu, handle: Handle(handle) };
            // SAFETY: both handles are valid.
            unsafe { call!(cuEventRecord(handle, self.handle.0)) }.map(|()| event)
        })
    }

    /// Makes the copies after the work queued so far, and waits for them. Returns how each has ended.
    pub fn copy<'a>(&self, copies: impl IntoIterator<Item = Memcpy<'a>>) -> Vec<Result<()>> {
        // SAFETY: the host memory is borrowed until after `finish`.
        let queued: Vec<_> = copies.into_iter().map(|copy| unsafe { self.queue(copy) }).collect();
        let finished = self.finish();
        queued.into_iter().map(|queued| queued.and(finished.clone())).collect()
    }

    /// As [`copy`](Self::copy), for one.
    pub fn copy_one(&self, copy: Memcpy) -> Result<()> {
        self.copy([copy]).into_iter().collect()
    }

    /// Copies to the host, and tells `reached` how many bytes are there after each `piece` but the last.
    pub fn download_in_pieces(
        &self,
        from: u64,
        to: &mut [u8],
        piece: usize,
        mut reached: impl FnMut(usize),
    ) -> Result<()> {
        let queue = |(to, at): (&mut [u8], usize)| {
            // SAFETY: the host memory is borrowed until after `finish`.
            unsafe { self.queue(Memcpy::ToHost(from.wrapping_add((at * piece) as u64), to)) }?;
            self.mark()
        };
        let ends = to.chunks_mut(piece).zip(0..).map(queue).collect::<Result<Vec<_>>>();
        let followed = ends.and_then(|ends| {
            let mut all_but_last = ends.iter().zip(1..ends.len());
            all_but_last.try_for_each(|(end, count)| end.wait().map(|()| reached(count * piece)))
        });
        followed.and(self.finish())
    }

    /// # Safety
    /// The host memory must stay borrowed until the stream has finished.
    unsafe fn queue(&self, copy: Memcpy) -> Result<()> {
        let stream = self.handle.0;
        // SAFETY: the caller's contract. The driver checks the GPU's address.
        self.gpu.enter(|| unsafe {
            match copy {
                Memcpy::ToHost(_, []) | Memcpy::ToGpu([], _) => Ok(()),
                Memcpy::ToHost(from, to) => {
                    call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), stream))
                }
                Memcpy::ToGpu(from, to) => {
                    call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream))
                }
            }
        })
    }

    /// Fills `len` bytes of the GPU's with zeros, and waits for that.
    pub fn clear(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: no host memory is involved.
        self.gpu.enter(|| unsafe { call!(cuMemsetD8Async(address, 0, len, self.handle.0)) })?;
        self.finish()
    }

    /// Waits until the stream has ended its work. After an error it will do no more.
    fn finish(&self) -> Result<()> {
        // SAFETY: the handle is valid. This wait spins, but needs no event.
        let spin = |_| self.gpu.enter(|| unsafe { call!(cuStreamSynchronize(self.handle.0)) });
        self.mark().and_then(|event| event.wait()).or_else(spin)
    }
}

/// A point in a stream's work.
pub struct Event {
    gpu: &'static Gpu,
    handle: Handle<CUevent_st>,
}

impl Event {
    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the handle is valid.
        self.gpu.enter(|| match unsafe { cuEventQuery(self.handle.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        })
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the handle is valid.
        self.gpu.enter(|| unsafe { call!(cuEventSynchronize(self.handle.0)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.gpu.spare_events.lock().push(Handle(self.handle.0));
    }
}
