//! What all the shards on one server share.

use super::finite::StockFiniteCheck;
use super::tables::{TableQueue, TableSet};
use super::threads;
use crate::base::{ErrorKind, Result};
use crate::cluster::Member;
use crate::protocol::{Outbox, StoreId};
use crate::trace::flight::{Flight, Target};

/// A key, by its shard, its store and its slot there.
pub type KeyPlace = (u32, StoreId, usize);

pub struct Node<H> {
    pub member: Member,
    pub host: H,
    pub cores: usize,
    pub flight: Flight<Target<KeyPlace>>,
    pub finite: Option<StockFiniteCheck>,
}

impl<H> Node<H> {
    pub fn new_tables(&self, shard: u32, store: StoreId) -> Box<TableQueue> {
        let threads = threads::for_tables(&self.member, self.cores);
        Box::new(TableQueue::new(store, TableSet::new(shard, self.member.settings().servers, threads)))
    }

    /// An owner waits for a sum that this server had no memory for, so it cannot go on.
    pub fn review_relay(&mut self, outcome: Result<()>, out: &mut Outbox) {
        if let Some(error) = outcome.err().filter(|error| error.kind() == ErrorKind::Exhausted) {
            self.member.abort(&error.prefixed("cannot sum the pushes of its host"), out);
        }
    }
}
