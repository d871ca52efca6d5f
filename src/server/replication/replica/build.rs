//! Sends a new successor its snapshot, between the entries of the log.

use super::{Build, Replica};
use crate::protocol::change::{Change, LogEntry};
use crate::protocol::{Action, Outbox};
use crate::server::node::Node;
use crate::server::replication::chain::Entry;
use crate::server::replication::snapshot::Snapshot;

impl Replica {
    /// Keeps the tables from their thread, or gives them back. Returns whether no task has any.
    pub(super) fn pause_tables(&mut self, is_paused: bool) -> bool {
        let mut are_available = true;
        for (store, _) in self.shard.stores.values_mut() {
            store.tables.iter_mut().for_each(|tables| tables.is_paused = is_paused);
            store.dispatch_tables(&mut self.shard.compute);
            are_available &= store.tables.as_mut().is_none_or(|tables| tables.available().is_some());
        }
        are_available
    }

    /// Sends the successor as much of the shard as its link has room for.
    pub(super) fn send_snapshot<H>(&mut self, node: &mut Node<H>, out: &mut Outbox) {
        let mark = |change| Action::Log(Box::new(LogEntry { change, arrays: Vec::new() }));
        let parts = &mut Outbox::default();
        while self.chain.has_room_for_part()
            && let Some(build) = self.build.take()
        {
            match build {
                Build::Due(successor) => {
                    self.set_successor(Some(successor), out);
                    parts.push(mark(Change::Begin {
                        position: self.chain.position(),
                        freed: self.freed.clone(),
                    }));
                    self.build = Some(Build::Sending(Snapshot::begin(&mut self.shard, parts)));
                }
                Build::Sending(mut snapshot) => match snapshot.log_next(&mut self.shard, parts) {
                    true => self.build = Some(Build::Sending(snapshot)),
                    false => parts.push(mark(Change::End)),
                },
            }
            for part in parts.actions.drain(..) {
                match part {
                    Action::Log(entry) => self.chain.send_part(&Entry::from(*entry), out),
                    failure => {
                        self.output.push(failure);
                        return self.publish(node, out);
                    }
                }
            }
        }
    }
}
