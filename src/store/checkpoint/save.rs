//! Copies every key from the servers into a new file, which takes the old one's place only when whole.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use super::atomic_file::{AtomicFile, destination};
use super::client::{Ask, CheckpointClient, Selection};
use super::file::{Checkpoint, FORMAT};
use super::names::{
    Counts, KEY_OPTIMIZERS, OwnOptimizer, counts_name, saved_keys, shard_bytes, shards_name, tensor_name,
    tensor_shape,
};
use super::tables::{RowDirectory, SavedTables, TABLES, saved_tables};
use crate::base::limits::ensure_memory;
use crate::base::{Context, Error, Result, bail, ensure};
use crate::protocol::checkpoint::{CheckpointMessage, CheckpointStep, TensorForm};
use crate::tensor::DType;
use crate::worker::KeyLocation;

/// In an asynchronous store, a key can get its first optimizer state in the middle of a save.
const ATTEMPTS: usize = 3;

/// What a file has room for, of one key.
#[derive(Default)]
struct Plan {
    forms: Vec<TensorForm>,
    has_shards: bool,
}

/// Whether the key's highest counts would not say it all.
fn needs_shards(counts: &[Counts]) -> bool {
    counts.iter().any(|shard| *shard != counts[0] || shard.carried.is_some())
}

impl CheckpointClient<'_> {
    pub fn save(self, path: &Path, names: Option<&[&str]>, is_delta: bool) -> Result<()> {
        let saved = self.then_discard(|client| {
            let Selection { tables: chosen, left_out } = client.select(names)?;
            client.tables.settle(&chosen)?;
            let path = destination(path)?;
            let directory = RowDirectory::for_saving(&path, !chosen.is_empty())?;
            let (keys, earlier) = is_delta.then(|| contents_at(&path)).flatten().unwrap_or_default();
            if let Some(lost) = keys.iter().chain(earlier.keys()).find(|name| left_out.contains(*name)) {
                bail!("it has {lost:?} too, which this delta would drop; name that as well, or save to another path");
            }
            let number = getrandom::u64().map_err(Error::new)?;
            let written = directory.save(client.tables, &chosen, earlier, number).and_then(|tables| {
                let has_keys = names.is_none() || !client.keys.is_empty();
                client.write_until_it_fits(&path, &tables, has_keys).map(|new| (new, tables))
            });
            let (new, tables) = written.inspect_err(|_| directory.remove_save(number))?;
            new.publish().map(|()| directory.keep_only(&tables)).map_err(Error::new)
        });
        saved.context(|| format!("cannot save the checkpoint {}", path.display()))
    }

    fn write_until_it_fits<'a>(
        &mut self,
        path: &'a Path,
        tables: &SavedTables,
        has_keys: bool,
    ) -> Result<AtomicFile<'a>> {
        for attempt in 0..ATTEMPTS {
            // The store's optimizer goes with its keys.
            let mut notes = if has_keys { self.optimizer_notes()? } else { BTreeMap::new() };
            if !tables.is_empty() {
                notes.insert(TABLES.to_owned(), serde_json::to_string(tables).map_err(Error::new)?);
            }
            let new = AtomicFile::new(path).map_err(Error::new)?;
            if self.write(&new.file, notes, attempt > 0)? {
                return Ok(new);
            }
        }
        bail!("the optimizer's state kept changing its form")
    }

    /// Returns whether the keys still fitted the file that was laid out for them. A store that `is_changing`
    /// gets room for the counts of every shard.
    fn write(&mut self, file: &File, mut notes: BTreeMap<String, String>, is_changing: bool) -> Result<bool> {
        let mut own_optimizers = BTreeMap::<Vec<u8>, Vec<String>>::new();
        let mut tensors = Vec::new();
        let mut plans = Vec::new();
        ensure_memory(self.keys.iter().map(|key| 2048 + 8 * key.text.len()).sum())?;
        for key in &self.keys {
            let describe =
                |server| (self.ask)(server, CheckpointMessage::new(CheckpointStep::Describe, key.number));
            let mut shards =
                key.placement.0.iter().map(|shard| shard.server).map(describe).collect::<Result<Vec<_>>>()?;
            let counts: Vec<Counts> = shards.iter().map(Counts::of).collect();
            if let Some(pickle) = shards.iter_mut().find_map(|shard| shard.own_optimizer.take()) {
                own_optimizers.entry(pickle).or_default().push(key.text.clone());
            }
            // A server whose shard has had no update yet has no state, which is the same as zeros.
            let forms =
                shards.into_iter().map(|shard| shard.tensors).max_by_key(Vec::len).unwrap_or_default();
            for (index, &form) in forms.iter().enumerate() {
                tensors.push((
                    tensor_name(key, index),
                    DType::from_code(form.dtype)?,
                    tensor_shape(key, form),
                ));
            }
            tensors.push((counts_name(key), DType::I64, vec![2]));
            let has_shards = is_changing || needs_shards(&counts);
            tensors.extend(has_shards.then(|| (shards_name(key), DType::I64, vec![counts.len(), 4])));
            plans.push(Plan { forms, has_shards });
        }
        // A file has the oldest version that can hold it, so that older releases can read it.
        let is_plain = own_optimizers.is_empty() && !plans.iter().any(|plan| plan.has_shards);
        let version = if notes.contains_key(TABLES) {
            3
        } else if is_plain {
            1
        } else {
            2
        };
        if !own_optimizers.is_empty() {
            let listed = |(pickle, keys): (Vec<u8>, _)| OwnOptimizer {
                optimizer: (!pickle.is_empty()).then(|| String::from_utf8_lossy(&pickle).into_owned()),
                keys,
            };
            let list: Vec<_> = own_optimizers.into_iter().map(listed).collect();
            notes.insert(KEY_OPTIMIZERS.to_owned(), serde_json::to_string(&list).map_err(Error::new)?);
        }
        let checkpoint = Checkpoint::create(file, (FORMAT, version), notes, tensors)?;
        for (key, plan) in self.keys.iter().zip(plans) {
            if !copy_key(self.ask, key, &plan, &checkpoint)? {
                return Ok(false);
            }
        }
        checkpoint.seal().map(|()| true)
    }

    fn optimizer_notes(&mut self) -> Result<BTreeMap<String, String>> {
        let replies = self.ask_all(CheckpointStep::GetOptimizer)?;
        let Some(first) = replies.first().filter(|reply| reply.updates.is_some()) else {
            return Ok(BTreeMap::new());
        };
        // As bits, a float survives JSON exactly.
        let progress: Vec<_> =
            replies.iter().map(|reply| (reply.updates, reply.carried.map(f64::to_bits))).collect();
        let pickle = String::from_utf8_lossy(&first.bytes).into_owned();
        let progress = serde_json::to_string(&progress).map_err(Error::new)?;
        Ok([("optimizer".to_owned(), pickle), ("progress".to_owned(), progress)].into())
    }
}

/// The keys and the tables of the checkpoint that is there now, if it is sound.
fn contents_at(path: &Path) -> Option<(Vec<String>, SavedTables)> {
    let file = File::open(path).ok()?;
    let checkpoint = Checkpoint::open(&file).ok()?;
    Some((saved_keys(&checkpoint).map(str::to_owned).collect(), saved_tables(&checkpoint).ok()?))
}

fn copy_key(ask: Ask, key: &KeyLocation, plan: &Plan, checkpoint: &Checkpoint) -> Result<bool> {
    let mut counts = Vec::new();
    for shard in &key.placement.0 {
        let exported = ask(shard.server, CheckpointMessage::new(CheckpointStep::Export, key.number))?;
        if !plan.forms.starts_with(&exported.tensors) {
            return Ok(false);
        }
        counts.push(Counts::of(&exported));
        for (index, &form) in exported.tensors.iter().enumerate() {
            let bytes = shard_bytes(key, form, shard)?;
            let name = tensor_name(key, index);
            let mut done = 0;
            while done < bytes.len() {
                let read = CheckpointMessage::new(CheckpointStep::Read, key.number);
                let block = ask(
                    shard.server,
                    CheckpointMessage { tensor: index as u32, offset: done as u64, ..read },
                )?
                .bytes;
                ensure!(
                    (1..=bytes.len() - done).contains(&block.len()),
                    "server{} holds another size of {name:?} than this worker",
                    shard.server
                );
                checkpoint.write(&name, bytes.start + done, &block)?;
                done += block.len();
            }
        }
    }
    if plan.has_shards {
        let rows = key.placement.0.iter().zip(&counts);
        let words =
            rows.flat_map(|(shard, counts)| [shard.elements.end as u64].into_iter().chain(counts.words()));
        checkpoint.write_words(&shards_name(key), words)?;
    }
    let highest = counts.iter().copied().fold(Counts::default(), Counts::merged);
    checkpoint.write_words(&counts_name(key), highest.words().into_iter().take(2))?;
    Ok(plan.has_shards || !needs_shards(&counts))
}
