//! Runs what workers and observers ask of a node's profiler, so that no event loop formats a trace.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use mio::Waker;
use rustc_hash::FxHashMap;

use super::inspector::Inspector;
use crate::base::{Context, Error, Result, error};
use crate::net::{Connection, Links};
use crate::profiler::Profiler;
use crate::protocol::{Answer, Control, Inquiry, LinkId};
use crate::server::{Ownership, ProfilerAction, ProfilerTask};

enum Task {
    Server(ProfilerTask),
    Inquiry(LinkId, Inquiry),
    /// An observer's link has ended.
    Forget(LinkId),
}

/// Where the thread leaves its results.
#[derive(Clone)]
struct Results {
    tasks: Sender<(ProfilerTask, Result<String>)>,
    answers: Sender<(LinkId, Result<Answer>)>,
    waker: Arc<Waker>,
}

/// The thread starts with its first task, and runs them in order.
pub struct ProfilerThread {
    profiler: Arc<Profiler>,
    thread: Option<(Sender<Task>, JoinHandle<()>)>,
    results: Results,
    finished: Receiver<(ProfilerTask, Result<String>)>,
    answers: Receiver<(LinkId, Result<Answer>)>,
    /// The links that have inquired, and whether each waits for an answer.
    observers: FxHashMap<LinkId, bool>,
}

impl ProfilerThread {
    /// The thread uses `waker` when it has a result.
    pub fn new(profiler: Arc<Profiler>, waker: Arc<Waker>) -> Self {
        let (tasks, finished) = channel();
        let (answer, answers) = channel();
        let results = Results { tasks, answers: answer, waker };
        Self { profiler, thread: None, results, finished, answers, observers: FxHashMap::default() }
    }

    pub fn run(&mut self, task: ProfilerTask) {
        self.submit(Task::Server(task));
    }

    /// The server's tasks that have run since the last call, with the texts of their replies.
    pub fn finished(&self) -> impl Iterator<Item = (ProfilerTask, Result<String>)> {
        self.finished.try_iter()
    }

    /// An observer asks one thing at a time. Anything more goes unanswered.
    pub fn inquire(&mut self, link: LinkId, inquiry: Inquiry) {
        if self.observers.insert(link, true) != Some(true) {
            self.submit(Task::Inquiry(link, inquiry));
        }
    }

    /// Sends the answers that are ready, and ends what the observers who have gone had started.
    pub fn serve_observers(&mut self, links: &mut Links<Connection>) {
        if self.observers.is_empty() {
            return;
        }
        for (link, answer) in self.answers.try_iter() {
            self.observers.entry(link).and_modify(|is_waiting| *is_waiting = false);
            links.send(link, Control::Answer(answer).into());
        }
        let gone: Vec<_> = self.observers.extract_if(|&link, _| links.stream(link).is_none()).collect();
        gone.into_iter().for_each(|(link, _)| self.submit(Task::Forget(link)));
    }

    fn submit(&mut self, task: Task) {
        match self.thread.take().map_or_else(|| self.start(), Ok) {
            Ok(thread) => {
                if let Err(unsent) = self.thread.insert(thread).0.send(task) {
                    self.results.refuse(unsent.0, error!("the profiler's thread has ended"));
                }
            }
            Err(error) => self.results.refuse(task, error),
        }
    }

    fn start(&self) -> Result<(Sender<Task>, JoinHandle<()>)> {
        let (queue, tasks) = channel();
        let (profiler, results) = (self.profiler.clone(), self.results.clone());
        let thread = std::thread::Builder::new()
            .name("kvscope-profile".into())
            .spawn(move || serve(&profiler, &tasks, &results));
        Ok((queue, thread.context(|| "cannot start the profiler's thread")?))
    }
}

impl Drop for ProfilerThread {
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.thread.take() {
            drop(queue);
            thread.join().ok();
        }
    }
}

impl Results {
    fn refuse(&self, task: Task, error: Error) {
        match task {
            Task::Server(task) => drop(self.tasks.send((task, Err(error)))),
            Task::Inquiry(link, _) => drop(self.answers.send((link, Err(error)))),
            Task::Forget(_) => {}
        }
        self.waker.wake().ok();
    }
}

fn serve(profiler: &Arc<Profiler>, tasks: &Receiver<Task>, results: &Results) {
    let mut ownership = Ownership::default();
    let mut inspector = Inspector::new(profiler.clone());
    let act = &mut |action: ProfilerAction| {
        caught(|| match action {
            ProfilerAction::Execute(command) => profiler.execute(command),
            ProfilerAction::Flush => profiler.flush().map(|()| String::new()),
            ProfilerAction::Prepare => profiler.configure_follower().map(|()| String::new()),
        })
    };
    for task in tasks {
        match task {
            Task::Server(task) => {
                let outcome = match task {
                    ProfilerTask::Command { from, ref command, .. } => {
                        ownership.execute(from.rank(), command, act)
                    }
                    ProfilerTask::Follow { from, capture } => {
                        ownership.follow(from.rank(), capture, act);
                        Ok(String::new())
                    }
                };
                results.tasks.send((task, outcome)).ok();
            }
            Task::Inquiry(link, inquiry) => {
                drop(results.answers.send((link, caught(|| inspector.answer(link, inquiry)))))
            }
            Task::Forget(link) => inspector.forget(link),
        }
        results.waker.wake().ok();
    }
}

/// A profiling failure never ends a job, nor leaves anyone waiting.
fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}
