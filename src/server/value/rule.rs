//! The three ways in which a sum of pushes can change a value.

use std::sync::Arc;

use crate::base::Result;
use crate::engine::{Array, Engine};
use crate::optimizer::Optimizer;
use crate::protocol::Key;

/// A user's own update rule.
pub trait Updater: Send + Sync {
    /// The engine that the arrays handed to [`update`](Self::update) should belong to.
    fn engine(&self) -> &Arc<Engine>;
    /// Changes `stored`, which is always dense, given the sum of the pushes. `number` is what
    /// the key is called on the wire.
    fn update(&self, key: Key, number: u32, pushed: Array, stored: Array) -> Result<()>;
}

/// What a sum of pushes does to a value.
#[derive(Clone, Default)]
pub enum Update {
    #[default]
    Replace,
    Optimizer(Optimizer),
    Callback(Arc<dyn Updater>),
}

/// An update, and the precision that it works in.
#[derive(Clone, Default)]
pub struct Rule {
    pub update: Update,
    /// Whether 16-bit floats are summed, and keep their digits, in `f32`.
    pub multi_precision: bool,
}

impl Rule {
    pub fn optimizer(&self) -> Option<&Optimizer> {
        if let Update::Optimizer(optimizer) = &self.update { Some(optimizer) } else { None }
    }
}

impl From<Optimizer> for Rule {
    fn from(optimizer: Optimizer) -> Self {
        Self { multi_precision: optimizer.spec().multi_precision(), update: Update::Optimizer(optimizer) }
    }
}
