//! The one segment that a worker shares with the servers on its host, and who has which range of it.
//!
//! A block keeps its pages from its birth to its end. Nothing is ever mapped over it, because a device
//! may have locked those pages.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;

use super::mapping::{Mapping, Segment};
use crate::base::{FreeLists, size_class};

/// Each block is a mapping, and a process may have only about 65,000 of those.
const MAX_BLOCKS: usize = 16 << 10;
const MIN_GROWTH: usize = 16 << 20;

/// Whether the system refuses memory that it cannot back. Touching a shared page can then raise a signal.
static IS_ACCOUNTING_STRICT: LazyLock<bool> = LazyLock::new(|| {
    std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
});

/// A worker's shared memory. Clones share it.
#[derive(Clone)]
pub struct Arena {
    file: Arc<ArenaFile>,
    spare: Arc<Mutex<FreeLists<Arc<Block>>>>,
}

pub(super) struct ArenaFile {
    pub segment: Segment,
    /// A forked child has the same file, and must leave it alone.
    process: u32,
    is_retired: AtomicBool,
    ranges: Mutex<Ranges>,
}

impl ArenaFile {
    fn is_usable(&self) -> bool {
        self.process == std::process::id() && !self.is_retired.load(Relaxed)
    }
}

#[derive(Default)]
struct Ranges {
    /// The length of each free range, by its offset. No two touch.
    free: BTreeMap<usize, usize>,
    len: usize,
    /// The blocks, by their addresses.
    used: BTreeMap<usize, Used>,
}

struct Used {
    offset: usize,
    len: usize,
    block: Weak<Block>,
}

impl Ranges {
    fn take(&mut self, len: usize) -> Option<usize> {
        let (&offset, &free) = self.free.iter().find(|&(_, &free)| free >= len)?;
        self.free.remove(&offset);
        self.free.extend((free > len).then_some((offset + len, free - len)));
        Some(offset)
    }

    fn give(&mut self, offset: usize, len: usize) {
        let len = len + self.free.remove(&(offset + len)).unwrap_or(0);
        match self.free.range_mut(..offset).next_back().filter(|(start, free)| **start + **free == offset) {
            Some((_, free)) => *free += len,
            None => drop(self.free.insert(offset, len)),
        }
    }
}

fn whole_pages(len: usize) -> usize {
    len.next_multiple_of(rustix::param::page_size())
}

/// A mapped range of an arena. It is never at offset 0, which on the wire stands for none.
pub struct Block {
    pub(super) file: Arc<ArenaFile>,
    pub(super) offset: usize,
    pub(super) mapping: Mapping,
    pub(super) is_exposed: AtomicBool,
}

impl Block {
    pub fn memory(&self) -> NonNull<[u8]> {
        self.mapping.memory()
    }

    /// Whether it may be used for something new. See [`Arena::retire`].
    pub fn is_usable(&self) -> bool {
        self.file.is_usable()
    }

    /// Notes that the program knows the address, and so can reach the block without a call.
    pub fn expose(&self) {
        self.is_exposed.store(true, Relaxed);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.file.process == std::process::id() {
            let len = whole_pages(self.memory().len());
            self.file.segment.release(self.offset, len);
            let mut ranges = self.file.ranges.lock();
            ranges.used.remove(&self.memory().addr().get());
            ranges.give(self.offset, len);
        }
    }
}

impl Arena {
    pub fn new() -> io::Result<Self> {
        let file = ArenaFile {
            segment: Segment::new()?,
            process: std::process::id(),
            is_retired: AtomicBool::new(false),
            ranges: Mutex::new(Ranges { len: whole_pages(1), ..Ranges::default() }),
        };
        Ok(Self { file: Arc::new(file), spare: Arc::default() })
    }

    pub fn segment(&self) -> &Segment {
        &self.file.segment
    }

    /// Notes that a server which has lost its link may still write here. No range is given out again.
    pub fn retire(&self) {
        self.file.is_retired.store(true, Relaxed);
    }

    /// Whether this process can allocate from it.
    pub fn is_usable(&self) -> bool {
        self.file.is_usable()
    }

    /// `len` zeros.
    pub fn allocate(&self, len: usize) -> io::Result<Arc<Block>> {
        let segment = &self.file.segment;
        let room = whole_pages(len);
        let mut ranges = self.file.ranges.lock();
        if ranges.used.len() >= MAX_BLOCKS {
            return Err(io::Error::other(format!("{MAX_BLOCKS} arrays are shared already")));
        }
        let found = ranges.take(room);
        let offset = found.unwrap_or(ranges.len);
        // Mapping comes first, so that a size which the system refuses does not grow the file.
        let mapping = segment.map_accounted(offset, len);
        let mapping =
            mapping.inspect_err(|_| found.into_iter().for_each(|offset| ranges.give(offset, room)))?;
        if found.is_none() {
            // Servers map the whole file, and again each time it has grown.
            let more = (ranges.len / 2).max(room).max(MIN_GROWTH).next_multiple_of(whole_pages(1));
            segment.grow(offset + more)?;
            ranges.len += more;
            if more > room {
                ranges.give(offset + room, more - room);
            }
        }
        let block = Arc::new(Block { file: self.file.clone(), offset, mapping, is_exposed: false.into() });
        ranges.used.insert(block.memory().addr().get(), Used { offset, len, block: Arc::downgrade(&block) });
        drop(ranges);
        if *IS_ACCOUNTING_STRICT {
            segment.commit(offset, len)?;
        }
        Ok(block)
    }

    /// Where `bytes` lie in the arena, if they do.
    pub fn offset_of(&self, bytes: &[u8]) -> Option<u64> {
        let ranges = self.file.ranges.lock();
        let (start, used) = ranges.used.range(..=bytes.as_ptr().addr()).next_back()?;
        let within = bytes.as_ptr().addr() - start;
        (within + bytes.len() <= used.len).then_some((used.offset + within) as u64)
    }

    /// Every block that this process has here.
    pub(super) fn blocks(&self) -> Vec<Arc<Block>> {
        if self.file.process != std::process::id() {
            return Vec::new();
        }
        self.file.ranges.lock().used.values().filter_map(|used| used.block.upgrade()).collect()
    }

    /// Room for `len` bytes on their way to or from memory that is not in the arena.
    pub fn stage(&self, len: usize) -> io::Result<Staging> {
        if !self.is_usable() {
            return Err(io::Error::other("a frozen server may still write the shared memory"));
        }
        let class = size_class(len);
        let block = self.spare.lock().take(class, || self.allocate(class))?;
        Ok(Staging { block, len, home: self.spare.clone() })
    }
}

/// Bytes in an arena. They are kept for the next use when dropped.
pub struct Staging {
    block: Arc<Block>,
    len: usize,
    home: Arc<Mutex<FreeLists<Arc<Block>>>>,
}

impl Staging {
    pub fn offset(&self) -> u64 {
        self.block.offset as u64
    }
}

impl Deref for Staging {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is this one's alone, and a server touches it only between a request and its reply.
        unsafe { &self.block.memory().as_ref()[..self.len] }
    }
}

impl DerefMut for Staging {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { &mut self.block.memory().as_mut()[..self.len] }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.home.lock().give_back(size_class(self.len), self.block.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_their_ranges_join_up_again() {
        let arena = Arena::new().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut blocks = Vec::<Arc<Block>>::new();
        let end = |block: &Block| block.offset + block.memory().len();
        for _ in 0..2000 {
            if blocks.len() > 20 {
                blocks.swap_remove(random.usize(..blocks.len()));
            }
            let new = arena.allocate(random.usize(1..8 << 20)).unwrap();
            assert!(
                new.offset > 0 && blocks.iter().all(|old| end(old) <= new.offset || end(&new) <= old.offset)
            );
            blocks.push(new);
        }
        drop(blocks);
        assert_eq!(arena.file.ranges.lock().free.len(), 1);
        assert!(arena.segment().len().unwrap() < 600 << 20);
    }

    #[test]
    fn only_its_own_bytes_have_an_offset() {
        let arena = Arena::new().unwrap();
        let staging = arena.stage(100_000).unwrap();
        assert_eq!(arena.offset_of(&staging[8..]), Some(staging.offset() + 8));
        assert_eq!(arena.offset_of(&vec![0; 1 << 20]), None);
        assert!(arena.allocate(1 << 60).is_err() && arena.segment().len().unwrap() < 32 << 20);
    }
}
