//! Rows in numbered slots, without gaps. They lie in large pages, so growing never moves more than a few.

use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::{Advice, MmapMut};

use super::usage::Usage;
use crate::base::Result;
use crate::base::limits::{ensure_lasting_memory, out_of_memory};
use crate::tensor::kernels::prefetch;

const PAGE_BYTES: usize = 8 << 20;
/// A small table's one page grows fourfold from the first of these sizes to the second, and then to a full page.
const SMALL_PAGE_BYTES: [usize; 2] = [4 << 10, 1 << 20];

/// A row's id, low word first, and its usage.
pub type Header = [u32; HEADER_WORDS];
pub const HEADER_WORDS: usize = 3;

/// A candidate for admission has this form too, with its sightings in place of the usage.
#[inline(always)]
pub fn header_of(id: u64, last_word: u32) -> Header {
    [id as u32, (id >> 32) as u32, last_word]
}

#[inline]
pub fn id_of(header: &Header) -> u64 {
    u64::from(header[0]) | u64::from(header[1]) << 32
}

/// The headers come first, so that a search or a sweep reads nothing else. The records follow.
struct Page {
    memory: MmapMut,
    slots: usize,
}

pub struct Slab {
    record_words: usize,
    slots_per_page: u32,
    /// 2⁶⁴ over that, rounded up. A multiplication by it divides any slot exactly (Lemire, Kaser and Kurz, 2019).
    reciprocal: u64,
    pages: Vec<Page>,
    len: u32,
}

impl Slab {
    pub fn new(record_words: usize) -> Self {
        let slots_per_page = (PAGE_BYTES / (4 * (HEADER_WORDS + record_words))) as u32;
        let reciprocal = u64::MAX / u64::from(slots_per_page) + 1;
        Self { record_words, slots_per_page, reciprocal, pages: Vec::new(), len: 0 }
    }

    #[inline(always)]
    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn slot_bytes(&self) -> usize {
        4 * (HEADER_WORDS + self.record_words)
    }

    #[inline(always)]
    fn locate(&self, slot: u32) -> (usize, usize) {
        let page = ((u128::from(self.reciprocal) * u128::from(slot)) >> 64) as u32;
        (page as usize, (slot - page * self.slots_per_page) as usize)
    }

    #[inline(always)]
    pub fn header(&self, slot: u32) -> &Header {
        let (page, at) = self.locate(slot);
        &cast_slice::<_, u32>(&self.pages[page].memory).as_chunks().0[at]
    }

    #[inline(always)]
    pub fn id(&self, slot: u32) -> u64 {
        id_of(self.header(slot))
    }

    #[inline(always)]
    pub fn usage(&self, slot: u32) -> Usage {
        Usage(self.header(slot)[2])
    }

    #[inline(always)]
    fn header_mut(&mut self, slot: u32) -> &mut Header {
        let (page, at) = self.locate(slot);
        &mut cast_slice_mut::<_, u32>(&mut self.pages[page].memory).as_chunks_mut().0[at]
    }

    #[inline(always)]
    pub fn set_header(&mut self, slot: u32, id: u64, Usage(usage): Usage) {
        *self.header_mut(slot) = header_of(id, usage);
    }

    #[inline(always)]
    pub fn set_usage(&mut self, slot: u32, Usage(usage): Usage) {
        self.header_mut(slot)[2] = usage;
    }

    #[inline(always)]
    pub fn record(&self, slot: u32) -> &[u32] {
        let (page, at) = self.locate(slot);
        let Page { memory, slots } = &self.pages[page];
        &cast_slice(memory)[HEADER_WORDS * slots + at * self.record_words..][..self.record_words]
    }

    #[inline(always)]
    pub fn record_mut(&mut self, slot: u32) -> &mut [u32] {
        let (page, at) = self.locate(slot);
        let Page { memory, slots } = &mut self.pages[page];
        &mut cast_slice_mut(memory)[HEADER_WORDS * *slots + at * self.record_words..][..self.record_words]
    }

    #[inline(always)]
    pub fn prefetch_header(&self, slot: u32) {
        prefetch(self.header(slot));
    }

    /// Makes sure that [`push`](Self::push) has a slot.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        let (page, at) = self.locate(self.len);
        if self.pages.get(page).is_some_and(|page| at < page.slots) { Ok(()) } else { self.grow(page) }
    }

    #[cold]
    fn grow(&mut self, page: usize) -> Result<()> {
        let [least, most] = SMALL_PAGE_BYTES;
        let wanted = (4 * self.len as usize).max(1) * self.slot_bytes();
        let bytes = if page == 0 && wanted <= most { wanted.max(least) } else { PAGE_BYTES };
        ensure_lasting_memory(bytes)?;
        let mut memory = MmapMut::map_anon(bytes).map_err(|_| out_of_memory(bytes))?;
        if bytes == PAGE_BYTES {
            // Rows are read all over, so the addresses of small pages would not stay in cache.
            memory.advise(Advice::HugePage).ok();
        }
        let slots = bytes / self.slot_bytes();
        if page < self.pages.len() {
            let small = self.pages.remove(page);
            let (headers, records) = small.memory.split_at(4 * HEADER_WORDS * small.slots);
            let records = &records[..4 * self.record_words * small.slots];
            memory[..headers.len()].copy_from_slice(headers);
            memory[4 * HEADER_WORDS * slots..][..records.len()].copy_from_slice(records);
        }
        self.pages.push(Page { memory, slots });
        Ok(())
    }

    /// Adds the slot that has been reserved. It holds anything.
    pub fn push(&mut self) -> u32 {
        self.len += 1;
        self.len - 1
    }

    /// Removes a slot's row, and moves the last one there.
    pub fn swap_remove(&mut self, slot: u32) {
        self.len -= 1;
        let last = self.len;
        if slot != last {
            let record = smallvec::SmallVec::<[u32; 256]>::from_slice(self.record(last));
            self.set_header(slot, self.id(last), self.usage(last));
            self.record_mut(slot).copy_from_slice(&record);
        }
        // One page is kept spare, for a table whose size goes up and down.
        self.pages.truncate(self.locate(last).0 + 2);
    }
}
