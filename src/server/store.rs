//! One store on a server: its keys, and the handing of work to each, here or on a compute thread.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::compute::{ComputeQueue, ComputeTask, Subject};
use super::key::{Key, KeyHistory};
use super::node::KeyPlace;
use super::optimizers::StoredValues;
use super::policy::Policy;
use super::request::{KeyRequest, Work};
use super::tables::{TableQueue, TableWork};
use super::value::{Rule, Update, Value};
use crate::base::clock::Ticks;
use crate::base::limits::ensure_memory;
use crate::base::{Result, ensure, error};
use crate::protocol::change::{AppliedRequests, RequestId, SavedKey, StoreChange};
use crate::protocol::{self, Action, Encoding, Envelope, FoundKeys, NodeId, Outbox, OwnedKey, StoreId};
use crate::tensor::{Layout, Shape, StorageType};
use crate::trace::flight::{Entry, OpenRound, Target};
use crate::trace::{Name, Operation};

/// The most keys that a server holds for one store.
pub const MAX_KEYS: usize = 1 << 22;

/// Outside captures, only this many keys of so many stores get a name in records. Names are never freed.
const SUMMARIZED_NAMES: usize = 4096;
const SUMMARIZED_STORES: StoreId = 16;

/// A key, and what is needed of it while a compute thread has it.
struct Slot {
    key: Option<Key>,
    name: OwnedKey,
    /// Unknown until it is first recorded.
    trace_name: Name,
    /// The compute thread that a large key is pinned to.
    thread: Option<u8>,
    /// How many pushes each rank has made. Traces call a rank's nth push round n in either mode.
    pushes: SmallVec<[u32; 4]>,
}

pub struct Store {
    pub id: StoreId,
    pub policy: Arc<Policy>,
    /// Each key's slot, by its number.
    index: FxHashMap<u32, u32>,
    slots: Vec<Slot>,
    /// In a job that survives losses: each key's slot by its text, and a number above all of theirs.
    by_text: FxHashMap<String, u32>,
    next_number: u32,
    /// The work that waits for the keys that are with compute threads, by slot.
    deferred: FxHashMap<usize, Vec<Work>>,
    /// The thread and the size of each key that has a compute thread.
    pub pinned: Vec<(usize, usize)>,
    pub bytes: u64,
    /// Made when a worker first asks for it.
    pub tables: Option<Box<TableQueue>>,
}

impl Store {
    pub fn new(id: StoreId, policy: Policy) -> Self {
        Self {
            id,
            policy: Arc::new(policy),
            index: FxHashMap::default(),
            slots: Vec::new(),
            by_text: FxHashMap::default(),
            next_number: 0,
            deferred: FxHashMap::default(),
            pinned: Vec::new(),
            bytes: 0,
            tables: None,
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn slot_of(&self, number: u32) -> Option<usize> {
        self.index.get(&number).map(|&slot| slot as usize)
    }

    pub fn label(&self, slot: usize) -> String {
        self.slots[slot].name.as_key().label(self.id)
    }

    /// Numbers the round of a request by the worker of this rank, for the traces and for the flight recorder.
    #[inline]
    pub fn count(
        &mut self,
        shard: u32,
        slot: usize,
        rank: u32,
        request: &mut KeyRequest,
    ) -> Entry<Target<KeyPlace>> {
        let operation = request.reply.envelope.operation;
        let pushes = &mut self.slots[slot].pushes[rank as usize];
        *pushes = pushes.wrapping_add(operation.pushes().into());
        let round = u64::from(*pushes);
        request.reply.note(|record| {
            record.key = self.trace_name(slot, record.start);
            record.round = round;
            record.is_async = !self.policy.is_synchronous;
        });
        Entry { operation, key: Target::Key((shard, self.id, slot)), round, worker: Some(rank) }
    }

    /// The round in which a worker has last pushed a key, as records number it.
    pub fn last_round(&self, key: u32, from: NodeId) -> Option<u64> {
        let slot = &self.slots[self.slot_of(key)?];
        match &slot.key {
            Some(key) if self.policy.is_resilient && self.policy.is_synchronous => Some(key.last_round(from)),
            _ => Some((*slot.pushes.get(from.worker_rank()? as usize)?).into()),
        }
    }

    /// The key's name for the record of a request that began at `start`.
    fn trace_name(&mut self, slot: usize, start: Ticks) -> Name {
        let is_wanted = || {
            (slot < SUMMARIZED_NAMES && self.id < SUMMARIZED_STORES) || self.policy.probe.is_captured(start)
        };
        if self.slots[slot].trace_name == Name::UNKNOWN && is_wanted() {
            self.slots[slot].trace_name = self.policy.probe.name(&self.label(slot));
        }
        self.slots[slot].trace_name
    }

    /// Answers the first request for a key, which must be rank 0's push of its value.
    pub fn initialise(
        &mut self,
        mut request: KeyRequest,
        is_stock: bool,
        compute: &mut ComputeQueue,
        out: &mut Outbox,
    ) {
        let value = match self.make_room().and_then(|()| first_value(&mut request, is_stock, &self.policy)) {
            Ok(value) => value,
            Err(error) => return request.reply.refuse(error, out),
        };
        let info = request.declaration.take().filter(|_| self.policy.is_resilient);
        let history = info.map(|info| KeyHistory { info: *info, applied: AppliedRequests::default() });
        let thread = compute.pin(value.layout().bytes(), &mut self.pinned);
        let slot = self.insert(request.reply.envelope.key, Key::new(value, history), thread);
        if self.policy.is_logged {
            self.log_key(slot, out);
        }
        request.reply.note(|record| {
            record.key = self.trace_name(slot, record.start);
            record.operation = Operation::Init;
        });
        request.reply.acknowledge(self.policy.probe.now(), out);
    }

    /// Adds a key, or puts it in place of the one with its number.
    pub fn insert(&mut self, number: u32, key: Key, thread: Option<u8>) -> usize {
        let slot = *self.index.entry(number).or_insert(self.slots.len() as u32) as usize;
        if key.history.is_some() {
            self.by_text.insert(key.value.key().text(), slot as u32);
            self.next_number = self.next_number.max(number.saturating_add(1));
        }
        let bytes = key.value.layout().bytes() as u64;
        let new = Slot {
            name: key.value.owned_key(),
            trace_name: Name::UNKNOWN,
            thread,
            pushes: smallvec![key.value.rounds() as u32; self.policy.workers as usize],
            key: Some(key),
        };
        match self.slots.get_mut(slot) {
            Some(old) => *old = new,
            None => {
                self.bytes += bytes;
                self.slots.push(new);
            }
        }
        slot
    }

    /// The key in a slot, unless a compute thread has it.
    pub fn key(&mut self, slot: usize) -> Option<&mut Key> {
        self.slots[slot].key.as_mut()
    }

    /// Counts the pushes of a round that the shard's owner has taken, so that traces number later ones alike.
    pub fn count_logged(&mut self, slot: usize, pushes: &[RequestId]) {
        for (from, _) in pushes {
            let count = self.slots[slot].pushes.get_mut(from.rank() as usize);
            count.into_iter().for_each(|count| *count = count.wrapping_add(1));
        }
    }

    /// Logs all of a key, for the shard's other copies.
    pub fn log_key(&self, slot: usize, out: &mut Outbox) {
        let Some(Key { value, history: Some(history), .. }) = &self.slots[slot].key else { return };
        match value.save(&self.policy.rule) {
            Ok((value, arrays)) => {
                let saved = SavedKey { info: history.info.clone(), applied: history.applied.clone(), value };
                out.log(self.id, StoreChange::Key(Box::new(saved)), arrays);
            }
            Err(error) => out.push(Action::Diverge(error)),
        }
    }

    pub fn find(&self, texts: &[String]) -> FoundKeys {
        let info = |text| {
            Some(self.slots[*self.by_text.get(text)? as usize].key.as_ref()?.history.as_ref()?.info.clone())
        };
        FoundKeys {
            keys: texts.iter().map(info).collect(),
            next_number: self.next_number,
            leavers: Vec::new(),
        }
    }

    /// Has every open round see whether it can end, or never will.
    pub fn review(&mut self, compute: &mut ComputeQueue, out: &mut Outbox) {
        (0..self.len()).for_each(|slot| self.dispatch(slot, Work::Review, compute, out));
        self.tables.iter_mut().for_each(|tables| tables.push(TableWork::Review, &self.policy));
        self.dispatch_tables(compute);
    }

    pub fn make_room(&self) -> Result<()> {
        ensure!(self.len() < MAX_KEYS, "a server holds at most {MAX_KEYS} keys of one store");
        let is_full = self.len() == self.slots.capacity() || self.len() == self.index.capacity();
        ensure_memory(
            size_of::<Slot>() * if is_full { 2 * self.len() } else { 1 } + 4 * self.policy.workers as usize,
        )
    }

    /// Does `work` on a key at once, hands it to the key's thread, or keeps it until the key is back.
    #[inline]
    pub fn dispatch(&mut self, slot: usize, mut work: Work, compute: &mut ComputeQueue, out: &mut Outbox) {
        match &mut self.slots[slot] {
            Slot { key: Some(key), thread: None, .. } => {
                key.handle(work, &self.policy, &mut compute.spares, out)
            }
            Slot { key: Some(_), .. } => self.dispatch_all(slot, vec![work], compute, out),
            Slot { key: None, .. } => {
                if let Work::Request(request) = &mut work {
                    request.reserve(&self.policy.queued);
                }
                self.deferred.entry(slot).or_default().push(work);
            }
        }
    }

    fn dispatch_all(&mut self, slot: usize, work: Vec<Work>, compute: &mut ComputeQueue, out: &mut Outbox) {
        let Slot { key, thread, .. } = &mut self.slots[slot];
        // Callbacks must run on this thread.
        let must_stay = compute.is_draining || matches!(self.policy.rule.update, Update::Callback(_));
        let thread = thread.filter(|_| !must_stay && work.iter().any(Work::is_heavy));
        if let Some((thread, key)) = thread.and_then(|thread| Some((thread.into(), key.take()?))) {
            let (store, policy) = (self.id, self.policy.clone());
            compute.away += 1;
            compute.ready.push(ComputeTask {
                thread,
                copy: 0,
                store,
                subject: Subject::Key { slot, key, work },
                policy,
                replies: Outbox::default(),
            });
        } else if let Some(key) = key {
            work.into_iter().for_each(|work| key.handle(work, &self.policy, &mut compute.spares, out));
        }
    }

    /// Takes back a key from its thread.
    pub fn take_back(&mut self, slot: usize, key: Key, compute: &mut ComputeQueue, out: &mut Outbox) {
        self.slots[slot].key = Some(key);
        if let Some(work) = self.deferred.remove(&slot) {
            self.dispatch_all(slot, work, compute, out);
        }
    }

    /// Hands the tables' thread their next piece of work, if they are here and have any.
    pub fn dispatch_tables(&mut self, compute: &mut ComputeQueue) {
        compute.ready.extend(self.tables.as_mut().and_then(|tables| tables.next_task()).map(|task| {
            ComputeTask {
                thread: compute.loads.len(),
                copy: 0,
                store: self.id,
                subject: Subject::Tables(Box::new(task)),
                policy: self.policy.clone(),
                replies: Outbox::default(),
            }
        }));
    }

    pub fn open_rounds(&self) -> impl Iterator<Item = OpenRound> {
        let of_keys = self.slots.iter().enumerate().filter_map(|(slot, Slot { key, .. })| {
            let (round, missing) = key.as_ref()?.open_round(&self.policy)?;
            Some(OpenRound {
                key: self.label(slot),
                round,
                waiting_for: missing.map(|node| node.to_string()).collect(),
            })
        });
        of_keys.chain(self.tables.iter().flat_map(|tables| tables.open_rounds.iter().cloned()))
    }
}

/// None of the keys may be with a compute thread.
impl StoredValues for Store {
    fn holds(&self, key: u32) -> bool {
        self.index.contains_key(&key)
    }

    fn with_value<T>(&mut self, key: u32, work: impl FnOnce(&mut Value) -> Result<T>) -> Result<T> {
        let found = self.slot_of(key).and_then(|slot| self.slots[slot].key.as_mut());
        work(found.ok_or_else(|| error!("key {key} has not been initialised"))?.whole_value()?)
    }

    fn rule(&self) -> Rule {
        self.policy.rule.clone()
    }

    fn set_rule(&mut self, rule: Rule) {
        Arc::make_mut(&mut self.policy).rule = rule;
    }
}

fn first_value(request: &mut KeyRequest, is_stock: bool, policy: &Policy) -> Result<Value> {
    let KeyRequest { reply, encoding, declaration, values, .. } = request;
    let Envelope { key: number, server, operation, dtype, .. } = reply.envelope;
    let name = declaration.as_ref().and_then(|info| info.name.as_deref());
    let key = name.map_or(protocol::Key::Number(number as i32), protocol::Key::Name);
    let may_initialise = if is_stock { reply.to.rank() == 0 } else { declaration.is_some() };
    let is_value = operation == Operation::Push
        && matches!(encoding, Encoding::Dense | Encoding::Rows(_))
        && values.is_complete();
    ensure!(may_initialise && is_value, "{key} has not been initialised");
    let bytes = values.total();
    let elements = bytes / dtype.size();
    let layout = if let Encoding::Rows(rows) = encoding {
        let declared_width = declaration.as_ref().map(|info| info.layout.shape.row_width());
        let width = declared_width.or(elements.checked_div(rows.len())).unwrap_or(0);
        ensure!(
            rows.iter().copied().eq(0..rows.len() as i64),
            "the first value of {key} must hold every row"
        );
        Layout { shape: Shape::new(&[rows.len(), width])?, dtype, storage: StorageType::RowSparse }
    } else {
        Layout::dense(Shape::new(&[elements])?, dtype)
    };
    ensure!(layout.bytes() == bytes, "the {bytes} bytes sent for {key} do not make {layout}");
    ensure_memory(name.map_or(0, str::len))?;
    Ok(Value::new(key.into(), number, server, layout, values.take(0..bytes, &policy.pool)?))
}
