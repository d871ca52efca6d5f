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
    /// The ids whose counts have changed since the last save, with repeats, unless those are too many.
    changed: Option<Vec<u64>>,
    /// The same for the shard's other copies, since they were last told.
    pub journal: Option<Vec<u64>>,
}

fn take(generation: &mut HashTable<Candidate>, id: u64) -> Option<u32> {
    generation.find_entry(mix(id), |&(other, _)| other == id).ok().map(|entry| entry.remove().0.1)
}

impl Candidates {
    /// It holds at most `most` ids, but at least two.
    pub fn new(most: u64) -> Self {
        Self {
            newer: HashTable::new(),
            older: HashTable::new(),
            generation: (most as usize / 2).max(1),
            changed: None,
            journal: None,
        }
    }

    /// Forgets an id, and returns how often it had been seen.
    pub fn take(&mut self, id: u64) -> u32 {
        let sightings = take(&mut self.newer, id).or_else(|| take(&mut self.older, id));
        sightings.inspect(|_| self.note_change(id)).unwrap_or(0)
    }

    fn note_change(&mut self, id: u64) {
        self.journal.iter_mut().filter(|ids| ids.last() != Some(&id)).for_each(|ids| ids.push(id));
        self.changed.take_if(|ids| ids.len() >= self.generation || ids.try_reserve(1).is_err());
        self.changed.iter_mut().filter(|ids| ids.last() != Some(&id)).for_each(|ids| ids.push(id));
    }

    /// Notes that a save holds the counts as they are now.
    pub fn mark_saved(&mut self) {
        self.changed = Some(Vec::new());
    }

    /// The counts that have changed since then, with 0 for an id that it no longer holds. None if it has lost track.
    pub fn changes(&self) -> Option<impl ExactSizeIterator<Item = Candidate>> {
        Some(self.changed.as_ref()?.iter().map(|&id| self.get(id)))
    }

    /// An id with its sightings, which are 0 if it is not held.
    pub fn get(&self, id: u64) -> Candidate {
        let mut generations = [&self.newer, &self.older].into_iter();
        generations.find_map(|held| held.find(mix(id), |&(other, _)| other == id)).copied().unwrap_or((id, 0))
    }

    pub fn retain(&mut self, is_kept: impl Fn(u64) -> bool) {
        [&mut self.newer, &mut self.older]
            .into_iter()
            .for_each(|held| held.retain(|&mut (id, _)| is_kept(id)));
    }

    /// Remembers an id that it does not hold.
    pub fn put(&mut self, id: u64, sightings: u32) {
        self.note_change(id);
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
        self.newer.allocation_size()
            + self.older.allocation_size()
            + self.changed.as_ref().map_or(0, |ids| 8 * ids.capacity())
    }

    /// The older come first.
    pub fn iter(&self) -> impl Iterator<Item = Candidate> {
        self.older.iter().chain(&self.newer).copied()
    }
}
