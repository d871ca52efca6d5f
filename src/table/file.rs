//! A part's rows in a file, whole or as a delta, and what a checkpoint says of those files.
//!
//! `docs/checkpoints.md` describes both. Files are streamed, so neither saving nor loading needs memory besides the rows.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};

use super::index::BATCH;
use super::part::TablePart;
use super::shards::Shards;
use super::slab::{HEADER_WORDS, Header, header_of, id_of};
use super::usage::Usage;
use crate::base::limits::{ensure_file_size, ensure_memory};
use crate::base::{Context, Error, Result, ensure, error};
use crate::optimizer::{RowOptimizer, Spec};

const MAGIC: u64 = u64::from_le_bytes(*b"KVSROWS1");
/// The magic, the words of a record, how many removed ids, rows and candidates follow, and 1 if those are all candidates.
type Preamble = [u64; 6];
const BUFFER_BYTES: usize = 1 << 20;

/// A table in a checkpoint.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SavedTable {
    pub width: usize,
    pub dtype: String,
    /// The text of its pickle, and how many updates it has made.
    pub optimizer: Option<String>,
    pub updates: u64,
    pub steps: u64,
    pub rows: u64,
    /// The most rows that it was allowed, and the 4-byte words of each one's values and state.
    pub cap: u64,
    pub record_words: u32,
    /// The whole table, and then each delta.
    pub saves: Vec<TableSave>,
}

impl SavedTable {
    /// Two servers' parts of one save, together.
    pub fn merged(mut self, other: Self) -> Result<Self> {
        ensure!(
            self.record_words == other.record_words,
            "its servers have different optimizers; set one again"
        );
        self.rows += other.rows;
        self.steps = self.steps.max(other.steps);
        self.updates = self.updates.max(other.updates);
        self.saves.iter_mut().zip(other.saves).for_each(|(ours, theirs)| ours.files.extend(theirs.files));
        Ok(self)
    }
}

/// The files that the servers wrote at one time.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TableSave {
    /// A random number, by which a server knows the save that its changes are since.
    pub number: u64,
    pub files: Vec<RowFile>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RowFile {
    pub name: String,
    pub shards: Shards,
    pub bytes: u64,
    pub crc32: u32,
}

impl RowFile {
    pub const EXTENSION: &str = "rows";

    /// Checks that it is there, with its size.
    pub fn check(&self, directory: &Path) -> Result<()> {
        let path = path_of(directory, &self.name)?;
        let found = path.metadata().context(|| format!("cannot find {}", path.display()))?;
        ensure!(found.is_file(), "{} is not a regular file", path.display());
        ensure!(
            found.len() == self.bytes,
            "{} is damaged: it has {} bytes, not {}",
            path.display(),
            found.len(),
            self.bytes
        );
        Ok(())
    }
}

fn path_of(directory: &Path, name: &str) -> Result<std::path::PathBuf> {
    let is_plain =
        !name.contains('/') && Path::new(name).extension().is_some_and(|end| end == RowFile::EXTENSION);
    ensure!(is_plain, "{name:?} is no name for a file of rows");
    Ok(directory.join(name))
}

/// A file, and the checksum of what has passed through it.
struct Summed(File, crc32fast::Hasher);

impl Write for Summed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Summed {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }
}

fn file_bytes([_, words, removed, rows, candidates, _]: Preamble) -> u128 {
    let [words, removed, rows, candidates] = [words, removed, rows, candidates].map(u128::from);
    size_of::<Preamble>() as u128 + 8 * removed + 4 * (HEADER_WORDS as u128 + words) * rows + 12 * candidates
}

impl TablePart {
    /// The save that a delta could follow.
    pub fn last_save(&self) -> Option<u64> {
        self.rows.changes().map(|changes| changes.since)
    }

    /// Writes a new file for the save with this `number`: the changes since the save `base`, or else every row. The
    /// result describes only this part.
    pub fn save(
        &mut self,
        directory: &Path,
        name: String,
        number: u64,
        base: Option<u64>,
    ) -> Result<SavedTable> {
        ensure!(
            base.is_none() || base == self.last_save(),
            "it has been saved or loaded by another call meanwhile"
        );
        ensure_memory(2 * BUFFER_BYTES)?;
        let path = path_of(directory, &name)?;
        ensure!(
            directory.is_dir(),
            "it cannot see {}; servers must share the directory with the worker",
            directory.display()
        );
        let (bytes, crc32) =
            self.write_file(&path, base.is_some()).context(|| format!("cannot write {}", path.display()))?;
        self.rows.mark_saved(number);
        self.candidates.mark_saved();
        let pickle = |optimizer: &RowOptimizer| optimizer.spec.to_pickle_text();
        Ok(SavedTable {
            width: self.layout.width,
            dtype: self.layout.dtype.to_string(),
            optimizer: self.optimizer.as_ref().map(pickle),
            updates: self.optimizer.as_ref().map_or(0, |optimizer| optimizer.updates),
            steps: self.counts.steps,
            rows: self.rows.len().into(),
            cap: self.cap(),
            record_words: self.layout.words() as u32,
            saves: vec![TableSave {
                number,
                files: vec![RowFile { name, shards: self.shards.clone(), bytes, crc32 }],
            }],
        })
    }

    fn write_file(&self, path: &Path, is_delta: bool) -> io::Result<(u64, u32)> {
        let (slab, changes) = (self.rows.slab(), self.rows.changes().filter(|_| is_delta));
        let removed = changes.map_or(&[][..], |changes| &changes.removed);
        let rows = changes.map_or(slab.len() as usize, |changes| changes.changed.count_ones(..));
        let changed_counts = self.candidates.changes().filter(|_| is_delta);
        let counts = changed_counts.as_ref().map_or(self.candidates.len(), ExactSizeIterator::len);
        let [words, removals, rows, candidates] =
            [self.layout.words(), removed.len(), rows, counts].map(|count| count as u64);
        let preamble = [MAGIC, words, removals, rows, candidates, changed_counts.is_none().into()];
        let bytes = file_bytes(preamble) as u64;
        ensure_file_size(bytes)?;
        let mut out =
            BufWriter::with_capacity(BUFFER_BYTES, Summed(File::create_new(path)?, Default::default()));
        out.write_all(bytes_of(&preamble))?;
        out.write_all(cast_slice(removed))?;
        let mut write_row = |slot: u32| {
            out.write_all(bytes_of(slab.header(slot)))
                .and_then(|()| out.write_all(cast_slice(slab.record(slot))))
        };
        match changes {
            Some(changes) => changes.changed.ones().try_for_each(|slot| write_row(slot as u32))?,
            None => (0..slab.len()).try_for_each(write_row)?,
        }
        let write_count = |(id, sightings): (u64, u32)| out.write_all(bytes_of(&header_of(id, sightings)));
        match changed_counts {
            Some(mut changed) => changed.try_for_each(write_count)?,
            None => self.candidates.iter().try_for_each(write_count)?,
        }
        let Summed(file, crc) = out.into_inner()?;
        file.sync_all().map(|()| (bytes, crc.finalize()))
    }

    /// A part with this one's settings and counts, and with the saved table's rows and optimizer.
    pub fn loaded(&self, directory: &Path, saved: &SavedTable) -> Result<Self> {
        let mut part = Self::new(self.settings.clone(), self.shards.clone())?;
        let restore = |pickle: &String| {
            let mut optimizer = RowOptimizer::new(Spec::from_pickle(pickle.as_bytes())?, self.layout.width)?;
            optimizer.updates = saved.updates.min(i64::MAX as u64);
            Ok(optimizer)
        };
        part.set_optimizer(saved.optimizer.as_ref().map(restore).transpose()?)?;
        // A server keeps more rows than its share if it gets them. So a table that refuses may be a little over its cap.
        let (rows, cap) = (saved.rows, part.cap());
        ensure!(rows <= cap || saved.cap <= cap, "its {rows} rows are more than its cap of {cap}");
        part.counts = self.counts.clone();
        part.counts.steps = saved.steps.min(i64::MAX as u64);
        ensure_memory(2 * BUFFER_BYTES)?;
        for save in &saved.saves {
            for file in save.files.iter().filter(|file| file.shards.overlaps(&self.shards)) {
                file.check(directory)?;
                let path = directory.join(&file.name);
                part.read_file(&path, file).context(|| format!("cannot read {}", path.display()))?;
            }
        }
        part.rows.mark_saved(saved.saves.last().ok_or_else(|| error!("it has no files"))?.number);
        part.candidates.mark_saved();
        // A table that was saved without an optimizer keeps the one that it has.
        if let (None, Some(own)) = (&part.optimizer, &self.optimizer) {
            part.set_optimizer(Some(RowOptimizer::new(own.spec.clone(), self.layout.width)?))?;
        }
        Ok(part)
    }

    /// Takes what a file has for this part's shards.
    fn read_file(&mut self, path: &Path, file: &RowFile) -> Result<()> {
        let opened = Summed(File::open(path).map_err(Error::new)?, Default::default());
        let mut input = BufReader::with_capacity(BUFFER_BYTES, opened);
        let mut read = |bytes: &mut [u8]| input.read_exact(bytes).map_err(Error::new);
        let mut preamble = Preamble::default();
        read(bytes_of_mut(&mut preamble))?;
        let [magic, words, removed, rows, candidates, has_all_candidates] = preamble;
        let fits = magic == MAGIC
            && words == self.layout.words() as u64
            && file_bytes(preamble) == file.bytes.into();
        ensure!(fits, "it is damaged: its first bytes do not describe it");
        let (hasher, shards) = (self.rows.hasher(), self.shards.clone());
        let is_ours = |id: u64| shards.contains(hasher.shard(id));
        for _ in 0..removed {
            let mut id = 0u64;
            read(bytes_of_mut(&mut id))?;
            self.rows.remove_id(id);
        }
        let row_words = HEADER_WORDS + self.layout.words();
        let mut batch = vec![0u32; BATCH.min(BUFFER_BYTES / 4 / row_words).max(1) * row_words];
        for first in (0..rows as usize * row_words).step_by(batch.len()) {
            let len = batch.len().min(rows as usize * row_words - first);
            read(cast_slice_mut(&mut batch[..len]))?;
            let all = batch[..len].chunks_exact(row_words).filter_map(<[u32]>::split_first_chunk);
            let own = all.filter(|(header, _)| is_ours(id_of(header)));
            self.rows.prefetch_ids(own.clone().map(|(header, _)| id_of(header)));
            for (header, record) in own {
                let (id, usage) = (id_of(header), Usage(header[2]));
                let slot = self.rows.find(id).map_or_else(|| self.rows.insert(id, usage, None), Ok)?;
                self.rows.touch(slot, usage);
                self.rows.record_mut(slot).copy_from_slice(record);
            }
        }
        let mut header = Header::default();
        if has_all_candidates != 0 {
            self.candidates.retain(|id| !file.shards.contains(hasher.shard(id)));
        }
        for _ in 0..candidates {
            read(bytes_of_mut(&mut header))?;
            self.candidates.take(id_of(&header));
            if header[2] > 0 && is_ours(id_of(&header)) {
                self.candidates.put(id_of(&header), header[2]);
            }
        }
        ensure!(input.into_inner().1.finalize() == file.crc32, "it is damaged: its checksum does not match");
        Ok(())
    }
}
