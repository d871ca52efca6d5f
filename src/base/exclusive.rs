//! A lock for state that is in use while the program's own code may run.
//!
//! A callback or a signal handler can call the library again on the thread that holds the lock. A plain
//! mutex would then wait for itself.

use std::cell::RefCell;

use parking_lot::ReentrantMutex;

/// A value that one call at a time may use.
#[derive(Default)]
pub struct Exclusive<T>(ReentrantMutex<RefCell<T>>);

impl<T> Exclusive<T> {
    pub fn new(value: T) -> Self {
        Self(ReentrantMutex::new(RefCell::new(value)))
    }

    /// Waits for other threads, and runs `work`. Gives `None` if this thread is using the value already.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let lock = self.0.lock();
        let mut value = lock.try_borrow_mut().ok()?;
        Some(work(&mut value))
    }
}
