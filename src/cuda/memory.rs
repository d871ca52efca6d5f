//! A GPU's memory, and host memory that GPUs copy at full speed. Letting go of either may wait for the GPU.

use std::sync::Arc;

use cudarc::driver::sys::CU_MEMHOSTREGISTER_PORTABLE;

use super::driver::call;
use super::gpu::Gpu;
use crate::base::Result;
use crate::shm::Block;

/// Memory on a GPU.
pub struct Allocation {
    gpu: &'static Gpu,
    address: u64,
}

impl Allocation {
    /// `len` bytes that hold anything.
    pub fn new(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a local. The driver refuses a size of 0.
        gpu.enter(|| unsafe { call!(cuMemAlloc_v2(&mut address, len.max(1))) })?;
        Ok(Self { gpu, address })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and this is its only release.
        let freed = self.gpu.enter(|| unsafe { call!(cuMemFree_v2(self.address)) });
        freed.unwrap_or_else(|error| log::debug!("{error}"));
    }
}

/// Keeps a block's pages locked, for every GPU.
pub struct PageLock {
    gpu: &'static Gpu,
    block: Arc<Block>,
}

impl PageLock {
    pub fn new(gpu: &'static Gpu, block: Arc<Block>) -> Result<Self> {
        let (start, len) = (block.memory().as_ptr().cast(), block.memory().len());
        // SAFETY: the block stays mapped while we hold it.
        gpu.enter(|| unsafe { call!(cuMemHostRegister_v2(start, len, CU_MEMHOSTREGISTER_PORTABLE)) })?;
        Ok(Self { gpu, block })
    }
}

impl Drop for PageLock {
    fn drop(&mut self) {
        let start = self.block.memory().as_ptr().cast();
        // SAFETY: `new` registered this address.
        let unlocked = self.gpu.enter(|| unsafe { call!(cuMemHostUnregister(start)) });
        unlocked.unwrap_or_else(|error| log::debug!("{error}"));
    }
}
