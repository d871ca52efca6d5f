//! Checks a file against the store, stages all of it on the servers, and only then commits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use super::client::{Ask, CheckpointClient};
use super::file::{Checkpoint, Tensor};
use super::names::{
    Counts, KEY_OPTIMIZERS, OwnOptimizer, counts_name, shard_bytes, shards_name, tensor_name, tensor_shape,
};
use crate::base::{Context, Error, Result, bail, ensure};
use crate::protocol::Shard;
use crate::protocol::checkpoint::{BLOCK_BYTES, CheckpointMessage, CheckpointStep, TensorForm};
use crate::worker::KeyLocation;

impl CheckpointClient<'_> {
    pub fn load(self, path: &Path) -> Result<()> {
        let loaded = self.then_discard(|client| {
            ensure!(path.metadata().map_err(Error::new)?.is_file(), "it is not a regular file");
            client.read(&Checkpoint::open(&File::open(path).map_err(Error::new)?)?)
        });
        loaded.context(|| format!("cannot load the checkpoint {}", path.display()))
    }

    fn read(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.keys.sort_by_key(|key| key.number);
        let known: BTreeSet<&str> = self.keys.iter().map(|key| &*key.text).collect();
        let mut saved_keys = checkpoint.tensors.keys().filter_map(|name| name.strip_prefix("weight:"));
        if let Some(extra) = saved_keys.find(|key| !known.contains(key)) {
            bail!("it has the key {extra:?}, which this store has not initialised");
        }
        let forms: Vec<_> = self.keys.iter().map(|key| forms_of(key, checkpoint)).collect::<Result<_>>()?;
        let own = checkpoint.notes.get(KEY_OPTIMIZERS).map(|text| serde_json::from_str(text)).transpose();
        let own: Vec<OwnOptimizer> =
            own.context(|| "its list of the keys' optimizers is malformed")?.unwrap_or_default();
        let pickles: BTreeMap<&str, &str> = own
            .iter()
            .flat_map(|own| own.keys.iter().map(|key| (&**key, own.optimizer.as_deref().unwrap_or_default())))
            .collect();
        self.begin(checkpoint)?;
        for (key, tensors) in self.keys.iter().zip(forms) {
            let own_optimizer = pickles.get(&*key.text).map(|pickle| pickle.as_bytes().to_vec());
            let staging = CheckpointMessage {
                tensors,
                own_optimizer,
                ..CheckpointMessage::new(CheckpointStep::Stage, key.number)
            };
            key.placement.0.iter().try_for_each(|shard| stage(self.ask, key, shard, &staging, checkpoint))?;
        }
        self.ask_all(CheckpointStep::Commit).map(drop)
    }

    fn begin(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let progress = checkpoint.notes.get("progress").map(|text| serde_json::from_str(text)).transpose();
        let progress: Vec<(Option<u64>, Option<u64>)> =
            progress.context(|| "its optimizer's progress is malformed")?.unwrap_or_default();
        let pickle = checkpoint.notes.get("optimizer").map_or(&[][..], String::as_bytes);
        for server in 0..self.servers {
            // On another number of servers, each takes up from the one that had come furthest.
            let same = progress.get(server as usize).filter(|_| progress.len() == self.servers as usize);
            let (updates, carried) =
                same.or(progress.iter().max_by_key(|(updates, _)| updates)).copied().unwrap_or_default();
            let begin = CheckpointMessage::new(CheckpointStep::Begin, 0);
            (self.ask)(
                server,
                CheckpointMessage {
                    bytes: pickle.to_vec(),
                    updates,
                    carried: carried.map(f64::from_bits),
                    ..begin
                },
            )?;
        }
        Ok(())
    }
}

fn forms_of(key: &KeyLocation, checkpoint: &Checkpoint) -> Result<Vec<TensorForm>> {
    let KeyLocation { text, layout, .. } = key;
    let Some(weight) = checkpoint.tensors.get(&tensor_name(key, 0)) else {
        bail!("it lacks the key {text:?}")
    };
    let fits = weight.dtype == layout.dtype && weight.shape == layout.shape.extents();
    ensure!(fits, "its key {text:?} is {} {:?}, but the store's is {layout}", weight.dtype, weight.shape);
    let tensors = (0..).map_while(|index| checkpoint.tensors.get_key_value(&tensor_name(key, index)));
    let describe = |(name, tensor): (&String, &Tensor)| {
        let form = TensorForm { dtype: tensor.dtype.code(), per_row: tensor.shape != weight.shape };
        ensure!(
            tensor.shape == tensor_shape(key, form),
            "its tensor {name:?} has the shape {:?}, which does not suit {layout}",
            tensor.shape
        );
        Ok(form)
    };
    tensors.map(describe).collect()
}

/// A shard goes on from the furthest of the saved shards that it overlaps, or else from the key's highest counts.
fn counts_of(key: &KeyLocation, shard: &Shard, checkpoint: &Checkpoint) -> Result<Counts> {
    let &[rounds, updates] = &checkpoint.read_words(&counts_name(key))?[..] else {
        bail!("its counts for the key {:?} are malformed", key.text)
    };
    let name = shards_name(key);
    let saved =
        if checkpoint.tensors.contains_key(&name) { checkpoint.read_words(&name)? } else { Vec::new() };
    let mut start = 0;
    let overlapping = saved.as_chunks().0.iter().filter_map(|&[end, rounds, updates, carried]| {
        let common = std::mem::replace(&mut start, end).max(shard.elements.start as u64)
            ..end.min(shard.elements.end as u64);
        (!common.is_empty()).then(|| Counts::from_words([rounds, updates, carried]))
    });
    Ok(overlapping.reduce(Counts::merged).unwrap_or(Counts::from_words([rounds, updates, u64::MAX])))
}

fn stage(
    ask: Ask,
    key: &KeyLocation,
    shard: &Shard,
    staging: &CheckpointMessage,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let Counts { rounds, updates, carried } = counts_of(key, shard, checkpoint)?;
    ask(
        shard.server,
        CheckpointMessage { rounds, updates, carried: carried.map(f64::from_bits), ..staging.clone() },
    )?;
    for (index, &form) in staging.tensors.iter().enumerate() {
        let range = shard_bytes(key, form, shard)?;
        let name = tensor_name(key, index);
        for offset in (0..range.len()).step_by(BLOCK_BYTES) {
            let bytes =
                checkpoint.read(&name, range.start + offset, BLOCK_BYTES.min(range.len() - offset))?;
            let write = CheckpointMessage::new(CheckpointStep::Write, key.number);
            ask(
                shard.server,
                CheckpointMessage { tensor: index as u32, offset: offset as u64, bytes, ..write },
            )?;
        }
    }
    Ok(())
}
