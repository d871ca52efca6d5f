//! One GPU's copies. Each direction has a thread, which takes them from the `queue` and makes them on its `lane`.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::lane::Lane;
use super::queue::{Batch, Direction, Job, Queue};
use crate::base::{Bytes, Context, Result};
use crate::cuda::{Event, Gpu, Stream};
use crate::engine::{Array, Engine, StorageId};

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
        self.change(|queue| queue.add(Job { direction, on_gpu, mirror, after, copied: Vec::new() }));
    }

    /// Lets a piece of a mirror go ahead of the rest.
    pub(super) fn upload_early(&self, mirror: StorageId, offset: usize, bytes: Bytes) {
        self.change(|queue| queue.add_piece(mirror, offset, bytes));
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
        let lane = Lane::new(self.gpu, direction, &self.streams[direction as usize], engine);
        loop {
            match self.next_batch(direction) {
                Batch::Jobs(numbers, jobs) => {
                    let storage = jobs[0].on_gpu.array().storage_id();
                    lane.run(jobs);
                    self.queue.lock().finish(&numbers);
                    engine.announce_release(storage);
                }
                Batch::Pieces(pieces) => {
                    for piece in pieces {
                        let is_copied = lane.upload_piece(&piece).is_ok();
                        self.queue.lock().finish_piece(&piece, is_copied);
                    }
                }
            }
            engine.deleter_thread.adopt();
        }
    }

    fn next_batch(&self, direction: Direction) -> Batch {
        let has_due = &self.has_due[direction as usize];
        let mut queue = self.queue.lock();
        loop {
            if let Some(batch) = queue.take_batch(direction) {
                return batch;
            } else if queue.has_due(direction) {
                has_due.wait_for(&mut queue, POLL_PERIOD);
            } else {
                has_due.wait(&mut queue);
            }
        }
    }
}
