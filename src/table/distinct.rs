//! Numbers the distinct ids of a list in the order of their first coming, and counts each.

use super::hash::mix;
use crate::base::limits::ensure_memory;
use crate::base::{Result, ensure};

/// The most ids of one table in a lookup or a step. Their numbers fit in 32 bits.
const MAX_IDS: usize = 1 << 31;

pub struct Distinct {
    /// An open hash table that is at most a third full. It holds each id's number plus one, or 0.
    places: Vec<u32>,
    ids: Vec<u64>,
    counts: Vec<u32>,
}

impl Distinct {
    /// For a list of at most `len` ids.
    pub fn with_room(len: usize) -> Result<Self> {
        ensure!(len <= MAX_IDS, "{len} ids are over the limit of {MAX_IDS}");
        ensure_memory(36 * len)?;
        let places = vec![0; (3 * len).next_power_of_two()];
        Ok(Self { places, ids: Vec::with_capacity(len), counts: Vec::with_capacity(len) })
    }

    #[inline(always)]
    pub fn number(&mut self, id: u64) -> u32 {
        let mut at = mix(id) as usize;
        loop {
            at &= self.places.len() - 1;
            let Some(number) = self.places[at].checked_sub(1) else { break };
            if self.ids[number as usize] == id {
                self.counts[number as usize] += 1;
                return number;
            }
            at += 1;
        }
        self.ids.push(id);
        self.counts.push(1);
        self.places[at] = self.ids.len() as u32;
        self.places[at] - 1
    }

    /// The ids by their numbers, and how often each came.
    pub fn finish(self) -> (Vec<u64>, Vec<u32>) {
        (self.ids, self.counts)
    }
}
