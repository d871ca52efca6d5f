//! Keeps another copy of a table's part the same as this one, by sending it the rows that change.
//!
//! Rows are sent and not the requests that changed them, so a copy needs no optimizer step, and makes no choices of its own.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut, try_cast_slice};

use super::index::BATCH;
use super::part::TablePart;
use super::rows::Journal;
use super::slab::{Header, header_of, id_of};
use super::stats::TableStats;
use super::usage::Usage;
use crate::base::{Buffer, Pool, Result, ensure, error};
use crate::tensor::kernels::{PREFETCHED_ROWS, prefetch};

/// A lookup's uses wait for the step that changes the same rows, unless this many have gathered.
const MOST_UNSENT_USES: usize = 4 << 20;

/// The ids that have lost their rows; the headers and the records of rows; and candidates, each as a header.
pub type RowChanges<Array> = [Array; 4];

fn numbers<T: Pod>(bytes: &[u8]) -> Result<&[T]> {
    if bytes.is_empty() {
        Ok(&[])
    } else {
        try_cast_slice(bytes).map_err(|_| error!("its rows are cut short"))
    }
}

impl TablePart {
    /// Starts or stops noting what changes.
    pub fn keep_journal(&mut self, is_kept: bool) {
        if self.rows.journal.is_some() != is_kept {
            self.rows.forget_lookups();
            self.rows.journal = is_kept.then(Journal::default);
            self.candidates.journal = is_kept.then(Vec::new);
        }
    }

    /// Whether a lookup has done more than count uses of rows, which a copy can do without for a while.
    pub fn has_urgent_changes(&self) -> bool {
        let is_urgent = |journal: &Journal| {
            !(journal.removed.is_empty() && journal.filled.is_empty())
                || journal.touched.len() > MOST_UNSENT_USES
        };
        self.rows.journal.as_ref().is_some_and(is_urgent)
            || self.candidates.journal.as_ref().is_some_and(|ids| !ids.is_empty())
    }

    /// Empties the journal. After a lookup, the rows that have only been used stay in it.
    pub fn take_changes(&mut self, is_after_lookup: bool, pool: &Pool) -> Result<RowChanges<Buffer>> {
        let Journal { removed, filled: mut slots, mut touched } =
            self.rows.journal.take().unwrap_or_default();
        if !is_after_lookup || touched.len() > MOST_UNSENT_USES {
            // A step does not touch the rows of a lookup that is remembered.
            self.rows.forget_lookups();
            slots.append(&mut touched);
        }
        self.rows.journal = Some(Journal { touched, ..Journal::default() });
        slots.retain(|&slot| slot < self.rows.len());
        slots.sort_unstable();
        slots.dedup();
        let counted = self.candidates.journal.replace(Vec::new()).unwrap_or_default();
        self.gather(&removed, &slots, counted.into_iter().map(|id| self.candidates.get(id)), pool)
    }

    pub fn row_count(&self) -> u32 {
        self.rows.len()
    }

    /// About how many rows have so many bytes.
    pub fn rows_in(&self, bytes: usize) -> u32 {
        (bytes / self.rows.slab().slot_bytes()).max(1) as u32
    }

    /// The rows in these slots, for a new copy, with the candidates if the first slot is among them.
    ///
    /// A row only ever moves down, so a copy that is made from the last slot to the first misses none.
    pub fn copy_rows(&self, slots: Range<u32>, pool: &Pool) -> Result<RowChanges<Buffer>> {
        let candidates = self.candidates.iter().filter(|_| slots.start == 0);
        self.gather(&[], &Vec::from_iter(slots.start..slots.end.min(self.rows.len())), candidates, pool)
    }

    fn gather(
        &self,
        removed: &[u64],
        slots: &[u32],
        candidates: impl Iterator<Item = (u64, u32)>,
        pool: &Pool,
    ) -> Result<RowChanges<Buffer>> {
        let (slab, words) = (self.rows.slab(), self.layout.words());
        let headers: Vec<Header> = slots.iter().map(|&slot| *slab.header(slot)).collect();
        let mut records = pool.take(4 * words * slots.len())?;
        for (at, record) in records.chunks_exact_mut(4 * words).enumerate() {
            slots.get(at + PREFETCHED_ROWS).into_iter().for_each(|&later| prefetch(slab.record(later)));
            cast_slice_mut(record).copy_from_slice(slab.record(slots[at]));
        }
        let candidates: Vec<Header> = candidates.map(|(id, sightings)| header_of(id, sightings)).collect();
        Ok([
            pool.copy_of(cast_slice(removed))?,
            pool.copy_of(cast_slice(&headers))?,
            records,
            pool.copy_of(cast_slice(&candidates))?,
        ])
    }

    /// Its counts, and how many updates its optimizer has made.
    pub fn progress(&self) -> (TableStats, u64) {
        (self.counts.clone(), self.optimizer.as_ref().map_or(0, |optimizer| optimizer.updates))
    }

    /// Makes the changes that another copy has made, which have brought it to this `progress`.
    pub fn mirror(&mut self, changes: RowChanges<&[u8]>, (counts, updates): (TableStats, u64)) -> Result<()> {
        let [removed, headers, records, candidates] = changes;
        let (headers, records, words) =
            (numbers::<Header>(headers)?, numbers::<u32>(records)?, self.layout.words());
        ensure!(records.len() == headers.len() * words, "its rows have another form");
        self.keep_journal(false);
        self.rows.forget_lookups();
        for &id in numbers::<u64>(removed)? {
            self.rows.remove_id(id);
        }
        let found = self.rows.find_all(&Vec::from_iter(headers.iter().map(id_of)));
        for (at, (header, record)) in headers.iter().zip(records.chunks_exact(words)).enumerate() {
            if let Some(&Some(later)) = found.get(at + PREFETCHED_ROWS) {
                prefetch(self.rows.slab().record(later));
            } else if at % BATCH == 0 {
                self.rows.prefetch_ids(headers[at..].iter().map(id_of));
            }
            let (id, usage) = (id_of(header), Usage(header[2]));
            let slot = found[at]
                .or_else(|| self.rows.find(id))
                .map_or_else(|| self.rows.insert(id, usage, None), Ok)?;
            self.rows.touch(slot, usage);
            self.rows.record_mut(slot).copy_from_slice(record);
        }
        for header in numbers::<Header>(candidates)? {
            self.candidates.take(id_of(header));
            if header[2] > 0 {
                self.candidates.put(id_of(header), header[2]);
            }
        }
        self.counts = counts;
        self.optimizer.iter_mut().for_each(|optimizer| optimizer.updates = updates);
        Ok(())
    }
}
