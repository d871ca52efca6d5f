//! A server's compute threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{Builder, Scope};

use mio::Waker;

use crate::base::{Context, Error, Result};
use crate::server::ComputeTask;

/// Threads that run [`ComputeTask`]s. Each starts with its first task, and they end when this is dropped.
pub struct ComputeThreads<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    waker: &'scope Waker,
    queues: Vec<Sender<ComputeTask>>,
    finished: Sender<Result<ComputeTask>>,
    done: Receiver<Result<ComputeTask>>,
}

impl<'scope, 'env> ComputeThreads<'scope, 'env> {
    /// A thread uses `waker` when it has finished a task.
    pub fn new(scope: &'scope Scope<'scope, 'env>, waker: &'scope Waker) -> Self {
        let (finished, done) = channel();
        Self { scope, waker, queues: Vec::new(), finished, done }
    }

    fn start_thread(&mut self) -> Result<()> {
        let (queue, tasks) = channel::<ComputeTask>();
        let (finished, waker) = (self.finished.clone(), self.waker);
        let work = move || {
            for mut task in tasks {
                let ran = catch_unwind(AssertUnwindSafe(|| task.run()));
                finished.send(ran.map(|()| task).map_err(|panic| Error::from_panic(&*panic))).ok();
                waker.wake().ok();
            }
        };
        let spawned =
            Builder::new().name(format!("kvscope-sum{}", self.queues.len())).spawn_scoped(self.scope, work);
        spawned.map(|_| self.queues.push(queue)).context(|| "cannot start a compute thread")
    }

    pub fn submit(&mut self, task: ComputeTask) -> Result<()> {
        while self.queues.len() <= task.thread {
            self.start_thread()?;
        }
        // A thread lives as long as its queue does.
        self.queues[task.thread].send(task).ok();
        Ok(())
    }

    /// The tasks that have finished since the last call.
    pub fn finished(&self) -> impl Iterator<Item = Result<ComputeTask>> {
        self.done.try_iter()
    }
}
