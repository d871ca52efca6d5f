//! Cache-line aligned byte buffers, and a pool that reuses them.
//!
//! The first touch of a page costs more than copying it, so every buffer on the data path comes
//! from a [`Pool`] and goes back to it when dropped.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::error::Result;
use super::limits::{ensure_memory, out_of_memory};

const ALIGNMENT: usize = 64;
/// The most spares of one size. A burst of small requests must not keep its memory for ever.
const MAX_SPARES: usize = 16 << 10;

/// Bytes that start on a cache line and never move.
#[derive(Default)]
pub struct Buffer {
    // Asking the allocator for the alignment would make it clear every page up front. Plain words
    // come from calloc untouched, so a buffer costs memory only as it is filled.
    words: Vec<u64>,
    len: usize,
    home: Option<Pool>,
}

impl Buffer {
    /// A buffer of `len` zeros that belongs to no pool.
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self { words: allocate(len)?, len, home: None })
    }

    /// A copy of `bytes` that belongs to no pool.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    fn first_word(&self) -> usize {
        let misalignment = self.words.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        (misalignment / 8).min(self.words.len())
    }
}

fn allocate(len: usize) -> Result<Vec<u64>> {
    if len == 0 {
        return Ok(Vec::new());
    }
    ensure_memory(len.saturating_add(4 * ALIGNMENT))?;
    bytemuck::try_zeroed_vec(len.div_ceil(8) + ALIGNMENT / 8 - 1).map_err(|()| out_of_memory(len))
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words[self.first_word()..])[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let first = self.first_word();
        &mut bytemuck::cast_slice_mut(&mut self.words[first..])[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pool) = self.home.take() {
            pool.0.lock().give_back(size_class(self.len), std::mem::take(&mut self.words));
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

/// Rounds up by at most an eighth, so that sizes which vary from step to step still meet.
pub fn size_class(len: usize) -> usize {
    let step = (1usize << len.max(1).ilog2() >> 3).max(16);
    len.checked_next_multiple_of(step).unwrap_or(len)
}

/// Asks for huge pages for as much of `memory` as they fit into.
fn prefer_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let memory = memory.as_mut_ptr_range();
    let start = memory.start.cast::<u8>().map_addr(|start| start.next_multiple_of(HUGE_PAGE));
    if let Some(len @ HUGE_PAGE..) = (memory.end.addr() / HUGE_PAGE * HUGE_PAGE).checked_sub(start.addr()) {
        // SAFETY: the range lies inside `memory`, and the advice changes no contents.
        unsafe { rustix::mm::madvise(start.cast(), len, rustix::mm::Advice::LinuxHugepage) }.ok();
    }
}

/// An empty vector with room, if that can be had, for 32 MiB that cost few page faults to fill.
pub fn roomy_vec<T>() -> Vec<T> {
    // glibc maps anything this large afresh, and pages take memory only once they are touched.
    let mut items = Vec::<T>::new();
    if items.try_reserve_exact((32 << 20) / size_of::<T>() + 1).is_ok() {
        prefer_huge_pages(items.spare_capacity_mut());
    }
    items
}

/// Spare memory of one kind, by size class.
pub struct FreeLists<T> {
    spare: FxHashMap<usize, Vec<T>>,
    spare_bytes: usize,
    lent_bytes: usize,
    most_lent_bytes: usize,
}

impl<T> Default for FreeLists<T> {
    fn default() -> Self {
        Self { spare: FxHashMap::default(), spare_bytes: 0, lent_bytes: 0, most_lent_bytes: 0 }
    }
}

impl<T> FreeLists<T> {
    pub fn take<E>(&mut self, class: usize, make: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        // The most recently returned is the most likely to be in cache.
        let spare = self.spare.get_mut(&class).and_then(Vec::pop);
        let memory = spare.inspect(|_| self.spare_bytes -= class).map_or_else(make, Ok)?;
        self.lent_bytes += class;
        self.most_lent_bytes = self.most_lent_bytes.max(self.lent_bytes);
        Ok(memory)
    }

    pub fn give_back(&mut self, class: usize, memory: T) {
        self.lent_bytes -= class;
        // Spares beyond twice the busiest moment are sizes that nobody asks for any more.
        if self.spare_bytes + class > 2 * self.most_lent_bytes {
            self.spare.clear();
            self.spare_bytes = 0;
        }
        let spares = self.spare.entry(class).or_default();
        if spares.len() < MAX_SPARES {
            self.spare_bytes += class;
            spares.push(memory);
        }
    }
}

/// Spare buffers. Clones share them.
#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<FreeLists<Vec<u64>>>>);

impl Pool {
    /// A buffer of `len` bytes. It holds whatever its last user left there.
    pub fn take(&self, len: usize) -> Result<Buffer> {
        if len == 0 {
            return Ok(Buffer::default());
        }
        let class = size_class(len);
        let words = self.0.lock().take(class, || {
            // A pooled buffer is always filled, so huge pages cost no memory. A table is read all over.
            allocate(class).map(|mut words| {
                prefer_huge_pages(&mut words[..len / 8]);
                words
            })
        })?;
        Ok(Buffer { words, len, home: Some(self.clone()) })
    }

    /// Frees the spares.
    pub fn trim(&self) {
        let lists = &mut *self.0.lock();
        lists.spare.clear();
        lists.spare_bytes = 0;
        lists.most_lent_bytes = lists.lent_bytes;
    }

    /// A buffer of `len` zeros.
    pub fn take_zeroed(&self, len: usize) -> Result<Buffer> {
        let mut buffer = self.take(len)?;
        buffer.fill(0);
        Ok(buffer)
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn copy_of(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.take(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_start_on_a_cache_line() {
        let pool = Pool::default();
        for len in [1, 7, 64, 65, 1000, 1 << 20] {
            for buffer in [Buffer::zeroed(len).unwrap(), pool.take(len).unwrap()] {
                assert_eq!((buffer.len(), buffer.as_ptr().addr() % ALIGNMENT), (len, 0));
            }
        }
    }

    #[test]
    fn a_dropped_buffer_serves_a_similar_size() {
        let pool = Pool::default();
        let mut first = pool.take(100_000).unwrap();
        first[0] = 42;
        drop(first);
        assert_eq!(pool.take(100_100).unwrap()[0], 42);
        assert_eq!(pool.take_zeroed(100_100).unwrap()[0], 0);
    }

    #[test]
    fn spares_stay_bounded_when_sizes_keep_changing() {
        let pool = Pool::default();
        for len in (1..2000).map(|n| n * 512) {
            drop(pool.take(len).unwrap());
        }
        assert!(pool.0.lock().spare_bytes <= 2 * size_class(2000 * 512));
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        let error = Pool::default().take(usize::MAX).unwrap_err();
        assert!(error.to_string().contains("out of memory"), "{error}");
    }
}
