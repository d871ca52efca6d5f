//! `KVSCOPE_CHECK_FINITE` on a worker, which alone sees a push before it is compressed or summed with others.
//!
//! An `operation` shows it each push and each pull. The worker's node reports what it finds.

use super::payload::Payload;
use crate::base::settings::OnNonFinite;
use crate::engine::Claim;
use crate::protocol::{Key, NodeId, StoreId};
use crate::tensor::{DType, View, find_non_finite};
use crate::trace::NonFinite;

/// One worker's part in one round of a key.
#[derive(Clone, Copy)]
pub struct KeyRound<'a> {
    pub rank: u32,
    pub store: StoreId,
    pub key: Key<'a>,
    pub round: u64,
}

pub struct FiniteCheck {
    action: OnNonFinite,
    has_found_push: bool,
    has_found_pull: bool,
    /// What the node has yet to take.
    pub found: Vec<NonFinite>,
}

impl FiniteCheck {
    pub fn new(action: OnNonFinite) -> Self {
        Self { action, has_found_push: false, has_found_pull: false, found: Vec::new() }
    }

    /// Looks at a push, and returns whether it may be sent.
    pub fn admits(&mut self, round: KeyRound, dtype: DType, push: &Payload) -> bool {
        if !self.has_found_push {
            let value = match push {
                Payload::Dense(values) => find_non_finite(dtype, values),
                Payload::Rows(rows) => find_non_finite(dtype, &rows.values),
                Payload::Nothing | Payload::RowIds(_) | Payload::Compressed(_) => None,
            };
            self.has_found_push = self.note(round, false, value);
        }
        !self.has_found_push || self.action == OnNonFinite::Warn
    }

    /// Looks at a pull's output, to tell a worker that passes bad values on from the one that made them.
    pub fn check_pull(&mut self, round: KeyRound, output: &Claim) {
        // A key's first value may well hold infinity, as a mask does.
        if self.has_found_push || self.has_found_pull || round.round == 0 {
            return;
        }
        let dtype = output.array().layout().dtype;
        let value = output.view(|view| match view {
            View::Dense(values) => Ok(find_non_finite(dtype, values)),
            View::Rows(rows) => Ok(find_non_finite(dtype, &rows.values)),
        });
        self.has_found_pull = self.note(round, true, value.unwrap_or(None));
    }

    /// Returns whether there was a `value` to note.
    fn note(
        &mut self,
        KeyRound { rank, store, key, round }: KeyRound,
        pulled: bool,
        value: Option<&str>,
    ) -> bool {
        self.found.extend(value.map(|value| NonFinite {
            node: NodeId::worker(rank).to_string(),
            pulled,
            key: key.label(store),
            round,
            value: value.to_owned(),
            unix_us: 0,
        }));
        value.is_some()
    }
}
