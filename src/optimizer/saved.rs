//! Taking an optimizer and its state apart for a checkpoint, and putting them together again.

use std::sync::Arc;

use parking_lot::Mutex;

use super::rules::Sparsity;
use super::{Optimizer, Progress, Spec, State};
use crate::base::{Buffer, Result, ensure};

impl Optimizer {
    /// The highest count of updates, and the number carried between them.
    pub fn progress(&self) -> (u64, Option<f64>) {
        let Progress { updates, carried } = *self.progress.lock();
        (updates, carried)
    }

    pub fn restore(spec: Arc<Spec>, updates: u64, carried: Option<f64>) -> Self {
        let progress = Progress { updates: updates.max(spec.updates), carried };
        Self { spec, progress: Arc::new(Mutex::new(progress)) }
    }

    /// Takes over the progress of another copy of it, and keeps the state of every key.
    pub fn set_progress(&self, updates: u64, carried: Option<f64>) {
        *self.progress.lock() = Progress { updates, carried };
    }

    /// A key's count and arrays, if they are this optimizer's.
    pub fn state<'a>(&self, state: &'a State) -> Option<(u64, &'a [Buffer])> {
        state
            .owner
            .as_ref()
            .filter(|owner| Arc::ptr_eq(owner, &self.progress))
            .map(|_| (state.updates, &state.slots[..]))
    }

    /// The state of a key that has had this many updates.
    pub fn adopt(&self, updates: u64, slots: Vec<Buffer>) -> State {
        State { owner: Some(self.progress.clone()), updates, slots }
    }

    /// Whether a state array has one element for each row of the weights.
    pub fn has_state_per_row(&self) -> bool {
        self.spec.rule.sparsity == Sparsity::RowsOnly
    }

    /// Checks that a key can have this many arrays of state, all of the usual size.
    pub fn check_state(&self, arrays: usize) -> Result<()> {
        // While LBSGD gathers row-sparse gradients, its third array lists their rows.
        let most = if self.spec.class() == "LBSGD" { 2 } else { 4 };
        ensure!(
            arrays <= most,
            "the optimizer {} is in the middle of gathering gradients",
            self.spec.class()
        );
        Ok(())
    }
}
