//! MXNet's contexts: where an array's elements are, and the stream to order against on a GPU.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::guard::guard;
use super::process::runtime;
use crate::base::{Result, bail, ensure};
use crate::cuda::{Gpu, set_callers_stream};
use crate::engine::{Array, Copier, Memory};
use crate::tensor::Layout;

/// MXNet and DLPack number these three alike.
pub(super) const CPU: c_int = 1;
pub(super) const GPU: c_int = 2;
pub(super) const PINNED: c_int = 3;
const SHARED: c_int = 5;

/// MXNet's device type and number.
#[derive(Clone, Copy, Default)]
pub struct Device(pub c_int, pub c_int);

impl Device {
    pub(super) const CPU: Device = Device(CPU, 0);

    pub(super) fn new(dev_type: c_int, dev_id: c_int) -> Result<Self> {
        ensure!(dev_id >= 0, "the device id is {dev_id}");
        match dev_type {
            CPU | GPU | PINNED | SHARED => Ok(Self(dev_type, dev_id)),
            _ => bail!("unknown dev_type {dev_type}; expected 1 (CPU), 2 (GPU) or 3 (pinned)"),
        }
    }

    /// The copier of this device, if it is a GPU.
    pub(super) fn copier(self) -> Result<Option<Arc<Copier>>> {
        let open = || runtime().read_pinned_limit().and_then(|()| runtime().engine.copier(self.1));
        (self.0 == GPU).then(open).transpose()
    }

    /// An array of zeros here. The rows of a row-sparse one are always in host memory.
    pub(super) fn zeros(self, layout: Layout) -> Result<Array> {
        let engine = &runtime().engine;
        let copier = self.copier()?;
        if layout.is_sparse() {
            Array::zeros(engine, layout)
        } else if let Some(copier) = copier {
            Array::zeros_on_gpu(engine, copier, layout)
        } else if let Some(Ok(gpu)) = (self.0 == PINNED).then(|| Gpu::open(self.1)) {
            runtime().read_pinned_limit()?;
            Array::over(engine, Memory::pinned(engine, gpu, layout.bytes())?, layout)
        } else {
            Array::zeros(engine, layout)
        }
    }

    /// Moves a new dense array from host memory to this device, if it is a GPU.
    pub(super) fn adopt(self, array: Array) -> Result<Array> {
        if self.0 != GPU {
            return Ok(array);
        }
        let copy = self.zeros(array.layout().clone())?;
        copy.copy_from(&array.read()?.read()).map(|()| copy)
    }
}

/// Names the CUDA stream, a `CUstream` or `cudaStream_t`, on which this thread queues its work for
/// GPU `dev_id`. The thread's later calls read and write that GPU's arrays only after the work that
/// was queued there before them. At first it is null, the default stream. Name another before
/// destroying it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeSetStream(dev_id: c_int, stream: *mut c_void) -> c_int {
    guard(|| Device::new(GPU, dev_id).map(|_| unsafe { set_callers_stream(dev_id, stream) }))
}
