//! The tables of a checkpoint. Servers write and read their rows in a directory beside the file, which lists them.
//!
//! A save only adds files there. Those that no longer count are removed once the new file is in place.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::Checkpoint;
use crate::base::{Context, Error, Result, error};
use crate::protocol::tables::TableCommand;
use crate::store::tables::{Table, Tables};
use crate::table::{RowFile, SavedTable, TableSave};

/// The metadata entry that holds the [`SavedTables`].
pub const TABLES: &str = "tables";
/// After so many deltas a table is saved whole.
const MOST_DELTAS: usize = 100;
/// So it is once they have this many bytes, and twice as many as the table.
const LEAST_OUTGROWN_BYTES: u64 = 1 << 20;

pub type SavedTables = BTreeMap<String, SavedTable>;

pub fn saved_tables(checkpoint: &Checkpoint) -> Result<SavedTables> {
    let tables = checkpoint.notes.get(TABLES).map(|text| serde_json::from_str(text)).transpose();
    Ok(tables.context(|| "its list of tables is malformed")?.unwrap_or_default())
}

/// The directory of a checkpoint's rows. It is locked, so that one save cannot remove the files of another, or of a load.
pub struct RowDirectory {
    path: PathBuf,
    /// The directory may not exist, and some file systems have no locks.
    lock: Option<File>,
}

/// Closing the file is not enough, since a forked child may have it too.
impl Drop for RowDirectory {
    fn drop(&mut self) {
        self.lock.iter().for_each(|lock| drop(lock.unlock()));
    }
}

fn directory_of(checkpoint: &Path) -> PathBuf {
    let mut path = checkpoint.as_os_str().to_owned();
    path.push(".tables");
    path.into()
}

impl RowDirectory {
    pub fn for_saving(checkpoint: &Path, has_tables: bool) -> Result<Self> {
        let path = directory_of(checkpoint);
        if has_tables {
            std::fs::create_dir_all(&path).context(|| format!("cannot make {}", path.display()))?;
        }
        Ok(Self { lock: File::create(path.join("lock")).ok().filter(|file| file.lock().is_ok()), path })
    }

    pub fn for_loading(checkpoint: &Path) -> Self {
        let path = directory_of(checkpoint);
        Self { lock: File::open(path.join("lock")).ok().filter(|file| file.lock_shared().is_ok()), path }
    }

    /// Has the servers write the `chosen` tables, as deltas to those in `earlier` where they can. The new files have
    /// this `number` in their names, and are on disk when it returns.
    pub fn save(
        &self,
        tables: &Tables,
        chosen: &[Arc<Table>],
        mut earlier: SavedTables,
        number: u64,
    ) -> Result<SavedTables> {
        let mut saved = SavedTables::new();
        for (at, table) in chosen.iter().enumerate() {
            let name = table.name().to_owned();
            let saves = match earlier.remove(&name) {
                Some(saved) if self.can_extend(tables, &name, &saved)? => saved.saves,
                _ => Vec::new(),
            };
            let command = TableCommand::Save {
                table: name.clone(),
                directory: self.path.clone(),
                file_stem: format!("{}-table{at}", prefix(number)),
                number,
                base: saves.last().map(|save| save.number),
            };
            let replies = tables.ask_all(&command)?;
            let mut parts = replies.into_iter().filter_map(|reply| reply.saved);
            let first =
                parts.next().ok_or_else(|| error!("the servers have not saved the table {name:?}"))?;
            let mut whole =
                parts.try_fold(first, SavedTable::merged).context(|| format!("the table {name:?}"))?;
            self.check(&whole.saves).context(|| "the servers must share the directory with this worker")?;
            whole.saves.splice(..0, saves);
            saved.insert(name, whole);
        }
        if !saved.is_empty() {
            File::open(&self.path).and_then(|directory| directory.sync_all()).map_err(Error::new)?;
        }
        Ok(saved)
    }

    /// Whether a delta can follow the table's saves, and is worth it.
    fn can_extend(&self, tables: &Tables, name: &str, saved: &SavedTable) -> Result<bool> {
        let saves = &saved.saves;
        let Some(last) = saves.last().filter(|_| saves.len() <= MOST_DELTAS && self.check(saves).is_ok())
        else {
            return Ok(false);
        };
        let parts = tables.describe_parts(name)?;
        let row_bytes = 12 + 4 * u64::from(saved.record_words);
        let held: u64 =
            parts.iter().map(|part| part.stats.rows * row_bytes + 12 * part.stats.candidates).sum();
        let in_deltas: u64 = saves[1..].iter().flat_map(|save| &save.files).map(|file| file.bytes).sum();
        Ok(parts.iter().all(|part| part.last_save == Some(last.number))
            && in_deltas <= (2 * held).max(LEAST_OUTGROWN_BYTES))
    }

    fn check(&self, saves: &[TableSave]) -> Result<()> {
        saves.iter().flat_map(|save| &save.files).try_for_each(|file| file.check(&self.path))
    }

    /// Has the servers read a table, and keep it aside.
    pub fn stage(&self, tables: &Tables, name: &str, saved: &SavedTable) -> Result<()> {
        let stage = TableCommand::Stage {
            table: name.to_owned(),
            directory: self.path.clone(),
            saved: saved.clone(),
        };
        tables.ask_all(&stage).map(drop)
    }

    /// Removes the files of a save that has failed.
    pub fn remove_save(&self, number: u64) {
        self.remove(|name| name.starts_with(&prefix(number)));
    }

    /// Removes the files of earlier saves, and of those that were killed.
    pub fn keep_only(&self, saved: &SavedTables) {
        let files = saved.values().flat_map(|table| &table.saves).flat_map(|save| &save.files);
        let kept: BTreeSet<&str> = files.map(|file| &*file.name).collect();
        self.remove(|name| !kept.contains(name));
    }

    /// A file that stays only takes up room.
    fn remove(&self, is_unwanted: impl Fn(&str) -> bool) {
        for entry in self.path.read_dir().into_iter().flatten().flatten() {
            let is_rows = entry.path().extension().is_some_and(|end| end == RowFile::EXTENSION);
            if is_rows && entry.file_name().to_str().is_some_and(&is_unwanted) {
                std::fs::remove_file(entry.path()).ok();
            }
        }
    }
}

fn prefix(number: u64) -> String {
    format!("{number:016x}")
}
