//! Counts the sightings of ids that have no row yet, in bounded memory.

use hashbrown::HashTable;

use super::hash::mix;

/// An id and its sightings.
type Candidate = (u64, u32);

/// Two generations of counts. When the newer is full the older is forgotten, so a count is never too high.
pub struct Candidates {
    newer: HashTable<Candidate>,
    older: HashTable<Candidate>,
    generation: usize,
}

fn take(generation: &mut HashTable<Candidate>, id: u64) -> Option<u32> {
    generation.find_entry(mix(id), |&(other, _)| other == id).ok().map(|entry| entry.remove().0.1)
}

impl Candidates {
    /// It holds at most `most` ids, but at least two.
    pub fn new(most: u64) -> Self {
        Self { newer: HashTable::new(), older: HashTable::new(), generation: (most as usize / 2).max(1) }
    }

    /// Forgets an id, and returns how often it had been seen.
    pub fn take(&mut self, id: u64) -> u32 {
        take(&mut self.newer, id).or_else(|| take(&mut self.older, id)).unwrap_or(0)
    }

    /// Remembers an id that it does not hold.
    pub fn put(&mut self, id: u64, sightings: u32) {
        let hash = |&(id, _): &Candidate| mix(id);
        if self.newer.len() >= self.generation || self.newer.try_reserve(1, hash).is_err() {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        if self.newer.try_reserve(1, hash).is_ok() {
            self.newer.insert_unique(mix(id), (id, sightings), hash);
        }
    }

    pub fn len(&self) -> usize {
        self.newer.len() + self.older.len()
    }

    pub fn bytes(&self) -> usize {
        self.newer.allocation_size() + self.older.allocation_size()
    }

    /// The older come first.
    pub fn iter(&self) -> impl Iterator<Item = Candidate> {
        self.older.iter().chain(&self.newer).copied()
    }
}
