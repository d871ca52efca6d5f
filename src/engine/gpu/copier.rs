//! One GPU's copies, and their three threads. One opens each `gate`. The others each take the copies of one direction
//! from the `queue`, and make them on a `lane`.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::gate::{Gate, poll_period};
use super::lane::Lane;
use super::queue::{Batch, CopyTask, Direction, Queue};
use crate::base::{Bytes, Context, Error, Result};
use crate::cuda::{Gpu, Stream};
use crate::engine::{Engine, StorageId};
use crate::trace::summary::steps::{self, Wait};
use crate::trace::{Event, GPU_WAIT_CATEGORY, Name, recorder};

const DIRECTIONS: [Direction; 2] = [Direction::ToHost, Direction::ToGpu];
/// How often to look whether a link has let go of a mirror, which nobody announces.
const LINK_POLL_PERIOD: Duration = Duration::from_millis(1);

pub struct Copier {
    pub(super) gpu: &'static Gpu,
    pub(super) queue: Mutex<Queue>,
    has_closed_gates: Condvar,
    /// These are by direction.
    has_due: [Condvar; 2],
    streams: [Stream; 2],
}

impl Copier {
    pub(super) fn start(gpu: &'static Gpu, engine: &Arc<Engine>) -> Result<Arc<Self>> {
        let copier = Arc::new(Self {
            gpu,
            queue: Mutex::default(),
            has_closed_gates: Condvar::new(),
            has_due: Default::default(),
            streams: [Stream::new(gpu)?, Stream::new(gpu)?],
        });
        // A thread that has started ends again if another cannot.
        let spawn = |name: &str, work: fn(&Self, &Engine)| {
            let (go, start) = mpsc::channel::<(Arc<Self>, Arc<Engine>)>();
            let thread = std::thread::Builder::new().name(format!("kvscope-{name}{}", gpu.id()));
            let spawned = thread.spawn(move || start.recv().map(|(copier, engine)| work(&copier, &engine)));
            spawned.map(|_| go).context(|| format!("cannot start a thread for {gpu}"))
        };
        let threads = [
            spawn("gpu", |copier, _| copier.open_gates())?,
            spawn("from-gpu", |copier, engine| copier.run(Direction::ToHost, engine))?,
            spawn("to-gpu", |copier, engine| copier.run(Direction::ToGpu, engine))?,
        ];
        for go in threads {
            go.send((copier.clone(), engine.clone())).ok();
        }
        Ok(copier)
    }

    /// Fills new memory with zeros, without waiting for the program's own work.
    pub(super) fn clear(&self, address: u64, len: usize) -> Result<()> {
        self.streams[Direction::ToGpu as usize].clear(address, len)
    }

    /// Queues a copy. The caller must still hold the issuer with which it took the claims.
    pub(super) fn issue(&self, task: CopyTask) {
        self.change(|queue| queue.add(task));
    }

    /// Fails the copies that still wait for a stream, if `is_cancelled` picks their gate.
    pub(super) fn cancel(&self, is_cancelled: impl Fn(&Arc<Gate>) -> bool, error: &Error) {
        self.change(|queue| queue.cancel(is_cancelled, error));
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
        if !queue.gates.is_empty() {
            self.has_closed_gates.notify_one();
        }
        for direction in DIRECTIONS.into_iter().filter(|&direction| queue.has_due(direction)) {
            self.has_due[direction as usize].notify_one();
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.queue.lock().is_busy()
    }

    fn open_gates(&self) {
        let name = Name::new(GPU_WAIT_CATEGORY, &format!("wait for {}", self.gpu));
        // Since when it has polled in vain, by the clock and by the recorder's.
        let mut waiting = None::<(Instant, _)>;
        loop {
            let mut queue = self.queue.lock();
            if waiting.take_if(|_| queue.gates.is_empty()).is_some() {
                steps::set_waiting(Wait::Gpu, false);
            }
            self.has_closed_gates.wait_while(&mut queue, |queue| queue.gates.is_empty());
            let gates = queue.gates.firsts();
            drop(queue);
            let ended: Vec<_> = gates.iter().filter_map(|gate| Some((gate, gate.poll()?))).collect();
            if ended.is_empty() {
                let (since, _) = waiting.get_or_insert_with(|| {
                    steps::set_waiting(Wait::Gpu, true);
                    (Instant::now(), recorder::now())
                });
                std::thread::sleep(poll_period(since.elapsed()));
                continue;
            }
            if let Some((_, start)) = waiting.take() {
                steps::set_waiting(Wait::Gpu, false);
                recorder::record(Event::Span { name, start, end: recorder::now() });
            }
            self.change(|queue| ended.into_iter().for_each(|(gate, outcome)| queue.open(gate, outcome)));
        }
    }

    fn run(&self, direction: Direction, engine: &Engine) {
        let lane = Lane::new(self.gpu, direction, &self.streams[direction as usize], engine);
        loop {
            match self.next_batch(direction) {
                Batch::Tasks(numbers, tasks) => {
                    let storage = tasks[0].on_gpu.array().storage_id();
                    lane.run(tasks);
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
                has_due.wait_for(&mut queue, LINK_POLL_PERIOD);
            } else {
                has_due.wait(&mut queue);
            }
        }
    }
}
