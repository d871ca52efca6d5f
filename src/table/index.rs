//! Finds an id's slot. Each shard has a hash table of its own, so that no rebuild takes long.
//!
//! A search in a large table is a chain of cache misses. So a bucket is one cache line, whose address is known before
//! anything is read, and many searches take each link of that chain together. `hashbrown` offers neither.

use super::hash::{IdHasher, shard_of};
use super::shards::SHARDS;
use super::slab::Slab;
use crate::base::Result;
use crate::base::limits::{ensure_memory, out_of_memory};
use crate::tensor::kernels::prefetch;

const ENTRIES: usize = 12;
/// A shard grows when its buckets have this many entries on average, in tenths.
const MOST_LOAD: usize = 96;
/// So many searches go together.
pub const BATCH: usize = 64;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Bucket {
    /// Eight bits of each entry's hash. An empty entry has 0.
    tags: [u8; ENTRIES],
    /// How many ids found it full and lie further on. So a removal leaves no mark.
    passed: u32,
    slots: [u32; ENTRIES],
}

fn tag_of(hash: u64) -> u8 {
    ((hash >> 56) as u8).max(1)
}

impl Bucket {
    /// The entries that have this tag, found in all bytes at once.
    #[inline(always)]
    fn entries_with(&self, tag: u8) -> impl Iterator<Item = usize> + use<> {
        const ONES: u128 = u128::MAX / 0xff;
        let mut tags = [0; 16];
        tags[..ENTRIES].copy_from_slice(&self.tags);
        let differences = u128::from_le_bytes(tags) ^ u128::from_le_bytes([tag; 16]);
        let nonzero = ((differences & (0x7f * ONES)) + 0x7f * ONES) | differences;
        let mut equal = !nonzero & ((0x80 * ONES) >> (8 * (16 - ENTRIES)));
        std::iter::from_fn(move || {
            let entry = (equal != 0).then(|| equal.trailing_zeros() as usize / 8);
            equal &= equal.wrapping_sub(1);
            entry
        })
    }
}

#[derive(Default)]
struct Shard {
    buckets: Box<[Bucket]>,
    len: usize,
}

impl Shard {
    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        ((u64::from(hash as u32) * self.buckets.len() as u64) >> 32) as usize
    }

    /// Every bucket once, in the order in which an id tries them.
    #[inline(always)]
    fn path(&self, hash: u64) -> impl Iterator<Item = usize> + use<> {
        let (home, count) = (self.home(hash), self.buckets.len());
        (home..home + count).map(move |at| if at < count { at } else { at - count })
    }

    /// The bucket and the entry of the first slot that has this hash's tag and is wanted.
    #[inline(always)]
    fn search(&self, hash: u64, is_wanted: impl Fn(u32) -> bool) -> Option<(usize, usize)> {
        for at in self.path(hash) {
            let bucket = &self.buckets[at];
            if let Some(entry) =
                bucket.entries_with(tag_of(hash)).find(|&entry| is_wanted(bucket.slots[entry]))
            {
                return Some((at, entry));
            }
            if bucket.passed == 0 {
                break;
            }
        }
        None
    }

    #[inline(always)]
    fn find(&self, hash: u64, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        self.search(hash, is_wanted).map(|(at, entry)| self.buckets[at].slots[entry])
    }

    #[inline(always)]
    fn insert(&mut self, hash: u64, slot: u32) {
        self.len += 1;
        for at in self.path(hash) {
            let bucket = &mut self.buckets[at];
            if let Some(entry) = bucket.entries_with(0).next() {
                (bucket.tags[entry], bucket.slots[entry]) = (tag_of(hash), slot);
                return;
            }
            bucket.passed += 1;
        }
    }

    fn slots(&self) -> impl Iterator<Item = u32> {
        let entries = self.buckets.iter().flat_map(|bucket| bucket.tags.iter().zip(&bucket.slots));
        entries.filter_map(|(&tag, &slot)| (tag != 0).then_some(slot))
    }
}

/// It holds only slots. Their ids are in the slab.
pub struct Index {
    pub hasher: IdHasher,
    shards: Box<[Shard; SHARDS]>,
    bytes: usize,
}

impl Index {
    pub fn new(hasher: IdHasher) -> Self {
        let shards = Box::new(std::array::from_fn(|_| Shard::default()));
        Self { hasher, bytes: size_of_val(&*shards), shards }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn find(&self, id: u64, slab: &Slab) -> Option<u32> {
        let hash = self.hasher.hash(id);
        self.shards[shard_of(hash)].find(hash, |slot| slab.id(slot) == id)
    }

    /// Starts to fetch an id's first two buckets. A search for a new id often needs both.
    #[inline]
    pub fn prefetch(&self, id: u64) {
        let hash = self.hasher.hash(id);
        let shard = &self.shards[shard_of(hash)];
        shard.path(hash).take(2).for_each(|at| prefetch(&shard.buckets[at].tags[..1]));
    }

    pub fn find_all(&self, ids: &[u64], slab: &Slab) -> Vec<Option<u32>> {
        let mut found = vec![None; ids.len()];
        let mut hashes = [0; BATCH];
        if ids.len() >= SHARDS / 4 {
            self.shards.chunks(16).for_each(prefetch);
        }
        for (ids, found) in ids.chunks(BATCH).zip(found.chunks_mut(BATCH)) {
            let hashes = &mut hashes[..ids.len()];
            for (hash, &id) in hashes.iter_mut().zip(ids) {
                *hash = self.hasher.hash(id);
                let shard = &self.shards[shard_of(*hash)];
                shard.buckets.get(shard.home(*hash)).into_iter().for_each(|home| prefetch(&home.tags[..1]));
            }
            // The first slot with the right tag is nearly always the id's.
            for (guess, &hash) in found.iter_mut().zip(&*hashes) {
                *guess = self.shards[shard_of(hash)]
                    .find(hash, |_| true)
                    .inspect(|&slot| slab.prefetch_header(slot));
            }
            for (guess, &id) in found.iter_mut().zip(ids) {
                if guess.is_some_and(|slot| slab.id(slot) != id) {
                    *guess = self.find(id, slab);
                }
            }
        }
        found
    }

    pub fn slots_of(&self, shard: usize) -> impl Iterator<Item = u32> {
        self.shards[shard].slots()
    }

    /// Makes sure that this id can be inserted.
    #[inline]
    pub fn reserve(&mut self, id: u64, slab: &Slab) -> Result<()> {
        let number = self.hasher.shard(id);
        let shard = &self.shards[number];
        if 10 * shard.len < MOST_LOAD * shard.buckets.len() { Ok(()) } else { self.grow(number, slab) }
    }

    /// The shards fill at the same pace. Each grows by another factor, from 1.3 to 1.7, so that they do not all at once.
    #[cold]
    fn grow(&mut self, number: usize, slab: &Slab) -> Result<()> {
        let old = &self.shards[number];
        // A server may have only a short run of shards, so neighbours get very different factors.
        let percent = 130.0 + 40.0 * (number * 633 % SHARDS) as f64 / SHARDS as f64;
        let count = (old.buckets.len() as f64 * percent / 100.0) as usize + 1;
        let bytes = count * size_of::<Bucket>();
        ensure_memory(bytes + 4 * old.len)?;
        let mut buckets = Vec::new();
        buckets.try_reserve_exact(count).map_err(|_| out_of_memory(bytes))?;
        buckets.resize(count, Bucket::default());
        let mut new = Shard { buckets: buckets.into(), len: 0 };
        for slots in Vec::from_iter(old.slots()).chunks(BATCH) {
            slots.iter().for_each(|&slot| slab.prefetch_header(slot));
            slots.iter().for_each(|&slot| new.insert(self.hasher.hash(slab.id(slot)), slot));
        }
        self.bytes += bytes - size_of_val(&*old.buckets);
        self.shards[number] = new;
        Ok(())
    }

    /// Adds an id for which room has been reserved.
    #[inline]
    pub fn insert(&mut self, id: u64, slot: u32) {
        let hash = self.hasher.hash(id);
        self.shards[shard_of(hash)].insert(hash, slot);
    }

    /// Moves an id from one slot to another, or to none.
    pub fn relocate(&mut self, id: u64, from: u32, to: Option<u32>) {
        let hash = self.hasher.hash(id);
        let shard = &mut self.shards[shard_of(hash)];
        let Some((found, entry)) = shard.search(hash, |slot| slot == from) else { return };
        if let Some(to) = to {
            shard.buckets[found].slots[entry] = to;
            return;
        }
        shard.buckets[found].tags[entry] = 0;
        shard.len -= 1;
        shard.path(hash).take_while(|&at| at != found).for_each(|at| shard.buckets[at].passed -= 1);
    }
}
