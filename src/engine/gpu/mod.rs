//! Arrays on a GPU. Stores never see one: they get a *mirror* of it in host memory.
//!
//! A call with such arrays becomes three operations, which claims put in order like any others: a copy into each
//! source's mirror, the store's own operation on the mirrors, and a copy out of each output's. `call` arranges
//! that, `copier` makes the copies, and `pinned` keeps the mirrors' page-locked memory.
//!
//! For a large array the three overlap. The operation may start once the first piece of its `mirror` is there, and
//! hands back each piece of its reply.

mod call;
mod copier;
mod gate;
mod lane;
mod memory;
mod mirror;
mod pinned;
mod queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use self::call::Mirrors;
pub use self::copier::Copier;
pub use self::memory::GpuMemory;
pub use self::mirror::Mirror;
pub use self::pinned::{MirrorBlock, PinnedPool};
use super::Engine;
use crate::base::{Error, Result};
use crate::cuda::Gpu;

/// What an engine has for its GPUs.
#[derive(Default)]
pub struct Gpus {
    copiers: Mutex<Vec<Arc<Copier>>>,
    has_threads: AtomicBool,
    pub pinned: Arc<PinnedPool>,
}

impl Gpus {
    /// Whether any array has been on a GPU. It takes no lock.
    #[inline]
    pub fn are_in_use(&self) -> bool {
        self.has_threads.load(Relaxed)
    }

    /// Whether a copy is about to start, is under way, or waits for the program's own work on a GPU.
    #[inline]
    pub fn are_busy(&self) -> bool {
        self.are_in_use() && self.copiers.lock().iter().any(|copier| copier.is_busy())
    }

    /// Fails the copies that still wait for a stream. One that a failed job has held up may never move again.
    pub fn cancel(&self, error: &Error) {
        self.copiers.lock().iter().for_each(|copier| copier.cancel(|_| true, error));
    }

    /// Lets the copies that can start finish, for at most `patience`.
    pub(super) fn settle(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.are_busy() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Engine {
    /// The copier of the GPU with this number. Its threads start at the first call.
    pub fn copier(self: &Arc<Self>, id: i32) -> Result<Arc<Copier>> {
        let gpu = Gpu::open(id)?;
        let mut copiers = self.gpus.copiers.lock();
        if let Some(copier) = copiers.iter().find(|copier| copier.gpu.id() == id) {
            return Ok(copier.clone());
        }
        self.gpus.has_threads.store(true, Relaxed);
        Copier::start(gpu, self).inspect(|copier| copiers.push(copier.clone()))
    }

    /// Waits for the copies issued so far.
    pub(super) fn wait_for_copies(&self) -> Result<()> {
        let copiers = self.gpus.copiers.lock().clone();
        copiers.iter().try_for_each(|copier| {
            let issued = copier.queue.lock().issued();
            self.wait_until(&|| copier.queue.lock().has_finished_before(issued))
        })
    }
}
