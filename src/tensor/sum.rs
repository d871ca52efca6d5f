//! Sums of pushed values, dense or row-sparse.

use bytemuck::cast_slice_mut;

use super::{DType, Rows, kernels};
use crate::base::{Buffer, Pool, Result};

/// Borrowed values.
#[derive(Clone, Copy)]
pub enum View<'a> {
    Dense(&'a [u8]),
    Rows(&'a Rows),
}

/// Owned values.
#[derive(Debug)]
pub enum Elements {
    Dense(Buffer),
    Rows(Rows),
}

/// One or more pushes of a key, added up.
#[derive(Debug)]
pub struct Sum {
    /// The key's own type, or `f32` for a widened sum of 16-bit floats.
    pub dtype: DType,
    pub elements: Elements,
}

impl Sum {
    /// A sum of one copied term.
    pub fn copy_of(dtype: DType, term: View, pool: &Pool) -> Result<Self> {
        let elements = match term {
            View::Dense(bytes) => Elements::Dense(pool.copy_of(bytes)?),
            View::Rows(rows) => Elements::Rows(rows.copy(pool)?),
        };
        Ok(Self { dtype, elements })
    }

    pub fn view(&self) -> View<'_> {
        match &self.elements {
            Elements::Dense(bytes) => View::Dense(bytes),
            Elements::Rows(rows) => View::Rows(rows),
        }
    }

    fn values_mut(&mut self) -> &mut Buffer {
        match &mut self.elements {
            Elements::Dense(values) | Elements::Rows(Rows { values, .. }) => values,
        }
    }

    pub fn divide(&mut self, count: u32) {
        kernels::divide(self.dtype, self.values_mut(), count);
    }

    /// Converts between a 16-bit float type and `f32`, if the sum is not in `dtype` already.
    pub fn convert(&mut self, dtype: DType, pool: &Pool) -> Result<()> {
        let from = self.dtype;
        if from != dtype {
            let values = self.values_mut();
            let mut converted = pool.take(values.len() / from.size() * dtype.size())?;
            match dtype {
                DType::F32 => kernels::widen(from, cast_slice_mut(&mut converted), values),
                _ => kernels::narrow(dtype, &mut converted, cast_slice_mut(values)),
            }
            (*values, self.dtype) = (converted, dtype);
        }
        Ok(())
    }

    /// Adds a term of type `dtype`. The result is dense if either side is.
    pub fn add(&mut self, dtype: DType, term: View, pool: &Pool) -> Result<()> {
        match (&mut self.elements, term) {
            (Elements::Dense(sum), View::Dense(term)) if dtype == self.dtype => {
                kernels::add(dtype, sum, term)
            }
            (Elements::Dense(sum), View::Dense(term)) => {
                kernels::add_widened(dtype, cast_slice_mut(sum), term)
            }
            (_, View::Rows(_)) if dtype != self.dtype => {
                let mut widened = Self::copy_of(dtype, term, pool)?;
                widened.convert(self.dtype, pool)?;
                self.add(self.dtype, widened.view(), pool)?;
            }
            (Elements::Rows(sum), View::Rows(term)) => *sum = sum.sum(term, dtype, pool)?,
            (Elements::Dense(sum), View::Rows(term)) => {
                term.iter()
                    .for_each(|(id, row)| kernels::add(dtype, &mut sum[id * row.len()..][..row.len()], row));
            }
            (Elements::Rows(sum), View::Dense(bytes)) => {
                self.elements =
                    Elements::Dense(sum.to_dense(bytes.len() / dtype.size() * self.dtype.size(), pool)?);
                self.add(dtype, term, pool)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice;
    use half::f16;

    use super::*;

    #[test]
    fn a_widened_sum_of_rows_and_dense_terms_keeps_what_16_bits_would_lose() {
        let pool = Pool::default();
        let halves = |values: &[f32]| {
            Buffer::copy_of(cast_slice(&values.iter().map(|&v| f16::from_f32(v)).collect::<Vec<_>>()))
                .unwrap()
        };
        let rows = Rows { ids: vec![1], values: halves(&[2048.0]) };
        let mut sum = Sum::copy_of(DType::F16, View::Rows(&rows), &pool).unwrap();
        sum.convert(DType::F32, &pool).unwrap();
        for term in [View::Rows(&rows), View::Dense(&halves(&[1.0, 1.0])), View::Rows(&rows)] {
            sum.add(DType::F16, term, &pool).unwrap();
        }
        assert_eq!(cast_slice::<_, f32>(sum.values_mut()), [1.0, 6145.0]);
    }
}
