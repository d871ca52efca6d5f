//! Applies the workers' gradients to a table's rows.
//!
//! A block of rows at a time is gathered into arrays, in the form that the optimizers' kernels take for any key.

use bytemuck::{cast_slice, cast_slice_mut};

use super::distinct::Distinct;
use super::hash::Random;
use super::part::TablePart;
use super::usage::Usage;
use crate::base::Result;
use crate::base::limits::ensure_memory;
use crate::optimizer::RowBlock;
use crate::tensor::kernels::{PREFETCHED_ROWS, prefetch};

/// A block's weights, gradient and state stay in the first cache.
const BLOCK_FLOATS: usize = 2 << 10;

/// One worker's gradient.
pub struct Contribution<'a> {
    pub ids: &'a [u64],
    /// A row for each id.
    pub values: &'a [f32],
}

/// The rows of some contributions, by id. Those of one id keep the order of the contributions.
struct Merged<'a> {
    ids: Vec<u64>,
    /// Where each id's rows end.
    ends: Vec<u32>,
    rows: Vec<&'a [f32]>,
}

impl<'a> Merged<'a> {
    fn new(contributions: &[Contribution<'a>], width: usize) -> Result<Self> {
        let total = contributions.iter().map(|each| each.ids.len()).sum();
        let mut distinct = Distinct::with_room(total)?;
        ensure_memory(40 * total)?;
        let all_ids = contributions.iter().flat_map(|each| each.ids);
        let numbers: Vec<u32> = all_ids.map(|&id| distinct.number(id)).collect();
        let (ids, mut ends) = distinct.finish();
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut rows = vec![&[][..]; total];
        for (number, row) in
            numbers.into_iter().zip(contributions.iter().flat_map(|each| each.values.chunks_exact(width)))
        {
            let end = &mut ends[number as usize];
            rows[*end as usize] = row;
            *end += 1;
        }
        Ok(Self { ids, ends, rows })
    }

    #[inline]
    fn rows_of(&self, at: usize) -> &[&'a [f32]] {
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.rows[start as usize..self.ends[at] as usize]
    }
}

impl TablePart {
    /// Makes one update with the sum of the contributions, whose ids have been checked.
    pub fn update(&mut self, contributions: &[Contribution]) -> Result<()> {
        let optimizer = self.optimizer()?;
        let (layout, width) = (self.layout, self.layout.width);
        let merged = Merged::new(contributions, width)?;
        let mut block = RowBlock::new(optimizer, (BLOCK_FLOATS / width).max(1))?;
        let targets = self.targets(&merged.ids);
        let Self { optimizer: Some(optimizer), rows, settings, .. } = self else { return Ok(()) };
        optimizer.updates += 1;
        let (state_at, state_width) = (layout.value_words(), layout.state.width);
        for (number, run) in targets.chunks(block.capacity()).enumerate() {
            for (row, &(at, slot)) in run.iter().enumerate() {
                if let Some(&(at, slot)) = targets.get(number * block.capacity() + row + PREFETCHED_ROWS) {
                    prefetch(rows.slab().record(slot));
                    merged.rows_of(at as usize).iter().for_each(|row| prefetch(row));
                }
                let record = rows.slab().record(slot);
                layout.read_values(record, block.weights(row));
                for (array, state) in record[state_at..].chunks_exact(state_width.max(1)).enumerate() {
                    block.state(array, row).copy_from_slice(cast_slice(state));
                }
                sum(block.gradient(row), merged.rows_of(at as usize));
            }
            optimizer.apply(&settings.name, &mut block, run.len())?;
            for (row, &(at, slot)) in run.iter().enumerate() {
                let record = rows.record_mut(slot);
                let seed = settings.seed.wrapping_add(optimizer.updates);
                layout.write_updated_values(record, block.weights(row), || {
                    Random::new(seed, merged.ids[at as usize])
                });
                for (array, state) in record[state_at..].chunks_exact_mut(state_width.max(1)).enumerate() {
                    cast_slice_mut(state).copy_from_slice(block.state(array, row));
                }
            }
        }
        Ok(())
    }

    /// The position and the slot of each id that is to be updated.
    ///
    /// An id has no row if it was read for evaluation, or has been dropped since. It gets one only where that takes
    /// neither admission nor another row's place.
    fn targets(&mut self, ids: &[u64]) -> Vec<(u32, u32)> {
        let now = self.counts.steps;
        let is_open = self.settings.admit_after == 1;
        let found = self.rows.find_all(ids);
        let target = |((at, &id), found): ((u32, &u64), Option<u32>)| {
            let first_use = Usage::default().used(now, 1);
            let slot = match found.map(|slot| (slot, self.rows.slab().usage(slot))) {
                Some((slot, usage)) if !self.has_expired(usage) => {
                    self.rows.touch(slot, usage.used(now, 0));
                    return Some((at, slot));
                }
                _ if !is_open => return None,
                Some((slot, _)) => {
                    self.rows.touch(slot, first_use);
                    self.counts.expired += 1;
                    self.counts.created += 1;
                    slot
                }
                None => self.grow(id, first_use)?,
            };
            self.start_row(id, slot);
            Some((at, slot))
        };
        (0..).zip(ids).zip(found).filter_map(target).collect()
    }
}

#[inline]
fn sum(total: &mut [f32], rows: &[&[f32]]) {
    total.copy_from_slice(rows[0]);
    for row in &rows[1..] {
        total.iter_mut().zip(*row).for_each(|(total, value)| *total += value);
    }
}
