//! Makes a whole store of a backend.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::contract::{Backend, Tensor};
use crate::base::settings::Role;
use crate::base::{Context, Error, Exclusive, Result, bail, ensure, error};
use crate::engine::Engine;
use crate::profiler::{Assignment, Profiler};
use crate::protocol::compression::TwoBit;
use crate::store::checkpoint::Differences;
use crate::store::interface::{Checkpoints, OptimizerCall, Optimizers, Store, Transfers};
use crate::store::transfer_list::{Entries, TransferList};
use crate::tensor::{Elements, Sum, View};
use crate::trace::marks::Blocked;
use crate::trace::{Name, Operation, Request, Side, recorder};
use crate::worker::Transfer;

struct Inner {
    backend: Box<dyn Backend>,
    /// Each key's name in traces, and how many times it has been pushed.
    keys: FxHashMap<String, (Name, u64)>,
}

pub struct BackendStore {
    kind: String,
    rank: u32,
    workers: u32,
    engine: Arc<Engine>,
    inner: Exclusive<Inner>,
}

impl BackendStore {
    pub fn new(
        kind: String,
        backend: Box<dyn Backend>,
        engine: Arc<Engine>,
        profiler: &Profiler,
    ) -> Result<Self> {
        let (rank, workers) = (backend.rank(), backend.workers());
        ensure!(rank < workers, "the {kind} backend says that this is rank {rank} of {workers} workers");
        if workers > 1 {
            profiler.joined(Assignment { role: Role::Worker, rank, job: 0, workers, servers: 0 }, Vec::new());
        }
        let inner = Exclusive::new(Inner { backend, keys: FxHashMap::default() });
        Ok(Self { kind, rank, workers, engine, inner })
    }

    fn call<T>(&self, work: impl FnOnce(&mut Inner) -> Result<T>) -> Result<T> {
        let outcome = self.inner.with(work).unwrap_or_else(|| bail!("it called its own store"));
        outcome.context(|| format!("the {} backend", self.kind))
    }

    /// Checks every transfer, and then has the backend do each in turn.
    fn exchange(&self, list: &TransferList, operation: Operation, priority: i32) -> Result<()> {
        for transfer @ Transfer { key, sources, targets, .. } in list.transfers() {
            let (Some(first), false) = (sources.first(), targets.is_empty()) else {
                return Err(self.lacks("push or pull alone"));
            };
            transfer.check_fit(first.layout())?;
            ensure!(
                sources.iter().chain(targets).all(|array| !array.layout().is_sparse()),
                "{}",
                self.lacks("take row-sparse arrays")
            );
            ensure!(
                operation != Operation::Init || sources.len() == 1,
                "{key} has more than one value to broadcast"
            );
        }
        list.transfers().try_for_each(|transfer| self.run(transfer, operation, priority))
    }

    fn run(
        &self,
        Transfer { key, sources, targets, .. }: Transfer,
        operation: Operation,
        priority: i32,
    ) -> Result<()> {
        let (start, pool, layout, text) =
            (recorder::now(), self.engine.pool(), sources[0].layout(), key.text());
        // The backend works on a copy, so that a failure leaves the caller's arrays as they were.
        let mut sum = Sum::copy_of(layout.dtype, View::Dense(&sources[0].read()?.read()), pool)?;
        sources[1..]
            .iter()
            .try_for_each(|source| sum.add(layout.dtype, View::Dense(&source.read()?.read()), pool))?;
        let Elements::Dense(mut bytes) = sum.elements else { bail!("the sum of dense arrays is not dense") };
        let summed = recorder::now();

        let (name, round) = self.call(|Inner { backend, keys }| {
            let value = &mut Tensor { layout, bytes: &mut bytes };
            // A lone worker has nobody to wait for.
            let blocked = (self.workers > 1).then(|| Blocked::since(recorder::now()));
            let exchanged = match operation {
                Operation::Init => backend.broadcast(&text, value),
                _ => backend.pushpull(&text, value, priority),
            };
            drop(blocked);
            exchanged.context(|| key)?;
            let (name, pushes) = keys.entry(text).or_insert_with_key(|text| (Name::of_key(text), 0));
            *pushes += u64::from(operation != Operation::Init);
            Ok((*name, *pushes))
        })?;
        let update = [summed, recorder::now()];
        targets.iter().try_for_each(|target| target.write()?.set_dense(&bytes, pool))?;
        let begun = Request::begun(Side::Local, operation, name, start);
        recorder::record_request(&Request {
            round,
            bytes: bytes.len() as u64,
            sum: [start, summed],
            update,
            end: recorder::now(),
            ..begun
        });
        Ok(())
    }
}

impl Store for BackendStore {
    fn kind(&self) -> &str {
        &self.kind
    }

    fn rank(&self) -> u32 {
        self.rank
    }

    fn workers(&self) -> u32 {
        self.workers
    }

    fn is_capable(&self, capability: &str) -> bool {
        self.call(|inner| Ok(inner.backend.is_capable(capability))).unwrap_or(false)
    }

    fn lacks(&self, ability: &str) -> Error {
        error!("the {} backend cannot {ability}; it has broadcast and pushpull", self.kind)
    }

    fn transfers(&self, _: &str) -> Result<&dyn Transfers> {
        Ok(self)
    }

    fn optimizers(&self, _: &str) -> Result<&dyn Optimizers> {
        Ok(self)
    }

    fn checkpoints(&self, _: &str) -> Result<&dyn Checkpoints> {
        Ok(self)
    }
}

impl Transfers for BackendStore {
    fn init(&self, _: Entries) -> Result<()> {
        Err(self.lacks("initialise keys"))
    }

    fn broadcast(&self, values: Entries, outputs: Entries, priority: i32) -> Result<()> {
        self.exchange(&TransferList::exchange(values, outputs)?, Operation::Init, priority)
    }

    fn transfer(&self, list: &TransferList, priority: i32) -> Result<()> {
        self.exchange(list, Operation::PushPull, priority)
    }

    fn set_compression(&self, _: TwoBit) -> Result<()> {
        Err(self.lacks("compress gradients"))
    }
}

impl Optimizers for BackendStore {
    fn change_optimizer(&self, keys: Option<&[&str]>, call: OptimizerCall) -> Result<()> {
        match (keys, call) {
            (Some(_), _) => Err(self.lacks("give a key an optimizer of its own")),
            (None, OptimizerCall::Update(_)) => Err(self.lacks("change an optimizer")),
            (None, OptimizerCall::Set(name, settings)) => {
                self.call(|inner| inner.backend.set_optimizer(name, settings))
            }
        }
    }
}

impl Checkpoints for BackendStore {
    fn save(&self, path: &str, names: Option<&[&str]>, _: bool) -> Result<()> {
        if names.is_some() {
            return Err(self.lacks("save only some of its keys"));
        }
        self.call(|inner| inner.backend.save(path))
    }

    fn load(&self, path: &str, names: Option<&[&str]>, is_partial: bool) -> Result<Differences> {
        if names.is_some() || is_partial {
            return Err(self.lacks("load only some of its keys"));
        }
        self.call(|inner| inner.backend.load(path)).map(|()| Differences::default())
    }

    fn update_count(&self, _: &str) -> Result<u64> {
        Err(self.lacks("count a key's updates"))
    }
}
