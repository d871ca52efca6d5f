//! Knows a store's tables by name, and sends their commands.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::servers::Servers;
use super::state::{Table, first_failure, last_steps};
use crate::base::{Context, Result, bail, ensure, error};
use crate::engine::Engine;
use crate::protocol::Key;
use crate::protocol::tables::{TableCommand, TableReply, frame, unframe};
use crate::table::{IdHasher, ShardMap, TableSettings, TableStats};
use crate::worker::Outcome;

pub struct Tables {
    pub(super) servers: Box<dyn Servers>,
    pub(super) map: ShardMap,
    pub(super) workers: u32,
    pub(super) engine: Arc<Engine>,
    by_name: RwLock<BTreeMap<String, Arc<Table>>>,
}

impl Tables {
    pub fn new(servers: impl Servers + 'static, workers: u32, engine: Arc<Engine>) -> Arc<Self> {
        let map = ShardMap::even(servers.count());
        Arc::new(Self { servers: Box::new(servers), map, workers, engine, by_name: RwLock::default() })
    }

    pub fn create(&self, name: &str, width: u32, given: &[(String, String)]) -> Result<()> {
        let create = || {
            let settings = TableSettings::parse(name, width, given)?;
            ensure!(!self.has(name), "it exists already");
            self.servers.prepare()?;
            self.ask_all(&TableCommand::Create { table: name.to_owned(), width, settings: given.to_vec() })?;
            let mut by_name = self.by_name.write();
            let table = Table {
                settings,
                number: by_name.len(),
                hasher: IdHasher::new(name),
                state: Mutex::default(),
            };
            by_name.entry(name.to_owned()).or_insert_with(|| Arc::new(table));
            Ok(())
        };
        create().context(|| format!("cannot create the table {name:?}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_name.read().contains_key(name)
    }

    /// Checks that new keys do not take the names of tables.
    pub fn check_keys<'a>(&self, mut keys: impl Iterator<Item = Key<'a>>) -> Result<()> {
        let by_name = self.by_name.read();
        let taken =
            (!by_name.is_empty()).then(|| keys.find(|key| by_name.contains_key(&key.text()))).flatten();
        taken.map_or(Ok(()), |key| bail!("{key} has the name of a table"))
    }

    pub fn get(&self, name: &str) -> Result<Arc<Table>> {
        self.by_name
            .read()
            .get(name)
            .cloned()
            .ok_or_else(|| error!("the table {name:?} has not been created"))
    }

    /// Those with these names, each once, or else all.
    pub fn select(&self, names: Option<&[&str]>) -> Result<Vec<Arc<Table>>> {
        let Some(names) = names else { return Ok(self.by_name.read().values().cloned().collect()) };
        let mut tables = names.iter().map(|name| self.get(name)).collect::<Result<Vec<_>>>()?;
        tables.sort_by_key(|table| table.number);
        tables.dedup_by_key(|table| table.number);
        Ok(tables)
    }

    /// Sends each of some servers its command, and returns the replies with what follows each.
    pub(super) fn ask(&self, commands: Vec<(u32, Vec<u8>)>) -> Result<Vec<(TableReply, Vec<u8>)>> {
        let read = |mut body: Vec<u8>| unframe(&body).map(|(reply, start)| (reply, body.split_off(start)));
        self.servers.execute(commands)?.into_iter().map(read).collect()
    }

    /// The servers' replies to one command, in rank order. They work on it side by side.
    pub fn ask_all(&self, command: &TableCommand) -> Result<Vec<TableReply>> {
        let body = frame(command)?;
        let replies = self.ask((0..self.map.servers()).map(|server| (server, body.clone())).collect())?;
        Ok(replies.into_iter().map(|(reply, _)| reply).collect())
    }

    /// Waits for this worker's steps of these tables. A failure of one is reported once.
    pub fn settle<'a>(&self, tables: impl IntoIterator<Item = &'a Arc<Table>> + Clone) -> Result<()> {
        self.wait(&last_steps(tables.clone())).and_then(|()| self.catch_up(tables))
    }

    /// After a join, waits for it to end and takes the servers' count of steps. So all workers count alike again.
    pub(super) fn catch_up<'a>(&self, tables: impl IntoIterator<Item = &'a Arc<Table>>) -> Result<()> {
        for table in tables.into_iter().filter(|table| table.state.lock().has_joined) {
            self.wait(&last_steps([table]))?;
            let steps = self.describe(table.name())?.steps;
            let mut state = table.state.lock();
            (state.steps, state.has_joined) = (steps, false);
            state.edits += 1;
        }
        Ok(())
    }

    pub(super) fn wait(&self, outcomes: &[Outcome]) -> Result<()> {
        if outcomes.iter().any(|outcome| outcome.get().is_none()) {
            self.servers.wait(outcomes)?;
        }
        first_failure(outcomes)
    }

    pub fn stats(&self, name: &str) -> Result<TableStats> {
        self.settle([&self.get(name)?]).and_then(|()| self.describe(name))
    }

    /// How many workers the table's last round had, in a job that survives losses.
    pub fn contributors(&self, name: &str) -> Result<u32> {
        self.settle([&self.get(name)?])?;
        let parts = self.describe_parts(name)?;
        Ok(parts.iter().map(|part| part.contributors).min().unwrap_or(0))
    }

    /// What each server says of its part of a table.
    pub fn describe_parts(&self, name: &str) -> Result<Vec<TableReply>> {
        self.ask_all(&TableCommand::Describe { table: name.to_owned() })
    }

    fn describe(&self, name: &str) -> Result<TableStats> {
        let parts = self.describe_parts(name)?;
        Ok(parts.iter().fold(TableStats::default(), |all, part| all.merged(&part.stats)))
    }
}
