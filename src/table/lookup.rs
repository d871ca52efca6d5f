//! What a lookup reads from a table's part, and how one for training counts as use.

use super::index::BATCH;
use super::part::TablePart;
use super::record::RecordLayout;
use super::row_math::{ROWS_AHEAD, with_width};
use crate::base::Result;
use crate::base::limits::ensure_memory;
use crate::tensor::kernels::prefetch;

impl TablePart {
    /// Writes each id's row to `rows`, and never reads those. A lookup for training has the `uses` of each id.
    pub fn look_up(&mut self, ids: &[u64], uses: Option<&[u32]>, rows: &mut [f32]) -> Result<()> {
        ensure_memory(16 * ids.len())?;
        let mut slots = self.rows.find_all(ids);
        let dropped = self.counts.evicted + self.counts.expired;
        match uses {
            Some(uses) => self.use_rows(ids, uses, &mut slots)?,
            None => slots.iter_mut().for_each(|slot| {
                *slot = slot.filter(|&slot| !self.has_expired(self.rows.slab().usage(slot)))
            }),
        }
        if self.counts.evicted + self.counts.expired > dropped {
            slots.iter_mut().zip(ids).for_each(|(slot, &id)| *slot = self.rows.find_again(id, *slot));
        }
        self.counts.fetched += ids.len() as u64;
        let slab = self.rows.slab();
        let mut absent = vec![0; self.layout.value_words()];
        with_width(
            self.layout.width,
            #[inline(always)]
            |width| {
                let layout = RecordLayout { width, ..self.layout };
                for at in 0..ids.len() {
                    if let Some(&Some(later)) = slots.get(at + ROWS_AHEAD) {
                        prefetch(&slab.record(later)[..absent.len()]);
                        // The processor does not run ahead from one small page into the next.
                        prefetch(&rows[(at + ROWS_AHEAD) * width..][..width]);
                    }
                    if slots[at].is_none() && !self.settings.is_absent_zero {
                        self.settings.init.fill(self.settings.seed, ids[at], &mut self.row);
                        self.layout.write_values(&mut absent, &self.row);
                    }
                    layout.read_values(
                        slots[at].map_or(&absent, |slot| slab.record(slot)),
                        &mut rows[at * width..][..width],
                    );
                }
            },
        );
        if uses.is_some() {
            self.rows.remember(ids, slots);
        }
        Ok(())
    }

    /// Counts the uses of the rows that exist, which makes them poor victims, and only then makes new ones.
    fn use_rows(&mut self, ids: &[u64], uses: &[u32], slots: &mut [Option<u32>]) -> Result<()> {
        let now = self.counts.steps;
        let mut missing = Vec::new();
        for (at, (&slot, &count)) in slots.iter().zip(uses).enumerate() {
            match slot.map(|slot| (slot, self.rows.slab().usage(slot))) {
                Some((slot, usage)) if !self.has_expired(usage) => {
                    self.rows.touch(slot, usage.used(now, count))
                }
                _ => missing.push(at),
            }
        }
        self.counts.uses += uses.iter().copied().map(u64::from).sum::<u64>();
        if let Some((&id, &count)) = ids.iter().zip(uses).max_by_key(|&(_, &count)| count) {
            self.hot_ids.count(id, count.into());
        }
        self.begin_adding();
        for batch in missing.chunks(BATCH) {
            self.rows.prefetch_ids(batch.iter().map(|&at| ids[at]));
            batch.iter().try_for_each(|&at| self.admit(ids[at], uses[at]).map(|slot| slots[at] = slot))?;
        }
        Ok(())
    }
}
