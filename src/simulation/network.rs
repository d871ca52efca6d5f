//! Byte streams in memory, which are split and delayed at random, and the clock that they go by.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::base::Result;
use crate::net::{Network, Stream};
use crate::protocol::{Address, LinkId};
use crate::shm::{Arena, End, PeerArena, Rings, Segment, SharedMemory};

/// How many bytes a stream holds before its writer must wait.
const CAPACITY: usize = 300_000;

/// Streams are numbered in pairs, so that `stream ^ 1` is the other end. A node is known by its port.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// A dial reaches the node at the stream's end.
    Accept(usize),
    /// Some of what a stream's end has written reaches the other.
    Deliver(usize),
    /// A stream's end has room to write again.
    Writable(usize),
    Turn(usize),
    Timer(usize),
    /// A node's compute thread finishes a task, or its program takes a step.
    Work(usize),
}

/// One end of a connection, with the bytes that it has written and its peer has not read.
#[derive(Default)]
pub struct StreamEnd {
    pub node: usize,
    pub link: Option<LinkId>,
    shared: Option<SharedMemory>,
    bytes: VecDeque<u8>,
    /// How many of them have arrived, and whether their end has.
    arrived: usize,
    has_end_arrived: bool,
    is_closed: bool,
    is_dropped: bool,
    is_scheduled: bool,
}

pub struct World {
    pub random: Rng,
    /// In microseconds.
    pub now: u64,
    pub events: BinaryHeap<Reverse<(u64, Event)>>,
    pub ends: Vec<StreamEnd>,
    /// What each worker's end closes when it is dropped, as a real one does.
    pub fences: BTreeMap<usize, Arc<Rings>>,
    /// The chance that a worker and a server share memory.
    pub nearby: f32,
    /// The pairs of nodes between which nothing passes from the first to the second.
    blocked: BTreeSet<(usize, usize)>,
}

impl World {
    pub fn new(random: Rng, nearby: f32) -> Self {
        Self {
            random,
            now: 0,
            events: [].into(),
            ends: Vec::new(),
            fences: [].into(),
            nearby,
            blocked: [].into(),
        }
    }

    pub fn block(&mut self, from: usize, to: usize) {
        self.blocked.insert((from, to));
    }

    /// Lets all that was held up go on.
    pub fn unblock(&mut self, from: usize, to: usize) {
        self.blocked.remove(&(from, to));
        for stream in 0..self.ends.len() {
            if (self.ends[stream].node, self.ends[stream ^ 1].node) == (from, to) {
                self.schedule(stream);
            }
        }
    }

    pub fn is_blocked(&self, stream: usize) -> bool {
        self.blocked.contains(&(self.ends[stream].node, self.ends[stream ^ 1].node))
    }

    /// Most delays are short, and a few are stalls.
    pub fn later(&mut self, event: Event) {
        let longest = if self.random.u8(..50) == 0 { 100_000 } else { 200 };
        self.events.push(Reverse((self.now + self.random.u64(..longest), event)));
    }

    fn schedule(&mut self, stream: usize) {
        if !std::mem::replace(&mut self.ends[stream].is_scheduled, true) {
            self.later(Event::Deliver(stream));
        }
    }

    /// Lets some more of a stream's bytes arrive. Returns whether its end has.
    pub fn deliver(&mut self, stream: usize) -> bool {
        let most = [9, 300, 5_000, 1 << 20][self.random.usize(..4)];
        let count = self.random.usize(1..most);
        self.ends[stream].is_scheduled = false;
        if self.is_blocked(stream) {
            return false;
        }
        let end = &mut self.ends[stream];
        end.arrived = end.bytes.len().min(end.arrived + count);
        if end.arrived < end.bytes.len() {
            self.schedule(stream);
            return false;
        }
        end.has_end_arrived = end.is_closed;
        end.has_end_arrived
    }

    /// Loses what a node has written and has not arrived yet.
    pub fn cut(&mut self, node: usize) {
        for end in self.ends.iter_mut().filter(|end| end.node == node) {
            end.bytes.truncate(end.arrived);
            end.link = None;
        }
    }
}

pub struct SimulatedStream {
    pub world: Rc<RefCell<World>>,
    pub stream: usize,
}

impl Stream for SimulatedStream {
    fn read(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let mut world = self.world.borrow_mut();
        let far = &mut world.ends[self.stream ^ 1];
        let was_full = far.bytes.len() == CAPACITY;
        let mut count = 0;
        for part in parts {
            let len = part.len().min(far.arrived - count);
            far.bytes.read_exact(&mut part[..len])?;
            count += len;
        }
        far.arrived -= count;
        if count == 0 && !far.has_end_arrived {
            return Err(ErrorKind::WouldBlock.into());
        }
        if was_full {
            world.later(Event::Writable(self.stream ^ 1));
        }
        Ok(count)
    }

    fn write(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        let mut world = self.world.borrow_mut();
        let is_reset = world.ends[self.stream ^ 1].is_dropped && !world.is_blocked(self.stream ^ 1);
        if is_reset || world.ends[self.stream].is_closed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let bytes = &mut world.ends[self.stream].bytes;
        let before = bytes.len();
        parts.iter().for_each(|part| bytes.extend(&part[..part.len().min(CAPACITY - bytes.len())]));
        let count = bytes.len() - before;
        world.schedule(self.stream);
        if count > 0 { Ok(count) } else { Err(ErrorKind::WouldBlock.into()) }
    }

    fn can_splice(&self) -> bool {
        true
    }

    fn close_write(&mut self) -> io::Result<()> {
        let mut world = self.world.borrow_mut();
        if !std::mem::replace(&mut world.ends[self.stream].is_closed, true) {
            world.schedule(self.stream);
        }
        Ok(())
    }

    fn shared_memory(&self) -> Option<SharedMemory> {
        self.world.borrow_mut().ends[self.stream].shared.take()
    }
}

impl Drop for SimulatedStream {
    fn drop(&mut self) {
        self.close_write().unwrap();
        self.world.borrow_mut().ends[self.stream].is_dropped = true;
        if let Some(rings) = self.world.borrow_mut().fences.remove(&self.stream) {
            assert!(rings.fence().close());
        }
    }
}

/// One node's view of the world.
pub struct SimulatedNetwork {
    pub world: Rc<RefCell<World>>,
    pub node: usize,
    /// What a worker lends to the servers that are on its host.
    pub arena: Option<Arena>,
    /// When its own clock read 0.
    pub start: u64,
}

impl Network for SimulatedNetwork {
    type Stream = SimulatedStream;

    fn now(&self) -> Duration {
        Duration::from_micros(self.world.borrow().now - self.start)
    }

    fn dial(&mut self, link: LinkId, address: &Address) -> Result<SimulatedStream> {
        let mut world = self.world.borrow_mut();
        let stream = world.ends.len();
        let mut near = StreamEnd { node: self.node, link: Some(link), ..StreamEnd::default() };
        let mut far = StreamEnd { node: address.port.into(), ..StreamEnd::default() };
        if let Some(arena) =
            self.arena.as_ref().filter(|_| far.node != 0 && world.random.f32() < world.nearby)
        {
            let rings = Arc::new(Rings::open(&Rings::segment().unwrap(), End::Server).unwrap());
            let segment = Segment::received(arena.segment().as_fd().try_clone_to_owned().unwrap()).unwrap();
            near.shared = Some(SharedMemory::Own(arena.clone()));
            far.shared = Some(SharedMemory::Peer(PeerArena::new(segment, rings.clone())));
            world.fences.insert(stream, rings);
        }
        world.ends.extend([near, far]);
        world.later(Event::Accept(stream + 1));
        Ok(SimulatedStream { world: self.world.clone(), stream })
    }
}
