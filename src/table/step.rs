//! Applies the workers' gradients to a table's rows.
//!
//! A block of rows at a time is gathered into arrays, in the form that the optimizers' kernels take for any key.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::distinct::Distinct;
use super::hash::Random;
use super::part::TablePart;
use super::record::RecordLayout;
use super::row_math::{ROWS_AHEAD, add_scaled, copy, with_width};
use super::rows::Rows;
use super::slab::Slab;
use super::usage::Usage;
use crate::base::Result;
use crate::base::limits::ensure_memory;
use crate::optimizer::RowBlock;
use crate::tensor::kernels::prefetch;

/// A block's weights, gradient and state stay in the first cache.
const BLOCK_FLOATS: usize = 2 << 10;

/// One worker's gradient.
pub struct Contribution<'a> {
    pub ids: &'a [u64],
    /// A row for each id, in runs.
    pub rows: Vec<Cow<'a, [f32]>>,
}

/// The rows of some contributions, by slot. Those of one slot keep the order of the contributions.
struct Merged<'a> {
    /// Each slot, and where its rows end.
    slots: Vec<u64>,
    ends: Vec<u32>,
    rows: Vec<&'a [f32]>,
}

impl<'a> Merged<'a> {
    /// `slots` has a list for each contribution. An id without a slot is left out.
    fn new(contributions: &'a [Contribution], slots: &[Vec<Option<u32>>], width: usize) -> Result<Self> {
        let total = slots.iter().map(Vec::len).sum();
        let mut distinct = Distinct::with_room(total)?;
        let mut numbers = Vec::with_capacity(total);
        for slot in slots.iter().flatten().flatten() {
            numbers.push(distinct.number((*slot).into()));
        }
        let (distinct_slots, mut ends) = distinct.finish();
        // Each count becomes a start, which then moves up to its end.
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut rows = vec![&[][..]; numbers.len()];
        let mut numbers = numbers.into_iter();
        for (contribution, slots) in contributions.iter().zip(slots) {
            let mut slots = slots.iter();
            for run in &contribution.rows {
                let wanted = run.chunks_exact(width).zip(&mut slots).filter(|(_, slot)| slot.is_some());
                for ((row, _), number) in wanted.zip(&mut numbers) {
                    let end = &mut ends[number as usize];
                    rows[*end as usize] = row;
                    *end += 1;
                }
            }
        }
        Ok(Self { slots: distinct_slots, ends, rows })
    }

    #[inline(always)]
    fn sum(&self, at: usize, total: &mut [f32]) {
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]) as usize;
        let width = total.len();
        total.copy_from_slice(&self.rows[start][..width]);
        for row in &self.rows[start + 1..self.ends[at] as usize] {
            add_scaled(total, &row[..width], 1.0);
        }
    }

    /// Copies the rows at these places into a block, with their state and the sums of their gradients.
    fn gather(&self, places: Range<usize>, slab: &Slab, layout: RecordLayout, block: &mut RowBlock) {
        with_width(
            layout.width,
            #[inline(always)]
            |width| {
                let layout = RecordLayout { width, ..layout };
                for (row, at) in places.clone().enumerate() {
                    if let Some(&later) = self.slots.get(at + ROWS_AHEAD) {
                        prefetch(slab.record(later as u32));
                        prefetch(&self.rows[self.ends[at + ROWS_AHEAD] as usize - 1][..width]);
                    }
                    let record = slab.record(self.slots[at] as u32);
                    layout.read_values(record, &mut block.weights(row)[..width]);
                    for array in 0..layout.state.arrays {
                        copy(block.state(array, row), cast_slice(&record[layout.state_words(array)]));
                    }
                    self.sum(at, &mut block.gradient(row)[..width]);
                }
            },
        );
    }
}

/// Copies a block's rows and their state back to these slots. `seed` is for the rounding.
fn scatter(block: &mut RowBlock, slots: &[u64], rows: &mut Rows, layout: RecordLayout, seed: u64) {
    with_width(
        layout.width,
        #[inline(always)]
        |width| {
            let layout = RecordLayout { width, ..layout };
            for (row, &slot) in slots.iter().enumerate() {
                let random = layout.dtype.is_half().then(|| Random::new(seed, rows.slab().id(slot as u32)));
                let (record, values) = (rows.record_mut(slot as u32), &block.weights(row)[..width]);
                match random {
                    Some(random) => layout.write_values_at_random(record, values, random),
                    None => layout.write_values(record, values),
                }
                for array in 0..layout.state.arrays {
                    copy(cast_slice_mut(&mut record[layout.state_words(array)]), block.state(array, row));
                }
            }
        },
    );
}

impl TablePart {
    /// Makes one update with the sum of the contributions, whose ids have been checked.
    /// The sum is multiplied by `factor`.
    pub fn update(&mut self, contributions: &[Contribution], factor: f32) -> Result<()> {
        let layout = self.layout;
        let mut block = RowBlock::new(self.optimizer()?, (BLOCK_FLOATS / layout.width).max(1))?;
        ensure_memory(contributions.iter().map(|each| 40 * each.ids.len()).sum())?;
        let find = |each: &Contribution| {
            self.rows.recall(each.ids).unwrap_or_else(|| self.slots_to_update(each.ids))
        };
        let slots: Vec<_> = contributions.iter().map(find).collect();
        let merged = Merged::new(contributions, &slots, layout.width)?;
        let Self { optimizer: Some(optimizer), rows, settings, .. } = self else { return Ok(()) };
        optimizer.updates += 1;
        for start in (0..merged.slots.len()).step_by(block.capacity()) {
            let places = start..merged.slots.len().min(start + block.capacity());
            merged.gather(places.clone(), rows.slab(), layout, &mut block);
            for row in (0..places.len()).filter(|_| factor != 1.0) {
                block.gradient(row).iter_mut().for_each(|element| *element *= factor);
            }
            optimizer.apply(&settings.name, &mut block, places.len())?;
            scatter(
                &mut block,
                &merged.slots[places],
                rows,
                layout,
                settings.seed.wrapping_add(optimizer.updates),
            );
        }
        Ok(())
    }

    /// Touches each id's row, and gives its slot.
    ///
    /// An id has no row if it was read for evaluation, or has been dropped since. It gets one only where that takes
    /// neither admission nor another row's place.
    fn slots_to_update(&mut self, ids: &[u64]) -> Vec<Option<u32>> {
        let now = self.counts.steps;
        let first_use = Usage::default().used(now, 1);
        self.begin_adding();
        let mut slots = self.rows.find_all(ids);
        for (slot, &id) in slots.iter_mut().zip(ids) {
            // A peer might list an id twice.
            *slot = slot.or_else(|| self.rows.find(id));
            match slot.map(|slot| (slot, self.rows.slab().usage(slot))) {
                Some((slot, usage)) if !self.has_expired(usage) => {
                    self.rows.touch(slot, usage.used(now, 0));
                    continue;
                }
                _ if self.settings.admit_after > 1 => *slot = None,
                Some((slot, _)) => {
                    self.rows.touch(slot, first_use);
                    self.counts.expired += 1;
                    self.counts.created += 1;
                }
                None => *slot = self.grow(id, first_use),
            }
            slot.iter().for_each(|&slot| self.start_row(id, slot));
        }
        slots
    }
}
