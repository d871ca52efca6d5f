//! What a worker keeps for one table.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::Result;
use crate::table::{Gradient, IdHasher, TableSettings};
use crate::worker::{Failure, Outcome};

pub struct Table {
    pub settings: TableSettings,
    /// Its place in the order of creation.
    pub(super) number: usize,
    pub(super) hasher: IdHasher,
    /// Never held through a wait.
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub gradient: Option<Gradient>,
    /// How many steps this worker has made, and each server's answer to the last of them or to a join.
    pub steps: u64,
    pub last_step: Vec<Outcome>,
    /// Whether it has joined, and so does not know how many steps the others have made.
    pub has_joined: bool,
    /// How often this worker has changed the rows in another way.
    pub edits: u64,
}

impl Table {
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// Makes every lookup that has been started fetch its rows again.
    pub fn note_edit(&self) {
        self.state.lock().edits += 1;
    }
}

pub(super) fn last_steps<'a>(tables: impl IntoIterator<Item = &'a Arc<Table>>) -> Vec<Outcome> {
    tables.into_iter().flat_map(|table| table.state.lock().last_step.clone()).collect()
}

/// The first failure among the outcomes that are known. That of a step counts as reported from then on.
pub(super) fn first_failure(outcomes: &[Outcome]) -> Result<()> {
    let report = |outcome: &Outcome| match outcome.get()?.as_ref().err()? {
        Failure::Lookup(error) => Some(error.clone()),
        Failure::Step(fault) => fault.report(),
    };
    // Not `find_map`: the later failures must count as reported too.
    outcomes.iter().filter_map(report).reduce(|first, _| first).map_or(Ok(()), Err)
}
