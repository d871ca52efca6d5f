//! Acknowledgements for stock nodes that run with `PS_RESEND=1`.
//!
//! Such a node repeats a message until it is acknowledged. TCP loses nothing, so we never repeat
//! our own, but we must acknowledge theirs and act on each only once.

use rustc_hash::FxHashSet;

use crate::protocol::NodeId;

/// A sender gives up after ten tries, so only recent messages can come again.
const REMEMBERED: usize = 1 << 18;

/// The messages received lately, by their senders and signatures.
#[derive(Default)]
pub struct Resends {
    recent: FxHashSet<(NodeId, u64)>,
    older: FxHashSet<(NodeId, u64)>,
}

impl Resends {
    pub fn contains(&self, message: (NodeId, u64)) -> bool {
        self.recent.contains(&message) || self.older.contains(&message)
    }

    /// Notes a message, and returns whether it is new.
    pub fn insert(&mut self, message: (NodeId, u64)) -> bool {
        let is_new = !self.contains(message);
        if self.recent.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(message);
        is_new
    }
}
