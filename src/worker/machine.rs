//! What a worker does for its program, with all that arrives, and with the passing of time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::calls::{CallId, Calls};
use super::deadlock::DeadlockWatch;
use super::finite::FiniteCheck;
use super::operations::Operations;
use super::pauses::PauseWatch;
use super::shard_request::Answer;
use super::transfer::Transfer;
use crate::base::settings::{Role, Settings};
use crate::base::{Error, ErrorKind, Pool, Result, bail, ensure, error};
use crate::cluster::{MAX_OPEN_STORES, Member};
use crate::engine::{Array, Engine};
use crate::protocol::recovery::{Pause, Recovery};
use crate::protocol::view::View;
use crate::protocol::{
    Address, Command, Control, Key, Machine, Message, NodeId, Outbox, Peer, Refused, Status, StoreId,
};
use crate::trace::flight::{Flight, OpenRound};
use crate::trace::{NonFinite, Probe};

/// A worker.
pub struct Worker {
    pub member: Member,
    pub operations: Operations,
    pub calls: Calls,
    pub deadlock: DeadlockWatch,
    pauses: PauseWatch,
    next_store: StoreId,
    /// Why a server may still write this worker's arrays, although the job is over.
    pub hazard: Option<Error>,
}

impl Worker {
    /// A worker that listens at `address`.
    pub fn new(
        settings: &Settings,
        address: Address,
        engine: Arc<Engine>,
        probe: &'static dyn Probe,
        out: &mut Outbox,
    ) -> Self {
        let mut operations = Operations::new(engine, probe);
        operations.finite = settings.check_finite.map(FiniteCheck::new);
        // Rank 0 may publish keys of the first store before this worker knows that the job has begun.
        operations.add_store(0);
        Self {
            member: Member::new(settings, address, out),
            operations,
            calls: Calls::default(),
            deadlock: DeadlockWatch::default(),
            pauses: PauseWatch::default(),
            next_store: 0,
            hazard: None,
        }
    }

    /// Whether the job has begun and every server has shaken hands.
    pub fn is_ready(&self) -> bool {
        self.member.has_joined()
            && self.member.servers().iter().all(|&server| self.member.is_extended(server).is_some())
    }

    /// Whether it has no store, and is not waiting to be rid of its last.
    pub fn is_idle(&self) -> bool {
        self.operations.stores().len() == 0 && self.member.open_barrier().is_none()
    }

    /// Adds a store. The first is part of joining; before using a later one, meet in its barrier.
    pub fn open_store(&mut self, is_async: bool, out: &mut Outbox) -> Result<StoreId> {
        let store = self.next_store;
        if store > 0 {
            self.member.check_running()?;
            ensure!(
                self.member.is_native(),
                "this process already has a distributed store, and in a job with stock MXNet nodes can have only one"
            );
            self.member.require_stores("hold a second store")?;
            ensure!(
                self.operations.stores().len() < MAX_OPEN_STORES,
                "a process can have at most {MAX_OPEN_STORES} distributed stores at once"
            );
            self.operations.add_store(store);
        }
        self.member.open_store(store, is_async, out);
        self.next_store += 1;
        self.operations.store_mut(store)?.is_async = is_async;
        Ok(store)
    }

    /// Tells the job that a store whose operations have finished will ask for nothing more, and forgets it.
    pub fn leave_store(&mut self, store: StoreId, out: &mut Outbox) -> Result<()> {
        self.operations.remove_store(store);
        self.member.check_running().map(|()| self.member.leave_store(store, out))
    }

    /// Adds keys to a store, and returns their indices. Rank 0 must then [`send_values`](Self::send_values).
    pub fn declare(&mut self, store: StoreId, keys: &[(Key, &Array)]) -> Result<Range<usize>> {
        self.member.check_running()?;
        self.operations.store(store)?;
        self.operations.store_mut(store)?.declare(keys, &self.member)
    }

    /// Sends the first values of these keys. Once they have arrived, [`publish`](Self::publish) them.
    pub fn send_values(
        &mut self,
        store: StoreId,
        indices: Range<usize>,
        values: &[(Key, &Array)],
        out: &mut Outbox,
    ) -> Result<()> {
        self.operations.store(store)?;
        self.operations.initialise(store, indices, values, &self.member, out)
    }

    /// Tells the other workers of a native job where rank 0 has put these keys.
    pub fn publish(&self, store: StoreId, indices: Range<usize>, out: &mut Outbox) -> Result<()> {
        let keys = self.operations.store(store)?.publication(indices);
        if self.member.is_native() && self.member.follower.is_none() {
            out.send(NodeId::SCHEDULER, Control::Publish { store, keys, closed: None });
        }
        Ok(())
    }

    /// Queues each of one call's transfers behind its key's earlier ones. If any does not fit its key, none is.
    #[inline]
    pub fn submit<'a>(
        &mut self,
        store: StoreId,
        transfers: impl ExactSizeIterator<Item = Transfer<'a>> + Clone,
        priority: i32,
        out: &mut Outbox,
    ) -> Result<()> {
        let keys = &self.operations.store(store)?.keys;
        let find = |transfer: Transfer| {
            let index = keys.index(transfer.key)?;
            transfer.check_fit(&keys.get(index).1.layout).map(|()| index)
        };
        let indices = transfers.clone().map(find).collect::<Result<SmallVec<[usize; 2]>>>()?;
        self.operations.make_room(2 * indices.len())?;
        self.member.check_running()?;
        if transfers.clone().any(|transfer| !transfer.sources.is_empty()) {
            self.member.check_admitted()?;
        }
        let submitted = indices.into_iter().zip(transfers).try_for_each(|(index, transfer)| {
            self.operations.submit((store, index), transfer, priority, &self.member, out)
        });
        self.operations.end_call(&self.member, out);
        submitted
    }

    /// Sends a command about a store to these servers.
    pub fn call(
        &mut self,
        store: StoreId,
        servers: &[NodeId],
        command: &Command,
        out: &mut Outbox,
    ) -> Result<CallId> {
        self.member.check_running()?;
        self.operations.stop_holding(&self.member, out);
        self.calls.begin(self.operations.fresh_id(), store, servers, command, out)
    }

    fn take_control(&mut self, from: NodeId, control: Control, out: &mut Outbox) -> Result<()> {
        match control {
            Control::Publish { store, keys, closed } => match self.operations.store_mut(store) {
                Ok(directory) => directory.learn(keys, closed, self.member.settings().servers)?,
                Err(freed) => log::debug!("rank 0 has published keys, but {freed}"),
            },
            Control::Stuck { question, .. } => self.deadlock.hear_question(question),
            Control::Recovery(recovery) => match *recovery {
                Recovery::Duplicate { id } => self.operations.note_duplicate(id, from),
                _ => {
                    let before = self.member.view().filter(|view| view.has_host_sums).cloned();
                    self.member.receive(from, Control::Recovery(recovery), out)?;
                    if before.zip(self.member.view()).is_some_and(|(before, now)| now.has_moved_from(&before))
                    {
                        self.operations.bypass_relays(&self.member, out);
                    }
                }
            },
            control => self.member.receive(from, control, out)?,
        }
        Ok(())
    }
}

impl Machine for Worker {
    fn linked(&mut self, peer: Peer, out: &mut Outbox) {
        self.member.linked(peer, out);
    }

    fn pool(&self) -> Option<&Pool> {
        Some(self.operations.engine.pool())
    }

    #[inline]
    fn receive(&mut self, peer: Peer, message: Message, out: &mut Outbox) -> Result<()> {
        let from = self.member.identify(peer)?;
        let (id, answer) = match (message, from.role()) {
            (Message::Control(control), _) => return self.take_control(from, *control, out),
            (Message::Reply(reply), Role::Server) => {
                (reply.envelope.id, Ok((Answer::Delivered(reply.values.total), reply.arrived)))
            }
            (Message::Batch(batch), Role::Server) => {
                return batch.entries(from.rank()).try_for_each(|(envelope, values)| {
                    let answer = Ok((Answer::Batched(values), batch.arrived[0]));
                    self.operations.answer(envelope.id, from, answer, &self.member, out)
                });
            }
            (Message::Refusal(Refused::Request { id, .. }, error), Role::Server) => (id, Err(error)),
            (Message::Done(tag, body), _) => return self.calls.answer(tag.id, from, Ok(body)),
            (Message::Refusal(Refused::Command(tag), error), _) => {
                return self.calls.answer(tag.id, from, Err(error));
            }
            _ => bail!("it sent a message that is no reply"),
        };
        self.operations.answer(id, from, answer, &self.member, out)
    }

    fn lost(&mut self, peer: Peer, cause: &Error, out: &mut Outbox) {
        self.member.lost(peer, cause, out);
    }

    fn abort(&mut self, reason: &Error, out: &mut Outbox) {
        self.member.abort(reason, out);
    }

    fn advance(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        let next = self.member.advance(now, out);
        let held = self.operations.review_held(now, &self.member, out);
        self.operations.advance(&self.member, out);
        self.operations.stamp(now);
        if self.member.follower.is_some() {
            self.pauses.advance(now, &mut self.member, &mut self.operations, &self.calls, out);
        }
        next.into_iter()
            .chain(held)
            .chain(self.deadlock.advance(now, &self.member, &mut self.operations, &mut self.calls, out))
            .min()
    }

    fn can_advance(&self) -> bool {
        self.operations.can_advance(&self.member)
    }

    fn outcome(&self) -> Option<Result<()>> {
        self.member.outcome()
    }

    fn disconnected(&mut self, hazard: Option<Error>) {
        let Err(mut error) = self.member.check_running() else { return };
        if let Some(hazard) = &hazard {
            error = error!("{error}; {hazard}").with_kind(ErrorKind::JobFailed);
        }
        self.hazard = hazard;
        self.calls.fail_all(&error);
        if matches!(self.member.outcome(), Some(Err(_))) {
            self.operations.engine.gpus.cancel(&error);
        }
        self.operations.abandon(&error, &self.member);
    }

    fn view(&self) -> Option<&View> {
        self.member.view().map(|view| &**view)
    }

    fn pauses(&self) -> &[Pause] {
        self.member.follower.as_ref().map_or(&[], |follower| follower.pauses())
    }

    fn status(&self) -> Status {
        Status {
            keys: self.operations.stores().map(|directory| directory.keys.len() as u64).sum(),
            unfinished: self.operations.unfinished(),
            lost: self.member.lost_node().map(|node| node.to_string()),
            ..Status::default()
        }
    }

    fn take_non_finite(&mut self) -> Vec<NonFinite> {
        self.operations.finite.as_mut().map(|check| std::mem::take(&mut check.found)).unwrap_or_default()
    }

    fn flight(&self) -> Option<(Flight, Vec<OpenRound>)> {
        Some(self.operations.flight())
    }
}
