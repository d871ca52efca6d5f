//! Goes through a shard for a new copy, a part at a time, while the shard goes on changing.
//!
//! Parts and changes travel on one link in the order in which they were made. So the new copy can apply each change to
//! whatever it has by then, and finds the rest of it in a later part.

use super::commands::log_settings;
use crate::protocol::{Outbox, StoreId};
use crate::server::shard::Shard;

/// What is still to be sent.
pub struct Snapshot {
    /// Each store with the number of its first slots, which are sent from the last on.
    keys: Vec<(StoreId, usize)>,
    /// The same for the rows of each table.
    tables: Vec<(StoreId, String, u32)>,
}

impl Snapshot {
    /// Logs all of the shard but its keys and rows. No task may have its tables.
    pub fn begin(shard: &mut Shard, out: &mut Outbox) -> Self {
        let mut snapshot = Self { keys: Vec::new(), tables: Vec::new() };
        for (&id, (store, commands)) in &mut shard.stores {
            log_settings(store, commands, out);
            snapshot.keys.push((id, store.len()));
            let tables = store.tables.as_mut().and_then(|tables| tables.available());
            let tables = tables.into_iter().flat_map(|tables| tables.log_all(out));
            snapshot.tables.extend(tables.map(|(name, rows)| (id, name, rows)));
        }
        snapshot
    }

    /// Logs the next part. Returns false if there is none. No task may have the shard's tables.
    pub fn log_next(&mut self, shard: &mut Shard, out: &mut Outbox) -> bool {
        if let Some((id, count)) = self.keys.pop() {
            if let Some(((store, _), slot)) = shard.stores.get(&id).zip(count.checked_sub(1)) {
                store.log_key(slot, out);
                self.keys.push((id, slot));
            }
            return true;
        }
        let Some((id, name, end)) = self.tables.pop() else { return false };
        let tables = shard.stores.get_mut(&id).and_then(|(store, _)| store.tables.as_mut()?.available());
        let rest = tables.and_then(|tables| tables.log_part(&name, end, &shard.policy.pool, out));
        self.tables.extend(rest.map(|end| (id, name, end)));
        true
    }
}
