//! What the owner of a shard tells its other copies: each change to it, and for a new copy a snapshot in the same terms.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::command::{Command, NameValues};
use super::key::{KeyInfo, StoreId};
use super::node_id::NodeId;
use crate::base::Bytes;
use crate::table::TableStats;
use crate::tensor::{DType, Layout};

/// A request or a command, by its sender and the sender's number for it. It keeps these when it is sent again.
pub type RequestId = (NodeId, i32);

/// A change with its arrays.
#[derive(Debug)]
pub struct LogEntry {
    pub change: Change,
    pub arrays: Vec<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// A snapshot begins, of the shard as it is at this position of the log.
    Begin {
        position: u64,
        freed: BTreeSet<StoreId>,
    },
    /// The snapshot is whole.
    End,
    Store(StoreId, StoreChange),
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreChange {
    /// All of the store but its keys and tables. What it remembers of commands is the one array, in JSON.
    Settings { is_synchronous: bool, is_averaged: bool, compression: Option<String>, rule: SavedRule },
    /// A command that has been carried out.
    Command(RequestId, Command),
    /// All of a key. The arrays are its value, its master copy if it has one, and its optimizer's state.
    Key(Box<SavedKey>),
    /// A round's sum, which is applied with the optimizer at this `progress`. The arrays are the values, and any row ids.
    Round { key: u32, dtype: DType, progress: Option<Progress>, pushes: Vec<RequestId> },
    /// What the store's tables remember of commands, as JSON in the one array.
    TableCommands,
    /// A command for tables that has been carried out. Its frame is the one array, if every copy is to repeat it.
    TableCommand(RequestId),
    /// A table with no rows, in place of any of that name.
    Table { name: String, width: u32, settings: NameValues, optimizer: Option<String> },
    /// The rows of a table that have changed. `table::RowChanges` lists the arrays.
    Rows(Box<TableProgress>),
    /// Every worker has left the store.
    Free,
}

/// An optimizer's highest count of updates, and the bits of the number that it carries between them.
pub type Progress = (u64, Option<u64>);

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct SavedRule {
    /// The text of its pickle.
    pub optimizer: Option<(String, Progress)>,
    pub multi_precision: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct SavedKey {
    pub info: KeyInfo,
    pub applied: AppliedRequests,
    pub value: SavedValue,
}

/// One shard of a value, apart from its arrays.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct SavedValue {
    pub layout: Layout,
    pub width: Option<usize>,
    pub rounds: u64,
    pub is_averaged: bool,
    pub has_master: bool,
    pub own_rule: Option<SavedRule>,
    /// Its optimizer's count for it, if it has state.
    pub updates: Option<u64>,
    pub progress: Option<Progress>,
}

/// A table's counts after a change.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct TableProgress {
    pub counts: TableStats,
    pub updates: u64,
    pub rounds: u64,
    pub applied: AppliedRequests,
}

/// Each rank's latest request that has changed a key or a table. A worker has one out at a time, so only that can come again.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct AppliedRequests {
    /// In the order of the ranks.
    latest: Vec<RequestId>,
    /// How many workers the last round had.
    pub contributors: u32,
}

impl AppliedRequests {
    fn place(&self, from: NodeId) -> Result<usize, usize> {
        self.latest.binary_search_by_key(&from.number(), |(sender, _)| sender.number())
    }

    pub fn contains(&self, (from, id): RequestId) -> bool {
        self.place(from).is_ok_and(|at| self.latest[at] == (from.without_lane(), id))
    }

    pub fn insert(&mut self, (from, id): RequestId) {
        match self.place(from) {
            Ok(at) => self.latest[at] = (from.without_lane(), id),
            Err(at) => self.latest.insert(at, (from.without_lane(), id)),
        }
    }

    /// Notes the pushes of a round.
    pub fn end_round(&mut self, pushes: &[RequestId]) {
        pushes.iter().for_each(|&push| self.insert(push));
        self.contributors = pushes.len() as u32;
    }
}
