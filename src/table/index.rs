//! Finds an id's slot. Each shard has a hash table of its own, so that no rebuild takes long.

use hashbrown::HashTable;

use super::hash::{IdHasher, shard_of};
use super::shards::SHARDS;
use super::slab::Slab;
use crate::base::Result;
use crate::base::limits::{ensure_memory, out_of_memory};

/// The shards fill at the same pace. So each is rebuilt at another load, from this percentage up.
const EARLIEST_REBUILD: usize = 86;
const PREFETCHED_HEADERS: usize = 16;

/// It holds only slots. Their ids are in the slab.
pub struct Index {
    pub hasher: IdHasher,
    shards: Box<[HashTable<u32>; SHARDS]>,
    bytes: usize,
}

impl Index {
    pub fn new(hasher: IdHasher) -> Self {
        let shards = Box::new(std::array::from_fn(|_| HashTable::new()));
        Self { hasher, bytes: size_of_val(&*shards), shards }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn find(&self, id: u64, slab: &Slab) -> Option<u32> {
        let hash = self.hasher.hash(id);
        self.shards[shard_of(hash)].find(hash, |&slot| slab.id(slot) == id).copied()
    }

    /// The slot that is most likely the id's, without a look at the slab. If there is none, the id has no row.
    #[inline]
    pub fn guess(&self, id: u64) -> Option<u32> {
        let hash = self.hasher.hash(id);
        self.shards[shard_of(hash)].find(hash, |_| true).copied()
    }

    pub fn slots_of(&self, shard: usize) -> impl Iterator<Item = u32> {
        self.shards[shard].iter().copied()
    }

    /// Makes sure that this id can be inserted.
    #[inline]
    pub fn reserve(&mut self, id: u64, slab: &Slab) -> Result<()> {
        let shard = self.hasher.shard(id);
        let table = &self.shards[shard];
        // Neighbours have very different loads, since a server may have only a short run of shards.
        let load = EARLIEST_REBUILD * SHARDS + (100 - EARLIEST_REBUILD) * (shard * 633 % SHARDS);
        if table.len() * 100 * SHARDS < table.capacity() * load { Ok(()) } else { self.rebuild(shard, slab) }
    }

    /// Removals leave marks that take up room, so the new table may be no larger than the old.
    #[cold]
    fn rebuild(&mut self, shard: usize, slab: &Slab) -> Result<()> {
        let (hasher, old) = (self.hasher, &self.shards[shard]);
        let hash = |&slot: &u32| hasher.hash(slab.id(slot));
        let capacity = old.len() + old.len() / 4 + 2;
        ensure_memory(12 * capacity)?;
        let mut new = HashTable::new();
        new.try_reserve(capacity, hash).map_err(|_| out_of_memory(12 * capacity))?;
        let mut ahead = old.iter().skip(PREFETCHED_HEADERS);
        for slot in old {
            ahead.next().into_iter().for_each(|&later| slab.prefetch_header(later));
            new.insert_unique(hash(slot), *slot, hash);
        }
        self.bytes = self.bytes + new.allocation_size() - old.allocation_size();
        self.shards[shard] = new;
        Ok(())
    }

    /// Adds an id for which room has been reserved.
    pub fn insert(&mut self, id: u64, slot: u32, slab: &Slab) {
        let (hasher, hash) = (self.hasher, self.hasher.hash(id));
        self.shards[shard_of(hash)].insert_unique(hash, slot, |&slot| hasher.hash(slab.id(slot)));
    }

    /// Moves an id from one slot to another, or to none.
    pub fn relocate(&mut self, id: u64, from: u32, to: Option<u32>) {
        let hash = self.hasher.hash(id);
        if let Ok(mut entry) = self.shards[shard_of(hash)].find_entry(hash, |&slot| slot == from) {
            match to {
                Some(to) => *entry.get_mut() = to,
                None => drop(entry.remove()),
            }
        }
    }
}
