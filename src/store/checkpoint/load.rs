//! Checks a file against the store, stages all of it on the servers, and only then commits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::atomic_file::resolve;
use super::client::{Ask, CheckpointClient, Selection};
use super::differences::Differences;
use super::file::{Checkpoint, Tensor};
use super::names::{
    Counts, KEY_OPTIMIZERS, OwnOptimizer, counts_name, saved_keys, shard_bytes, shards_name, tensor_name,
    tensor_shape,
};
use super::tables::{RowDirectory, SavedTables, saved_tables};
use crate::base::{Context, Error, Result, bail, ensure};
use crate::protocol::Shard;
use crate::protocol::checkpoint::{BLOCK_BYTES, CheckpointMessage, CheckpointStep, TensorForm};
use crate::protocol::tables::TableCommand;
use crate::store::tables::Table;
use crate::worker::KeyLocation;

impl CheckpointClient<'_> {
    pub fn load(self, path: &Path, names: Option<&[&str]>, is_partial: bool) -> Result<Differences> {
        let loaded = self.then_discard(|client| {
            let Selection { tables: mut chosen, left_out } = client.select(names)?;
            client.tables.settle(&chosen)?;
            let path = resolve(path)?;
            ensure!(path.metadata().map_err(Error::new)?.is_file(), "it is not a regular file");
            let directory = RowDirectory::for_loading(&path);
            let file = File::open(&path).map_err(Error::new)?;
            let checkpoint = Checkpoint::open(&file)?;
            let saved = saved_tables(&checkpoint)?;
            let differences = client.keep_what_fits(&checkpoint, &saved, &mut chosen, &left_out);
            if !is_partial {
                differences.check_none()?;
            }
            let tables = client.tables;
            let staged = chosen
                .iter()
                .try_for_each(|table| directory.stage(tables, table.name(), &saved[table.name()]));
            let read = staged.and_then(|()| client.read(&checkpoint, names.is_none()));
            chosen.iter().for_each(|table| table.note_edit());
            let ending = if read.is_ok() { TableCommand::Commit } else { TableCommand::Discard };
            let ended = if chosen.is_empty() { Ok(Vec::new()) } else { tables.ask_all(&ending) };
            read.and(ended).map(|_| differences)
        });
        loaded.context(|| format!("cannot load the checkpoint {}", path.display()))
    }

    /// Leaves out the keys and tables that the checkpoint does not have in the same form.
    fn keep_what_fits(
        &mut self,
        checkpoint: &Checkpoint,
        saved: &SavedTables,
        tables: &mut Vec<Arc<Table>>,
        left_out: &BTreeSet<String>,
    ) -> Differences {
        let mut differences = Differences::default();
        let known: BTreeSet<&str> = self.keys.iter().map(|key| &*key.text).collect();
        saved_keys(checkpoint)
            .filter(|&key| !known.contains(key) && !left_out.contains(key))
            .for_each(|key| differences.add_unexpected("key", key));
        let known: BTreeSet<&str> = tables.iter().map(|table| table.name()).collect();
        saved
            .keys()
            .filter(|name| !known.contains(name.as_str()) && !left_out.contains(*name))
            .for_each(|name| differences.add_unexpected("table", name));
        self.keys.retain(|key @ KeyLocation { text, layout, .. }| {
            match checkpoint.tensors.get(&tensor_name(key, 0)) {
                Some(weight) if weight.dtype == layout.dtype && weight.shape == layout.shape.extents() => {
                    return true;
                }
                Some(Tensor { dtype, shape, .. }) => differences.add_mismatched(
                    text,
                    format!("its key {text:?} is {dtype} {shape:?}, but the store's is {layout}"),
                ),
                None => differences.add_missing("key", text),
            }
            false
        });
        tables.retain(|table| {
            let name = table.name();
            let own = format!("{} of width {}", table.settings.dtype, table.settings.width);
            match saved.get(name).map(|saved| format!("{} of width {}", saved.dtype, saved.width)) {
                Some(form) if form == own => return true,
                Some(form) => differences
                    .add_mismatched(name, format!("its table {name:?} is {form}, but the store's is {own}")),
                None => differences.add_missing("table", name),
            }
            false
        });
        differences
    }

    /// Unless the load `is_whole`, the store's optimizer is replaced only if one of the keys was saved with it.
    fn read(&mut self, checkpoint: &Checkpoint, is_whole: bool) -> Result<()> {
        self.keys.sort_by_key(|key| key.number);
        let forms: Vec<_> = self.keys.iter().map(|key| forms_of(key, checkpoint)).collect::<Result<_>>()?;
        let own = checkpoint.notes.get(KEY_OPTIMIZERS).map(|text| serde_json::from_str(text)).transpose();
        let own: Vec<OwnOptimizer> =
            own.context(|| "its list of the keys' optimizers is malformed")?.unwrap_or_default();
        let pickles: BTreeMap<&str, &str> = own
            .iter()
            .flat_map(|own| own.keys.iter().map(|key| (&**key, own.optimizer.as_deref().unwrap_or_default())))
            .collect();
        if is_whole || self.keys.iter().any(|key| !pickles.contains_key(&*key.text)) {
            self.begin(checkpoint)?;
        }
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
    let layout = &key.layout;
    let tensors = (0..).map_while(|index| checkpoint.tensors.get_key_value(&tensor_name(key, index)));
    let describe = |(name, tensor): (&String, &Tensor)| {
        let form = TensorForm { dtype: tensor.dtype.code(), per_row: tensor.shape != layout.shape.extents() };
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
