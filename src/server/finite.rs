//! `KVSCOPE_CHECK_FINITE` on a server, for the stock MXNet workers, which cannot check their own pushes.
//!
//! The `machine` shows it their requests before the keys get them. The server's node reports what it finds.

use std::collections::BTreeSet;

use crate::base::settings::OnNonFinite;
use crate::protocol::{Encoding, NodeId, Request};
use crate::tensor::find_non_finite;
use crate::trace::NonFinite;

pub struct StockFiniteCheck {
    action: OnNonFinite,
    /// The workers whose first such push has been found.
    known: BTreeSet<NodeId>,
    /// What the node has yet to take.
    pub found: Vec<NonFinite>,
}

impl StockFiniteCheck {
    pub fn new(action: OnNonFinite) -> Self {
        Self { action, known: BTreeSet::new(), found: Vec::new() }
    }

    /// What is wrong with the request's values, if that still matters. A stock worker sends them whole.
    pub fn inspect(&self, from: NodeId, request: &Request) -> Option<&'static str> {
        let has_floats = matches!(request.encoding, Encoding::Dense | Encoding::Rows(_));
        let matters = self.action == OnNonFinite::Abort || !self.known.contains(&from);
        (has_floats && matters).then(|| find_non_finite(request.envelope.dtype, &request.values.bytes))?
    }

    /// Notes what [`inspect`](Self::inspect) found in a push, and returns whether that may go on to its key.
    pub fn admits(&mut self, from: NodeId, key: String, round: u64, value: &str) -> bool {
        if self.known.insert(from) {
            let node = from.to_string();
            self.found.push(NonFinite { node, key, round, value: value.to_owned(), ..NonFinite::default() });
        }
        self.action == OnNonFinite::Warn
    }
}
