//! Threads that help a server's event loop to move large values, when several links have some at once.
//!
//! The loop hands those links out, takes its own share and waits for the rest. So no message is ever
//! handled anywhere else, and the threads touch nothing but a link's own buffers.

use std::sync::OnceLock;

use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

pub struct IoThreads {
    count: usize,
    /// They start when they are first needed. If they cannot, the loop does without.
    pool: OnceLock<Option<ThreadPool>>,
}

impl IoThreads {
    pub fn new(count: usize) -> Self {
        Self { count, pool: OnceLock::new() }
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let start = || {
            let builder = ThreadPoolBuilder::new().num_threads(self.count);
            let pool = builder.thread_name(|number| format!("kvscope-io{number}")).build();
            pool.inspect_err(|cause| log::warn!("cannot start the I/O threads: {cause}")).ok()
        };
        self.pool.get_or_init(start).as_ref()
    }

    /// Has `work` done on every item, here and on the threads.
    pub(super) fn for_each<T: Send>(&self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        let helpers = self.count.min(items.len().saturating_sub(1));
        let items = Mutex::new(items.iter_mut());
        let take_turns = || std::iter::from_fn(|| items.lock().next()).for_each(&work);
        match (helpers > 0).then(|| self.pool()).flatten() {
            None => take_turns(),
            Some(pool) => pool.in_place_scope(|scope| {
                (0..helpers).for_each(|_| scope.spawn(|_| take_turns()));
                take_turns();
            }),
        }
    }
}
