//! A map from ids to records, which knows what has changed since it was last saved.

use fixedbitset::FixedBitSet;

use super::hash::IdHasher;
use super::index::{BATCH, Index};
use super::slab::Slab;
use super::usage::Usage;
use crate::base::limits::ensure_memory;
use crate::base::{ErrorKind, Result, error};
use crate::tensor::kernels::prefetch;

/// The most ids of lookups that are remembered at once. Each lookup counts for 64 more.
const MOST_REMEMBERED_IDS: usize = 1 << 20;

/// What has happened since a save.
pub struct Changes {
    /// That save's number.
    pub since: u64,
    /// By slot.
    pub changed: FixedBitSet,
    /// The slots whose ids it holds. Only those need to be remembered when they go, which bounds `removed`.
    saved: FixedBitSet,
    pub removed: Vec<u64>,
}

/// What the shard's other copies have yet to be told. A slot may be listed twice, or may have been given up since.
#[derive(Default)]
pub struct Journal {
    pub removed: Vec<u64>,
    /// The slots that have had a row put in.
    pub filled: Vec<u32>,
    pub touched: Vec<u32>,
}

pub struct Rows {
    slab: Slab,
    index: Index,
    changes: Option<Changes>,
    pub journal: Option<Journal>,
    /// The ids and the slots of lookups whose rows have been touched, and have not moved since.
    lookups: Vec<(Vec<u64>, Vec<Option<u32>>)>,
    remembered_ids: usize,
}

impl Rows {
    pub fn new(hasher: IdHasher, record_words: usize) -> Self {
        Self {
            slab: Slab::new(record_words),
            index: Index::new(hasher),
            changes: None,
            journal: None,
            lookups: Vec::new(),
            remembered_ids: 0,
        }
    }

    #[inline]
    pub fn slab(&self) -> &Slab {
        &self.slab
    }

    #[inline]
    pub fn len(&self) -> u32 {
        self.slab.len()
    }

    #[inline]
    pub fn hasher(&self) -> IdHasher {
        self.index.hasher
    }

    pub fn bytes(&self) -> usize {
        let of_changes = |changes: &Changes| changes.saved.len() / 4 + 8 * changes.removed.capacity();
        self.len() as usize * self.slab.slot_bytes()
            + self.index.bytes()
            + self.changes.as_ref().map_or(0, of_changes)
    }

    #[inline]
    pub fn find(&self, id: u64) -> Option<u32> {
        self.index.find(id, &self.slab)
    }

    /// An id's slot, if it had one when that was `found`. Rows may have moved or gone since.
    #[inline]
    pub fn find_again(&self, id: u64, found: Option<u32>) -> Option<u32> {
        let slot = found?;
        if slot < self.len() && self.slab.id(slot) == id { found } else { self.find(id) }
    }

    pub fn find_all(&self, ids: &[u64]) -> Vec<Option<u32>> {
        self.index.find_all(ids, &self.slab)
    }

    /// Starts to fetch what a search for each of the first [`BATCH`] ids will read.
    pub fn prefetch_ids(&self, ids: impl Iterator<Item = u64>) {
        ids.take(BATCH).for_each(|id| self.index.prefetch(id));
    }

    /// Starts to fetch what it takes to replace a row.
    pub fn prefetch_row(&self, slot: u32) {
        self.index.prefetch(self.slab.id(slot));
        prefetch(self.slab.record(slot));
    }

    /// Keeps the slots of a lookup that has touched a row for each id. Its gradient then needs no search.
    pub fn remember(&mut self, ids: &[u64], slots: Vec<Option<u32>>) {
        self.remembered_ids = self.remembered_ids.saturating_add(ids.len() + 64);
        if self.remembered_ids <= MOST_REMEMBERED_IDS && !slots.contains(&None) {
            self.lookups.push((ids.to_vec(), slots));
        }
    }

    /// The slots of a remembered lookup of just these ids.
    pub fn recall(&mut self, ids: &[u64]) -> Option<Vec<Option<u32>>> {
        let at = self.lookups.iter().position(|(remembered, _)| remembered == ids)?;
        Some(self.lookups.swap_remove(at).1)
    }

    pub fn forget_lookups(&mut self) {
        self.lookups.clear();
        self.remembered_ids = 0;
    }

    pub fn ids_of(&self, shard: usize) -> impl Iterator<Item = (u64, Usage)> {
        self.index.slots_of(shard).map(|slot| (self.slab.id(slot), self.slab.usage(slot)))
    }

    /// Notes a row's new usage, and that it has changed.
    #[inline(always)]
    pub fn touch(&mut self, slot: u32, usage: Usage) {
        self.slab.set_usage(slot, usage);
        if let Some(changes) = &mut self.changes {
            changes.changed.insert(slot as usize);
        }
        if let Some(journal) = &mut self.journal {
            journal.touched.push(slot);
        }
    }

    /// The record of a row that has been inserted or touched since the last save.
    #[inline(always)]
    pub fn record_mut(&mut self, slot: u32) -> &mut [u32] {
        self.slab.record_mut(slot)
    }

    /// Adds a row for an id that has none, in place of a `victim`'s if one is given. Its record holds anything.
    pub fn insert(&mut self, id: u64, usage: Usage, victim: Option<u32>) -> Result<u32> {
        self.index.reserve(id, &self.slab)?;
        let slot = match victim {
            Some(slot) => {
                self.unlink(slot);
                slot
            }
            None => self.new_slot()?,
        };
        self.slab.set_header(slot, id, usage);
        self.index.insert(id, slot);
        self.journal.iter_mut().for_each(|journal| journal.filled.push(slot));
        self.touch(slot, usage);
        Ok(slot)
    }

    fn new_slot(&mut self) -> Result<u32> {
        if self.len() == u32::MAX {
            return Err(
                error!("a server holds at most {} rows of it", u32::MAX).with_kind(ErrorKind::Exhausted)
            );
        }
        let len = self.len() as usize;
        if let Some(changes) = self.changes.as_mut().filter(|changes| changes.saved.len() <= len) {
            ensure_memory(len / 2)?;
            [&mut changes.changed, &mut changes.saved]
                .into_iter()
                .for_each(|bits| bits.grow(len + len / 4 + 1));
        }
        self.slab.reserve().map(|()| self.slab.push())
    }

    fn unlink(&mut self, slot: u32) {
        self.forget_lookups();
        let id = self.slab.id(slot);
        self.index.relocate(id, slot, None);
        self.journal.iter_mut().for_each(|journal| journal.removed.push(id));
        let Some(changes) = self.changes.as_mut().filter(|changes| changes.saved[slot as usize]) else {
            return;
        };
        changes.saved.remove(slot as usize);
        match changes.removed.try_reserve(1) {
            Ok(()) => changes.removed.push(id),
            Err(_) => self.changes = None,
        }
    }

    /// Removes a row. The last one takes its slot.
    pub fn remove(&mut self, slot: u32) {
        self.unlink(slot);
        let last = self.len() - 1;
        self.index.relocate(self.slab.id(last), last, Some(slot));
        self.slab.swap_remove(slot);
        self.journal.iter_mut().for_each(|journal| journal.filled.push(slot));
        if let Some(Changes { changed, saved, .. }) = &mut self.changes {
            for bits in [changed, saved] {
                bits.copy_bit(last as usize, slot as usize);
                bits.remove(last as usize);
            }
        }
    }

    /// Removes an id's row, if it has one.
    pub fn remove_id(&mut self, id: u64) {
        if let Some(slot) = self.find(id) {
            self.remove(slot);
        }
    }

    /// Gives every record this many words. It keeps its first `kept`, and the rest are zero.
    pub fn reshape(&mut self, record_words: usize, kept: usize) -> Result<()> {
        if self.slab.slot_bytes() == Slab::new(record_words).slot_bytes() {
            (0..self.len()).for_each(|slot| self.slab.record_mut(slot)[kept..].fill(0));
        } else {
            let mut slab = Slab::new(record_words);
            for slot in 0..self.len() {
                slab.reserve().map(|()| slab.push())?;
                slab.set_header(slot, self.slab.id(slot), self.slab.usage(slot));
                slab.record_mut(slot)[..kept].copy_from_slice(&self.slab.record(slot)[..kept]);
            }
            self.slab = slab;
        }
        self.changes = None;
        Ok(())
    }

    pub fn changes(&self) -> Option<&Changes> {
        self.changes.as_ref()
    }

    /// Notes that the save with this number holds the rows as they are now.
    pub fn mark_saved(&mut self, since: u64) {
        self.forget_lookups();
        let len = self.len() as usize;
        self.changes = ensure_memory(len / 4).ok().map(|()| {
            let [changed, mut saved] = [len; 2].map(FixedBitSet::with_capacity);
            saved.insert_range(..);
            Changes { since, changed, saved, removed: Vec::new() }
        });
    }
}
