//! A byte stream in each direction between two processes, through shared memory.
//!
//! Each end counts its own bytes, and trusts the peer's count only once it has checked it. An end that
//! is about to sleep says what it waits for, so that a busy peer is never sent a wake-up.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::mapping::{Mapping, Segment};
use super::word::{Word, WriteFence};

/// The size of each ring. A larger one speeds up large messages a little, and pushes small ones out of cache.
const CAPACITY: usize = 256 << 10;
const CONTROL_BYTES: usize = 4 << 10;
const SEGMENT_BYTES: usize = CONTROL_BYTES + 2 * CAPACITY;

/// Things that an end may wait for.
pub const BYTES: u64 = 1;
pub const ROOM: u64 = 2;

/// Which end of the rings a process holds.
#[derive(Clone, Copy)]
pub enum End {
    Worker,
    Server,
}

/// What one end publishes.
#[repr(C)]
struct Cursors {
    written: Word,
    read: Word,
    /// What it sleeps for. The peer clears this as it wakes it.
    awaited: Word,
}

/// The start of the segment.
#[repr(C)]
struct Control {
    cursors: [Cursors; 2],
    fence: WriteFence,
}

/// One end. A thread may watch it while another reads and writes.
pub struct Rings {
    mapping: Mapping,
    side: usize,
    written: AtomicU64,
    read: AtomicU64,
    /// What the last read and the last write ran out of.
    lacking: AtomicU64,
}

impl Rings {
    /// The segment for a new link.
    pub fn segment() -> io::Result<Segment> {
        let segment = Segment::new()?;
        segment.grow(SEGMENT_BYTES)?;
        segment.commit(0, SEGMENT_BYTES).map(|()| segment)
    }

    pub fn open(segment: &Segment, side: End) -> io::Result<Self> {
        if segment.len()? != SEGMENT_BYTES {
            return Err(io::Error::other("the rings have another size"));
        }
        let mapping = segment.map(0, SEGMENT_BYTES)?;
        Ok(Self { mapping, side: side as usize, written: 0.into(), read: 0.into(), lacking: BYTES.into() })
    }

    fn control(&self) -> &Control {
        // SAFETY: the mapping starts on a page and holds all of it, and any bits make a valid atomic.
        unsafe { self.mapping.memory().cast().as_ref() }
    }

    fn own(&self) -> &Cursors {
        &self.control().cursors[self.side]
    }

    fn peer(&self) -> &Cursors {
        &self.control().cursors[1 - self.side]
    }

    /// What guards the worker's arena against this link's server.
    pub fn fence(&self) -> &WriteFence {
        &self.control().fence
    }

    /// As much of the `len` bytes from `position` on, in the ring that `side` writes, as lies in one run.
    fn run(&self, side: usize, position: u64, len: usize) -> NonNull<[u8]> {
        let at = position as usize % CAPACITY;
        let run = self.mapping.part(CONTROL_BYTES + side * CAPACITY + at, len.min(CAPACITY - at));
        run.expect("a ring lies inside its segment")
    }

    fn unread(&self) -> u64 {
        self.peer().written.load().wrapping_sub(self.read.load(Relaxed))
    }

    fn room(&self) -> u64 {
        (CAPACITY as u64).wrapping_sub(self.written.load(Relaxed).wrapping_sub(self.peer().read.load()))
    }

    /// Fills `parts` with what has arrived. Also returns whether the peer must be woken.
    pub fn read(&self, parts: &mut [IoSliceMut]) -> io::Result<(usize, bool)> {
        let (available, first, mut count) = (checked(self.unread())?, self.read.load(Relaxed), 0);
        for mut part in parts.iter_mut().map(|part| &mut **part) {
            while !part.is_empty() && count < available {
                let run = self.run(1 - self.side, first + count as u64, part.len().min(available - count));
                // SAFETY: the run is mapped and fits the part. A peer that rewrites it only garbles its message.
                unsafe { part.as_mut_ptr().copy_from_nonoverlapping(run.as_ptr().cast(), run.len()) };
                (part, count) = (&mut part[run.len()..], count + run.len());
            }
        }
        if count == available {
            self.lacking.fetch_or(BYTES, Relaxed);
        }
        Ok((count, self.publish(&self.read, &self.own().read, count, ROOM)))
    }

    /// Copies as much of `parts` as fits. Also returns whether the peer must be woken.
    pub fn write(&self, parts: &[IoSlice]) -> io::Result<(usize, bool)> {
        let (room, first, mut count) = (checked(self.room())?, self.written.load(Relaxed), 0);
        for mut part in parts.iter().map(|part| &**part) {
            while !part.is_empty() && count < room {
                let run = self.run(self.side, first + count as u64, part.len().min(room - count));
                // SAFETY: the run is mapped, and no longer than the part.
                unsafe { run.as_ptr().cast::<u8>().copy_from_nonoverlapping(part.as_ptr(), run.len()) };
                (part, count) = (&part[run.len()..], count + run.len());
            }
        }
        if count == 0 {
            self.lacking.fetch_or(ROOM, Relaxed);
        }
        Ok((count, self.publish(&self.written, &self.own().written, count, BYTES)))
    }

    /// Moves a count on, and returns whether the peer sleeps for what that `gives` it.
    fn publish(&self, own: &AtomicU64, public: &Word, count: usize, gives: u64) -> bool {
        if count == 0 {
            return false;
        }
        let total = own.load(Relaxed) + count as u64;
        let awaited = &self.peer().awaited;
        own.store(total, Relaxed);
        public.store(total);
        awaited.load() & gives != 0 && awaited.take() != 0
    }

    /// What this end lacked and could now have.
    pub fn news(&self) -> u64 {
        let lacking = self.lacking.load(Relaxed);
        let bytes = if lacking & BYTES != 0 && self.unread() != 0 { BYTES } else { 0 };
        bytes | if lacking & ROOM != 0 && self.room() != 0 { ROOM } else { 0 }
    }

    /// As [`news`](Self::news), which then has nothing more until a read or a write runs out again.
    pub fn take_news(&self) -> u64 {
        let news = self.news();
        if news != 0 {
            self.lacking.fetch_and(!news, Relaxed);
        }
        news
    }

    /// Tells the peer whether this end sleeps. Look for news once more after saying that it does.
    pub fn set_asleep(&self, is_asleep: bool) {
        self.own().awaited.store(if is_asleep { self.lacking.load(Relaxed) } else { 0 });
    }
}

fn checked(count: u64) -> io::Result<usize> {
    let impossible = || io::Error::new(ErrorKind::InvalidData, "its shared memory holds an impossible count");
    usize::try_from(count).ok().filter(|&count| count <= CAPACITY).ok_or_else(impossible)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use shuttle::sync::mpsc::{Receiver, Sender, channel};

    use super::super::word::explore;
    use super::*;

    fn pair() -> [Rings; 2] {
        let segment = Rings::segment().unwrap();
        [End::Worker, End::Server].map(|side| Rings::open(&segment, side).unwrap())
    }

    #[test]
    fn bytes_arrive_in_order_however_they_are_cut() {
        let ([near, far], mut random) = (pair(), fastrand::Rng::with_seed(1));
        let mut sent = vec![0; 8 * CAPACITY];
        random.fill(&mut sent);
        let (mut got, mut written, mut read) = (vec![0; sent.len()], 0, 0);
        while read < sent.len() {
            let [more, room] = [written, read].map(|at| random.usize(..2 * CAPACITY).min(sent.len() - at));
            let (head, tail) = sent[written..][..more].split_at(more / 3);
            written += near.write(&[head, tail].map(IoSlice::new)).unwrap().0;
            let (head, tail) = got[read..][..room].split_at_mut(room / 3);
            read += far.read(&mut [head, tail].map(IoSliceMut::new)).unwrap().0;
        }
        assert!(got == sent);
    }

    #[test]
    fn only_a_sleeper_is_woken_and_only_once() {
        let [near, far] = pair();
        let wakes = || near.write(&[IoSlice::new(b"x")]).unwrap().1;
        assert!(!wakes());
        far.set_asleep(true);
        assert_eq!([wakes(), wakes()], [true, false]);
    }

    /// Sleeps as the poller does, until the peer says to wake up. A lost wake-up is a deadlock.
    fn sleep(rings: &Rings, wake_ups: &Receiver<()>) {
        rings.set_asleep(true);
        if rings.news() == 0 {
            wake_ups.recv().unwrap();
        }
        rings.set_asleep(false);
        rings.take_news();
    }

    /// Repeats a read or a write until it has moved `total` bytes.
    fn pump(
        rings: &Rings,
        total: usize,
        (wake_peer, wake_ups): &(Sender<()>, Receiver<()>),
        mut step: impl FnMut(usize) -> (usize, bool),
    ) {
        let mut done = 0;
        while done < total {
            let (count, peer_sleeps) = step(done);
            if peer_sleeps {
                wake_peer.send(()).unwrap();
            }
            if count == 0 {
                sleep(rings, wake_ups);
            }
            done += count;
        }
    }

    #[test]
    fn no_interleaving_loses_a_wake_up_or_a_byte() {
        let sent: Arc<[u8]> = (0..CAPACITY * 5 / 2).map(|at| (at % 251) as u8).collect();
        explore(300, move || {
            let [near, far] = pair();
            let [(wake_near, near_wakes), (wake_far, far_wakes)] = [channel(), channel()];
            let bytes = sent.clone();
            let writer = shuttle::thread::spawn(move || {
                let socket = (wake_far, near_wakes);
                pump(&near, bytes.len(), &socket, |at| near.write(&[IoSlice::new(&bytes[at..])]).unwrap());
                socket
            });
            let mut got = vec![0; sent.len()];
            let socket = (wake_near, far_wakes);
            pump(&far, sent.len(), &socket, |at| {
                let end = sent.len().min(at + CAPACITY * 2 / 3);
                far.read(&mut [IoSliceMut::new(&mut got[at..end])]).unwrap()
            });
            writer.join().unwrap();
            assert!(got == *sent);
        });
    }

    #[test]
    fn a_false_count_is_an_error() {
        let [near, far] = pair();
        far.own().written.store(CAPACITY as u64 + 1);
        far.own().read.store(1);
        assert!(near.read(&mut [IoSliceMut::new(&mut [0; 8])]).is_err());
        assert!(near.write(&[IoSlice::new(b"x")]).is_err());
    }
}
