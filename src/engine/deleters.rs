//! Gives borrowed memory back to the program, but only where its code may run.
//!
//! A deleter may wait for anything, such as Python's lock or another array. So dropping the last use of
//! such memory only lists it. A call of the C API runs its thread's list when it ends, with no lock held.
//! The worker's own thread owes heartbeats, and so passes its list on to a [`DeleterThread`].

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Dropping it runs the program's code.
type Deleter = Box<dyn Any + Send + Sync>;

/// How long a wait for all operations also waits for their deleters, which may be waiting for its caller.
const PATIENCE: Duration = Duration::from_secs(1);

thread_local! {
    static DUE: RefCell<Vec<Deleter>> = const { RefCell::new(Vec::new()) };
    /// Whether the list has any. Unlike the list it has no destructor, and so costs little to read.
    static ARE_DUE: Cell<bool> = const { Cell::new(false) };
}

/// The owner of some memory of the program's.
pub struct Deferred(Option<Deleter>);

impl Deferred {
    pub fn new(owner: Deleter) -> Self {
        Self(Some(owner))
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        // A thread that is ending has no list, and no lock either.
        DUE.try_with(|due| due.borrow_mut().extend(self.0.take())).ok();
        ARE_DUE.set(true);
    }
}

fn take_due() -> Vec<Deleter> {
    ARE_DUE.set(false);
    DUE.try_with(RefCell::take).unwrap_or_default()
}

/// Runs the deleters that have come due on this thread.
#[inline]
pub fn run_deleters() {
    while ARE_DUE.get() {
        drop(take_due());
    }
}

/// Runs deleters for a thread that must not. It exists only while there are some.
#[derive(Default)]
pub struct DeleterThread {
    /// `None` while the thread is not running.
    queue: Mutex<Option<Vec<Deleter>>>,
    has_ended: Condvar,
}

impl DeleterThread {
    /// Takes over the deleters that have come due on this thread.
    pub fn adopt(self: &Arc<Self>) {
        if !ARE_DUE.get() {
            return;
        }
        let mut queue = self.queue.lock();
        if queue.is_none() {
            let this = self.clone();
            if let Err(cause) =
                std::thread::Builder::new().name("kvscope-free".into()).spawn(move || this.run())
            {
                return log::debug!("deleters must wait, because their thread cannot start: {cause}");
            }
        }
        queue.get_or_insert_default().append(&mut take_due());
    }

    fn run(&self) {
        loop {
            let mut queue = self.queue.lock();
            let Some(due) = queue.replace(Vec::new()).filter(|due| !due.is_empty()) else {
                *queue = None;
                self.has_ended.notify_all();
                return;
            };
            drop(queue);
            drop(due);
            run_deleters();
        }
    }

    /// Waits a little for the deleters that it has been given.
    pub fn wait(&self) {
        self.has_ended.wait_while_for(&mut self.queue.lock(), |queue| queue.is_some(), PATIENCE);
    }
}
