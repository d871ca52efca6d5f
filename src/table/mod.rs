//! Growing tables, apart from any network: a row for each 64-bit id that has been used.
//!
//! A hash sends an id to one of many fixed `shards`, and a server holds the [`TablePart`] for some of those. A part
//! keeps its `rows` in a `slab`, found through an `index`, and decides which ids get and keep one (`lifetime`,
//! with `admission`, `usage` and `eviction`). A worker reduces its `bags` to distinct ids before it asks, and pools the rows that come back.

mod admission;
mod bags;
mod distinct;
mod edit;
mod eviction;
mod file;
mod first_values;
mod gradient;
mod hash;
mod index;
mod lifetime;
mod lookup;
mod matrix;
mod mirror;
mod part;
mod record;
mod row_math;
mod rows;
mod settings;
mod shards;
mod slab;
mod stats;
mod step;
mod usage;

pub use bags::{BagPlan, Bags, Pooling};
pub use file::{RowFile, SavedTable, TableSave};
pub use gradient::Gradient;
pub use hash::IdHasher;
pub use matrix::Matrix;
pub use mirror::RowChanges;
pub use part::{OptimizerPlan, TablePart};
pub use settings::TableSettings;
pub use shards::{ShardMap, Shards};
pub use stats::TableStats;
pub use step::Contribution;

#[cfg(test)]
mod tests;
