//! Applying a sum a range at a time. The result is that of applying it whole.

use std::ops::Range;

use super::rule::{Rule, Update};
use super::stored::{Value, exclusive};
use crate::base::{Bytes, Pool, Result, bail};
use crate::optimizer::{CountedUpdate, Optimizer, Target};
use crate::tensor::{Elements, Sum, kernels};

/// One update in progress.
pub enum RangedUpdate {
    /// A value that is not read soon is written past the cache.
    Replace {
        is_read_soon: bool,
    },
    Optimizer(Optimizer, CountedUpdate),
}

impl Value {
    /// Counts an update, if it treats each element by itself.
    pub fn begin_ranged_update(&mut self, default: &Rule, is_read_soon: bool) -> Option<RangedUpdate> {
        let dtype = self.layout.dtype;
        let update = match &self.own_rule.as_deref().unwrap_or(default).update {
            Update::Replace => RangedUpdate::Replace { is_read_soon },
            Update::Optimizer(optimizer) if optimizer.is_elementwise() && !dtype.is_half() => {
                self.check(default).ok()?;
                let digits = &mut itoa::Buffer::new();
                let name = self.key.text_in(digits);
                let target = Target {
                    number: self.number,
                    name,
                    shard: self.shard,
                    dtype,
                    width: 1,
                    weights: &mut [],
                };
                RangedUpdate::Optimizer(optimizer.clone(), optimizer.begin(&target, &mut self.state))
            }
            _ => return None,
        };
        self.rounds += 1;
        self.master = None;
        self.filled_rows = None;
        Some(update)
    }

    /// Has `fill` make a range of the value anew where it lies, and returns that. Unless the result is dropped
    /// before the next range, the whole value is copied.
    pub fn overwrite_range(
        &mut self,
        range: Range<usize>,
        pool: &Pool,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Bytes> {
        fill(&mut exclusive(&mut self.data, pool)?[range.clone()]).map(|()| self.bytes().slice(range))
    }

    /// Applies the part of a dense sum that starts at byte `at`, and returns that part of the new value.
    pub fn apply_range(&mut self, update: &RangedUpdate, at: usize, sum: Sum, pool: &Pool) -> Result<Bytes> {
        let Sum { dtype, elements: Elements::Dense(mut sum) } = sum else {
            bail!("rows cannot be applied in ranges")
        };
        let range = at..at + sum.len();
        let weights = exclusive(&mut self.data, pool)?;
        match update {
            RangedUpdate::Replace { is_read_soon: true } => weights[range].copy_from_slice(&sum),
            RangedUpdate::Replace { is_read_soon: false } => {
                kernels::copy_past_cache(&mut weights[range], &sum)
            }
            RangedUpdate::Optimizer(optimizer, counted) => {
                let digits = &mut itoa::Buffer::new();
                let name = self.key.text_in(digits);
                let target =
                    Target { number: self.number, name, shard: self.shard, dtype, width: 1, weights };
                optimizer.update_range(counted, target, at, &sum, &mut self.state)?;
                sum.copy_from_slice(&weights[range]);
            }
        }
        Ok(sum.into())
    }
}
