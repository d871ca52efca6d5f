//! The parts of a store's tables that one server holds, and all that can be done to them.

use std::collections::BTreeMap;

use bytemuck::{cast_slice, try_cast_slice_mut};

use super::request::ReadRequest;
use crate::base::limits::ensure_lasting_memory;
use crate::base::{Context, HelperThreads, Result, bail, ensure, error};
use crate::optimizer::{RowOptimizer, Spec};
use crate::protocol::tables::{TableCommand, TableOptimizer, TableReply, frame, read_numbers, unframe};
use crate::server::dedup::CommandDedup;
use crate::table::{
    Contribution, OptimizerPlan, RowFile, ShardMap, Shards, TablePart, TableSettings, TableStats,
};

/// About how many ids one reply lists.
const LISTED_IDS: usize = 256 << 10;
/// Fewer ids than this are not worth waking another thread.
const LEAST_SHARED_IDS: usize = 4 << 10;

/// What a round does to one table.
pub struct TableUpdate<'a> {
    /// They are summed. If there are none, the optimizer does not count an update.
    pub gradients: Result<Vec<Contribution<'a>>>,
    /// Whether the table counts a step, even if the update fails.
    pub ends_step: bool,
    /// What their sum is multiplied by.
    pub factor: f32,
}

pub struct TableSet {
    helpers: HelperThreads,
    rank: u32,
    shards: Shards,
    tables: BTreeMap<String, TablePart>,
    pub(super) optimizer_changes: CommandDedup,
    /// The tables that each worker is loading.
    staged: BTreeMap<u32, BTreeMap<String, TablePart>>,
}

impl TableSet {
    /// The set of the server `rank`, which may use so many `threads` at once.
    pub fn new(rank: u32, servers: u32, threads: usize) -> Self {
        Self {
            helpers: HelperThreads::new("table", threads - 1),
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

    pub(super) fn names(&self) -> Vec<String> {
        self.tables.keys().cloned().collect()
    }

    pub(super) fn get(&mut self, name: &str) -> Option<&mut TablePart> {
        self.tables.get_mut(name)
    }

    /// The tables that the worker of this rank is loading.
    pub(super) fn staged_names(&self, worker: u32) -> Vec<String> {
        self.staged.get(&worker).into_iter().flat_map(BTreeMap::keys).cloned().collect()
    }

    pub(super) fn forget_staged(&mut self) {
        self.staged.clear();
    }

    pub(super) fn keep_journals(&mut self, are_kept: bool) {
        self.tables.values_mut().for_each(|table| table.keep_journal(are_kept));
    }

    /// Makes a table without rows, in place of any of that name.
    pub(super) fn replace(
        &mut self,
        name: &str,
        width: u32,
        settings: &[(String, String)],
        pickle: Option<&str>,
    ) -> Result<()> {
        let mut table = TablePart::new(TableSettings::parse(name, width, settings)?, self.shards.clone())?;
        let read = |text: &str| RowOptimizer::new(Spec::from_pickle(text.as_bytes())?, width as usize);
        table.set_optimizer(pickle.map(read).transpose()?)?;
        self.tables.insert(name.to_owned(), table);
        Ok(())
    }

    /// Lets `work` use a table. An error names it.
    pub(super) fn with<T>(
        &mut self,
        name: &str,
        work: impl FnOnce(&mut TablePart) -> Result<T>,
    ) -> Result<T> {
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

    /// Does each job on its table, and gives the outcomes in order. Tables are worked on side by side if the jobs have
    /// enough `ids` between them.
    fn run<Job: Send>(
        &mut self,
        jobs: Vec<(&str, Job)>,
        ids: usize,
        work: impl Fn(&mut TablePart, Job) -> Result<()> + Sync,
    ) -> Vec<Result<()>> {
        let mut outcomes: Vec<_> = jobs.iter().map(|_| Ok(())).collect();
        let mut by_table = BTreeMap::<&str, Vec<_>>::new();
        jobs.into_iter()
            .zip(&mut outcomes)
            .for_each(|((name, job), outcome)| by_table.entry(name).or_default().push((job, outcome)));
        let mut tables: Vec<_> = self
            .tables
            .iter_mut()
            .filter_map(|(name, table)| Some((table, by_table.remove(&**name)?)))
            .collect();
        let work_on = |(table, jobs): &mut (&mut TablePart, Vec<(Job, &mut Result<()>)>)| {
            for (job, outcome) in jobs.drain(..) {
                *outcome = work(table, job).context(|| format!("the table {:?}", table.settings().name));
            }
        };
        if ids < LEAST_SHARED_IDS {
            tables.iter_mut().for_each(work_on)
        } else {
            self.helpers.for_each(&mut tables, work_on)
        }
        outcomes
    }

    /// Writes the reply to a lookup that has been checked.
    pub fn look_up(&mut self, request: &ReadRequest, reply: &mut [u8]) -> Result<()> {
        let mut rest: &mut [f32] =
            try_cast_slice_mut(reply).map_err(|_| error!("the reply's place is not aligned"))?;
        let mut jobs = Vec::new();
        for (at, (segment, ids)) in request.head.segments.iter().zip(&request.ids).enumerate() {
            let rows = rest.split_off_mut(..ids.len() * segment.width as usize);
            jobs.push((
                &*segment.table,
                (
                    ids,
                    request.uses.get(at).and_then(Option::as_ref),
                    rows.ok_or_else(|| error!("the reply's place is too small"))?,
                ),
            ));
        }
        let ids = request.ids.iter().map(Vec::len).sum();
        self.run(jobs, ids, |table, (ids, uses, rows)| table.look_up(ids, uses.map(Vec::as_slice), rows))
            .into_iter()
            .collect()
    }

    /// Makes some tables' updates, and gives each one's outcome.
    pub fn update(&mut self, updates: Vec<(&str, TableUpdate)>) -> Vec<Result<()>> {
        let gradients = updates.iter().flat_map(|(_, update)| update.gradients.iter().flatten());
        let ids = gradients.map(|gradient| gradient.ids.len()).sum();
        self.run(updates, ids, |table, TableUpdate { gradients, ends_step, factor }| {
            let updated =
                gradients.and_then(|all| if all.is_empty() { Ok(()) } else { table.update(&all, factor) });
            if ends_step {
                table.end_step();
            }
            updated
        })
    }

    /// Applies the step of a store's only worker. If a table with a gradient has no optimizer, none changes.
    pub fn step_alone(&mut self, request: &ReadRequest) -> Result<()> {
        let mut updates = Vec::new();
        for (at, segment) in request.head.segments.iter().enumerate() {
            if segment.ids.is_some() {
                self.with(&segment.table, |table| table.optimizer().map(drop))?;
            }
            let gradients = request.contribution(at, true).into_iter().collect();
            updates.push((&*segment.table, TableUpdate { gradients, ends_step: true, factor: 1.0 }));
        }
        self.update(updates).into_iter().collect()
    }

    /// Carries out a command from the worker of this rank, and returns the reply's body.
    pub fn execute(&mut self, worker: u32, body: &[u8]) -> Result<Vec<u8>> {
        let (command, start) = unframe(body)?;
        let arrays = &body[start..];
        let mut reply = TableReply::default();
        let mut listed = Vec::new();
        let mut rows = Vec::new();
        match command {
            TableCommand::Create { table, width, settings } => {
                self.create(TableSettings::parse(&table, width, &settings)?)?
            }
            TableCommand::Optimizer { tables, change, steps, is_dry_run: true } => {
                if self.optimizer_changes.original(worker, &(&tables, &change), steps).is_none() {
                    self.plan_optimizers(&tables, &change)?;
                }
            }
            TableCommand::Optimizer { tables, change, steps, .. } => {
                if self.optimizer_changes.recognise(worker, &(&tables, &change), steps).is_none() {
                    for (name, plan) in tables.iter().zip(self.plan_optimizers(&tables, &change)?) {
                        self.with(name, |table| table.change_optimizer(plan))?;
                    }
                    self.optimizer_changes.record(worker, &(&tables, &change), steps);
                }
            }
            TableCommand::ReadRows { table } => {
                (rows, reply.absent) = self.with(&table, |table| table.read_rows(&read_numbers(arrays)?))?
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
        Ok([&frame(&reply)?, cast_slice(&listed), cast_slice(&rows)].concat())
    }

    fn create(&mut self, settings: TableSettings) -> Result<()> {
        if let Some(first) = self.tables.get(&settings.name) {
            let difference = first.settings().difference(&settings);
            return difference
                .map_or(Ok(()), |setting| bail!("another worker has created it with another {setting}"));
        }
        self.tables.insert(settings.name.clone(), TablePart::new(settings, self.shards.clone())?);
        Ok(())
    }

    /// What a change comes to for each table, if it suits them all and there is memory for it.
    fn plan_optimizers(&mut self, names: &[String], change: &TableOptimizer) -> Result<Vec<OptimizerPlan>> {
        let mut bytes = 0;
        let mut plan = |table: &mut TablePart| match change {
            TableOptimizer::Update(settings) => {
                table.optimizer()?.changed(settings).map(OptimizerPlan::Update)
            }
            TableOptimizer::Set(pickle) => {
                let read = |text: &String| {
                    RowOptimizer::new(Spec::from_pickle(text.as_bytes())?, table.settings().width)
                };
                let optimizer = pickle.as_ref().map(read).transpose()?;
                bytes += table.bytes_to_set(optimizer.as_ref());
                if bytes > 0 {
                    ensure_lasting_memory(bytes)?;
                }
                Ok(OptimizerPlan::Set(optimizer))
            }
        };
        names.iter().map(|name| self.with(name, &mut plan)).collect()
    }
}
