//! The parts of a store's tables that one server holds, and all that can be done to them.

use std::collections::BTreeMap;

use bytemuck::cast_slice;

use super::request::ReadRequest;
use crate::base::{Context, Result, ensure, error};
use crate::optimizer::{RowOptimizer, Spec};
use crate::protocol::tables::{
    RequestKind, TableCommand, TableOptimizer, TableReply, frame, read_numbers, unframe,
};
use crate::server::dedup::CommandDedup;
use crate::table::{Contribution, RowFile, ShardMap, Shards, TablePart, TableSettings, TableStats};

/// About how many ids one reply lists.
const LISTED_IDS: usize = 256 << 10;

pub struct TableSet {
    rank: u32,
    shards: Shards,
    tables: BTreeMap<String, TablePart>,
    optimizer_changes: CommandDedup,
    /// The tables that each worker is loading.
    staged: BTreeMap<u32, BTreeMap<String, TablePart>>,
}

impl TableSet {
    pub fn new(rank: u32, servers: u32) -> Self {
        Self {
            rank,
            shards: ShardMap::even(servers).shards_of(rank),
            tables: BTreeMap::new(),
            optimizer_changes: CommandDedup::default(),
            staged: BTreeMap::new(),
        }
    }

    pub fn stats(&self) -> Vec<TableStats> {
        self.tables.values().map(TablePart::stats).collect()
    }

    /// Lets `work` use a table. An error names it.
    fn with<T>(&mut self, name: &str, work: impl FnOnce(&mut TablePart) -> Result<T>) -> Result<T> {
        let table = self.tables.get_mut(name).ok_or_else(|| error!("there is no table {name:?}"))?;
        work(table).context(|| format!("the table {name:?}"))
    }

    /// Checks that a request suits its tables.
    pub fn check(&mut self, request: &ReadRequest) -> Result<()> {
        request.head.segments.iter().zip(&request.ids).try_for_each(|(segment, ids)| {
            self.with(&segment.table, |table| {
                let width = table.settings().width;
                ensure!(segment.width as usize == width, "its width is {width}, not {}", segment.width);
                table.check_ids(ids)
            })
        })
    }

    /// Hands `emit` the bytes of the reply to a lookup that has been checked.
    pub fn look_up(
        &mut self,
        request: &ReadRequest,
        bytes: &[u8],
        mut emit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        for (at, (segment, ids)) in request.head.segments.iter().zip(&request.ids).enumerate() {
            let uses =
                (request.head.kind == RequestKind::Train).then(|| request.uses(at, bytes)).transpose()?;
            self.with(&segment.table, |table| {
                table.look_up(ids, uses.as_deref(), |row| emit(cast_slice(row)))
            })?;
        }
        Ok(())
    }

    /// Updates a table with the sum of some gradients, if there are any. A step that `ends` counts even if that fails.
    pub fn update<'a>(
        &mut self,
        name: &str,
        gradients: impl IntoIterator<Item = Result<Contribution<'a>>>,
        ends_step: bool,
    ) -> Result<()> {
        self.with(name, |table| {
            let gradients = gradients.into_iter().collect::<Result<Vec<_>>>();
            let updated = gradients.and_then(|all| if all.is_empty() { Ok(()) } else { table.update(&all) });
            if ends_step {
                table.end_step();
            }
            updated
        })
    }

    /// Applies the step of a store's only worker. If a table with a gradient has no optimizer, none changes.
    pub fn step_alone(&mut self, request: &ReadRequest, bytes: &[u8]) -> Result<()> {
        let segments = &request.head.segments;
        let mut with_gradients = segments.iter().filter(|segment| segment.ids.is_some());
        with_gradients
            .try_for_each(|segment| self.with(&segment.table, |table| table.optimizer().map(drop)))?;
        (0..segments.len())
            .try_for_each(|at| self.update(&segments[at].table, request.contribution(at, bytes), true))
    }

    /// Carries out a command from the worker of this rank, and returns the reply's body.
    pub fn execute(&mut self, worker: u32, body: &[u8]) -> Result<Vec<u8>> {
        let (command, start) = unframe(body)?;
        let arrays = &body[start..];
        let mut reply = TableReply::default();
        let mut listed = Vec::new();
        match command {
            TableCommand::Create { table, width, settings } => {
                self.create(TableSettings::parse(&table, width, &settings)?)?
            }
            TableCommand::Optimizer { tables, change, steps } => {
                if self.optimizer_changes.recognise(worker, &(&tables, &change), steps).is_none() {
                    self.change_optimizers(&tables, &change)?;
                    self.optimizer_changes.record(worker, &(&tables, &change), steps);
                }
            }
            TableCommand::Describe { table } => {
                (reply.stats, reply.last_save) =
                    self.with(&table, |table| Ok((table.stats(), table.last_save())))?
            }
            TableCommand::ListIds { table, shard } => {
                (listed, reply.next_shard) = self.with(&table, |table| table.list_ids(shard, LISTED_IDS))?
            }
            TableCommand::SetRows { table, ids } => {
                let parts = arrays.split_at_checked(ids.saturating_mul(8));
                let (ids, values) = parts.ok_or_else(|| error!("a command has fewer than its {ids} ids"))?;
                self.with(&table, |table| table.set_rows(&read_numbers(ids)?, &read_numbers(values)?))?
            }
            TableCommand::RemoveRows { table } => {
                self.with(&table, |table| read_numbers(arrays).map(|ids| table.remove_rows(&ids)))?
            }
            TableCommand::Save { table, directory, file_stem, number, base } => {
                let name = format!("{file_stem}-server{}.{}", self.rank, RowFile::EXTENSION);
                reply.saved = Some(self.with(&table, |table| table.save(&directory, name, number, base))?);
            }
            TableCommand::Stage { table, directory, saved } => {
                let loaded = self.with(&table, |table| table.loaded(&directory, &saved))?;
                self.staged.entry(worker).or_default().insert(table, loaded);
            }
            TableCommand::Commit => {
                self.optimizer_changes.supersede();
                self.tables.extend(self.staged.remove(&worker).unwrap_or_default());
            }
            TableCommand::Discard => drop(self.staged.remove(&worker)),
        }
        Ok([&frame(&reply)?, cast_slice(&listed)].concat())
    }

    fn create(&mut self, settings: TableSettings) -> Result<()> {
        match self.tables.get(&settings.name).map(TablePart::settings) {
            Some(first) => ensure!(*first == settings, "another worker has created it with other settings"),
            None => drop(
                self.tables.insert(settings.name.clone(), TablePart::new(settings, self.shards.clone())?),
            ),
        }
        Ok(())
    }

    /// Nothing changes unless the change suits every table.
    fn change_optimizers(&mut self, names: &[String], change: &TableOptimizer) -> Result<()> {
        let plan = |table: &mut TablePart| match change {
            TableOptimizer::Set(pickle) => {
                pickle.as_ref().map(|text| Spec::from_pickle(text.as_bytes())).transpose()
            }
            TableOptimizer::Update(settings) => table.optimizer()?.changed(settings).map(Some),
        };
        let specs = names.iter().map(|name| self.with(name, plan)).collect::<Result<Vec<_>>>()?;
        names.iter().zip(specs).try_for_each(|(name, spec)| {
            self.with(name, |table| match (change, spec) {
                (TableOptimizer::Update(_), Some(spec)) => {
                    table.update_optimizer(spec);
                    Ok(())
                }
                (_, spec) => {
                    let width = table.settings().width;
                    table.set_optimizer(spec.map(|spec| RowOptimizer::new(spec, width)).transpose()?)
                }
            })
        })
    }
}
