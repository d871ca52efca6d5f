//! One operation on one key: from its claims, to a request for each shard, to its outputs.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::directory::{Entry, Route};
use super::finite::{FiniteCheck, KeyRound};
use super::payload::Payload;
use super::shard_request::{Answer, ShardRequest, Way, split_for_relay};
use super::transfer::Transfer;
use crate::base::clock::Ticks;
use crate::base::{Context, Error, Pool, Result, SplitBuffer, ensure, error};
use crate::cluster::Member;
use crate::engine::{Array, Claim, Claims, Engine, Fault, StorageId};
use crate::protocol::{
    Encoding, Envelope, Key, MAX_BATCHED_BYTES, Message, NodeId, Outbox, Request, StoreId,
};
use crate::tensor::{DType, Rows};
use crate::trace::{self, Operation, Probe};
use crate::transfer::{Chunk, Pieces, Sink};

/// Where an operation stands among the others.
#[derive(Clone, Copy)]
pub struct Position {
    pub store: StoreId,
    /// Its key's index in the store's directory.
    pub key: u32,
    /// Its number in the store's completions, and among the operations of all stores.
    pub in_store: u64,
    pub in_worker: u64,
}

/// What an operation needs in order to start.
pub struct Launch<'a> {
    pub id: i32,
    pub capture: u32,
    pub key: Key<'a>,
    pub entry: &'a mut Entry,
    pub route: Route,
    pub member: &'a Member,
    pub pool: &'a Pool,
    pub finite: Option<&'a mut FiniteCheck>,
}

/// Pulled values that cannot go straight into a target, and their rows if they are not all.
struct Indirect {
    values: SplitBuffer,
    rows: Option<Vec<i64>>,
}

pub struct Op {
    pub operation: Operation,
    /// Whether it was a push until a pull joined it.
    pub is_fused: bool,
    /// Whether it is a push that is being held back for that.
    pub is_held: bool,
    /// Whether its values may leave while a GPU is still copying them.
    pub may_go_in_pieces: bool,
    pub position: Position,
    /// The number of its requests. One that gives a relay the values of its nth shard has n more.
    pub id: i32,
    /// The slot of the key's next operation.
    pub next: Option<u32>,
    priority: i32,
    /// When it was called, and when its requests were sent, if it is being recorded.
    pub issued: Ticks,
    pub launched: Ticks,
    /// The sources, or the row ids of a pull.
    pub inputs: Claims,
    pub targets: Claims,
    requests: SmallVec<[ShardRequest; 2]>,
    indirect: Option<Box<Indirect>>,
    error: Option<Error>,
    /// Whether that is only a relay's. The shard's own server can say more.
    is_error_relayed: bool,
    /// The failure of an earlier push, for the outputs to report.
    pub inherited: Option<Fault>,
}

impl Op {
    /// Takes the operation's place in the queue for each of its arrays.
    #[inline]
    pub fn issue(
        engine: &Engine,
        operation: Operation,
        transfer: Transfer,
        priority: i32,
        position: Position,
        issued: Ticks,
    ) -> Self {
        let inputs = transfer.sources.iter().copied().chain(transfer.rows);
        let (inputs, targets) = engine.issuer().claim(inputs, transfer.targets.iter().copied());
        Self {
            operation,
            is_fused: false,
            is_held: false,
            may_go_in_pieces: false,
            position,
            id: 0,
            next: None,
            priority,
            issued,
            inputs,
            targets,
            requests: SmallVec::new(),
            indirect: None,
            launched: 0,
            error: None,
            is_error_relayed: false,
            inherited: None,
        }
    }

    /// Makes a push that has not been sent also pull into `target`, unless it would have to wait for that.
    pub fn fuse(&mut self, engine: &Engine, target: &Array) -> bool {
        let [source] = &mut self.inputs[..] else { return false };
        self.targets.extend(engine.issuer().add_output(source, target));
        self.is_fused = !self.targets.is_empty();
        if self.is_fused {
            self.operation = Operation::PushPull;
        }
        self.is_fused
    }

    /// Whether it pushes a step's values, and not a key's first.
    #[inline]
    pub fn is_push(&self) -> bool {
        matches!(self.operation, Operation::Push | Operation::PushPull)
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.inputs.iter().chain(&self.targets)
    }

    /// A storage at which an earlier operation has yet to have its turn.
    pub fn awaited_storage(&self) -> Option<StorageId> {
        self.claims().find(|claim| !claim.has_turn()).map(|claim| claim.array().storage_id())
    }

    pub fn is_ready(&self) -> bool {
        self.claims().all(Claim::is_ready) || self.is_ready_for_pieces()
    }

    #[cold]
    fn is_ready_for_pieces(&self) -> bool {
        let ([source], true) = (&self.inputs[..], self.may_go_in_pieces) else { return false };
        let is_ready = |claim: &Claim| match claim.array().shares_storage(source.array()) {
            true => claim.is_ready_but_filling(),
            false => claim.is_ready(),
        };
        self.claims().all(is_ready)
    }

    /// How its requests follow the copies from and to a GPU, if there are any that are worth it.
    #[inline]
    fn pieces(&self) -> Option<Pieces> {
        if !self.may_go_in_pieces {
            return None;
        }
        let filled = if let [source] = &self.inputs[..] { source.follow_download() } else { None };
        let deliver = self.targets.first().and_then(Claim::early_upload);
        (filled.is_some() || deliver.is_some()).then(|| Pieces {
            start: 0,
            filled: filled.map(|filled| Arc::new(filled) as _),
            deliver: deliver.map(|deliver| Arc::new(deliver) as _),
        })
    }

    pub fn fail(&mut self, error: Error) {
        if self.error.is_none() || std::mem::take(&mut self.is_error_relayed) {
            self.error = Some(error);
        }
    }

    /// Sends a request to each of the key's servers, or on an error to none.
    #[inline]
    pub fn launch(&mut self, launch: Launch, out: &mut Outbox) -> Result<()> {
        let (key, verb) = (launch.key, self.operation.name());
        self.send_requests(launch, out).context(|| format!("cannot {verb} {key}"))
    }

    #[inline]
    fn send_requests(&mut self, launch: Launch, out: &mut Outbox) -> Result<()> {
        let Launch { id, capture, key, entry, route, member, pool, finite } = launch;
        let operation = self.operation;
        let placement = entry.placement(&route.home, member);
        self.id = id;
        let pieces = self.pieces();
        self.inputs.iter().try_for_each(Claim::check_downloaded)?;
        let payload = match (operation, self.inputs.first()) {
            (Operation::Pull, None) => Payload::Nothing,
            (Operation::Pull, Some(ids)) => Payload::RowIds(ids.row_ids(entry.layout.shape.rows())?),
            _ => {
                let sum = Payload::sum(&self.inputs, &self.targets, pool)?;
                sum.check(&entry.layout, &placement.0, member.is_native())?;
                let is_held_back = |check: &mut FiniteCheck| {
                    let store = self.position.store;
                    let round = KeyRound { rank: member.rank(), store, key, round: entry.pushes + 1 };
                    !check.admits(round, entry.layout.dtype, &sum)
                };
                if operation == Operation::Init {
                    sum.into_first_value(&entry.layout)?
                } else if finite.is_some_and(is_held_back) {
                    // It fails with the job, so its caller cannot exit before the others have been told why.
                    entry.pushes += 1;
                    return Ok(());
                } else {
                    sum.into_gradient(entry, pool)?
                }
            }
        };
        let layout = &entry.layout;
        // Values go straight into the first target if they can. Other targets get a copy of it.
        let mut indirect = match (&payload, self.targets.first()) {
            (Payload::RowIds(ids), _) => Some(ids.len() * layout.row_bytes()),
            (_, Some(target)) if target.array().layout().is_sparse() => Some(layout.bytes()),
            _ => None,
        }
        .map(|len| pool.take(len).map(SplitBuffer::new))
        .transpose()?;
        entry.pushes += u64::from(self.is_push());
        let may_batch = member.features().batches
            && operation != Operation::Init
            && indirect.is_none()
            && pieces.is_none();
        let may_relay = route.is_host_summed && self.is_push();
        for shard in &placement.0 {
            let envelope = self.envelope(&route, shard.server, layout.dtype);
            let (server, bytes) = (shard.server, shard.bytes(layout.dtype));
            let is_small = bytes.len() <= MAX_BATCHED_BYTES;
            let mut note = |way, relay, pushed, pulled: Range<usize>| {
                let pulled = if operation.pulls() { pulled } else { 0..0 };
                self.requests.push(ShardRequest {
                    server,
                    is_answered: false,
                    relay,
                    way,
                    pushed,
                    pulled,
                    direct: None,
                    is_duplicate: false,
                });
            };
            if let Some(values) = payload.plain_part(bytes.clone()).filter(|_| may_batch && is_small)
                && let Ok(batch) = out.batch(NodeId::server(server), values.len())
            {
                batch.push(&envelope, capture, values);
                note(Way::Batched, None, values.len(), bytes);
                continue;
            }
            let (encoding, source, pulled) = payload.cut(shard, layout);
            // A small shard costs a link less than a second request would.
            let relay = (may_relay && !is_small && entry.relay_lanes.allow(server, member))
                .then(|| member.topology().relay(member.rank(), server))
                .flatten();
            let way = if relay.is_some() && encoding == Encoding::Dense { Way::Relayed } else { Way::Direct };
            note(way, relay, source.len(), pulled.clone());
            let sink = match (&mut indirect, self.targets.first()) {
                (Some(values), _) => Sink::Memory(values.split_off(pulled.len())),
                (None, Some(target)) => Sink::Memory(target.bytes_mut(pulled)),
                (None, None) => Sink::Inline,
            };
            let declaration = (operation == Operation::Init).then(|| Box::new(entry.describe(key, &route)));
            let request = Request::dense(envelope, capture, Chunk::whole(source));
            let pieces = pieces.clone().map(|pieces| Box::new(Pieces { start: bytes.start, ..pieces }));
            let mut request = Request { encoding, declaration, sink, pieces, ..request };
            if let Some(relay) = relay {
                if let Some(noted) =
                    self.requests.last_mut().filter(|_| way == Way::Relayed && member.follower.is_some())
                {
                    request = noted.direct.insert(Box::new(request)).attempt();
                }
                let relayed = split_for_relay(&mut request, way, id + self.requests.len() as i32);
                out.send(NodeId::server(relay), Message::Request(relayed));
            }
            out.send(NodeId::server(server), Message::Request(request));
        }
        let rows = if let Payload::RowIds(ids) = payload { Some(ids) } else { None };
        self.indirect = indirect.map(|values| Box::new(Indirect { values, rows }));
        Ok(())
    }

    /// The numbers of its requests to relays.
    pub fn relay_ids(&self) -> impl Iterator<Item = i32> {
        (self.id + 1..).zip(&self.requests).filter_map(|(id, request)| request.relay.map(|_| id))
    }

    /// Whether some values that went to a relay have yet to be answered for.
    pub fn has_relayed(&self) -> bool {
        self.requests.iter().any(|request| request.direct.is_some())
    }

    /// Stops waiting for relays, and asks the owners for what was to come through those.
    pub fn bypass_relays(&mut self, out: &mut Outbox) {
        for request in &mut self.requests {
            request.relay = None;
            if let Some(direct) = request.direct.take() {
                request.way = Way::Direct;
                request.is_answered = false;
                out.send(NodeId::server(request.server), Message::Request(*direct));
            }
        }
    }

    /// The request to this server.
    pub fn request_to(&mut self, server: NodeId) -> Option<&mut ShardRequest> {
        self.requests.iter_mut().find(|request| request.server == server.rank())
    }

    /// Tells the relay for a shard that its `owner` has refused the push, so that it waits for nobody.
    pub fn withdraw(&self, owner: NodeId, route: &Route, dtype: DType, out: &mut Outbox) {
        for (id, request) in
            (self.id + 1..).zip(&self.requests).filter(|(_, each)| each.server == owner.rank())
        {
            let Some(relay) = request.relay else { continue };
            let envelope = self.envelope(route, request.server, dtype);
            let envelope = Envelope { id, operation: Operation::Push, is_fused: false, ..envelope };
            let request =
                Request { encoding: Encoding::OnHost, ..Request::dense(envelope, 0, Chunk::default()) };
            out.send(NodeId::server(relay), Message::Request(request));
        }
    }

    #[inline]
    fn envelope(&self, route: &Route, server: u32, dtype: DType) -> Envelope {
        let &Self { id, position: Position { store, .. }, operation, is_fused, priority, .. } = self;
        Envelope { id, store, key: route.number, server, operation, is_fused, dtype, priority }
    }

    /// The servers that have not answered.
    pub fn awaited_servers(&self) -> impl Iterator<Item = NodeId> {
        let awaited =
            |request: &ShardRequest| (!request.is_answered).then_some(request.server).or(request.relay);
        self.requests.iter().filter_map(awaited).map(NodeId::server)
    }

    /// Takes a server's answer to the request `id`: what it says, and when that began to arrive.
    /// `record` is what the records of its requests have in common. Returns whether it was the last answer.
    #[inline]
    pub fn answer(
        &mut self,
        key: Key,
        (from, id): (NodeId, i32),
        answer: Result<(Answer, Ticks)>,
        record: Option<&trace::Request>,
        probe: &dyn Probe,
    ) -> Result<bool> {
        let is_from_relay = id != self.id;
        let request = if is_from_relay {
            let request = self.requests.get_mut((id - self.id - 1) as usize);
            request.filter(|request| request.relay == Some(from.rank()))
        } else {
            let at = self.requests.binary_search_by_key(&from.rank(), |request| request.server).ok();
            at.map(|at| &mut self.requests[at]).filter(|request| !request.is_answered)
        };
        let request = request.ok_or_else(|| error!("it answered a request that was not waiting for it"))?;
        let is_batched = answer.as_ref().ok().map(|(answer, _)| matches!(answer, Answer::Batched(_)));
        ensure!(
            is_batched != Some(request.way != Way::Batched),
            "it did not answer in the way that it was asked"
        );
        request.is_answered |= !is_from_relay;
        request.relay.take_if(|_| is_from_relay);
        request.direct.take_if(|_| request.is_answered && request.relay.is_none());
        let expected = if (request.way == Way::Relayed) == is_from_relay { request.pulled.len() } else { 0 };
        let answer = answer.map(|(answer, began)| match (answer, self.targets.first()) {
            (Answer::Delivered(sent), _) => (sent, began),
            (Answer::Batched(values), Some(target)) if values.len() == expected => {
                target.overwrite(request.pulled.start, values);
                (expected, began)
            }
            (Answer::Batched(values), _) => (values.len(), began),
        });
        if let Some(record) = record.filter(|_| request.is_answered && request.relay.is_none()) {
            let end = probe.now();
            let reply = answer.as_ref().map_or(end, |&(_, began)| began);
            let record = trace::Request {
                peer: request.server,
                bytes: request.pushed.max(request.pulled.len()) as u64,
                reply,
                end,
                ..*record
            };
            record.record(self.is_fused, probe);
        }
        match answer {
            Err(cause) if is_from_relay => {
                self.is_error_relayed |= self.error.is_none();
                self.error.get_or_insert_with(|| cause.prefixed(from));
            }
            Err(cause) => self.fail(cause.prefixed(from)),
            Ok((sent, _)) if sent != expected => {
                let size = self.targets.first().map_or(1, |target| target.array().layout().dtype.size());
                let [sent, expected] = [sent, expected].map(|bytes| bytes / size);
                self.fail(error!(
                    "{from} holds {sent} elements of {key}, but this worker initialised it with {expected}"
                ));
            }
            Ok(_) => {}
        }
        Ok(self.awaited_servers().next().is_none())
    }

    /// Fills the outputs, or attaches the failure to them and returns it.
    #[inline]
    pub fn conclude(&mut self, engine: &Engine) -> Option<Fault> {
        let was_launched = !self.requests.is_empty();
        let error = self.error.take().or_else(|| was_launched.then(|| self.deliver(engine.pool()).err())?);
        let fault = error.map(|error| engine.fail(error)).or(self.inherited.take());
        self.targets.iter().for_each(|target| target.conclude(fault.as_ref()));
        fault
    }

    #[inline]
    fn deliver(&mut self, pool: &Pool) -> Result<()> {
        let Some(indirect) = self.indirect.take() else {
            let Some((first, others)) = self.targets.split_first() else { return Ok(()) };
            return others.iter().try_for_each(|target| target.copy_from(first, pool));
        };
        let values = indirect
            .values
            .join()
            .ok_or_else(|| error!("a server answered before it had sent everything"))?;
        let Some(ids) = indirect.rows else {
            return self.targets.iter().try_for_each(|target| target.set_dense(&values, pool));
        };
        let rows = Arc::new(Rows { ids, values });
        self.targets.iter().for_each(|target| target.set_rows(rows.clone()));
        Ok(())
    }
}
