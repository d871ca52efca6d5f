//! A worker's unfinished operations. Each key's run one at a time, in order, as their arrays come free.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::directory::{Directory, Entry, Route};
use super::exchange::Exchanges;
use super::finite::{FiniteCheck, KeyRound};
use super::held::HeldPushes;
use super::ids::Ids;
use super::labels::RequestLabels;
use super::operation::{Launch, Op, Position};
use super::pushes::PushCounter;
use super::shard_request::Answer;
use super::transfer::Transfer;
use crate::base::clock::Ticks;
use crate::base::limits::ensure_memory;
use crate::base::{Error, KEPT_CAPACITY, Result, error};
use crate::cluster::Member;
use crate::engine::{Array, Blocked, Engine, Fault, StorageId};
use crate::protocol::{Key, NodeId, Outbox, StoreId};
use crate::trace::flight::{self, Flight};
use crate::trace::{self, Name, Operation, Probe, Side};

/// The operations that some stores had been given at one moment.
pub struct Watermark(SmallVec<[(StoreId, u64); 2]>);

pub struct Operations {
    pub engine: Arc<Engine>,
    pub(super) probe: &'static dyn Probe,
    pub(super) labels: RequestLabels,
    pub(super) stores: BTreeMap<StoreId, Directory>,
    pub(super) slots: Slab<Op>,
    /// The slots of those whose requests are out, by request id.
    in_flight: FxHashMap<i32, usize>,
    blocked: Blocked,
    pub(super) held: HeldPushes,
    pub(super) exchanges: Exchanges,
    pub(super) issued: u64,
    pub pushes: PushCounter,
    ids: Ids,
    /// The capture that requests ask the servers to follow, or 0.
    pub capture: u32,
    pub(super) flight: Flight<flight::Target<(StoreId, u32)>>,
    pub(super) finite: Option<FiniteCheck>,
}

fn freed() -> Error {
    error!("the store has been freed")
}

/// The key of an unfinished operation. A store outlives its operations.
#[inline]
fn entry_of(stores: &mut BTreeMap<StoreId, Directory>, position: Position) -> (Key<'_>, &mut Entry) {
    stores
        .get_mut(&position.store)
        .expect("a store is drained before it goes")
        .keys
        .get_mut(position.key as usize)
}

impl Operations {
    pub fn new(engine: Arc<Engine>, probe: &'static dyn Probe) -> Self {
        Self {
            engine,
            probe,
            labels: RequestLabels::new(probe),
            stores: BTreeMap::new(),
            slots: Slab::new(),
            in_flight: FxHashMap::default(),
            blocked: Blocked::default(),
            held: HeldPushes::default(),
            exchanges: Exchanges::default(),
            issued: 0,
            pushes: PushCounter::default(),
            ids: Ids::default(),
            capture: 0,
            flight: Flight::default(),
            finite: None,
        }
    }

    pub fn add_store(&mut self, store: StoreId) {
        self.stores.insert(store, Directory::default());
    }

    /// Forgets a store, if all its operations have finished.
    pub fn remove_store(&mut self, store: StoreId) {
        if self.has_passed(&self.watermark(Some(store))) {
            self.stores.remove(&store);
            self.pushes.forget(store);
        }
    }

    pub fn stores(&self) -> impl ExactSizeIterator<Item = &Directory> {
        self.stores.values()
    }

    #[inline]
    pub fn store(&self, store: StoreId) -> Result<&Directory> {
        self.stores.get(&store).filter(|directory| !directory.is_closing).ok_or_else(freed)
    }

    /// A store, even while it is being freed.
    pub fn store_mut(&mut self, store: StoreId) -> Result<&mut Directory> {
        self.stores.get_mut(&store).ok_or_else(freed)
    }

    /// The next number for a command.
    pub fn fresh_id(&mut self) -> i32 {
        self.ids.take(1)
    }

    /// The operations issued so far, in one store or in all.
    pub fn watermark(&self, only: Option<StoreId>) -> Watermark {
        let stores = self.stores.iter().filter(|(store, _)| only.is_none_or(|only| only == **store));
        Watermark(stores.map(|(&store, directory)| (store, directory.completions.next_number())).collect())
    }

    pub fn has_passed(&self, Watermark(numbers): &Watermark) -> bool {
        let is_done = |(store, number): &(StoreId, u64)| {
            self.stores.get(store).is_none_or(|directory| directory.completions.has_finished_before(*number))
        };
        numbers.iter().all(is_done)
    }

    pub fn unfinished(&self) -> u64 {
        (self.slots.len() + self.exchanges.len()) as u64
    }

    pub fn finished(&self) -> u64 {
        self.issued - self.unfinished()
    }

    /// Whether any operation is waiting for a server.
    pub fn are_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Checks that there is memory for `count` more operations, and for their messages.
    #[inline]
    pub fn make_room(&mut self, count: usize) -> Result<()> {
        let needed = self.slots.len() + count;
        if needed > self.slots.capacity() {
            ensure_memory(2 * needed * 4 * size_of::<Op>())?;
            self.slots.reserve(count);
        }
        Ok(())
    }

    /// Queues the first values of the keys with these indices.
    pub fn initialise(
        &mut self,
        store: StoreId,
        indices: Range<usize>,
        values: &[(Key, &Array)],
        member: &Member,
        out: &mut Outbox,
    ) -> Result<()> {
        self.make_room(indices.len())?;
        indices.zip(values).try_for_each(|(index, &(key, value))| {
            let transfer = Transfer { key, sources: &[value], targets: &[], rows: None };
            self.enqueue((store, index), Operation::Init, transfer, 0, member, out)
        })
    }

    /// Queues a transfer behind the key's earlier ones.
    #[inline]
    pub fn submit(
        &mut self,
        (store, index): (StoreId, usize),
        transfer: Transfer,
        priority: i32,
        member: &Member,
        out: &mut Outbox,
    ) -> Result<()> {
        let keys = &self.store(store)?.keys;
        let is_dense = transfer.sources.iter().all(|array| !array.layout().is_sparse());
        let [pushes, pulls] = [transfer.sources, transfer.targets].map(|arrays| !arrays.is_empty());
        let is_plain = is_dense && keys.get(index).1.is_plain();
        if let ([], [target], true) = (transfer.sources, transfer.targets, is_plain)
            && self.join_push((store, index), target, member, out)
        {
            self.pushes.has_pulled = true;
            return Ok(());
        }
        let mut enqueue = |this: &mut Self, operation, transfer| {
            this.enqueue((store, index), operation, transfer, priority, member, out)
        };
        if pushes && pulls && is_plain {
            return enqueue(self, Operation::PushPull, transfer);
        }
        if pushes {
            enqueue(self, Operation::Push, Transfer { targets: &[], rows: None, ..transfer })?;
        }
        if pulls {
            enqueue(self, Operation::Pull, Transfer { sources: &[], ..transfer })?;
        }
        Ok(())
    }

    #[inline]
    fn enqueue(
        &mut self,
        (store, key): (StoreId, usize),
        operation: Operation,
        transfer: Transfer,
        priority: i32,
        member: &Member,
        out: &mut Outbox,
    ) -> Result<()> {
        let directory = self.stores.get_mut(&store).ok_or_else(freed)?;
        let is_push = matches!(operation, Operation::Push | Operation::PushPull);
        directory.pushes += u64::from(is_push);
        let position = Position {
            store,
            key: key as u32,
            in_store: directory.completions.open(),
            in_worker: self.issued,
        };
        self.issued += 1;
        let slot = self.slots.insert(Op::issue(
            &self.engine,
            operation,
            transfer,
            priority,
            position,
            self.probe.now(),
        ));
        let (_, entry) = directory.keys.get_mut(key);
        if is_push {
            self.pushes.count(&mut entry.last_push, directory.is_async);
        }
        self.pushes.has_pulled |= operation.pulls();
        self.slots[slot].may_go_in_pieces = self.engine.gpus.are_in_use()
            && member.features().pieces
            && entry.is_plain()
            && operation != Operation::Init
            && self.finite.is_none();
        let is_fusible = operation == Operation::Push
            && member.is_native()
            && entry.is_plain()
            && matches!(transfer.sources, [source] if !source.layout().is_sparse());
        let expects_pull = is_fusible && std::mem::take(&mut entry.expects_pull);
        if is_fusible {
            self.held.note_push(position.in_worker);
        }
        match entry.last_operation.replace(slot as u32) {
            Some(earlier) => self.slots[earlier as usize].next = Some(slot as u32),
            None if expects_pull => {
                self.slots[slot].is_held = true;
                self.held.hold(slot, position.in_worker);
            }
            None => self.start(slot, member, out),
        }
        Ok(())
    }

    /// Starts a key's first operation. Those that fail without a request make way for the next.
    pub(super) fn start(&mut self, mut slot: usize, member: &Member, out: &mut Outbox) {
        while self.try_launch(slot, member, out) == Attempt::Ended {
            let Some(next) = self.complete(slot, member) else { return };
            slot = next;
        }
    }

    #[inline]
    fn try_launch(&mut self, slot: usize, member: &Member, out: &mut Outbox) -> Attempt {
        let op = &mut self.slots[slot];
        let position = op.position;
        let (key, entry) = entry_of(&mut self.stores, position);
        let route = member.check_running().map_or_else(|error| Some(Err(error)), |()| entry.route.clone());
        let Some(route) = route.filter(|_| op.is_ready()) else {
            match op.awaited_storage() {
                Some(storage) => self.blocked.wait_for(storage, position.in_worker, slot),
                None => self.blocked.polled.push(slot),
            }
            return Attempt::Pending;
        };
        self.pushes.progress.sent += u64::from(op.is_push());
        op.inherited = entry.fault.take_if(|_| op.operation.pulls()).filter(Fault::is_unreported);
        // A pushpull's own push still goes out, or the other workers would wait for it.
        if op.inherited.is_some() && op.operation == Operation::Pull {
            return Attempt::Ended;
        }
        let (capture, pool) = (self.capture, self.engine.pool());
        let may_relay = route.as_ref().is_ok_and(|route| route.is_host_summed);
        let id =
            self.ids.take(1 + if may_relay { member.settings().servers as i32 } else { op.is_fused.into() });
        let finite = self.finite.as_mut();
        if let Err(error) = route
            .and_then(|route| op.launch(Launch { id, capture, key, entry, route, member, pool, finite }, out))
        {
            op.fail(error);
            return Attempt::Ended;
        }
        // From here on only the requests' sources hold on to the inputs.
        self.blocked.release_all(&op.inputs);
        op.inputs.clear();
        self.in_flight.insert(id, slot);
        self.in_flight.extend(op.relay_ids().map(|id| (id, slot)));
        let round = entry.pushes;
        self.flight.record(flight::Entry {
            operation: op.operation,
            key: flight::Target::Key((position.store, position.key)),
            round,
            worker: None,
        });
        if op.issued != 0 {
            if entry.trace_name == Name::UNKNOWN {
                entry.trace_name = self.probe.name(&key.label(position.store));
            }
            op.launched = self.probe.now();
        }
        Attempt::Pending
    }

    /// Ends a key's first operation and frees its arrays. Returns the slot of the next.
    #[inline]
    fn complete(&mut self, slot: usize, member: &Member) -> Option<usize> {
        let op = &mut self.slots[slot];
        let directory = self.stores.get_mut(&op.position.store).expect("a store is drained before it goes");
        directory.completions.close(op.position.in_store);
        self.pushes.progress.answered += u64::from(op.is_push());
        let (key, entry) = directory.keys.get_mut(op.position.key as usize);
        match (op.conclude(&self.engine), &mut self.finite, op.targets.first()) {
            (Some(fault), ..) if !op.operation.pulls() => entry.fault = Some(fault),
            (None, Some(check), Some(output)) => {
                let round =
                    KeyRound { rank: member.rank(), store: op.position.store, key, round: entry.pushes };
                check.check_pull(round, output);
            }
            _ => {}
        }
        let next = op.next;
        entry.last_operation = entry.last_operation.filter(|_| next.is_some());
        self.blocked.release_all(op.claims());
        self.slots.remove(slot);
        if self.slots.is_empty() && self.slots.capacity() > KEPT_CAPACITY {
            self.slots = Slab::new();
            self.in_flight = FxHashMap::default();
        }
        next.map(|next| next as usize)
    }

    /// Takes a server's answer to a request.
    #[inline]
    pub fn answer(
        &mut self,
        id: i32,
        from: NodeId,
        answer: Result<(Answer, Ticks)>,
        member: &Member,
        out: &mut Outbox,
    ) -> Result<()> {
        let Some(&slot) = self.in_flight.get(&id) else { return self.answer_exchange(id, from, answer, out) };
        let op = &mut self.slots[slot];
        let directory = &self.stores[&op.position.store];
        let (key, entry) = directory.keys.get(op.position.key as usize);
        if let (Err(_), Some(Ok(route)), true) = (&answer, &entry.route, id == op.id) {
            op.withdraw(from, route, entry.layout.dtype, out);
        }
        let record = (op.launched != 0).then(|| trace::Request {
            id: op.id as u32,
            is_async: directory.is_async,
            round: entry.pushes,
            ready: op.launched,
            ..trace::Request::begun(Side::Worker, op.operation, entry.trace_name, op.issued)
        });
        let may_be_summed = id == op.id
            && op.is_push()
            && matches!(entry.route, Some(Ok(Route { is_host_summed: true, .. })));
        let ends_round = may_be_summed
            && answer.is_ok()
            && op.request_to(from).is_some_and(|request| !request.is_duplicate);
        let is_last = op.answer(key, (from, id), answer, record.as_ref(), &self.labels)?;
        if ends_round {
            entry_of(&mut self.stores, op.position).1.relay_lanes.note_round(from.rank(), member);
        }
        if id != op.id {
            self.in_flight.remove(&id);
        }
        if is_last {
            self.in_flight.remove(&op.id);
            self.complete(slot, member).into_iter().for_each(|next| self.start(next, member, out));
        }
        Ok(())
    }

    /// Notes that a server has had a request before.
    pub fn note_duplicate(&mut self, id: i32, from: NodeId) {
        let request = self.in_flight.get(&id).and_then(|&slot| self.slots[slot].request_to(from));
        request.into_iter().for_each(|request| request.is_duplicate = true);
    }

    /// Has what was on its way through hosts' sums go to the owners, now that those sums have been dropped.
    pub fn bypass_relays(&mut self, member: &Member, out: &mut Outbox) {
        let mut slots: Vec<usize> = self.launched().map(|(slot, _)| slot).collect();
        slots.sort_unstable();
        for slot in slots {
            let op = &mut self.slots[slot];
            let dropped = op.relay_ids().filter_map(|id| self.in_flight.remove(&id)).count();
            if dropped > 0 || op.has_relayed() {
                op.bypass_relays(out);
                if op.awaited_servers().next().is_none() {
                    self.in_flight.remove(&op.id);
                    self.complete(slot, member).into_iter().for_each(|next| self.start(next, member, out));
                }
            }
        }
    }

    /// Notes that a caller has let go of an array.
    pub fn release(&mut self, storage: StorageId) {
        self.blocked.release(storage);
    }

    /// Starts every operation that was blocked and no longer is.
    pub fn advance(&mut self, member: &Member, out: &mut Outbox) {
        // An operation that ends here without a request may free an array for one tried before it.
        while self.can_advance(member) {
            while let Some(slot) = self.blocked.pop(|slot| self.slots[slot].awaited_storage()) {
                self.start(slot, member, out);
            }
            std::mem::take(&mut self.blocked.polled)
                .into_iter()
                .for_each(|slot| self.start(slot, member, out));
        }
    }

    pub fn can_advance(&self, member: &Member) -> bool {
        let can_start =
            |op: &Op| op.is_ready() && (self.key_of(op).1.route.is_some() || member.outcome().is_some());
        self.blocked.has_releases() || self.blocked.polled.iter().any(|&slot| can_start(&self.slots[slot]))
    }

    pub(super) fn key_of(&self, op: &Op) -> (Key<'_>, &Entry) {
        self.stores[&op.position.store].keys.get(op.position.key as usize)
    }

    /// The operations whose requests are out, with their slots.
    pub(super) fn launched(&self) -> impl Iterator<Item = (usize, &Op)> {
        let operations = self.in_flight.iter().map(|(&id, &slot)| (id, slot, &self.slots[slot]));
        operations.filter_map(|(id, slot, op)| (id == op.id).then_some((slot, op)))
    }

    /// Fails everything that waits for a server, once the job is over.
    pub fn abandon(&mut self, error: &Error, member: &Member) {
        let out = &mut Outbox::default();
        let slots: Vec<usize> = self.launched().map(|(slot, _)| slot).collect();
        self.in_flight.clear();
        self.abandon_exchanges(error);
        for slot in slots {
            self.slots[slot].fail(error.clone());
            self.complete(slot, member).into_iter().for_each(|next| self.start(next, member, out));
        }
        self.stop_holding(member, out);
        self.advance(member, out);
    }
}

/// How an attempt to launch an operation has left it.
#[derive(PartialEq)]
enum Attempt {
    /// Waiting, for its arrays or for the servers.
    Pending,
    /// Over, without a request.
    Ended,
}
