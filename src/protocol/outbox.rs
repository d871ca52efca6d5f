//! What a state machine wants done, for its router to carry out.

use super::batch::Batch;
use super::change::{Change, LogEntry, StoreChange};
use super::key::StoreId;
use super::message::Message;
use super::node_id::{Address, NodeId};
use crate::base::{Bytes, Error, KEPT_CAPACITY, Pool, Result};
use crate::trace;

/// A link's number. Numbers are never used twice.
pub type LinkId = u64;

/// Something for a machine's router to do.
#[derive(Debug)]
pub enum Action {
    /// Send to a node, dialling it if no link leads there.
    Send(NodeId, Message),
    /// Send back along a link to an extended peer that has no id.
    Answer(LinkId, Message),
    /// The extended peer on this link now has this id.
    Admit(LinkId, NodeId),
    /// This node listens there.
    Locate(NodeId, Address),
    /// Open a link to this node now.
    Dial(NodeId),
    /// The link to this node is to carry so much, compared with others that have weights.
    Weigh(NodeId, f64),
    /// We now have this id.
    Become(NodeId),
    /// From now on `to` is reached at this address, on this lane. A worker's router sends again all that `to` has
    /// not answered.
    Connect {
        to: NodeId,
        address: Address,
        lane: u32,
    },
    Disconnect(NodeId),
    /// Have the shard's other copies make this change. A server takes these out before its router sees them.
    Log(Box<LogEntry>),
    /// A change has been made that cannot be logged, for this reason. So this copy must not be used any more.
    Diverge(Error),
}

/// The actions that a machine has asked for, in order, and the batches that it is still filling.
#[derive(Default)]
pub struct Outbox {
    pub actions: Vec<Action>,
    /// By the node's number.
    batches: Vec<Option<Batch>>,
    /// The nodes that have had one since all were last sealed.
    opened: Vec<NodeId>,
    pool: Option<Pool>,
    /// The boxes of records that have moved into batches. A small request cannot afford a new one.
    #[expect(clippy::vec_box, reason = "each goes to a request as it is")]
    spare_records: Vec<Box<trace::Request>>,
}

impl Outbox {
    #[inline]
    pub fn send(&mut self, to: NodeId, message: impl Into<Message>) {
        let message = message.into();
        // Requests for different keys may pass each other, but nothing else may pass them.
        if !matches!(message, Message::Request(_) | Message::Reply(_)) {
            self.seal(to);
        }
        self.actions.push(Action::Send(to, message));
    }

    pub fn log(&mut self, store: StoreId, change: StoreChange, arrays: Vec<Bytes>) {
        self.push(Action::Log(Box::new(LogEntry { change: Change::Store(store, change), arrays })));
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    /// Takes over all that another has.
    pub fn append(&mut self, other: &mut Outbox) {
        other.seal_all();
        self.actions.append(&mut other.actions);
    }

    /// The batch for a node, with room for an entry with this many bytes of values.
    #[inline]
    pub fn batch(&mut self, to: NodeId, bytes: usize) -> Result<&mut Batch> {
        let place = to.number() as usize;
        if !self
            .batches
            .get(place)
            .is_some_and(|open| open.as_ref().is_some_and(|batch| batch.has_room(bytes)))
        {
            return self.open(to);
        }
        Ok(self.batches[place].as_mut().expect("it has just been seen"))
    }

    #[cold]
    fn open(&mut self, to: NodeId) -> Result<&mut Batch> {
        let place = to.number() as usize;
        if self.batches.len() <= place {
            self.batches.resize_with(place + 1, || None);
        }
        self.seal(to);
        let batch = Batch::new(self.pool.get_or_insert_default())?;
        self.opened.push(to);
        Ok(self.batches[place].insert(batch))
    }

    fn seal(&mut self, to: NodeId) {
        let open = self.batches.get_mut(to.number() as usize).and_then(Option::take);
        self.actions.extend(open.map(|batch| Action::Send(to, Message::Batch(batch))));
    }

    /// Whether it may hold a batch that only [`seal_all`](Self::seal_all) will send.
    pub fn has_open_batches(&self) -> bool {
        !self.opened.is_empty()
    }

    /// Makes each batch that is being filled an action.
    pub fn seal_all(&mut self) {
        for at in 0..self.opened.len() {
            self.seal(self.opened[at]);
        }
        self.opened.clear();
    }

    /// A box for a request's record.
    #[inline]
    pub fn boxed(&mut self, record: trace::Request) -> Box<trace::Request> {
        let Some(mut spare) = self.spare_records.pop() else { return Box::new(record) };
        *spare = record;
        spare
    }

    pub fn recycle(&mut self, record: Box<trace::Request>) {
        if self.spare_records.len() < KEPT_CAPACITY {
            self.spare_records.push(record);
        }
    }

    /// Frees the memory that is kept for batches to come.
    pub fn trim(&self) {
        self.pool.iter().for_each(Pool::trim);
    }
}
