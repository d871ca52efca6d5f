//! Listing, reading, setting and removing a part's rows, outside training.

use super::index::BATCH;
use super::part::TablePart;
use super::usage::Usage;
use crate::base::limits::ensure_memory;
use crate::base::{Result, ensure};

impl TablePart {
    /// Sets rows to `values`, with fresh state.
    pub fn set_rows(&mut self, ids: &[u64], values: &[f32]) -> Result<()> {
        let (width, now) = (self.layout.width, self.counts.steps);
        ensure!(
            values.len() == ids.len() * width,
            "{} values are not {} rows of {width}",
            values.len(),
            ids.len()
        );
        self.check_ids(ids)?;
        self.begin_adding();
        for (at, (&id, values)) in ids.iter().zip(values.chunks_exact(width)).enumerate() {
            if at % BATCH == 0 {
                self.rows.prefetch_ids(ids[at..].iter().copied());
            }
            let found = self.rows.find(id).inspect(|_| self.victims.reconsider());
            found
                .into_iter()
                .for_each(|slot| self.rows.touch(slot, self.rows.slab().usage(slot).used(now, 1)));
            let slot = found.map_or_else(|| self.make_room(id, Usage::default().used(now, 1)), Ok)?;
            self.candidates.take(id);
            let record = self.rows.record_mut(slot);
            record.fill(0);
            self.layout.write_values(record, values);
        }
        Ok(())
    }

    /// The rows of those ids that have one, and the ids that do not.
    pub fn read_rows(&self, ids: &[u64]) -> Result<(Vec<f32>, Vec<u64>)> {
        ensure_memory(ids.len().saturating_mul(64 + 16 * self.layout.width))?;
        let (slab, mut rows, mut absent) = (self.rows.slab(), Vec::new(), Vec::new());
        for (&id, slot) in ids.iter().zip(self.rows.find_all(ids)) {
            let Some(slot) = slot.filter(|&slot| !self.has_expired(slab.usage(slot))) else {
                absent.push(id);
                continue;
            };
            let start = rows.len();
            rows.resize(start + self.layout.width, 0.0);
            self.layout.read_values(slab.record(slot), &mut rows[start..]);
        }
        Ok((rows, absent))
    }

    pub fn remove_rows(&mut self, ids: &[u64]) {
        for &id in ids {
            self.candidates.take(id);
            self.rows.remove_id(id);
        }
    }

    /// The ids that have rows, from the shard `first` on, until there are `enough`. Also gives the next shard, if any.
    pub fn list_ids(&self, first: usize, enough: usize) -> Result<(Vec<u64>, Option<usize>)> {
        ensure_memory(64 * enough)?;
        let mut ids = Vec::new();
        for shard in self.shards.iter().filter(|&shard| shard >= first) {
            if ids.len() >= enough {
                return Ok((ids, Some(shard)));
            }
            ids.extend(
                self.rows.ids_of(shard).filter(|&(_, usage)| !self.has_expired(usage)).map(|(id, _)| id),
            );
        }
        Ok((ids, None))
    }
}
