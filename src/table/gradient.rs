//! The gradient that a worker has gathered for one table since its last step.

use bytemuck::{cast_slice, cast_slice_mut};

use super::distinct::Distinct;
use super::row_math::{ROWS_AHEAD, add_scaled, with_width};
use crate::base::{Buffer, Pool, Result};
use crate::optimizer::sum_of_squares;
use crate::tensor::kernels::prefetch;

/// A row for each of some distinct ids.
pub struct Gradient {
    pub ids: Vec<u64>,
    width: usize,
    values: Buffer,
    /// That of `values`, which is cheapest to find while they are in cache.
    norm: f64,
    /// What `values` are still to be multiplied by.
    pub factor: f32,
}

impl Gradient {
    /// Lets `add` add to rows of zeros.
    pub(super) fn summed(
        ids: Vec<u64>,
        width: usize,
        pool: &Pool,
        add: impl FnOnce(&mut [f32]),
    ) -> Result<Self> {
        let mut values = pool.take_zeroed(4 * ids.len() * width)?;
        add(cast_slice_mut(&mut values));
        let norm = sum_of_squares::<f32>(cast_slice(&values)).sqrt();
        Ok(Self { ids, width, values, norm, factor: 1.0 })
    }

    /// Writes the rows at these places side by side, times `share`.
    pub fn write_rows(&self, places: &[u32], share: f32, room: &mut [f32]) {
        let (values, factor): (&[f32], _) = (cast_slice(&self.values), self.factor * share);
        with_width(
            self.width,
            #[inline(always)]
            |width| {
                for (at, &place) in places.iter().enumerate() {
                    if let Some(&later) = places.get(at + ROWS_AHEAD) {
                        prefetch(&values[later as usize * width..][..width]);
                        prefetch(&room[(at + ROWS_AHEAD) * width..][..width]);
                    }
                    let row = &values[place as usize * width..][..width];
                    room[at * width..][..width]
                        .iter_mut()
                        .zip(row)
                        .for_each(|(to, from)| *to = factor * from);
                }
            },
        );
    }

    /// The rows, without the factor.
    fn rows(&self) -> impl Iterator<Item = &[f32]> {
        cast_slice(&self.values).chunks_exact(self.width)
    }

    pub fn norm(&self) -> f64 {
        self.norm * f64::from(self.factor.abs())
    }

    pub fn plus(&self, other: &Self, pool: &Pool) -> Result<Self> {
        let mut distinct = Distinct::with_room(self.ids.len() + other.ids.len())?;
        let numbers: Vec<u32> = self.ids.iter().chain(&other.ids).map(|&id| distinct.number(id)).collect();
        Self::summed(distinct.finish().0, self.width, pool, |values| {
            let terms = [self, other].into_iter().flat_map(|term| term.rows().map(|row| (row, term.factor)));
            for (number, (row, factor)) in numbers.into_iter().zip(terms) {
                add_scaled(&mut values[number as usize * self.width..][..self.width], row, factor);
            }
        })
    }
}
