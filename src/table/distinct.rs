//! Numbers the distinct ids of a list in the order of their first coming, and counts each.

use hashbrown::HashTable;

use super::hash::mix;
use crate::base::limits::ensure_memory;
use crate::base::{Result, ensure};

/// The most ids of one table in a lookup or a step. Their numbers fit in 32 bits.
const MAX_IDS: usize = 1 << 31;

pub struct Distinct {
    numbers: HashTable<u32>,
    ids: Vec<u64>,
    counts: Vec<u32>,
}

impl Distinct {
    /// For a list of at most `len` ids.
    pub fn with_room(len: usize) -> Result<Self> {
        ensure!(len <= MAX_IDS, "{len} ids are over the limit of {MAX_IDS}");
        ensure_memory(24 * len)?;
        let numbers = HashTable::with_capacity(len);
        Ok(Self { numbers, ids: Vec::with_capacity(len), counts: Vec::with_capacity(len) })
    }

    #[inline]
    pub fn number(&mut self, id: u64) -> u32 {
        let Self { numbers, ids, counts } = self;
        let hash = mix(id);
        if let Some(&number) = numbers.find(hash, |&number| ids[number as usize] == id) {
            counts[number as usize] += 1;
            return number;
        }
        let number = ids.len() as u32;
        numbers.insert_unique(hash, number, |&number| mix(ids[number as usize]));
        ids.push(id);
        counts.push(1);
        number
    }

    /// The ids by their numbers, and how often each came.
    pub fn finish(self) -> (Vec<u64>, Vec<u32>) {
        (self.ids, self.counts)
    }
}
