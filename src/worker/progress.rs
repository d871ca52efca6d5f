//! What a worker's operations are waiting for, as deadlock reports and the flight recorder tell it.

use std::time::Duration;

use super::exchange::OpenExchange;
use super::operation::Op;
use super::operations::Operations;
use crate::protocol::StoreId;
use crate::trace::Name;
use crate::trace::flight::{Flight, OpenRound};

/// What names a store at the end of a phrase. The first store goes without saying.
pub fn of_store(store: StoreId) -> String {
    if store == 0 { String::new() } else { format!(" of store{store}") }
}

impl Operations {
    /// What the oldest operation waits for, in words.
    pub fn describe_wait(&self) -> String {
        let Some(op) = self.slots.iter().map(|(_, op)| op).min_by_key(|op| op.position.in_worker) else {
            return self.describe_exchange().unwrap_or_else(|| "waits for an operation".to_owned());
        };
        let (key, entry) = self.key_of(op);
        let store = of_store(op.position.store);
        match entry.route {
            None => format!("waits for worker0 to initialise {key}{store}"),
            Some(_) => format!("waits for round {} of {key}{store}", entry.pushes),
        }
    }

    pub fn stamp(&mut self, now: Duration) {
        self.flight.stamp(now);
    }

    /// The latest requests, and those that are still out.
    pub fn flight(&self) -> (Flight, Vec<OpenRound>) {
        let name = |(store, key): (StoreId, u32)| {
            let directory = self.stores.get(&store);
            directory.map_or(Name::UNKNOWN, |directory| {
                self.probe.name(&directory.keys.get(key as usize).0.label(store))
            })
        };
        let open_round = |op: &Op| {
            let (key, entry) = self.key_of(op);
            let waiting_for = op.awaited_servers().map(|server| server.to_string()).collect();
            OpenRound { key: key.label(op.position.store), round: entry.pushes, waiting_for }
        };
        let of_tables = self.exchanges.values().map(OpenExchange::open_round);
        (self.flight.named(name), self.launched().map(|(_, op)| open_round(op)).chain(of_tables).collect())
    }
}
