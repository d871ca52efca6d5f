//! What a checkpoint holds for each key, and under which names.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::file::Checkpoint;
use crate::base::Result;
use crate::protocol::Shard;
use crate::protocol::checkpoint::{CheckpointMessage, TensorForm};
use crate::tensor::DType;
use crate::worker::KeyLocation;

/// The metadata entry that lists the [`OwnOptimizer`]s.
pub const KEY_OPTIMIZERS: &str = "key_optimizers";

/// Keys that each have an optimizer with these settings.
#[derive(Deserialize, Serialize)]
pub struct OwnOptimizer {
    /// The text of its pickle. There is none for plain sums.
    pub optimizer: Option<String>,
    pub keys: Vec<String>,
}

/// How far a key, or one shard of it, has come.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub rounds: u64,
    /// The optimizer's count, if it has updated the key.
    pub updates: Option<u64>,
    /// The bits of the number that the key's own optimizer carries.
    pub carried: Option<u64>,
}

impl Counts {
    pub fn of(message: &CheckpointMessage) -> Self {
        Self { rounds: message.rounds, updates: message.updates, carried: message.carried.map(f64::to_bits) }
    }

    /// The highest of each.
    pub fn merged(self, other: Self) -> Self {
        let furthest = std::cmp::max_by_key(self, other, |counts| counts.updates);
        Self { rounds: self.rounds.max(other.rounds), ..furthest }
    }

    /// As numbers in a file, where -1 stands for none.
    pub fn words(self) -> [u64; 3] {
        [self.rounds, self.updates.unwrap_or(u64::MAX), self.carried.unwrap_or(u64::MAX)]
    }

    pub fn from_words([rounds, updates, carried]: [u64; 3]) -> Self {
        let count = |word: u64| i64::try_from(word).is_ok().then_some(word);
        Self {
            rounds: count(rounds).unwrap_or(0),
            updates: count(updates),
            carried: (carried != u64::MAX).then_some(carried),
        }
    }
}

/// The name of the tensor that holds a key's highest counts.
pub fn counts_name(key: &KeyLocation) -> String {
    format!("counts:{}", key.text)
}

/// The name of the tensor that holds, for each shard, where it ends and its [`Counts`].
pub fn shards_name(key: &KeyLocation) -> String {
    format!("shards:{}", key.text)
}

pub fn saved_keys<'a>(checkpoint: &'a Checkpoint) -> impl Iterator<Item = &'a str> {
    checkpoint.tensors.keys().filter_map(|name| name.strip_prefix("weight:"))
}

/// The name of one of a key's tensors of values.
pub fn tensor_name(key: &KeyLocation, index: usize) -> String {
    match index.checked_sub(1 + usize::from(key.layout.dtype.is_half())) {
        Some(state) => format!("state{state}:{}", key.text),
        None => format!("{}:{}", if index == 0 { "weight" } else { "master" }, key.text),
    }
}

pub fn tensor_shape(key: &KeyLocation, form: TensorForm) -> Vec<usize> {
    if form.per_row { vec![key.layout.shape.rows()] } else { key.layout.shape.extents().to_vec() }
}

/// Which bytes of a tensor one server holds.
pub fn shard_bytes(key: &KeyLocation, form: TensorForm, shard: &Shard) -> Result<Range<usize>> {
    let size = DType::from_code(form.dtype)?.size();
    let grain = if form.per_row { key.layout.shape.row_width().max(1) } else { 1 };
    Ok(shard.elements.start / grain * size..shard.elements.end / grain * size)
}
