//! The process's recorder: a ring per thread, emptied into one bounded backlog.
//!
//! A thread takes a lock only when its ring is full. It then moves the ring to the backlog and
//! wakes the reader, which writes the backlog out. A thread that outruns the reader is slowed once
//! the backlog is half full. If the reader is stuck and the backlog fills, events are dropped and counted.

use std::cell::{Cell, RefCell};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::Mutex;
use rtrb::chunks::ReadChunk;
use rtrb::{Consumer, Producer, PushError, RingBuffer};
use rustc_hash::FxHashMap;

use super::{Event, Request};
use crate::base::clock::{Anchor, Clock, Ticks};
use crate::base::roomy_vec;

/// Small enough to stay in cache beside the work that is being recorded.
const RING_BYTES: usize = 24 << 10;
/// A thread that has recorded this much since the last flush is likely to record much more.
const BUSY_BYTES: usize = 256 << 10;
pub(super) const BACKLOG_BYTES: usize = 64 << 20;
/// How much may gather before the reader is woken ahead of its own schedule. Formatting takes a core
/// from the program, so a short capture is left until it stops.
const WAKE_BYTES: usize = 16 << 20;

/// How long a thread that has filled its ring waits when the backlog is all but full.
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::detect);
/// The ticks at which recording last began, or zero while it is off.
static RECORDING_SINCE: AtomicU64 = AtomicU64::new(0);
static COLLECTOR: Mutex<Collector> = Mutex::new(Collector::new());

thread_local! {
    static PRODUCERS: RefCell<Option<Producers>> = const { RefCell::new(None) };
    /// The thread's number. It has no destructor, so it outlasts the rings.
    static THREAD_NUMBER: Cell<u32> = const { Cell::new(0) };
}

/// The thread that recorded a [`Batch`].
#[derive(Clone, Debug)]
pub struct ThreadInfo {
    /// A small number, counted from 1.
    pub number: u32,
    pub name: Option<String>,
}

impl ThreadInfo {
    fn current(number: u32) -> Self {
        let name = std::fs::read_to_string("/proc/thread-self/comm").ok();
        Self { number, name: name.map(|name| name.trim_end().to_owned()) }
    }

    /// What a trace calls it.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("thread")
    }
}

/// What one thread recorded, in order.
pub struct Batch {
    pub thread: ThreadInfo,
    pub events: Vec<Event>,
    pub requests: Vec<Request>,
}

/// Everything recorded since the last [`collect`].
#[derive(Default)]
pub struct Collected {
    pub batches: Vec<Batch>,
    /// Events lost because the backlog was full.
    pub dropped: u64,
}

impl Collected {
    /// The batch that takes a thread's next events. One that keeps coming back gets room for many more.
    fn batch_with_room(&mut self, consumers: &mut Consumers, events: usize, requests: usize) -> &mut Batch {
        let thread = &consumers.thread;
        let last = self.batches.get(consumers.batch).filter(|batch| batch.thread.number == thread.number);
        let has_room = |batch: &Batch| {
            let fits = batch.events.capacity() - batch.events.len() >= events
                && batch.requests.capacity() - batch.requests.len() >= requests;
            fits || size_of_val(&*batch.events) + size_of_val(&*batch.requests) < BUSY_BYTES
        };
        if !last.is_some_and(has_room) {
            let batch = consumers.spare.take().unwrap_or_else(|| Batch {
                thread: thread.clone(),
                events: if last.is_some() { roomy_vec() } else { Vec::new() },
                requests: if last.is_some() { roomy_vec() } else { Vec::new() },
            });
            consumers.batch = self.batches.len();
            self.batches.push(batch);
        }
        &mut self.batches[consumers.batch]
    }

    /// When the first event or request began.
    pub fn earliest(&self) -> Ticks {
        let starts = |batch: &Batch| {
            batch
                .events
                .iter()
                .map(Event::start)
                .chain(batch.requests.iter().map(|request| request.start))
                .min()
        };
        self.batches.iter().filter_map(starts).min().unwrap_or(0)
    }
}

/// A thread's own ends of its two rings.
struct Producers {
    number: u32,
    events: Producer<Event>,
    requests: Producer<Request>,
}

/// The other ends.
struct Consumers {
    thread: ThreadInfo,
    events: Consumer<Event>,
    requests: Consumer<Request>,
    /// Where the thread's latest batch was put in the backlog.
    batch: usize,
    /// An emptied batch from the last flush, whose pages cost no faults to fill again.
    spare: Option<Batch>,
}

struct Collector {
    threads: Vec<Consumers>,
    threads_seen: u32,
    backlog: Collected,
    backlog_bytes: usize,
    reader: Option<Thread>,
}

impl Collector {
    const fn new() -> Self {
        let backlog = Collected { batches: Vec::new(), dropped: 0 };
        Self { threads: Vec::new(), threads_seen: 0, backlog, backlog_bytes: 0, reader: None }
    }

    fn register(&mut self) -> Producers {
        // Programs that start a thread per task must not pile up the rings of finished ones.
        self.empty_rings(|consumers| consumers.events.is_abandoned());
        self.threads_seen += 1;
        let (events, event_consumer) = RingBuffer::new(RING_BYTES / size_of::<Event>());
        let (requests, request_consumer) = RingBuffer::new(RING_BYTES / size_of::<Request>());
        THREAD_NUMBER.set(self.threads_seen);
        let thread = ThreadInfo::current(self.threads_seen);
        self.threads.push(Consumers {
            thread,
            events: event_consumer,
            requests: request_consumer,
            batch: 0,
            spare: None,
        });
        Producers { number: self.threads_seen, events, requests }
    }

    /// Moves the chosen rings to the backlog, and retires those whose thread has ended.
    fn empty_rings(&mut self, chosen: impl Fn(&Consumers) -> bool) {
        self.threads.retain_mut(|consumers| {
            if !chosen(consumers) {
                return true;
            }
            let ended = consumers.events.is_abandoned();
            let events = consumers.events.slots();
            let requests = consumers.requests.slots();
            let bytes = events * size_of::<Event>() + requests * size_of::<Request>();
            if self.backlog_bytes + bytes > BACKLOG_BYTES {
                self.backlog.dropped += (events + requests) as u64;
                consumers.events.read_chunk(events).into_iter().for_each(ReadChunk::commit_all);
                consumers.requests.read_chunk(requests).into_iter().for_each(ReadChunk::commit_all);
            } else if bytes > 0 {
                self.backlog_bytes += bytes;
                let batch = self.backlog.batch_with_room(consumers, events, requests);
                take(&mut consumers.events, events, &mut batch.events);
                take(&mut consumers.requests, requests, &mut batch.requests);
            }
            !ended
        });
        if let Some(reader) = self.reader.as_ref().filter(|_| self.backlog_bytes >= WAKE_BYTES) {
            reader.unpark();
        }
    }
}

fn take<T: Copy>(ring: &mut Consumer<T>, count: usize, items: &mut Vec<T>) {
    let Ok(chunk) = ring.read_chunk(count) else { return };
    <[&[T]; 2]>::from(chunk.as_slices()).into_iter().for_each(|run| items.extend_from_slice(run));
    chunk.commit_all();
}

/// Turns recording on or off.
pub fn set_recording(on: bool) {
    if !on {
        RECORDING_SINCE.store(0, Ordering::Relaxed);
    } else if !is_recording() {
        RECORDING_SINCE.store(CLOCK.now(), Ordering::Relaxed);
    }
}

/// Whether events are being recorded.
#[inline]
pub fn is_recording() -> bool {
    RECORDING_SINCE.load(Ordering::Relaxed) != 0
}

/// The current ticks, or zero while recording is off.
#[inline]
pub fn now() -> Ticks {
    if is_recording() { CLOCK.now() } else { 0 }
}

/// The current ticks, whether or not recording is on.
#[inline]
pub fn ticks() -> Ticks {
    CLOCK.now()
}

/// Whether recording has been on from `start` until now.
#[inline]
pub fn has_recorded_since(start: Ticks) -> bool {
    (1..=start).contains(&RECORDING_SINCE.load(Ordering::Relaxed))
}

/// The current moment on the recorder's clock.
pub fn anchor() -> Anchor {
    CLOCK.anchor()
}

/// Records an event, unless recording has been off at some time since it began.
#[inline(always)]
pub fn record(event: Event) {
    push(event.start(), event, |rings| &mut rings.events, |batch| &mut batch.events);
}

/// Records a request, unless recording has been off at some time since it began.
pub fn record_request(request: &Request) {
    push(request.start, *request, |rings| &mut rings.requests, |batch| &mut batch.requests);
}

#[inline(always)]
fn push<T: Copy>(
    start: Ticks,
    item: T,
    ring: impl Fn(&mut Producers) -> &mut Producer<T>,
    list: fn(&mut Batch) -> &mut Vec<T>,
) {
    if !has_recorded_since(start) {
        return;
    }
    let stored = PRODUCERS.try_with(|rings| {
        let mut rings = rings.borrow_mut();
        let rings = rings.get_or_insert_with(register);
        let Err(PushError::Full(item)) = ring(rings).push(item) else { return true };
        spill_ring(rings.number);
        ring(rings).push(item).is_ok()
    });
    if stored != Ok(true) {
        push_to_backlog(item, list);
    }
}

#[cold]
fn register() -> Producers {
    COLLECTOR.lock().register()
}

/// Records without a ring. A thread's last destructors, and the handlers that `exit` calls, run after the
/// thread's rings are gone.
#[cold]
fn push_to_backlog<T>(item: T, list: fn(&mut Batch) -> &mut Vec<T>) {
    let number = THREAD_NUMBER.get();
    let collector = &mut *COLLECTOR.lock();
    // What the rings still hold came first.
    collector.empty_rings(|consumers| consumers.thread.number == number);
    if collector.backlog_bytes + size_of::<T>() > BACKLOG_BYTES {
        collector.backlog.dropped += 1;
        return;
    }
    collector.backlog_bytes += size_of::<T>();
    let batches = &mut collector.backlog.batches;
    let at = batches.iter().rposition(|batch| batch.thread.number == number).unwrap_or_else(|| {
        batches.push(Batch { thread: ThreadInfo::current(number), events: Vec::new(), requests: Vec::new() });
        batches.len() - 1
    });
    list(&mut batches[at]).push(item);
}

#[cold]
fn spill_ring(thread: u32) {
    let mut collector = COLLECTOR.lock();
    collector.empty_rings(|consumers| consumers.thread.number == thread);
    let pressure = 2.0 * collector.backlog_bytes as f64 / BACKLOG_BYTES as f64 - 1.0;
    drop(collector);
    // At the limit the reader is stuck, and waiting for it would only hold the program up.
    if (0.0..0.99).contains(&pressure) {
        std::thread::sleep(LONGEST_PAUSE.mul_f64(pressure));
    }
}

/// Names the thread to unpark when much has gathered.
pub fn set_reader(reader: Thread) {
    COLLECTOR.lock().reader = Some(reader);
}

/// Has the reader flush ahead of its own schedule.
pub(super) fn wake_reader() {
    COLLECTOR.lock().reader.iter().for_each(Thread::unpark);
}

/// Takes everything recorded so far.
pub fn collect() -> Collected {
    let mut collector = COLLECTOR.lock();
    // The backlog is about to leave, so it no longer counts against the rings.
    collector.backlog_bytes = 0;
    collector.empty_rings(|_| true);
    collector.backlog_bytes = 0;
    std::mem::take(&mut collector.backlog)
}

/// Takes back what [`collect`] gave, once it is written. While recording goes on, each thread's largest
/// batch waits to be used again until the next flush.
pub fn recycle(Collected { mut batches, .. }: Collected) {
    batches.sort_by_key(|batch| batch.events.capacity() + batch.requests.capacity());
    let mut spares = FxHashMap::default();
    for mut batch in batches.into_iter().filter(|_| is_recording()) {
        batch.events.clear();
        batch.requests.clear();
        spares.insert(batch.thread.number, batch);
    }
    let replace = |consumers: &mut Consumers| {
        std::mem::replace(&mut consumers.spare, spares.remove(&consumers.thread.number))
    };
    // Giving memory back takes time, so it is done without the lock.
    let unused: Vec<_> = COLLECTOR.lock().threads.iter_mut().filter_map(replace).collect();
    drop(unused);
}
