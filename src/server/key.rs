//! One key on a server. It checks each request, and decides whether that goes now or waits its turn.

use std::collections::{BTreeMap, VecDeque};

use bytemuck::cast_slice_mut;

use super::policy::Policy;
use super::request::{KeyRequest, Work};
use super::round::{Push, Round};
use super::value::{Update, Value};
use crate::base::limits::trim_heap;
use crate::base::{Error, Pool, Result, ensure, error};
use crate::protocol::change::{AppliedRequests, RequestId};
use crate::protocol::compression::compressed_len;
use crate::protocol::recovery::Recovery;
use crate::protocol::{Encoding, KeyInfo, NodeId, Outbox};
use crate::tensor::{DType, Rows};
use crate::transfer::{Chunk, Reassembler, Source};

/// What a key has only while requests are under way.
#[derive(Default)]
struct Activity {
    round: Round,
    /// Each worker's requests that cannot go yet, in order.
    queues: BTreeMap<NodeId, VecDeque<KeyRequest>>,
}

/// Activities to use again, so that an idle key takes little memory and a request allocates none.
#[derive(Default)]
pub struct Spares {
    #[expect(clippy::vec_box, reason = "each goes to a key as it is")]
    kept: Vec<Box<Activity>>,
    freed: usize,
}

impl Spares {
    const MOST: usize = 16 << 10;

    #[inline]
    fn give_back(&mut self, activity: Box<Activity>, pool: &Pool) {
        if self.kept.len() < Self::MOST {
            return self.kept.push(activity);
        }
        // A worker that runs far ahead opens a round on every key. That memory must not stay with us.
        self.freed += 1;
        if self.freed.is_multiple_of(4 * Self::MOST) {
            // By now the spares lie all over it, and each would keep a page.
            self.kept.clear();
            pool.trim();
            trim_heap();
        }
    }
}

/// A key's shard on this server.
pub struct Key {
    pub value: Value,
    /// How many rounds, or asynchronous pushes, have ended.
    rounds: u64,
    activity: Option<Box<Activity>>,
    pub history: Option<Box<KeyHistory>>,
}

/// What a key remembers in a job that survives losses, for workers that ask again or come later.
pub struct KeyHistory {
    pub info: KeyInfo,
    pub applied: AppliedRequests,
}

impl Key {
    pub fn new(value: Value, history: Option<KeyHistory>) -> Self {
        Self { rounds: value.rounds(), value, activity: None, history: history.map(Box::new) }
    }

    /// Drops the requests that it has not answered. Their senders will ask the shard's next owner.
    pub fn forget_requests(&mut self) {
        self.activity = None;
    }

    /// Applies a round as the shard's owner has.
    pub fn apply_logged_round(
        &mut self,
        apply: impl FnOnce(&mut Value) -> Result<()>,
        pushes: &[RequestId],
    ) -> Result<()> {
        self.rounds += 1;
        self.history.iter_mut().for_each(|history| history.applied.end_round(pushes));
        apply(&mut self.value)
    }

    /// The value, unless it is part old and part new.
    pub fn whole_value(&mut self) -> Result<&mut Value> {
        let is_updating = self.activity.as_ref().is_some_and(|activity| activity.round.is_updating());
        ensure!(!is_updating, "another thread of this worker is pushing {}", self.value.key());
        Ok(&mut self.value)
    }

    /// The number of the open round if this worker has pushed in it, or else of the last.
    pub fn last_round(&self, worker: NodeId) -> u64 {
        self.rounds
            + u64::from(self.activity.as_ref().is_some_and(|activity| activity.round.has_contributed(worker)))
    }

    /// If a round is open: its number, and the nodes that it waits for.
    pub fn open_round(&self, policy: &Policy) -> Option<(u64, impl Iterator<Item = NodeId>)> {
        let round = self.activity.as_ref().map(|activity| &activity.round).filter(|round| round.is_open())?;
        Some((self.rounds + 1, round.awaited(policy).into_iter()))
    }

    #[inline]
    pub fn handle(&mut self, work: Work, policy: &Policy, spares: &mut Spares, out: &mut Outbox) {
        let mut activity = self.activity.take().or_else(|| spares.kept.pop()).unwrap_or_default();
        let Activity { round, queues } = &mut *activity;
        match work {
            Work::Request(request)
                if may_go(&request, round, policy) && !queues.contains_key(&request.from()) =>
            {
                self.admit(request, round, policy, out);
            }
            Work::Request(mut request) => {
                let queue = queues.entry(request.from()).or_default();
                // One that waits only for its own values must not slow them down.
                request.reservation = None;
                if round.has_contributed(request.from()) || !queue.is_empty() {
                    request.reserve(&policy.queued);
                }
                queue.push_back(request);
            }
            Work::Chunk { from, id, chunk } if round.expects(from, id) => {
                let added = round.add_chunk(from, chunk, policy);
                self.advance(added, round, policy, out);
            }
            Work::Chunk { from, id, chunk } => {
                // The chunks of a request that has been refused are dropped.
                if let Some(queue) = queues.get_mut(&from) {
                    extend(queue, id, chunk, policy, out);
                }
            }
            Work::Review if policy.participants.is_some() => {
                // A worker that has yet to be let in may pull.
                queues.retain(|&from, queue| {
                    queue
                        .retain(|request| policy.expects(from) || !request.reply.envelope.operation.pushes());
                    !queue.is_empty()
                });
                round.drop_if_deserted(policy);
                if round.is_open() {
                    self.advance(Ok(()), round, policy, out);
                }
            }
            Work::Review => {}
        }
        if let Some(departed) = policy.departed.filter(|_| round.is_open()) {
            round.fail(&self.abandoned_by(departed), out);
        }
        if !queues.is_empty() {
            self.admit_queued(&mut activity, policy, out);
        }
        if activity.round.is_open() || !activity.queues.is_empty() {
            self.activity = Some(activity);
        } else {
            spares.give_back(activity, &policy.pool);
        }
    }

    /// Lets in every queued request that may go. One that ends a round frees more.
    fn admit_queued(&mut self, Activity { round, queues }: &mut Activity, policy: &Policy, out: &mut Outbox) {
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            queues.retain(|_, queue| {
                while queue.front().is_some_and(|request| may_go(request, round, policy))
                    && let Some(request) = queue.pop_front()
                {
                    self.admit(request, round, policy, out);
                    has_moved = true;
                }
                !queue.is_empty()
            });
        }
    }

    #[inline]
    fn admit(&mut self, request: KeyRequest, round: &mut Round, policy: &Policy, out: &mut Outbox) {
        let KeyRequest { mut reply, encoding, declaration, values, .. } = request;
        let (key, layout) = (self.value.key(), self.value.layout());
        let dtype = reply.envelope.dtype;
        if let Some(info) = declaration {
            return match &self.history {
                Some(history) if history.info == *info => reply.acknowledge(policy.probe.now(), out),
                _ => reply.refuse(error!("{key} has already been initialised"), out),
            };
        }
        if dtype != layout.dtype {
            let error =
                error!("a request for {key} is in {dtype}, but it was initialised as {}", layout.dtype);
            return reply.refuse(error, out);
        }
        if policy.is_resilient && policy.is_synchronous {
            // Workers come and go, so traces take the key's count and not the sender's.
            let round = self.rounds + u64::from(reply.envelope.operation.pushes());
            reply.note(|record| record.round = round);
        }
        // Its round cannot be followed by another without its sender, so the value is still the one to answer with.
        if self.history.as_ref().is_some_and(|history| history.applied.contains(reply.request_id())) {
            out.send(reply.to, Recovery::Duplicate { id: reply.envelope.id });
            return reply.send_range(0, layout.bytes(), &self.value.bytes(), policy.probe.now(), out);
        }
        if !reply.envelope.operation.pushes() {
            return match encoding {
                Encoding::Rows(ids) => match self.value.rows(ids, &policy.pool) {
                    Ok(rows) => reply.send_rows(rows, policy.probe.now(), out),
                    Err(error) => reply.refuse(error, out),
                },
                _ => reply.send_range(0, layout.bytes(), &self.value.bytes(), reply.now(policy), out),
            };
        }
        match self.decode(encoding, values, policy) {
            Ok(Push::Rows(rows)) if rows.ids.is_empty() && !policy.is_synchronous => {
                reply.acknowledge(policy.probe.now(), out);
            }
            Ok(push) => {
                let added = round.contribute(reply, push, &self.value, policy);
                self.advance(added, round, policy, out);
            }
            Err(error) => reply.refuse(error, out),
        }
    }

    /// Checks a push against the key and the policy.
    #[inline]
    fn decode(&mut self, encoding: Encoding, mut values: Reassembler, policy: &Policy) -> Result<Push> {
        let (key, layout) = (self.value.key(), self.value.layout());
        let elements = layout.shape.elements();
        if let Some(departed) = policy.departed.filter(|_| policy.is_synchronous) {
            return Err(self.abandoned_by(departed));
        }
        ensure!(
            policy.is_synchronous || !matches!(self.value.rule(&policy.rule).update, Update::Replace),
            "cannot push {key}: an asynchronous store needs an optimizer or an updater, and this key has none"
        );
        self.value.check(&policy.rule)?;
        let sent = values.total();
        match encoding {
            Encoding::OnHost => {
                ensure!(policy.is_synchronous, "cannot push {key}: hosts sum only for a synchronous store");
                Ok(Push::OnHost)
            }
            Encoding::Dense | Encoding::HostSum(_) => {
                ensure!(
                    sent == layout.bytes(),
                    "a push of {key} has {} elements, but it was initialised with {elements}",
                    sent as f64 / layout.dtype.size() as f64
                );
                // A worker may be lost at any moment, and then its push must count whole or not at all.
                if policy.participants.is_some() {
                    values.copy_if_lent(&policy.pool)?;
                }
                let summands = if let Encoding::HostSum(workers) = encoding { workers } else { 1 };
                Ok(Push::Dense { values, summands })
            }
            Encoding::TwoBit(_) => {
                let compression = policy.compression.filter(|_| layout.dtype == DType::F32);
                let compression = compression.ok_or_else(|| {
                    error!("a push of {key} is compressed, but rank 0 has set no compression")
                })?;
                let needed = compressed_len(elements);
                ensure!(
                    sent == needed,
                    "a compressed push of {key} has {sent} bytes, but its {elements} elements need {needed}"
                );
                let mut expanded = policy.pool.take(layout.bytes())?;
                compression.expand(&values.take(0..sent, &policy.pool)?, cast_slice_mut(&mut expanded));
                let values = Reassembler::starting_with(Chunk::whole(Source::Owned(expanded)));
                Ok(Push::Dense { values, summands: 1 })
            }
            Encoding::Rows(ids) => {
                let rows = Rows { ids, values: values.take(0..sent, &policy.pool)? };
                self.value.accept_rows(&rows, layout.dtype).map(|()| Push::Rows(rows))
            }
        }
    }

    /// Takes the round as far as it will go, after something has been `added` to it.
    #[inline]
    fn advance(&mut self, added: Result<()>, round: &mut Round, policy: &Policy, out: &mut Outbox) {
        let applied = self.history.as_mut().map(|history| &mut history.applied);
        let has_ended = added.and_then(|()| round.advance(&mut self.value, applied, policy, out));
        self.rounds += u64::from(has_ended.inspect_err(|error| round.fail(error, out)).unwrap_or(true));
    }

    fn abandoned_by(&self, departed: NodeId) -> Error {
        let (round, key) = (self.rounds + 1, self.value.key());
        error!("round {round} of {key} cannot complete, because {departed} has freed its store")
    }
}

/// A request waits for the round that its sender has pushed in. An asynchronous push waits until all of
/// it is here, so that no pull sees half an update, and so does one whose ranges mean nothing by themselves,
/// or whose sender may be lost.
#[inline]
fn may_go(request: &KeyRequest, round: &Round, policy: &Policy) -> bool {
    !round.has_contributed(request.from())
        && (request.values.is_complete()
            || (policy.is_synchronous && request.encoding.is_divisible() && policy.participants.is_none()))
}

/// Gives a chunk to the queued request with this id.
fn extend(queue: &mut VecDeque<KeyRequest>, id: i32, chunk: Chunk, policy: &Policy, out: &mut Outbox) {
    let Some(at) = queue.iter().rposition(|request| request.reply.envelope.id == id) else { return };
    queue[at].reply.note(|record| record.ready = policy.probe.now());
    if let Err(error) = queue[at].values.push(chunk) {
        queue.remove(at).into_iter().for_each(|request| request.reply.refuse(error.prefixed("a push"), out));
    }
}
