//! Copies between one GPU and the mirrors of its arrays. Each direction has a thread and a stream.
//!
//! A thread sleeps until the program's own work has ended, and only then queues the copy. So nothing of ours ever
//! waits on the GPU, and a copy's span in the timeline is the copy alone.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::queue::{Direction, Job, Queue};
use crate::base::{Context, Error, Result};
use crate::cuda::{Event, Gpu, Memcpy, Stream};
use crate::engine::{Access, Array, Engine, StorageId};
use crate::trace::{self, COPY_CATEGORY, GPU_WAIT_CATEGORY, Name, recorder};

const DIRECTIONS: [Direction; 2] = [Direction::ToHost, Direction::ToGpu];
/// How often to look whether a link has let go of a mirror, which nobody announces.
const POLL_PERIOD: Duration = Duration::from_micros(200);

pub struct Copier {
    pub(super) gpu: &'static Gpu,
    pub(super) queue: Mutex<Queue>,
    /// These are by direction.
    has_due: [Condvar; 2],
    streams: [Stream; 2],
}

impl Copier {
    pub(super) fn start(gpu: &'static Gpu, engine: &Arc<Engine>) -> Result<Arc<Self>> {
        let streams = [Stream::new(gpu)?, Stream::new(gpu)?];
        let copier = Arc::new(Self { gpu, queue: Mutex::default(), has_due: Default::default(), streams });
        // A thread that starts ends again if the other cannot.
        let spawn = |direction| {
            let (go, start) = mpsc::channel::<(Arc<Self>, Arc<Engine>)>();
            let name = format!("kvscope-{}gpu{}", ["from-", "to-"][direction as usize], gpu.id());
            let run = move || start.recv().map(|(copier, engine)| copier.run(direction, &engine));
            let thread = std::thread::Builder::new().name(name).spawn(run);
            thread.map(|_| go).context(|| format!("cannot start a thread for {gpu}"))
        };
        for go in [spawn(Direction::ToHost)?, spawn(Direction::ToGpu)?] {
            go.send((copier.clone(), engine.clone())).ok();
        }
        Ok(copier)
    }

    /// Fills new memory with zeros, without waiting for the program's own work.
    pub(super) fn clear(&self, address: u64, len: usize) -> Result<()> {
        self.streams[Direction::ToGpu as usize].clear(address, len)
    }

    /// Queues a copy between an array and its mirror.
    pub(super) fn issue(&self, direction: Direction, on_gpu: &Array, mirror: &Array, after: Arc<Event>) {
        let issuer = on_gpu.engine().issuer();
        let is_download = direction == Direction::ToHost;
        let (on_gpu, mirror) =
            (issuer.claim_one(on_gpu, !is_download), issuer.claim_one(mirror, is_download));
        self.change(|queue| queue.add(Job { direction, on_gpu, mirror, after }));
    }

    /// Notes that a turn has ended at one of this GPU's arrays, or at a mirror of one.
    pub(in crate::engine) fn release(&self, storage: StorageId) {
        self.change(|queue| queue.release(storage));
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        change(&mut queue);
        for direction in DIRECTIONS.into_iter().filter(|&direction| queue.has_due(direction)) {
            self.has_due[direction as usize].notify_one();
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.queue.lock().is_busy()
    }

    fn run(&self, direction: Direction, engine: &Engine) {
        let gpu = self.gpu;
        let waiting = Name::new(GPU_WAIT_CATEGORY, &format!("wait for {gpu}"));
        let copying = Name::new(COPY_CATEGORY, &format!("copy {} {gpu}", ["from", "to"][direction as usize]));
        loop {
            let (numbers, batch) = self.next_batch(direction);
            let storage = batch[0].on_gpu.array().storage_id();
            let work = || {
                let after = &batch[0].after;
                if !after.has_happened() {
                    recorded(waiting, || after.wait())?;
                }
                Ok(recorded(copying, || self.copy(direction, &batch)))
            };
            let outcomes = catch_unwind(AssertUnwindSafe(work))
                .unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
                .unwrap_or_else(|error| vec![Err(error); batch.len()]);
            batch.into_iter().zip(outcomes).for_each(|(job, outcome)| conclude(job, outcome, engine));
            self.queue.lock().finish(&numbers);
            engine.announce_release(storage);
            engine.deleter_thread.adopt();
        }
    }

    fn next_batch(&self, direction: Direction) -> (Vec<usize>, Vec<Job>) {
        let has_due = &self.has_due[direction as usize];
        let mut queue = self.queue.lock();
        loop {
            let (numbers, batch) = queue.take_batch(direction);
            if !batch.is_empty() {
                return (numbers, batch);
            } else if queue.has_due(direction) {
                has_due.wait_for(&mut queue, POLL_PERIOD);
            } else {
                has_due.wait(&mut queue);
            }
        }
    }

    fn copy(&self, direction: Direction, batch: &[Job]) -> Vec<Result<()>> {
        let stream = &self.streams[direction as usize];
        let address = |job: &Job| job.on_gpu.array().gpu_address().map_or(0, |(_, address)| address);
        match direction {
            Direction::ToHost => {
                let mut mirrors: Vec<_> = batch.iter().map(|job| job.mirror.write()).collect();
                stream.copy(batch.iter().zip(&mut mirrors).map(|(job, to)| Memcpy::ToHost(address(job), to)))
            }
            Direction::ToGpu => {
                // The output of an operation that has failed keeps its old values.
                let values = |job: &Job| (!job.mirror.has_fault()).then(|| job.mirror.read());
                let mirrors: Vec<_> = batch.iter().map(values).collect();
                let copies = batch.iter().zip(&mirrors);
                stream.copy(
                    copies.map(|(job, from)| Memcpy::ToGpu(from.as_deref().unwrap_or(&[]), address(job))),
                )
            }
        }
    }
}

/// Passes a failure on to the array that was to be written, and lets go of both.
fn conclude(Job { direction, on_gpu, mirror, .. }: Job, outcome: Result<()>, engine: &Engine) {
    match direction {
        Direction::ToHost => mirror.note_download(outcome),
        Direction::ToGpu => {
            let fault = mirror.take_fault().or_else(|| outcome.err().map(|error| engine.fail(error)));
            on_gpu.conclude(fault.as_ref());
        }
    }
    drop([mirror, on_gpu].map(Access::from));
}

fn recorded<T>(name: Name, work: impl FnOnce() -> T) -> T {
    let start = recorder::now();
    let outcome = work();
    if start != 0 {
        recorder::record(trace::Event::Span { name, start, end: recorder::now() });
    }
    outcome
}
