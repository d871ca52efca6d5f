//! A stored value, and how a sum of pushes changes it.

mod copy;
mod ranged;
mod rule;
mod stored;
mod tensors;

pub use ranged::RangedUpdate;
pub use rule::{Rule, Update, Updater};
pub use stored::Value;
