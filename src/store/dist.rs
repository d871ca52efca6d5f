//! A worker's store in a distributed job.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use prost::Message;

use super::checkpoint::{CheckpointClient, Differences};
use super::interface::{
    Callbacks, Checkpoints, Coordination, Elastic, OptimizerCall, Optimizers, Profilers, Store, Transfers,
};
use super::job::{CurrentJob, Job};
use super::job_servers::JobServers;
use super::tables::Tables;
use super::transfer_list::{Entries, TransferList};
use crate::base::limits::ensure_memory;
use crate::base::{Context, Error, Exclusive, Result, bail, ensure, error};
use crate::engine::check_not_awaited;
use crate::node::Controller;
use crate::optimizer::Spec;
use crate::protocol::checkpoint::{CheckpointMessage, CheckpointStep};
use crate::protocol::compression::TwoBit;
use crate::protocol::{BarrierKind, Command, Group, Key, NodeId, OptimizerChange, StoreId};
use crate::server::{RuleChange, Updater};
use crate::trace::{marks, recorder};
use crate::worker::KeyLocation;

/// Rank 0 stores and publishes keys in batches of at most this many, with about this many bytes of names.
const INIT_KEYS: usize = 4 << 10;
const INIT_NAME_BYTES: usize = 4 << 20;

pub struct Dist {
    kind: String,
    pub(super) job: Arc<Job>,
    current: Arc<CurrentJob>,
    pub(super) id: StoreId,
    pub(super) tables: Arc<Tables>,
    /// Held through a barrier, since the protocol has one at a time for each worker.
    barrier: Exclusive<()>,
    /// Held through a save or a load, of which a server keeps one for each worker.
    checkpoint: Exclusive<()>,
    barrier_before_exit: AtomicBool,
}

impl Dist {
    /// Completes a store that has been opened in its job.
    pub fn new(
        kind: String,
        is_async: bool,
        (job, id): (Arc<Job>, StoreId),
        current: Arc<CurrentJob>,
    ) -> Result<Self> {
        let servers = JobServers { job: job.clone(), store: id, is_async };
        let store = Self {
            kind,
            tables: Tables::new(servers, job.settings.workers, job.engine.clone()),
            job,
            current,
            id,
            barrier: Exclusive::default(),
            checkpoint: Exclusive::default(),
            barrier_before_exit: AtomicBool::new(true),
        };
        if !is_async && store.job.sends_settings() {
            store.job.call_all(id, &Command::Synchronous).inspect_err(|_| drop(store.close()))?;
        }
        Ok(store)
    }

    fn meet(&self, kind: BarrierKind) -> Result<()> {
        let met = self.barrier.with(|()| self.job.meet(self.id, kind));
        met.unwrap_or_else(|| {
            bail!("a signal handler cannot enter a barrier of a store while its thread waits in one")
        })
    }

    /// Stores rank 0's values of these keys on the servers, and tells the other workers where.
    fn send_values(&self, indices: Range<usize>, values: Entries) -> Result<()> {
        let node = &self.job.node;
        match self.job.is_resilient() {
            true => self.job.find_or_store(self.id, indices.clone(), values)?,
            false => node.act(|worker, out| worker.send_values(self.id, indices.clone(), values, out))?,
        }
        let mut unfinished = indices.clone().peekable();
        node.wait(|worker| {
            let keys = &worker.operations.store(self.id)?.keys;
            while unfinished.next_if(|&index| keys.get(index).1.last_operation.is_none()).is_some() {}
            Ok(unfinished.peek().is_none().then_some(()))
        })?;
        let stored = self.check_initialised(indices.clone());
        node.act(|worker, out| worker.publish(self.id, indices, out)).and(stored)
    }

    fn check_initialised(&self, indices: Range<usize>) -> Result<()> {
        self.job.node.act(|worker, _| worker.operations.store_mut(self.id)?.check_initialised(indices))
    }

    /// Where the key with this text lies.
    pub(super) fn locate(&self, text: &str) -> Result<KeyLocation> {
        self.job.node.inspect(|worker| {
            let directory = worker.operations.store(self.id)?;
            let index = directory.keys.index(directory.keys.parse(text));
            directory
                .locate(index.map_err(|_| error!("key {text:?} has not been initialised"))?, &worker.member)
        })
    }

    /// The pickle of an optimizer for the whole store, if every server can run it.
    fn pickle_for_servers(&self, spec: &Spec) -> Result<Vec<u8>> {
        if !spec.is_stock() {
            self.job.require_our_servers(&format!("run the optimizer {}", spec.class()))?;
        }
        let mut named = spec.clone();
        // Only in a native job do all the servers know the keys by name.
        for name in spec.multiplied_keys().filter(|_| !self.job.is_native) {
            let has_names = self
                .job
                .node
                .inspect(|worker| worker.operations.store(self.id).is_ok_and(|store| store.keys.has_names()));
            let number = self
                .locate(name)
                .ok()
                .map(|key| key.number)
                .or_else(|| name.parse().ok().filter(|_| !has_names));
            let missing = || {
                error!("in a job with stock nodes, initialise the key {name:?} before giving it a multiplier")
            };
            named.name_key(number.ok_or_else(missing)?, name.to_owned());
        }
        Ok(named.to_pickle())
    }

    /// The numbers of these keys, if the `change` suits them all.
    fn numbers_for(&self, keys: &[&str], change: &RuleChange) -> Result<Vec<u32>> {
        ensure!(
            self.job.is_native,
            "a key can have an optimizer of its own only in a job with no stock MXNet nodes"
        );
        let number = |text: &&str| {
            let key = self.locate(text)?;
            if let RuleChange::Set(spec) = change {
                spec.check_layout(&key.layout)
                    .context(|| format!("cannot set the optimizer of key {text:?}"))?;
            }
            Ok(key.number)
        };
        // The servers know one rank's call as a copy of another's, in whatever order each lists the keys.
        keys.iter().map(number).collect::<Result<BTreeSet<_>>>().map(Vec::from_iter)
    }

    fn ask(&self, server: u32, message: CheckpointMessage) -> Result<CheckpointMessage> {
        let replies = self.job.call(self.id, &[NodeId::server(server)], &Command::Checkpoint(message))?;
        CheckpointMessage::decode(replies.first().map_or(&[][..], Vec::as_slice)).map_err(Error::new)
    }

    /// Waits for this worker's operations, and lets `work` copy the stored values out or in.
    fn with_client<T>(&self, work: impl Fn(CheckpointClient) -> Result<T>) -> Result<T> {
        self.job.require_our_servers("save or load its values")?;
        let attempt = || {
            self.job.node.drain(self.id)?;
            let keys = self.job.node.inspect(|worker| {
                let directory = worker.operations.store(self.id)?;
                ensure_memory(
                    directory.keys.len() * 4 * size_of::<KeyLocation>() + directory.keys.name_bytes(),
                )?;
                Ok((0..directory.keys.len())
                    .filter_map(|index| directory.locate(index, &worker.member).ok())
                    .collect())
            })?;
            work(CheckpointClient {
                keys,
                tables: &self.tables,
                servers: self.job.settings.servers,
                ask: &mut |server, message| self.ask(server, message),
            })
        };
        self.checkpoint.with(|()| self.job.with_steady_owners(attempt)).unwrap_or_else(|| {
            bail!("a signal handler cannot save or load a store while its thread is doing so already")
        })
    }

    /// Also finds a failed push that nothing has reported.
    fn leave(&self, unreported: &mut Option<Error>) -> Result<()> {
        let Job { node, open_stores, .. } = &*self.job;
        let closing = node.act(|worker, _| {
            worker.operations.store_mut(self.id).map(|directory| directory.is_closing = true)
        });
        let drained = closing.and_then(|()| node.drain(self.id));
        let is_last = open_stores.fetch_sub(1, Ordering::SeqCst) == 1;
        if is_last && let Err(error) = self.job.lead_servers(false) {
            log::debug!("cannot stop the servers' profilers: {error}");
        }
        drained.and(node.act(|worker, out| {
            *unreported = worker.operations.store_mut(self.id)?.report_failure();
            worker.leave_store(self.id, out)
        }))?;
        if self.job.is_resilient() {
            return self.job.finish_leaving(self.id);
        }
        // Workers may free their stores in different orders, so only the last waits for the others.
        let waits = is_last && self.barrier_before_exit.load(Ordering::Relaxed);
        let met = if waits { self.meet(BarrierKind::Exit) } else { Ok(()) };
        if self.job.is_native {
            // The scheduler may have ended the job as soon as every worker had left.
            return self.job.outcome().unwrap_or(met);
        }
        met?;
        if waits && self.job.rank == 0 {
            self.job.call_all(self.id, &Command::Stop)?;
        }
        node.act(|worker, out| {
            if waits {
                worker.member.finish(out)
            } else {
                worker.member.quit()
            }
            Ok(())
        })?;
        node.wait_for_end()
    }
}

impl Store for Dist {
    fn kind(&self) -> &str {
        &self.kind
    }

    fn rank(&self) -> u32 {
        self.job.rank
    }

    fn workers(&self) -> u32 {
        self.job.settings.workers
    }

    fn is_capable(&self, capability: &str) -> bool {
        capability == "optimizer" || (capability == "elastic" && self.job.settings.is_elastic())
    }

    fn close(&self) -> Result<()> {
        let mut unreported = None;
        let left = self.leave(&mut unreported).and(unreported.map_or(Ok(()), Err));
        self.current.forget_if_over();
        // Any other failure that nothing has reported is reported now, unless it may be another store's.
        if self.job.open_stores.load(Ordering::SeqCst) == 0 {
            left.and(self.job.engine.wait_all())
        } else {
            left
        }
    }

    fn lacks(&self, ability: &str) -> Error {
        error!("a worker cannot {ability}; DMLC_ROLE must be server or scheduler")
    }

    fn transfers(&self, _: &str) -> Result<&dyn Transfers> {
        Ok(self)
    }

    fn has_key(&self, text: &str) -> bool {
        self.locate(text).is_ok()
    }

    fn tables(&self, _: &str) -> Result<&Arc<Tables>> {
        ensure!(self.job.is_native, "a job with stock MXNet nodes cannot have growing tables");
        ensure!(self.job.has_tables, "a node of this job is an older kvscope, which has no growing tables");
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

    fn coordination(&self, _: &str) -> Result<&dyn Coordination> {
        Ok(self)
    }

    fn elastic(&self, _: &str) -> Result<&dyn Elastic> {
        Ok(self)
    }

    fn profilers(&self, _: &str) -> Result<&dyn Profilers> {
        Ok(&*self.job)
    }
}

impl Transfers for Dist {
    fn init(&self, values: Entries) -> Result<()> {
        self.tables.check_keys(values.iter().map(|&(key, _)| key))?;
        check_not_awaited(values.iter().map(|&(_, array)| (array, false)))?;
        let indices = self.job.node.act(|worker, _| worker.declare(self.id, values))?;
        let mut stored = Ok(());
        let mut done = if self.job.sends_settings() { 0 } else { values.len() };
        while done < values.len() {
            let batch = done..done + batch_len(&values[done..]);
            stored =
                stored.and(self.send_values(
                    indices.start + batch.start..indices.start + batch.end,
                    &values[batch.clone()],
                ));
            done = batch.end;
        }
        if self.job.is_resilient() {
            return stored;
        }
        // Even a failed call enters the barrier, or the other workers would wait in theirs.
        let stored = stored.and_then(|()| self.check_initialised(indices.clone()));
        stored.and(self.meet(BarrierKind::Init)).and_then(|()| self.check_initialised(indices))
    }

    fn transfer(&self, list: &TransferList, priority: i32) -> Result<()> {
        check_not_awaited(list.arrays())?;
        self.job.node.act(|worker, out| worker.submit(self.id, list.transfers(), priority, out))
    }

    fn set_compression(&self, compression: TwoBit) -> Result<()> {
        self.job.node.act(|worker, _| worker.operations.store_mut(self.id)?.set_compression(compression))?;
        if self.job.sends_settings() {
            self.job.call_all(self.id, &Command::Compression(compression.body()))
        } else {
            Ok(())
        }
    }
}

/// How many of these keys make the next batch of an `init`.
fn batch_len(values: Entries) -> usize {
    let mut name_bytes = 0;
    let fits = |(key, _): &&(Key, _)| {
        name_bytes += key.name_bytes();
        name_bytes <= INIT_NAME_BYTES
    };
    values.iter().take(INIT_KEYS).take_while(fits).count().max(1)
}

impl Optimizers for Dist {
    fn change_optimizer(&self, keys: Option<&[&str]>, call: OptimizerCall) -> Result<()> {
        if self.job.is_late() {
            return call.read(keys.is_some()).map(drop);
        }
        self.tables.change_optimizer(keys, call, |keys| self.change_optimizer_of_keys(keys, call))
    }
}

impl Dist {
    fn change_optimizer_of_keys(&self, keys: Option<&[&str]>, call: OptimizerCall) -> Result<()> {
        let change = call.read(keys.is_some())?;
        if keys.is_some() || matches!(change, RuleChange::PlainSums) {
            self.job.node.inspect(|worker| worker.member.require_stores("make this change of optimizer"))?;
        }
        let keys = keys.map(|keys| self.numbers_for(keys, &change)).transpose()?;
        let is_multi_precision = matches!(&change, RuleChange::Set(spec) if spec.multi_precision());
        let change = match change {
            RuleChange::Set(spec) => OptimizerChange::Set(self.pickle_for_servers(&spec)?),
            RuleChange::Update(settings) => {
                self.job.require_our_servers("change an optimizer and keep its state")?;
                OptimizerChange::Update(settings)
            }
            RuleChange::PlainSums => self
                .job
                .require_our_servers("do without its optimizer")
                .map(|()| OptimizerChange::PlainSums)?,
            RuleChange::Inherit => OptimizerChange::Inherit,
        };
        // Pushes issued before this call belong to the optimizer before it.
        self.job.node.drain(self.id)?;
        let pushes = self
            .job
            .node
            .inspect(|worker| worker.operations.store(self.id).map(|directory| directory.pushes))?;
        // Only a key's server knows its optimizer, and none may act if another would refuse.
        if keys.is_some() && matches!(change, OptimizerChange::Update(_)) {
            let (keys, change) = (keys.clone(), change.clone());
            self.job.call_all(self.id, &Command::Optimizer { keys, change, pushes, is_dry_run: true })?;
        }
        self.job.call_all(self.id, &Command::Optimizer { keys, change, pushes, is_dry_run: false })?;
        if is_multi_precision {
            self.job.call(self.id, &self.job.stock, &Command::MultiPrecision)?;
        }
        Ok(())
    }
}

impl Callbacks for Dist {
    /// Programs set an updater in every role before they branch, so this is no error.
    fn set_updater(&self, _updater: Arc<dyn Updater>) -> Result<()> {
        log::info!("a worker's updater is never called; in a distributed job the servers update");
        Ok(())
    }

    fn serve(&self, _: Option<Controller>) -> Result<()> {
        Err(self.lacks("run a server"))
    }
}

impl Checkpoints for Dist {
    fn save(&self, path: &str, names: Option<&[&str]>, is_delta: bool) -> Result<()> {
        self.with_client(|client| client.save(path.as_ref(), names, is_delta))
    }

    fn load(&self, path: &str, names: Option<&[&str]>, is_partial: bool) -> Result<Differences> {
        if self.job.is_late() {
            return Ok(Differences::default());
        }
        self.job.while_loading(|| self.with_client(|client| client.load(path.as_ref(), names, is_partial)))
    }

    fn update_count(&self, key: &str) -> Result<u64> {
        if self.tables.has(key) {
            return self.tables.stats(key).map(|stats| stats.steps);
        }
        self.job.require_our_servers("save or load its values")?;
        self.job.node.drain(self.id)?;
        let KeyLocation { number, placement, .. } = self.locate(key)?;
        placement.0.iter().try_fold(0, |most, shard| {
            Ok(self
                .ask(shard.server, CheckpointMessage::new(CheckpointStep::Count, number))?
                .rounds
                .max(most))
        })
    }
}

impl Coordination for Dist {
    fn barrier(&self) -> Result<()> {
        let start = recorder::now();
        let met = self.meet(BarrierKind::Barrier);
        marks::record_barrier(start);
        met
    }

    fn command(&self, head: i32, body: &[u8]) -> Result<()> {
        match Command::from_code(head, body.to_vec())? {
            Command::Profiler(command) => self.job.profile_servers(command).map(drop),
            Command::Stop => {
                bail!("command 2 would stop the servers under the other workers; free the store instead")
            }
            _ if self.job.is_late() && head == 0 => Ok(()),
            _ => {
                if head == 0 {
                    self.job.node.drain(self.id)?;
                }
                self.job.call_all(self.id, &Command::Control { head, body: body.to_vec() })
            }
        }
    }

    fn set_barrier_before_exit(&self, wait: bool) {
        self.barrier_before_exit.store(wait, Ordering::Relaxed);
    }

    fn scheduler_address(&self) -> Option<String> {
        Some(format!("{}:{}", self.job.settings.scheduler_host, self.job.settings.scheduler_port))
    }

    fn dead_nodes(&self, among: Group) -> u32 {
        let counts =
            |lost: NodeId| if among.0 < 8 { among.contains(lost) } else { among.0 as u32 == lost.number() };
        self.job.node.inspect(|worker| worker.member.lost_node()).is_some_and(counts).into()
    }
}
