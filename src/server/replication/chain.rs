//! One copy's place in its shard's chain: how far the log has come, and what waits for the copies after it.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::{Bytes, Result, ensure};
use crate::protocol::change::{Change, LogEntry};
use crate::protocol::recovery::Recovery;
use crate::protocol::{Action, Envelope, Message, NodeId, Outbox, Request};
use crate::tensor::DType;
use crate::trace::Operation;
use crate::transfer::{Chunk, Source};

/// So much of a snapshot may be on its way. The log waits behind it, and answers behind that.
const SNAPSHOT_WINDOW: usize = 8 << 20;

/// An entry that can be sent more than once.
pub struct Entry {
    pub change: Arc<Change>,
    pub arrays: Vec<Bytes>,
}

impl From<LogEntry> for Entry {
    fn from(LogEntry { change, arrays }: LogEntry) -> Self {
        Self { change: Arc::new(change), arrays }
    }
}

impl Entry {
    fn send(&self, to: NodeId, position: Option<u64>, out: &mut Outbox) {
        out.send(to, Recovery::Change { position, change: self.change.clone(), arrays: self.arrays.len() });
        // Like a first value, each goes whole, and so is read straight into the buffer that it is used in.
        let envelope = Envelope {
            id: 0,
            store: 0,
            key: 0,
            server: 0,
            operation: Operation::Init,
            is_fused: false,
            dtype: DType::U8,
            priority: 0,
        };
        for array in &self.arrays {
            out.send(
                to,
                Message::Request(Request::dense(envelope, 0, Chunk::whole(Source::Borrowed(array.clone())))),
            );
        }
    }
}

#[derive(Default)]
pub struct Chain {
    /// The next copy, on its lane.
    successor: Option<NodeId>,
    /// How many entries this copy has.
    position: u64,
    /// The last of them, which the successor has not confirmed.
    unconfirmed: VecDeque<Entry>,
    /// Answers, each with the position that must be confirmed first.
    held: VecDeque<(u64, Action)>,
    /// The sizes of the parts of a snapshot that are on their way, and how many have arrived.
    parts: VecDeque<usize>,
    confirmed_parts: u64,
}

impl Chain {
    pub fn starting_at(position: u64) -> Self {
        Self { position, ..Self::default() }
    }

    pub fn successor(&self) -> Option<NodeId> {
        self.successor
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// How many entries this copy and all later ones have.
    pub fn confirmed(&self) -> u64 {
        self.position - self.unconfirmed.len() as u64
    }

    /// A successor has all that the copies after it have, so it lacks at most what is unconfirmed here.
    pub fn set_successor(&mut self, successor: Option<NodeId>, out: &mut Outbox) {
        self.successor = successor;
        self.parts.clear();
        self.confirmed_parts = 0;
        match successor {
            Some(to) => (self.confirmed() + 1..)
                .zip(&self.unconfirmed)
                .for_each(|(at, entry)| entry.send(to, Some(at), out)),
            None => self.unconfirmed.clear(),
        }
        self.release(out);
    }

    /// Counts an entry that needs no passing on.
    pub fn skip(&mut self) {
        self.position += 1;
    }

    pub fn append(&mut self, entry: Entry, out: &mut Outbox) {
        self.position += 1;
        if let Some(to) = self.successor {
            entry.send(to, Some(self.position), out);
            self.unconfirmed.push_back(entry);
        }
    }

    /// Drops the answers that wait. They are for a lane that is no longer used.
    pub fn forget_answers(&mut self) {
        self.held.clear();
    }

    /// Sends an answer once all that it may depend on has been confirmed.
    pub fn answer(&mut self, answer: Action, out: &mut Outbox) {
        if self.unconfirmed.is_empty() {
            out.push(answer)
        } else {
            self.held.push_back((self.position, answer))
        }
    }

    pub fn has_room_for_part(&self) -> bool {
        self.parts.iter().sum::<usize>() < SNAPSHOT_WINDOW
    }

    pub fn send_part(&mut self, entry: &Entry, out: &mut Outbox) {
        self.parts.push_back(entry.arrays.iter().map(|array| array.len()).sum::<usize>() + (16 << 10));
        self.successor.into_iter().for_each(|to| entry.send(to, None, out));
    }

    /// Takes the successor's word for what it and those after it have.
    pub fn confirm(&mut self, position: u64, parts: u64, out: &mut Outbox) -> Result<()> {
        let new_parts = parts.saturating_sub(self.confirmed_parts);
        ensure!(
            position <= self.position && new_parts <= self.parts.len() as u64,
            "it confirmed what it was not sent"
        );
        self.unconfirmed.drain(..position.saturating_sub(self.confirmed()) as usize);
        self.parts.drain(..new_parts as usize);
        self.confirmed_parts += new_parts;
        self.release(out);
        Ok(())
    }

    fn release(&mut self, out: &mut Outbox) {
        let count = self.held.partition_point(|&(position, _)| position <= self.confirmed());
        self.held.drain(..count).for_each(|(_, answer)| out.push(answer));
    }
}
