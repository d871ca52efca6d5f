//! The lock and the sleeps that `handoff` uses. In tests they are shuttle's, which tries many schedules.

#[cfg(test)]
pub use self::explored::*;
#[cfg(not(test))]
pub use self::real::*;

#[cfg(not(test))]
mod real {
    pub use std::thread::{Thread, current, park_timeout as nap, park_timeout as sleep_until_unparked};
    use std::time::Duration;

    pub use parking_lot::{Condvar, Mutex, MutexGuard};

    pub fn wait<'a, T>(
        signal: &Condvar,
        mut guard: MutexGuard<'a, T>,
        limit: Option<Duration>,
    ) -> MutexGuard<'a, T> {
        match limit {
            Some(limit) => drop(signal.wait_for(&mut guard, limit)),
            None => signal.wait(&mut guard),
        }
        guard
    }
}

/// No long time limit ever passes here, so a lost wake-up shows as a deadlock.
#[cfg(test)]
mod explored {
    use std::time::Duration;

    pub use shuttle::sync::{Condvar, MutexGuard};
    pub use shuttle::thread::{Thread, current};

    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    pub fn wait<'a, T>(signal: &Condvar, guard: MutexGuard<'a, T>, _: Option<Duration>) -> MutexGuard<'a, T> {
        signal.wait(guard).unwrap()
    }

    pub fn nap(_: Duration) {
        shuttle::thread::yield_now();
    }

    pub fn sleep_until_unparked(_: Duration) {
        shuttle::thread::park();
    }
}
