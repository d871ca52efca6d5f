//! Threads that share a list of items with the thread that owns them, which waits for the rest.

use std::sync::OnceLock;

use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

pub struct HelperThreads {
    name: &'static str,
    count: usize,
    /// They start when they are first needed. If they cannot, their owner does without.
    pool: OnceLock<Option<ThreadPool>>,
}

impl HelperThreads {
    pub fn new(name: &'static str, count: usize) -> Self {
        Self { name, count, pool: OnceLock::new() }
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let start = || {
            let builder = ThreadPoolBuilder::new().num_threads(self.count);
            let name = self.name;
            let pool = builder.thread_name(move |number| format!("kvscope-{name}{number}")).build();
            pool.inspect_err(|cause| log::warn!("cannot start the threads kvscope-{name}: {cause}")).ok()
        };
        self.pool.get_or_init(start).as_ref()
    }

    /// Has `work` done on every item, here and on the threads.
    pub fn for_each<T: Send>(&self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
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
