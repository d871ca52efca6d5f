//! The sum of a round's pushes, which can be taken a range at a time.
//!
//! Bytes that arrive in a buffer are added at once, so memory does not grow with the number of workers.
//! Bytes that lie elsewhere are left there until their range is taken, and so are read while it is in cache.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use crate::base::{Buffer, Context, Pool, Result};
use crate::protocol::NodeId;
use crate::tensor::{DType, Elements, Rows, Sum, kernels};
use crate::transfer::{Chunk, Reassembler, Source};

/// How a round's pushes are added.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    /// The type of the pushes, and that of their sum: the same, or `f32` for 16-bit floats.
    pub pushed: DType,
    pub summed: DType,
    /// Whether they must be added in the order of their ranks, and so not as they arrive.
    pub is_ordered: bool,
}

impl Default for Arithmetic {
    fn default() -> Self {
        Self { pushed: DType::U8, summed: DType::U8, is_ordered: false }
    }
}

impl Arithmetic {
    /// How many bytes of the sum this many of a push make.
    fn scale(self, bytes: usize) -> usize {
        if self.summed == self.pushed { bytes } else { 2 * bytes }
    }

    /// Makes a push's own buffer a sum, which saves a copy.
    fn begin(self, values: Buffer, pool: &Pool) -> Result<Buffer> {
        if self.summed == self.pushed {
            return Ok(values);
        }
        let mut wide = pool.take(self.scale(values.len()))?;
        kernels::widen(self.pushed, cast_slice_mut(&mut wide), &values);
        Ok(wide)
    }

    fn add(self, sum: &mut [u8], values: &[u8]) {
        match self.summed == self.pushed {
            true => kernels::add(self.pushed, sum, values),
            false => kernels::add_widened(self.pushed, cast_slice_mut(sum), values),
        }
    }

    fn unscale(self, bytes: usize) -> usize {
        if self.summed == self.pushed { bytes } else { bytes / 2 }
    }
}

/// A dense push, with those of its bytes that have arrived and have not been added.
struct DensePush {
    from: NodeId,
    id: i32,
    values: Reassembler,
}

#[derive(Default)]
pub struct RoundSum {
    arithmetic: Arithmetic,
    total: usize,
    /// What has been added so far, and not yet taken.
    partial: Reassembler,
    dense: Vec<DensePush>,
    has_dense: bool,
    /// The row-sparse pushes: their sum so far or, if they are ordered, each by itself.
    rows: Vec<(NodeId, Sum)>,
}

impl RoundSum {
    /// Starts the sum of pushes of `total` bytes. It must be new or [`clear`](Self::clear).
    pub fn begin(&mut self, arithmetic: Arithmetic, total: usize) {
        self.arithmetic = arithmetic;
        self.total = total;
    }

    pub fn clear(&mut self) {
        self.partial.clear();
        self.dense.clear();
        self.has_dense = false;
        self.rows.clear();
    }

    #[inline]
    pub fn add_dense(&mut self, from: NodeId, id: i32, mut values: Reassembler, pool: &Pool) -> Result<()> {
        self.has_dense = true;
        fold(self.arithmetic, &mut self.partial, &mut values, pool)?;
        if !values.is_spent() {
            self.dense.push(DensePush { from, id, values });
        }
        Ok(())
    }

    /// Whether more values are to come for this push.
    pub fn expects(&self, from: NodeId, id: i32) -> bool {
        self.dense.iter().any(|push| (push.from, push.id) == (from, id) && !push.values.is_complete())
    }

    pub fn add_chunk(&mut self, from: NodeId, chunk: Chunk, pool: &Pool) -> Result<()> {
        let Some(push) = self.dense.iter_mut().find(|push| push.from == from) else { return Ok(()) };
        push.values.push(chunk).context(|| format!("the push of {from}"))?;
        fold(self.arithmetic, &mut self.partial, &mut push.values, pool)
    }

    pub fn add_rows(&mut self, from: NodeId, rows: Rows, pool: &Pool) -> Result<()> {
        let mut term = Sum { dtype: self.arithmetic.pushed, elements: Elements::Rows(rows) };
        match self.rows.first_mut().filter(|_| !self.arithmetic.is_ordered) {
            Some((_, sum)) => sum.add(term.dtype, term.view(), pool),
            None => term.convert(self.arithmetic.summed, pool).map(|()| self.rows.push((from, term))),
        }
    }

    /// The nodes whose values have begun to arrive, and are not all here.
    pub fn still_arriving(&self) -> impl Iterator<Item = NodeId> {
        self.dense.iter().filter(|push| !push.values.is_complete()).map(|push| push.from)
    }

    /// How many bytes, from the start, every push has delivered.
    pub fn ready(&self) -> usize {
        self.dense.iter().map(|push| push.values.received()).min().unwrap_or(self.total)
    }

    /// Whether a range of the sum is simply that range of the pushes, added up.
    pub fn is_divisible(&self) -> bool {
        self.rows.is_empty() && self.arithmetic.summed == self.arithmetic.pushed
    }

    /// The sum of the next range, which must be ready. Unless the sum is divisible, it must be everything.
    #[inline]
    pub fn take(&mut self, range: Range<usize>, pool: &Pool) -> Result<Sum> {
        self.put_in_order(&range);
        let dtype = self.arithmetic.summed;
        let mut sum = match self.has_dense || self.rows.is_empty() {
            true => Sum { dtype, elements: Elements::Dense(self.take_dense(range, pool)?) },
            false => self.rows.remove(0).1,
        };
        self.rows.iter().try_for_each(|(_, term)| sum.add(dtype, term.view(), pool))?;
        Ok(sum)
    }

    #[inline]
    fn take_dense(&mut self, range: Range<usize>, pool: &Pool) -> Result<Buffer> {
        let arithmetic = self.arithmetic;
        if self.is_unbegun() {
            let mut sum = pool.take(range.len())?;
            return self.take_into(range, &mut sum).map(|()| sum);
        }
        let (mut sum, used) = match &mut self.dense[..] {
            [first, ..] if self.partial.received() == 0 => {
                (arithmetic.begin(first.values.take(range.clone(), pool)?, pool)?, 1)
            }
            _ => (self.partial.take(arithmetic.scale(range.start)..arithmetic.scale(range.end), pool)?, 0),
        };
        self.add_the_rest(used, range, &mut sum).map(|()| sum)
    }

    /// Whether there are several dense pushes and no buffer holds any of their sum, so that it can be made anywhere.
    #[inline]
    pub fn is_unbegun(&self) -> bool {
        self.dense.len() > 1 && self.partial.received() == 0 && self.is_divisible()
    }

    /// As [`take`](Self::take), into the caller's memory, for a sum that [`is_unbegun`](Self::is_unbegun).
    pub fn take_into(&mut self, range: Range<usize>, sum: &mut [u8]) -> Result<()> {
        self.put_in_order(&range);
        let used = match [0, 1].map(|at| self.dense[at].values.contiguous(range.clone())) {
            // Reading two in one pass keeps more of memory busy.
            [Some(first), Some(second)] => {
                kernels::add_into(self.arithmetic.pushed, sum, first, second);
                2
            }
            _ => {
                self.dense[0].values.copy_to(range.clone(), sum);
                1
            }
        };
        self.add_the_rest(used, range, sum)
    }

    #[inline]
    fn put_in_order(&mut self, range: &Range<usize>) {
        if self.arithmetic.is_ordered && range.start == 0 {
            self.dense.sort_by_key(|push| push.from);
            self.rows.sort_by_key(|&(from, _)| from);
        }
    }

    /// Adds this range of all dense pushes but the first `used`, and lets go of it in them all.
    #[inline]
    fn add_the_rest(&mut self, used: usize, range: Range<usize>, sum: &mut [u8]) -> Result<()> {
        let arithmetic = self.arithmetic;
        for push in &self.dense[used..] {
            for (at, values) in push.values.slices(range.clone()) {
                arithmetic.add(&mut sum[arithmetic.scale(at)..][..arithmetic.scale(values.len())], values);
            }
        }
        self.dense.iter_mut().try_for_each(|DensePush { from, values, .. }| {
            values.release(range.end).context(|| format!("the push of {from}"))
        })
    }
}

/// Moves the chunks of `values` that are in buffers into the `partial` sum, if the order allows it.
#[inline]
fn fold(
    arithmetic: Arithmetic,
    partial: &mut Reassembler,
    values: &mut Reassembler,
    pool: &Pool,
) -> Result<()> {
    while !arithmetic.is_ordered
        && let Some((offset, chunk)) = values.pop_owned()
    {
        // What lies past every earlier push begins the sum there.
        let shared = (arithmetic.unscale(partial.received()) - offset).min(chunk.len());
        for (at, sum) in partial.slices_mut(arithmetic.scale(offset)..arithmetic.scale(offset + shared)) {
            arithmetic.add(sum, &chunk[arithmetic.unscale(at)..][..arithmetic.unscale(sum.len())]);
        }
        if shared < chunk.len() {
            let rest = if shared == 0 { chunk } else { pool.copy_of(&chunk[shared..])? };
            partial.append(Source::Owned(arithmetic.begin(rest, pool)?));
        }
    }
    Ok(())
}
