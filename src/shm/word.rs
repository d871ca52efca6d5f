//! Numbers that two processes use to keep in step, and the fence that is made of two of them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// A shared number with a cache line to itself. Every access is sequentially consistent.
#[derive(Default)]
#[repr(align(128))]
pub struct Word(AtomicU64);

impl Word {
    #[inline(always)]
    fn atomic(&self) -> &AtomicU64 {
        #[cfg(test)]
        if IS_EXPLORING.get() {
            shuttle::thread::sleep(std::time::Duration::ZERO);
        }
        &self.0
    }

    pub fn load(&self) -> u64 {
        self.atomic().load(SeqCst)
    }

    pub fn store(&self, value: u64) {
        self.atomic().store(value, SeqCst);
    }

    /// Returns the number, and leaves 0.
    pub fn take(&self) -> u64 {
        self.atomic().swap(0, SeqCst)
    }
}

/// Lets a worker take its arena back from a server without moving a page.
///
/// The server counts itself in before each write and then looks whether the fence is closed. The worker
/// closes it and then looks at the count. So one of them always sees the other.
#[derive(Default)]
#[repr(C)]
pub struct WriteFence {
    is_closed: Word,
    writers: Word,
}

impl WriteFence {
    /// Runs the server's `write` unless the fence is closed. Returns whether it did.
    pub fn pass(&self, write: impl FnOnce()) -> bool {
        self.writers.atomic().fetch_add(1, SeqCst);
        let is_open = !self.is_closed();
        if is_open {
            write();
        }
        self.writers.atomic().fetch_sub(1, SeqCst);
        is_open
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load() != 0
    }

    /// Lets no more writes begin. Returns whether those under way have ended; if not, call it again.
    pub fn close(&self) -> bool {
        self.is_closed.store(1);
        self.writers.load() == 0
    }
}

#[cfg(test)]
thread_local! {
    static IS_EXPLORING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs `test` under seeded schedules that may switch threads at every access to a [`Word`].
#[cfg(test)]
pub fn explore(schedules: usize, test: impl Fn() + Send + Sync + 'static) {
    IS_EXPLORING.set(true);
    shuttle::check_random_with_seed(test, 1, schedules);
    IS_EXPLORING.set(false);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn nothing_is_written_once_the_fence_has_closed() {
        explore(1000, || {
            let shared = Arc::<(WriteFence, Word)>::default();
            let server = shared.clone();
            let writer = shuttle::thread::spawn(move || {
                (1..4).for_each(|value| _ = server.0.pass(|| server.1.store(value)));
            });
            let (fence, memory) = &*shared;
            while !fence.close() {}
            memory.store(9);
            writer.join().unwrap();
            assert_eq!(memory.load(), 9);
        });
    }
}
