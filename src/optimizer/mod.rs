//! Update rules, their settings, and the pickle in which MXNet sends them.

mod pickle;
mod rows;
mod rules;
mod saved;
mod schedule;
mod setting;
mod spec;
mod update;

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use parking_lot::Mutex;

pub use rows::{RowBlock, RowOptimizer, RowState};
pub use spec::Spec;
pub use update::sum_of_squares;

use self::update::{Step, Update};
use crate::base::{Buffer, Pool, Result};
use crate::tensor::{DType, View};

/// An optimizer at work on some keys. Clones share its progress.
#[derive(Clone)]
pub struct Optimizer {
    spec: Arc<Spec>,
    progress: Arc<Mutex<Progress>>,
}

/// What all the keys of one optimizer share.
struct Progress {
    /// The most updates that any key has had. The schedule follows it.
    updates: u64,
    /// A number that the rule passes from each update to the next, whatever the key.
    carried: Option<f64>,
}

/// What an optimizer remembers about one key.
#[derive(Default)]
pub struct State {
    /// Identifies the optimizer that the rest belongs to.
    owner: Option<Arc<Mutex<Progress>>>,
    updates: u64,
    slots: Vec<Buffer>,
}

/// An update that has been counted, and the numbers that hold for all of it.
pub struct CountedUpdate {
    updates: u64,
    rate: f64,
    carried: Option<f64>,
}

/// The weights that an update changes, and how the optimizer's settings refer to them.
pub struct Target<'a> {
    /// The key's number on the wire.
    pub number: u32,
    /// The key as its user wrote it.
    pub name: &'a str,
    /// Which of the key's shards this is.
    pub shard: u32,
    /// [`DType::F32`] or [`DType::F64`].
    pub dtype: DType,
    /// Elements per row.
    pub width: usize,
    pub weights: &'a mut [u8],
}

impl Optimizer {
    /// An optimizer that starts every key afresh.
    pub fn new(spec: Arc<Spec>) -> Self {
        let progress = Progress { updates: spec.updates, carried: None };
        Self { spec, progress: Arc::new(Mutex::new(progress)) }
    }

    /// This optimizer with other settings. It keeps the state of every key.
    pub fn with_spec(&self, spec: Arc<Spec>) -> Self {
        Self { spec, progress: self.progress.clone() }
    }

    pub fn spec(&self) -> &Arc<Spec> {
        &self.spec
    }

    /// Whether a row-sparse gradient changes only its own rows.
    pub fn is_lazy(&self) -> bool {
        self.spec.is_lazy()
    }

    /// Whether a dense gradient can be applied a range at a time.
    pub fn is_elementwise(&self) -> bool {
        self.spec.rule.is_elementwise
    }

    /// Applies one gradient, whose element type is that of the weights.
    pub fn update(&self, target: Target, gradient: View, state: &mut State, pool: &Pool) -> Result<()> {
        let sparse = matches!(gradient, View::Rows(_));
        let densified;
        let (gradient, rows) = match gradient {
            View::Dense(values) => (values, None),
            View::Rows(rows) if self.spec.is_lazy() => (&*rows.values, Some(&rows.ids[..])),
            View::Rows(rows) => {
                densified = rows.to_dense(target.weights.len(), pool)?;
                (&*densified, None)
            }
        };
        let step = Step { sparse, ..self.step(&self.begin(&target, state), &target) };
        self.run(&step, target, 0, gradient, rows, state)
    }

    /// Applies the part of a dense gradient that starts at byte `at`.
    pub fn update_range(
        &self,
        counted: &CountedUpdate,
        target: Target,
        at: usize,
        gradient: &[u8],
        state: &mut State,
    ) -> Result<()> {
        let (step, first) = (self.step(counted, &target), at / target.dtype.size());
        self.run(&step, target, first, gradient, None, state)
    }

    fn run(
        &self,
        step: &Step,
        target: Target,
        first: usize,
        gradient: &[u8],
        rows: Option<&[i64]>,
        state: &mut State,
    ) -> Result<()> {
        macro_rules! run {
            ($kernel:ident) => {
                (self.spec.rule.kernels.$kernel)(
                    step,
                    &mut Update {
                        weights: cast_slice_mut(target.weights),
                        first,
                        gradient: cast_slice(gradient),
                        rows,
                        width: target.width,
                        slots: &mut state.slots,
                    },
                )
            };
        }
        if target.dtype == DType::F64 { run!(double) } else { run!(single) }
    }

    fn step<'a>(&'a self, counted: &CountedUpdate, target: &Target<'a>) -> Step<'a> {
        let step = self.spec.step(target, counted.updates, counted.rate);
        Step { carried: counted.carried.unwrap_or(step.carried), ..step }
    }

    /// Counts an update of `target` and works out its rate.
    pub fn begin(&self, target: &Target, state: &mut State) -> CountedUpdate {
        let (spec, rule) = (&self.spec, self.spec.rule);
        if !state.owner.as_ref().is_some_and(|owner| Arc::ptr_eq(owner, &self.progress)) {
            let updates = spec.first_count(target.number);
            *state = State { owner: Some(self.progress.clone()), updates, slots: Vec::new() };
        }
        state.updates = state.updates.saturating_add(1);
        let mut progress = self.progress.lock();
        let before = progress.updates;
        progress.updates = before.max(state.updates);
        let rate = spec.rate(if rule.reads_rate_before_counting { before } else { progress.updates });
        let updates = state.updates;
        let carried =
            rule.carry.map(|carry| carry(&spec.step(target, updates, rate), rate, &mut progress.carried));
        CountedUpdate { updates, rate, carried }
    }
}

#[cfg(test)]
mod tests;
