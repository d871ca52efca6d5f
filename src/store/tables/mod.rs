//! A store's growing tables, as its program uses them.
//!
//! [`Tables`] knows each by name, and sends its commands. A `lookup` asks every server for its rows and pools them, and
//! its backward pass leaves a gradient with each table, which a `step` sends. The `servers` are a job's, or a local
//! store's own tables.

mod lookup;
mod message;
mod rows;
mod servers;
mod step;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

pub use self::lookup::Lookup;
use self::servers::Servers;
pub use self::servers::{JobServers, OwnServer};
use super::interface::OptimizerCall;
use crate::base::{Context, Result, bail, ensure, error};
use crate::engine::Engine;
use crate::optimizer::RowOptimizer;
use crate::protocol::Key;
use crate::protocol::tables::{TableCommand, TableOptimizer, TableReply, frame, unframe};
use crate::server::RuleChange;
use crate::table::{Gradient, IdHasher, ShardMap, TableSettings, TableStats};
use crate::worker::{Failure, Outcome};

pub struct Table {
    pub settings: TableSettings,
    /// Its place in the order of creation.
    number: usize,
    hasher: IdHasher,
    /// Never held through a wait.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    gradient: Option<Gradient>,
    /// How many steps this worker has made, and each server's answer to the last of them or to a join.
    steps: u64,
    last_step: Vec<Outcome>,
    /// How often this worker has changed the rows in another way.
    edits: u64,
}

pub struct Tables {
    servers: Box<dyn Servers>,
    map: ShardMap,
    workers: u32,
    engine: Arc<Engine>,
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
    fn ask(&self, commands: Vec<(u32, Vec<u8>)>) -> Result<Vec<(TableReply, Vec<u8>)>> {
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
    pub fn settle<'a>(&self, tables: impl IntoIterator<Item = &'a Arc<Table>>) -> Result<()> {
        self.wait(&last_steps(tables))
    }

    fn wait(&self, outcomes: &[Outcome]) -> Result<()> {
        if outcomes.iter().any(|outcome| outcome.get().is_none()) {
            self.servers.wait(outcomes)?;
        }
        first_failure(outcomes)
    }

    pub fn stats(&self, name: &str) -> Result<TableStats> {
        self.settle([&self.get(name)?])?;
        let parts = self.ask_all(&TableCommand::Describe { table: name.to_owned() })?;
        Ok(parts.iter().fold(TableStats::default(), |all, part| all.merged(&part.stats)))
    }

    /// Changes the optimizers of the tables among `names`. `of_keys` does so for the rest, if there are any.
    pub fn change_optimizer(
        &self,
        names: Option<&[&str]>,
        call: OptimizerCall,
        of_keys: impl FnOnce(Option<&[&str]>) -> Result<()>,
    ) -> Result<()> {
        let (mut named, keys): (Vec<&str>, Vec<&str>) =
            names.unwrap_or_default().iter().partition(|name| self.has(name));
        if named.is_empty() {
            return of_keys(names);
        }
        let tables = self.select(Some(&named))?;
        let change = match call.read(true)? {
            RuleChange::Set(spec) => {
                RowOptimizer::new((*spec).clone(), 1).context(|| format!("the table {:?}", named[0]))?;
                TableOptimizer::Set(Some(String::from_utf8_lossy(&spec.to_pickle()).into_owned()))
            }
            RuleChange::Update(settings) => TableOptimizer::Update(settings),
            RuleChange::PlainSums | RuleChange::Inherit => TableOptimizer::Set(None),
        };
        if !keys.is_empty() {
            of_keys(Some(&keys))?;
        }
        self.settle(&tables)?;
        // The servers know one rank's call as a copy of another's, in whatever order each lists the tables.
        named.sort_unstable();
        named.dedup();
        let steps = tables.iter().map(|table| table.state.lock().steps).sum();
        let tables = named.into_iter().map(str::to_owned).collect();
        self.ask_all(&TableCommand::Optimizer { tables, change, steps }).map(drop)
    }
}

impl Table {
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// Makes every lookup that has been started fetch its rows again.
    pub fn note_edit(&self) {
        self.state.lock().edits += 1;
    }
}

fn last_steps<'a>(tables: impl IntoIterator<Item = &'a Arc<Table>>) -> Vec<Outcome> {
    tables.into_iter().flat_map(|table| table.state.lock().last_step.clone()).collect()
}

/// The first failure among the outcomes that are known. That of a step counts as reported from then on.
fn first_failure(outcomes: &[Outcome]) -> Result<()> {
    let report = |outcome: &Outcome| match outcome.get()?.as_ref().err()? {
        Failure::Lookup(error) => Some(error.clone()),
        Failure::Step(fault) => fault.report(),
    };
    outcomes.iter().filter_map(report).reduce(|first, _| first).map_or(Ok(()), Err)
}
