//! Arrays, and the order in which operations touch them.
//!
//! An operation takes a [`Claim`] on each array when it is issued, and runs when those are ready.
//! Claims on one storage come ready in the order they were taken, except that reads share.

mod allocator;
mod array;
mod blocked;
mod claim;
mod contents;
mod deleters;
mod fault;
mod gpu;
mod scratch;
mod sparse;
mod storage;

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub use self::allocator::Allocator;
pub use self::array::Array;
pub use self::blocked::Blocked;
pub use self::claim::{Access, Claim, Claims, Issuer, check_not_awaited};
pub use self::deleters::{DeleterThread, run_deleters};
pub use self::fault::Fault;
pub use self::gpu::{Copier, Gpus, Mirrors};
pub use self::scratch::Scratch;
pub use self::storage::{Memory, StorageId};
use crate::base::{Error, Pool, Result, error};
use crate::trace::{Event, Name, recorder};

/// Whatever carries out operations in the background: a worker's node.
pub trait Driver: Send + Sync {
    /// Makes progress until `done` holds. It fails only if no more progress can ever be made.
    fn drive_until(&self, done: &dyn Fn() -> bool) -> Result<()>;
    /// Makes progress until every operation issued so far has finished. With `patience`, gives up
    /// once none has finished for that long.
    fn drain(&self, patience: Option<Duration>) -> Result<()>;
    /// Looks again at operations that were waiting for this storage.
    fn poke(&self, storage: StorageId);
    /// Fails every operation, and those to come. No array is touched once it has succeeded.
    fn abort(&self, reason: &str) -> Result<()>;
}

/// Tells whether the program wants a wait to end.
pub type InterruptCheck = Arc<dyn Fn() -> bool + Send + Sync>;

/// What the arrays and stores of one process share.
pub struct Engine {
    /// Held while an operation takes its claims, so that no two operations wait for each other.
    issuing: Mutex<()>,
    driver: Mutex<Option<Weak<dyn Driver>>>,
    /// Signalled, under the `driver` lock, when a caller's own claim is released.
    released: Condvar,
    faults: Mutex<Vec<Fault>>,
    interrupt_check: Mutex<Option<InterruptCheck>>,
    pub allocator: Allocator,
    pub gpus: Gpus,
    pub deleter_thread: Arc<DeleterThread>,
    pool: Pool,
    array_bytes: AtomicI64,
    memory_counter: Name,
}

impl Engine {
    /// An engine with no arrays.
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            issuing: Mutex::new(()),
            driver: Mutex::new(None),
            released: Condvar::new(),
            faults: Mutex::new(Vec::new()),
            interrupt_check: Mutex::new(None),
            allocator: Allocator::default(),
            gpus: Gpus::default(),
            deleter_thread: Arc::default(),
            pool: Pool::default(),
            array_bytes: AtomicI64::new(0),
            memory_counter: Name::of_memory(),
        })
    }

    /// Spare buffers for this process's stores.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Starts issuing one operation.
    pub fn issuer(&self) -> Issuer<'_> {
        Issuer::new(self.issuing.lock())
    }

    /// Names the driver that waits will lend their thread to.
    pub fn set_driver(&self, driver: Weak<dyn Driver>) {
        *self.driver.lock() = Some(driver);
    }

    fn driver(&self) -> Option<Arc<dyn Driver>> {
        self.driver.lock().as_ref().and_then(Weak::upgrade)
    }

    /// Replaces what a driver asks, now and then, while a caller waits.
    pub fn set_interrupt_check(&self, check: Option<InterruptCheck>) {
        *self.interrupt_check.lock() = check;
    }

    pub fn interrupt_check(&self) -> Option<InterruptCheck> {
        self.interrupt_check.lock().clone()
    }

    /// Gives up the job, if there is one.
    pub fn abort(&self, reason: &str) -> Result<()> {
        self.driver().map_or(Ok(()), |driver| driver.abort(reason).and_then(|()| self.wait_for_copies()))
    }

    /// Notes an operation's failure, for [`wait_all`](Self::wait_all) to report if nothing else does.
    pub fn fail(&self, error: Error) -> Fault {
        let fault = Fault::new(error);
        let mut faults = self.faults.lock();
        if faults.len() == faults.capacity() {
            faults.retain(Fault::is_unreported);
        }
        faults.push(fault.clone());
        fault
    }

    /// Waits for every operation issued so far, and reports failures that nothing else has.
    pub fn wait_all(&self) -> Result<()> {
        if let Some(driver) = self.driver() {
            driver.drain(None)?;
        }
        self.wait_for_copies()?;
        self.deleter_thread.wait();
        let faults = std::mem::take(&mut *self.faults.lock());
        let mut errors = faults.iter().filter_map(Fault::report);
        match (errors.next(), errors.count()) {
            (None, _) => Ok(()),
            (Some(first), 0) => Err(first),
            (Some(first), more) => {
                Err(error!("{first} (and {more} more operations failed)").with_kind(first.kind()))
            }
        }
    }

    /// Lets the operations issued so far finish, unless they are stuck. A profiler is stopped after
    /// this, so that it sees the work that the program asked for but never holds the program up.
    pub fn settle(&self) {
        const PATIENCE: Duration = Duration::from_secs(2);
        if let Some(driver) = self.driver() {
            driver.drain(Some(PATIENCE)).ok();
        }
        self.gpus.settle(PATIENCE);
    }

    fn wait_until(&self, done: &dyn Fn() -> bool) -> Result<()> {
        while !done() {
            let mut slot = self.driver.lock();
            match slot.as_ref().and_then(Weak::upgrade) {
                Some(driver) => {
                    drop(slot);
                    driver.drive_until(done)?;
                }
                None if !done() => self.released.wait(&mut slot),
                None => {}
            }
        }
        Ok(())
    }

    /// Wakes whoever waits behind a claim that a caller has just released.
    fn announce_release(&self, storage: StorageId) {
        let driver = self.driver();
        self.released.notify_all();
        if let Some(driver) = driver {
            driver.poke(storage);
        }
    }

    fn count_memory(&self, change: i64) {
        let value = self.array_bytes.fetch_add(change, Ordering::Relaxed) + change;
        if recorder::is_recording() {
            recorder::record(Event::Counter { name: self.memory_counter, at: recorder::now(), value });
        }
    }
}

#[cfg(test)]
mod tests;
