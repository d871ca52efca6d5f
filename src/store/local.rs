//! A store inside one process. Its operations run on the caller's thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::{cast_slice, cast_slice_mut};
use parking_lot::{Mutex, RwLock};

use super::checkpoint::{CheckpointClient, Differences};
use super::elastic::check_averaged_type;
use super::interface::{
    Callbacks, Checkpoints, Coordination, Elastic, OptimizerCall, Optimizers, Store, Transfers,
};
use super::tables::{OwnServer, Tables};
use super::transfer_list::{Entries, TransferList};
use crate::base::limits::ensure_memory;
use crate::base::{Buffer, Context, Exclusive, Pool, Result, bail, ensure, error};
use crate::cluster::Step;
use crate::engine::{Array, Engine};
use crate::node::Controller;
use crate::protocol::compression::{TwoBit, compressed_len};
use crate::protocol::{Home, Key, KeyTable, OwnedKey, Placement};
use crate::server::{CheckpointSession, Rule, StoredValues, Update, Updater, Value};
use crate::tensor::{DType, Elements, Layout, Sum, View};
use crate::trace::{Name, Operation, Request, Side, recorder};
use crate::worker::{KeyLocation, Transfer};

struct Entry {
    layout: Layout,
    stored: Exclusive<Stored>,
}

struct Stored {
    value: Value,
    pushes: u64,
    /// Unknown until it is first recorded.
    trace_name: Name,
    /// What compression has rounded away, for each position in a push's list of values.
    residuals: Vec<Buffer>,
}

#[derive(Clone, Default)]
struct Policy {
    rule: Rule,
    compression: Option<TwoBit>,
}

pub struct Local {
    steps: AtomicU64,
    kind: String,
    engine: Arc<Engine>,
    keys: RwLock<KeyTable<Arc<Entry>>>,
    policy: Mutex<Policy>,
    tables: Arc<Tables>,
}

impl Local {
    pub fn new(kind: String, engine: Arc<Engine>) -> Self {
        let tables = Tables::new(OwnServer::default(), 1, engine.clone());
        Self {
            steps: AtomicU64::new(0),
            kind,
            engine,
            keys: RwLock::default(),
            policy: Mutex::default(),
            tables,
        }
    }

    fn entry(&self, key: Key) -> Result<Arc<Entry>> {
        let keys = self.keys.read();
        Ok(keys.get(keys.index(key)?).1.clone())
    }

    /// The position of the key with this text.
    fn position(&self, text: &str) -> Result<u32> {
        let keys = self.keys.read();
        keys.index(keys.parse(text))
            .map(|index| index as u32)
            .map_err(|_| error!("key {text:?} has not been initialised"))
    }

    fn with_client<T>(&self, work: impl FnOnce(CheckpointClient) -> Result<T>) -> Result<T> {
        let table = self.keys.read();
        ensure_memory(table.len() * 2 * size_of::<KeyLocation>() + table.name_bytes())?;
        let locate = |position: usize| {
            let (key, entry) = table.get(position);
            let placement = Placement::new(&Home::Whole(0), &entry.layout, 1, false, true);
            KeyLocation { text: key.text(), number: position as u32, layout: entry.layout.clone(), placement }
        };
        let keys = (0..table.len()).map(locate).collect();
        drop(table);
        let mut session = CheckpointSession::default();
        work(CheckpointClient {
            keys,
            tables: &self.tables,
            servers: 1,
            ask: &mut |_, message| session.step(message, &mut &*self),
        })
    }
}

impl Stored {
    fn run(
        &mut self,
        Transfer { key, sources, targets, rows }: Transfer,
        policy: &Policy,
        pool: &Pool,
    ) -> Result<()> {
        let start = recorder::now();
        let operation = match (sources, targets) {
            ([], _) => Operation::Pull,
            (_, []) => Operation::Push,
            _ => Operation::PushPull,
        };
        if start != 0 && self.trace_name == Name::UNKNOWN {
            self.trace_name = Name::of_key(&key.text());
        }
        let mut record = Request::begun(Side::Local, operation, self.trace_name, start);
        if let Some(sum) = self.sum(sources, policy, pool).context(|| format!("cannot push {key}"))? {
            record.sum = [start, recorder::now()];
            self.value.apply(sum, &policy.rule, pool)?;
            record.update = [record.sum[1], recorder::now()];
            self.pushes += 1;
        }
        let layout = self.value.layout();
        let ids = rows.map(|ids| ids.read()?.row_ids(layout.shape.rows())).transpose();
        let ids = ids.context(|| format!("cannot pull rows of {key}"))?;
        let rows = ids.map(|ids| self.value.rows(ids, pool).map(Arc::new)).transpose()?;
        for target in targets {
            match &rows {
                Some(rows) => target.write()?.set_rows(rows.clone()),
                None => target.write()?.set_dense(&self.value.bytes(), pool)?,
            }
        }
        let bytes = rows.map_or(layout.bytes(), |rows| rows.values.len()) as u64;
        recorder::record_request(&Request { round: self.pushes, bytes, end: recorder::now(), ..record });
        Ok(())
    }

    /// The sum of a push's values, if it has any.
    fn sum(&mut self, sources: &[&Array], policy: &Policy, pool: &Pool) -> Result<Option<Sum>> {
        let dtype = self.value.layout().dtype;
        let is_widened = dtype.is_half() && self.value.rule(&policy.rule).multi_precision;
        let mut sum = None::<Sum>;
        for (position, source) in sources.iter().enumerate() {
            source.read()?.view(|term| {
                let rounded = match (term, policy.compression) {
                    (View::Dense(gradient), Some(compression)) if dtype == DType::F32 => {
                        Some(self.round(position, gradient, compression, pool)?)
                    }
                    _ => None,
                };
                let term = rounded.as_deref().map_or(term, View::Dense);
                if let Some(sum) = &mut sum {
                    return sum.add(dtype, term, pool);
                }
                let first = sum.insert(Sum::copy_of(dtype, term, pool)?);
                first.convert(if is_widened { DType::F32 } else { dtype }, pool)
            })?;
        }
        Ok(sum)
    }

    /// What is left of a gradient after compression.
    fn round(
        &mut self,
        position: usize,
        gradient: &[u8],
        compression: TwoBit,
        pool: &Pool,
    ) -> Result<Buffer> {
        while self.residuals.len() <= position {
            self.residuals.push(Buffer::zeroed(gradient.len())?);
        }
        let (mut packed, mut rounded) =
            (pool.take(compressed_len(gradient.len() / 4))?, pool.take(gradient.len())?);
        compression.compress(
            cast_slice(gradient),
            cast_slice_mut(&mut self.residuals[position]),
            &mut packed,
        );
        compression.expand(&packed, cast_slice_mut(&mut rounded));
        Ok(rounded)
    }
}

/// A local store's keys are known here by their positions.
impl StoredValues for &Local {
    fn holds(&self, _: u32) -> bool {
        true
    }

    fn with_value<T>(&mut self, key: u32, work: impl FnOnce(&mut Value) -> Result<T>) -> Result<T> {
        let entry = self.keys.read().get(key as usize).1.clone();
        let outcome = entry.stored.with(|stored| work(&mut stored.value));
        outcome.unwrap_or_else(|| {
            bail!("an updater cannot save or load its own store, or change the key that it is updating")
        })
    }

    fn rule(&self) -> Rule {
        self.policy.lock().rule.clone()
    }

    fn set_rule(&mut self, rule: Rule) {
        self.policy.lock().rule = rule;
    }
}

impl Store for Local {
    fn kind(&self) -> &str {
        &self.kind
    }

    fn transfers(&self, _: &str) -> Result<&dyn Transfers> {
        Ok(self)
    }

    fn has_key(&self, text: &str) -> bool {
        self.position(text).is_ok()
    }

    fn tables(&self, _: &str) -> Result<&Arc<Tables>> {
        Ok(&self.tables)
    }

    fn optimizers(&self, _: &str) -> Result<&dyn Optimizers> {
        Ok(self)
    }

    fn callbacks(&self, _: &str) -> Result<&dyn Callbacks> {
        Ok(self)
    }

    fn checkpoints(&self, _: &str) -> Result<&dyn Checkpoints> {
        Ok(self)
    }

    fn elastic(&self, _: &str) -> Result<&dyn Elastic> {
        Ok(self)
    }

    fn coordination(&self, _: &str) -> Result<&dyn Coordination> {
        Ok(self)
    }
}

impl Transfers for Local {
    fn init(&self, values: Entries) -> Result<()> {
        self.tables.check_keys(values.iter().map(|&(key, _)| key))?;
        let copy = |&(key, value): &(Key, &Array)| {
            let (layout, pool) = (value.layout(), self.engine.pool());
            let sum = value.read()?.view(|view| Sum::copy_of(layout.dtype, view, pool));
            match sum.context(|| format!("cannot initialise {key}"))?.elements {
                Elements::Dense(data) => Ok(data),
                Elements::Rows(rows) => {
                    let mut table = Buffer::zeroed(layout.bytes())?;
                    rows.scatter(&mut table);
                    Ok(table)
                }
            }
        };
        let copies: Vec<Buffer> = values.iter().map(copy).collect::<Result<_>>()?;
        let mut keys = self.keys.write();
        keys.reserve(values.iter().map(|&(key, _)| key))?;
        ensure_memory(values.len() * 2 * size_of::<Entry>())?;
        for (&(key, value), data) in values.iter().zip(copies) {
            let number = if let Key::Number(number) = key { number as u32 } else { keys.len() as u32 };
            let key = OwnedKey::from(key);
            let layout = value.layout().clone();
            let value = Value::new(key.clone(), number, 0, layout.clone(), data);
            let stored = Stored { value, pushes: 0, trace_name: Name::UNKNOWN, residuals: Vec::new() };
            keys.insert(key, Arc::new(Entry { layout, stored: Exclusive::new(stored) }));
        }
        Ok(())
    }

    fn transfer(&self, list: &TransferList, _priority: i32) -> Result<()> {
        let policy = self.policy.lock().clone();
        list.transfers().try_for_each(|transfer| transfer.check_fit(&self.entry(transfer.key)?.layout))?;
        list.transfers().try_for_each(|transfer| {
            let outcome = self
                .entry(transfer.key)?
                .stored
                .with(|stored| stored.run(transfer, &policy, self.engine.pool()));
            outcome.unwrap_or_else(|| {
                bail!("an updater cannot push or pull {}, which it is updating", transfer.key)
            })
        })
    }

    fn set_compression(&self, compression: TwoBit) -> Result<()> {
        self.policy.lock().compression = Some(compression);
        Ok(())
    }
}

impl Optimizers for Local {
    fn change_optimizer(&self, keys: Option<&[&str]>, call: OptimizerCall) -> Result<()> {
        self.tables.change_optimizer(keys, call, |keys| {
            let change = call.read(keys.is_some())?;
            let keys = keys
                .map(|keys| keys.iter().map(|text| self.position(text)).collect::<Result<Vec<_>>>())
                .transpose()?;
            change.apply(&mut &*self, keys.as_deref())
        })
    }
}

impl Callbacks for Local {
    fn set_updater(&self, updater: Arc<dyn Updater>) -> Result<()> {
        self.policy.lock().rule = Rule { update: Update::Callback(updater), multi_precision: false };
        Ok(())
    }

    /// There is no server to run.
    fn serve(&self, _: Option<Controller>) -> Result<()> {
        Ok(())
    }
}

impl Checkpoints for Local {
    fn save(&self, path: &str, names: Option<&[&str]>, is_delta: bool) -> Result<()> {
        self.with_client(|client| client.save(path.as_ref(), names, is_delta))
    }

    fn load(&self, path: &str, names: Option<&[&str]>, is_partial: bool) -> Result<Differences> {
        self.with_client(|client| client.load(path.as_ref(), names, is_partial))
    }

    fn update_count(&self, key: &str) -> Result<u64> {
        if self.tables.has(key) {
            return self.tables.stats(key).map(|stats| stats.steps);
        }
        (&mut &*self).with_value(self.position(key)?, |value| Ok(value.rounds()))
    }
}

impl Coordination for Local {}

/// It is its own one worker.
impl Elastic for Local {
    fn next_step(&self) -> Result<Step> {
        Ok(Step::of_fixed_job(self.steps.fetch_add(1, Relaxed), 1, 0))
    }

    fn members(&self) -> Vec<u32> {
        vec![0]
    }

    fn is_late(&self) -> bool {
        false
    }

    fn contributors(&self, key: &str) -> Result<u32> {
        ensure!(self.has_key(key) || self.tables.has(key), "key {key:?} has not been initialised");
        Ok(1)
    }

    fn average(&self, keys: Option<&[&str]>) -> Result<()> {
        keys.unwrap_or_default().iter().filter(|key| !self.tables.has(key)).try_for_each(|key| {
            self.contributors(key)?;
            let position = self.position(key)? as usize;
            check_averaged_type(key, self.keys.read().get(position).1.layout.dtype)
        })
    }
}
