//! Numbers the distinct ids of a list in the order of their first coming, and counts each.

use super::hash::mix;
use crate::base::limits::ensure_memory;
use crate::base::{Result, ensure};

/// The most ids of one table in a lookup or a step. Their numbers fit in 32 bits.
const MAX_IDS: usize = 1 << 31;

pub struct Distinct {
    /// An open hash table that is at most a quarter full. It holds each id's number plus one, or 0.
    places: Vec<u32>,
    /// Both have room for one more than can come.
    ids: Vec<u64>,
    counts: Vec<u32>,
    len: u32,
}

impl Distinct {
    /// For a list of at most `len` ids.
    pub fn with_room(len: usize) -> Result<Self> {
        ensure!(len <= MAX_IDS, "{len} ids are over the limit of {MAX_IDS}");
        ensure_memory(44 * len)?;
        let places = vec![0; (4 * len).next_power_of_two()];
        Ok(Self { places, ids: vec![0; len + 1], counts: vec![0; len + 1], len: 0 })
    }

    /// Whether an id is new cannot be predicted. So each is first written where a new one goes, and only a collision branches.
    #[inline(always)]
    pub fn number(&mut self, id: u64) -> u32 {
        self.ids[self.len as usize] = id;
        let mut at = mix(id) as usize;
        loop {
            at &= self.places.len() - 1;
            let number = self.places[at].wrapping_sub(1).min(self.len);
            if self.ids[number as usize] == id {
                self.places[at] = number + 1;
                self.counts[number as usize] += 1;
                self.len = self.len.max(number + 1);
                return number;
            }
            at += 1;
        }
    }

    /// The ids by their numbers, and how often each came.
    pub fn finish(mut self) -> (Vec<u64>, Vec<u32>) {
        self.ids.truncate(self.len as usize);
        self.counts.truncate(self.len as usize);
        (self.ids, self.counts)
    }
}
