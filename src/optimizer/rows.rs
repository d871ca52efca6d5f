//! An optimizer for a growing table, whose rows each carry their own state.

use bytemuck::cast_slice_mut;

use super::rules::{Rule, Sparsity};
use super::update::{Step, Update};
use super::{Spec, Target};
use crate::base::{Buffer, Result, ensure};
use crate::tensor::DType;

/// The state of one row: so many arrays of so many floats. All start as zeros.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct RowState {
    pub arrays: usize,
    pub width: usize,
}

pub struct RowOptimizer {
    pub spec: Spec,
    /// How many updates it has made or begun.
    pub updates: u64,
    width: usize,
    state: RowState,
}

/// Room for some rows side by side, with their gradient and their state.
pub struct RowBlock {
    width: usize,
    state_width: usize,
    weights: Vec<f32>,
    gradient: Vec<f32>,
    state: Vec<Buffer>,
    /// 0, 1, 2 and so on.
    numbers: Vec<i64>,
}

impl RowOptimizer {
    /// For rows of this width. The rule must be one that leaves other rows alone.
    pub fn new(spec: Spec, width: usize) -> Result<Self> {
        // A rule that takes norms over a whole key would see only a block of rows.
        let suits = |rule: &Rule| {
            rule.sparsity == Sparsity::RowsOnly || (rule.sparsity == Sparsity::Lazy && rule.is_elementwise)
        };
        ensure!(
            suits(spec.rule) && spec.is_lazy(),
            "the optimizer {} needs every row; a table takes sgd, adagrad, groupadagrad, adam, adamw or ftrl, without lazy_update=False",
            spec.class()
        );
        let state_width = if spec.rule.sparsity == Sparsity::RowsOnly { 1 } else { width };
        let mut optimizer =
            Self { spec, updates: 1, width, state: RowState { arrays: 0, width: state_width } };
        // Only a kernel knows how much state it needs, and makes that at its first use.
        let mut trial = RowBlock::new(&optimizer, 1)?;
        optimizer.apply("", &mut trial, 1)?;
        optimizer.state.arrays = trial.state.len();
        Ok(Self { updates: 0, ..optimizer })
    }

    pub fn state(&self) -> RowState {
        self.state
    }

    /// Its settings after a change, which must keep the form of the state.
    pub fn changed(&self, settings: &[(String, String)]) -> Result<Spec> {
        let changed = Self::new(self.spec.clone().changed(settings)?, self.width)?;
        ensure!(changed.state == self.state, "that would change the state of each row; set a new optimizer");
        Ok(changed.spec)
    }

    /// Updates the first `rows` of a block of the table `name`, as part of update number `updates`.
    pub fn apply(&self, name: &str, block: &mut RowBlock, rows: usize) -> Result<()> {
        let (spec, width) = (&self.spec, self.width);
        let target = Target { number: u32::MAX, name, shard: 0, dtype: DType::F32, width, weights: &mut [] };
        let count = spec.first_count(target.number).saturating_add(self.updates);
        let step = Step { sparse: true, ..spec.step(&target, count, spec.rate(count)) };
        let mut update = Update {
            weights: &mut block.weights[..rows * width],
            first: 0,
            gradient: &block.gradient[..rows * width],
            rows: (!spec.rule.is_elementwise).then(|| &block.numbers[..rows]),
            width,
            slots: &mut block.state,
        };
        (spec.rule.kernels.single)(&step, &mut update)
    }
}

impl RowBlock {
    pub fn new(&RowOptimizer { width, state, .. }: &RowOptimizer, rows: usize) -> Result<Self> {
        Ok(Self {
            width,
            state_width: state.width,
            weights: vec![0.0; rows * width],
            gradient: vec![0.0; rows * width],
            state: (0..state.arrays)
                .map(|_| Buffer::zeroed(4 * rows * state.width))
                .collect::<Result<_>>()?,
            numbers: (0..rows as i64).collect(),
        })
    }

    pub fn capacity(&self) -> usize {
        self.numbers.len()
    }

    #[inline(always)]
    pub fn weights(&mut self, row: usize) -> &mut [f32] {
        &mut self.weights[row * self.width..][..self.width]
    }

    #[inline(always)]
    pub fn gradient(&mut self, row: usize) -> &mut [f32] {
        &mut self.gradient[row * self.width..][..self.width]
    }

    #[inline(always)]
    pub fn state(&mut self, array: usize, row: usize) -> &mut [f32] {
        &mut cast_slice_mut(&mut self.state[array])[row * self.state_width..][..self.state_width]
    }
}
