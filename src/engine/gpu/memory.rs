//! An array's elements on a GPU, and the copies of them that a caller waits for.

use std::any::Any;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Copier;
use crate::base::{Result, ensure};
use crate::cuda::{Allocation, Gpu, Memcpy, Stream};
use crate::engine::deleters::Deferred;
use crate::engine::storage::{Body, Storage};
use crate::engine::{Array, Engine};
use crate::tensor::Layout;

pub struct GpuMemory {
    pub(in crate::engine) copier: Arc<Copier>,
    address: u64,
    /// The mirrors that operations are using, by the offset and the length of their views.
    pub(super) mirrors: Mutex<FxHashMap<(usize, usize), Weak<Storage>>>,
    _owner: Deferred,
}

impl Array {
    /// A dense array of zeros on a GPU.
    pub fn zeros_on_gpu(engine: &Arc<Engine>, copier: Arc<Copier>, layout: Layout) -> Result<Self> {
        let allocation = Allocation::new(copier.gpu, layout.bytes())?;
        copier.clear(allocation.address(), layout.bytes())?;
        Ok(Self::over_gpu(engine, copier, allocation.address(), layout, Box::new(allocation)))
    }

    /// A dense array whose elements are at `address` on a GPU, until `owner` is dropped.
    pub fn over_gpu(
        engine: &Arc<Engine>,
        copier: Arc<Copier>,
        address: u64,
        layout: Layout,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let memory = GpuMemory { copier, address, mirrors: Mutex::default(), _owner: Deferred::new(owner) };
        Self::whole(Storage::new(engine, Body::Gpu(Box::new(memory))), layout)
    }

    /// The GPU that the elements are on, and their address there.
    pub fn gpu_address(&self) -> Option<(&'static Gpu, u64)> {
        let memory = self.gpu_memory()?;
        Some((memory.copier.gpu, memory.address.wrapping_add(self.offset as u64)))
    }

    #[inline]
    pub(super) fn gpu_memory(&self) -> Option<&GpuMemory> {
        if let Body::Gpu(memory) = &*self.storage.body { Some(memory) } else { None }
    }

    /// Waits, and copies a dense array's elements out, wherever they are. On a GPU that comes after the work on the
    /// caller's stream.
    pub fn copy_to(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_len(bytes)?;
        let access = self.read()?;
        match self.gpu_address() {
            Some((gpu, address)) => Stream::callers(gpu)?.copy_one(Memcpy::ToHost(address, bytes))?,
            None => bytes.copy_from_slice(&access.read()),
        }
        Ok(())
    }

    /// The reverse of [`copy_to`](Self::copy_to).
    pub fn copy_from(&self, bytes: &[u8]) -> Result<()> {
        self.check_len(bytes)?;
        let access = self.write()?;
        match self.gpu_address() {
            Some((gpu, address)) => Stream::callers(gpu)?.copy_one(Memcpy::ToGpu(bytes, address))?,
            None => access.write().copy_from_slice(bytes),
        }
        Ok(())
    }

    fn check_len(&self, bytes: &[u8]) -> Result<()> {
        ensure!(bytes.len() == self.layout().bytes(), "{} bytes do not fit {}", bytes.len(), self.layout());
        Ok(())
    }
}
