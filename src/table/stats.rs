//! What a table tells of itself.

use serde::{Deserialize, Serialize};

/// How many ids are watched for being the most used.
const WATCHED_IDS: usize = 8;

/// The numbers of one server's part of a table, or of several parts together. Counts are since the job began.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct TableStats {
    pub name: String,
    pub rows: u64,
    /// The memory of the rows, their state, their index and the candidates.
    pub bytes: u64,
    /// With those before a loaded checkpoint.
    pub steps: u64,
    pub created: u64,
    pub evicted: u64,
    pub expired: u64,
    /// The ids that are being counted towards admission.
    pub candidates: u64,
    /// How many rows lookups have read. An id counts once for each lookup.
    pub fetched: u64,
    /// How many ids the lookups for training have held, with repeats.
    pub uses: u64,
    /// The id with the most of those uses, and at least how many it has had.
    pub hot_id: Option<u64>,
    pub hot_uses: u64,
}

impl TableStats {
    /// Adds another server's part.
    pub fn merged(self, other: &Self) -> Self {
        let hotter = if other.hot_uses > self.hot_uses { other } else { &self };
        Self {
            rows: self.rows + other.rows,
            bytes: self.bytes + other.bytes,
            steps: self.steps.max(other.steps),
            created: self.created + other.created,
            evicted: self.evicted + other.evicted,
            expired: self.expired + other.expired,
            candidates: self.candidates + other.candidates,
            fetched: self.fetched + other.fetched,
            uses: self.uses + other.uses,
            hot_id: hotter.hot_id,
            hot_uses: hotter.hot_uses,
            name: self.name,
        }
    }
}

/// Finds the most used id among those that have led a lookup, by Misra and Gries's method.
#[derive(Default)]
pub struct HotIds([(u64, u64); WATCHED_IDS]);

impl HotIds {
    pub fn count(&mut self, id: u64, uses: u64) {
        if let Some((_, known)) = self.0.iter_mut().find(|(watched, _)| *watched == id) {
            *known += uses;
            return;
        }
        let least = self.0.iter().map(|&(_, known)| known).fold(uses, u64::min);
        self.0.iter_mut().for_each(|(_, known)| *known -= least);
        if let Some(free) = self.0.iter_mut().find(|(_, known)| *known == 0) {
            *free = (id, uses - least);
        }
    }

    pub fn hottest(&self) -> Option<(u64, u64)> {
        self.0.iter().copied().filter(|&(_, uses)| uses > 0).max_by_key(|&(_, uses)| uses)
    }
}
