//! The caller's end of a save or a load.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::base::{Result, bail};
use crate::protocol::checkpoint::{CheckpointMessage, CheckpointStep};
use crate::store::tables::{Table, Tables};
use crate::worker::KeyLocation;

/// Sends the server of this rank one step, and returns its reply.
pub type Ask<'a> = &'a mut dyn FnMut(u32, CheckpointMessage) -> Result<CheckpointMessage>;

/// The servers of a store, and the keys on them. A local store is its own one server.
pub struct CheckpointClient<'a> {
    pub keys: Vec<KeyLocation>,
    pub tables: &'a Tables,
    pub servers: u32,
    pub ask: Ask<'a>,
}

/// What a save or a load is for, besides the keys that its client keeps.
pub(super) struct Selection {
    pub tables: Vec<Arc<Table>>,
    /// The store's other keys and tables.
    pub left_out: BTreeSet<String>,
}

impl CheckpointClient<'_> {
    /// Keeps only the keys among `names`, if there is such a list.
    pub(super) fn select(&mut self, names: Option<&[&str]>) -> Result<Selection> {
        let mut selection = Selection { tables: self.tables.select(None)?, left_out: BTreeSet::new() };
        let Some(names) = names else { return Ok(selection) };
        let mut unknown = BTreeSet::from_iter(names.iter().copied());
        let mut is_named = |name: &str| {
            let is_listed = unknown.remove(name);
            if !is_listed {
                selection.left_out.insert(name.to_owned());
            }
            is_listed
        };
        self.keys.retain(|key| is_named(&key.text));
        selection.tables.retain(|table| is_named(table.name()));
        unknown.first().map_or(Ok(selection), |name| bail!("the store has no key or table {name:?}"))
    }

    /// Has every server take a step that needs no key.
    pub(super) fn ask_all(&mut self, step: CheckpointStep) -> Result<Vec<CheckpointMessage>> {
        (0..self.servers).map(|server| (self.ask)(server, CheckpointMessage::new(step, 0))).collect()
    }

    /// Runs `work`, and then has the servers let go of whatever it left with them.
    pub(super) fn then_discard<T>(mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(&mut self);
        let discarded = self.ask_all(CheckpointStep::Discard);
        outcome.and_then(|outcome| discarded.map(|_| outcome))
    }
}
