//! A worker's side of a lookup in one table: from bags to distinct ids, from their rows to each bag's, and back.

use std::ops::Range;

use super::distinct::Distinct;
use super::gradient::Gradient;
use super::matrix::Matrix;
use super::row_math::{ROWS_AHEAD, add_scaled, with_width};
use crate::base::limits::ensure_memory;
use crate::base::{Pool, Result, bail, ensure};
use crate::tensor::kernels::prefetch;

/// In place of a row's number, for the padding id.
const PADDING: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
pub enum Pooling {
    Sum,
    Mean,
}

/// What a caller asks of one table.
#[derive(Clone, Copy)]
pub struct Bags<'a> {
    pub ids: &'a [u64],
    /// Where each bag begins. Without them each id is a bag.
    pub offsets: Option<&'a [i64]>,
    /// One for each id.
    pub weights: Option<&'a [f32]>,
    pub padding: Option<u64>,
    pub pooling: Pooling,
}

impl Bags<'_> {
    /// Where each bag begins, and then where the last ends.
    fn bounds(&self) -> Result<Vec<u32>> {
        let len = self.ids.len();
        let Some(offsets) = self.offsets else { return Ok((0..=len as u32).collect()) };
        match offsets.first() {
            None => ensure!(len == 0, "there are {len} ids, but no offsets"),
            Some(first) => ensure!(*first == 0, "the first offset is {first}; expected 0"),
        }
        if let Some(at) = offsets.windows(2).position(|pair| pair[1] < pair[0]) {
            bail!(
                "offset {} is {}, which is less than the {} before it",
                at + 1,
                offsets[at + 1],
                offsets[at]
            );
        }
        let last = offsets.last().copied().unwrap_or(0);
        ensure!(last as usize <= len, "the last offset is {last}, but there are only {len} ids");
        ensure_memory(4 * offsets.len())?;
        Ok(offsets.iter().map(|&offset| offset as u32).chain([len as u32]).collect())
    }
}

/// Bags in terms of their distinct ids.
pub struct BagPlan {
    pub ids: Vec<u64>,
    /// How often each of those comes.
    pub uses: Vec<u32>,
    /// For each of the caller's ids, its place in `ids`.
    members: Vec<u32>,
    bounds: Vec<u32>,
    weights: Option<Vec<f32>>,
    pooling: Pooling,
}

impl BagPlan {
    pub fn new(bags: Bags) -> Result<Self> {
        let mut distinct = Distinct::with_room(bags.ids.len())?;
        ensure_memory(12 * bags.ids.len())?;
        let bounds = bags.bounds()?;
        ensure!(
            bags.weights.is_none() || bags.pooling == Pooling::Sum,
            "weights need the pooling sum, not mean"
        );
        let member = |&id: &u64| if Some(id) == bags.padding { PADDING } else { distinct.number(id) };
        let members = bags.ids.iter().map(member).collect();
        let (ids, uses) = distinct.finish();
        Ok(Self {
            ids,
            uses,
            members,
            bounds,
            weights: bags.weights.map(<[f32]>::to_vec),
            pooling: bags.pooling,
        })
    }

    pub fn bags(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn has_weights(&self) -> bool {
        self.weights.is_some()
    }

    #[inline]
    fn span(&self, bag: usize) -> Range<usize> {
        self.bounds[bag] as usize..self.bounds[bag + 1] as usize
    }

    /// Calls `visit` with the place in `ids` of each of a bag's rows, and with its factor in the result.
    #[inline(always)]
    fn each_member(&self, bag: usize, mut visit: impl FnMut(usize, f32)) {
        let span = self.span(bag);
        let members = &self.members[span.clone()];
        let common = match self.pooling {
            Pooling::Sum => 1.0,
            Pooling::Mean => 1.0 / members.iter().filter(|&&member| member != PADDING).count() as f32,
        };
        for (at, &member) in span.zip(members).filter(|&(_, &member)| member != PADDING) {
            visit(member as usize, self.weights.as_ref().map_or(common, |weights| weights[at]));
        }
    }

    /// Writes each bag's result, given a row for each of `ids`.
    pub fn pool(&self, rows: &[&[f32]], width: usize, output: &mut Matrix<&mut [f32]>) {
        with_width(
            width,
            #[inline(always)]
            |width| {
                for bag in 0..self.bags() {
                    let result = &mut output.row_mut(bag)[..width];
                    result.fill(0.0);
                    self.each_member(
                        bag,
                        #[inline(always)]
                        |member, factor| {
                            // The rows come first in their own order.
                            prefetch(&rows[(member + ROWS_AHEAD).min(rows.len() - 1)][..width]);
                            add_scaled(result, &rows[member][..width], factor)
                        },
                    );
                }
            },
        );
    }

    /// The gradient of the rows, given that of the results.
    pub fn backward(&self, of_results: Matrix<&[f32]>, width: usize, pool: &Pool) -> Result<Gradient> {
        Gradient::summed(self.ids.clone(), width, pool, |values| {
            with_width(
                width,
                #[inline(always)]
                |width| {
                    for bag in 0..self.bags() {
                        prefetch(&of_results.row((bag + ROWS_AHEAD).min(self.bags() - 1))[..width]);
                        let of_result = &of_results.row(bag)[..width];
                        self.each_member(
                            bag,
                            #[inline(always)]
                            |member, factor| {
                                add_scaled(&mut values[member * width..][..width], of_result, factor)
                            },
                        );
                    }
                },
            );
        })
    }

    /// The gradient of each weight, given the rows and the gradient of the results.
    pub fn weight_gradients(&self, rows: &[&[f32]], of_results: Option<Matrix<&[f32]>>) -> Vec<f32> {
        let mut gradients = vec![0.0; self.members.len()];
        let Some(of_results) = of_results else { return gradients };
        for bag in 0..self.bags() {
            for at in self.span(bag).filter(|&at| self.members[at] != PADDING) {
                let row = rows[self.members[at] as usize];
                gradients[at] = row.iter().zip(of_results.row(bag)).map(|(a, b)| a * b).sum();
            }
        }
        gradients
    }
}
