//! One request for growing tables: some bytes for one server, and room for its reply.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use crate::base::clock::Ticks;
use crate::base::{Bytes, BytesMut, Error, Result};
use crate::engine::Fault;
use crate::protocol::tables::RequestKind;
use crate::protocol::{NodeId, StoreId};
use crate::trace::flight::OpenRound;

/// What a store asks for.
pub struct Exchange {
    pub server: u32,
    pub kind: RequestKind,
    /// The numbers of its tables, in order.
    pub tables: Arc<[usize]>,
    /// What traces call it.
    pub label: String,
    pub round: u64,
    pub request: Bytes,
    pub reply: Option<BytesMut>,
}

/// How an exchange has ended, once it has. The failure of a step is also the engine's, in case nobody asks.
pub type Outcome = Arc<OnceLock<Result<(), Failure>>>;

#[derive(Clone)]
pub enum Failure {
    Lookup(Error),
    Step(Fault),
}

pub(super) enum Stage {
    Held(Bytes, Option<BytesMut>),
    Sent { id: i32, at: Ticks },
}

pub(super) struct OpenExchange {
    pub store: StoreId,
    pub in_store: u64,
    pub server: u32,
    pub kind: RequestKind,
    pub tables: Arc<[usize]>,
    pub label: String,
    pub round: u64,
    /// The bytes of the request and of the reply.
    pub lengths: [usize; 2],
    pub issued: Ticks,
    pub stage: Stage,
    pub outcome: Outcome,
}

/// By server, in the order of their issue.
pub(super) type Exchanges = BTreeMap<(u32, u64), OpenExchange>;

impl OpenExchange {
    pub(super) fn shares_table_with(&self, other: &Self) -> bool {
        self.store == other.store && self.tables.iter().any(|table| other.tables.binary_search(table).is_ok())
    }

    pub(super) fn open_round(&self) -> OpenRound {
        let waiting_for = vec![NodeId::server(self.server).to_string()];
        OpenRound { key: self.label.clone(), round: self.round, waiting_for }
    }
}
