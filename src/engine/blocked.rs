//! Operations that cannot start yet: a worker's that are first in line for their keys, or a GPU's copies.
//!
//! Most wait for their turn at an array. They are kept by that array, so that a thousand operations on
//! views of one array cost a thousand looks and not a million.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::{Claim, StorageId};

/// Operations are known here by their slots.
#[derive(Default)]
pub struct Blocked {
    /// In the order of their issue, which is the order of their turns.
    by_storage: FxHashMap<StorageId, BinaryHeap<Reverse<(u64, usize)>>>,
    /// The storages at which a turn has ended.
    released: Vec<StorageId>,
    /// Those that wait for something that nobody announces: a link to let go of an array, or rank 0.
    pub polled: Vec<usize>,
}

impl Blocked {
    pub fn wait_for(&mut self, storage: StorageId, issued: u64, slot: usize) {
        self.by_storage.entry(storage).or_default().push(Reverse((issued, slot)));
    }

    /// Notes that a turn at this storage has ended.
    pub fn release(&mut self, storage: StorageId) {
        self.released.extend(self.by_storage.contains_key(&storage).then_some(storage));
    }

    /// Notes that these claims are about to be dropped.
    #[inline]
    pub fn release_all<'a>(&mut self, claims: impl IntoIterator<Item = &'a Claim>) {
        if !self.by_storage.is_empty() {
            claims.into_iter().for_each(|claim| self.release(claim.array().storage_id()));
        }
    }

    pub fn has_releases(&self) -> bool {
        !self.released.is_empty()
    }

    /// Removes an operation whose turn has come. `awaited` says which storage one still waits for.
    pub fn pop(&mut self, awaited: impl Fn(usize) -> Option<StorageId>) -> Option<usize> {
        loop {
            let storage = *self.released.last()?;
            match self.by_storage.get_mut(&storage).map(|queue| (queue.peek().copied(), queue)) {
                Some((Some(Reverse((_, slot))), queue)) if awaited(slot) != Some(storage) => {
                    queue.pop();
                    return Some(slot);
                }
                Some((None, _)) => drop(self.by_storage.remove(&storage)),
                _ => {}
            }
            self.released.pop();
        }
    }
}
