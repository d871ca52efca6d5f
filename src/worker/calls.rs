//! Commands that wait for the servers' replies.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::base::limits::ensure_memory;
use crate::base::{Error, Result, ensure, error};
use crate::protocol::{CallTag, Command, MAX_MESSAGE_BYTES, Message, NodeId, Outbox, StoreId};

/// Identifies one command.
#[derive(Clone, Copy, Debug)]
pub struct CallId(i32);

/// Each server's reply, once it has come.
type Replies = BTreeMap<NodeId, Option<Result<Vec<u8>>>>;

#[derive(Default)]
pub struct Calls(FxHashMap<i32, Replies>);

impl Calls {
    pub fn begin(
        &mut self,
        id: i32,
        store: StoreId,
        servers: &[NodeId],
        command: &Command,
        out: &mut Outbox,
    ) -> Result<CallId> {
        let (bytes, limit) = (command.weight(), MAX_MESSAGE_BYTES - (1 << 10));
        ensure!(bytes <= limit, "a command of {bytes} bytes is over the limit of {limit}");
        // Each copy is encoded, and then framed.
        ensure_memory(4 * bytes * servers.len())?;
        // A probe must not overtake any request, nor its reply any other.
        let priority = if *command == Command::Probe { i32::MIN } else { 0 };
        let tag = CallTag { id, store, priority, is_for_profiler: matches!(command, Command::Profiler(_)) };
        servers.iter().for_each(|&server| out.send(server, Message::Command(tag, Box::new(command.clone()))));
        self.0.insert(id, servers.iter().map(|&server| (server, None)).collect());
        Ok(CallId(id))
    }

    pub fn answer(&mut self, id: i32, from: NodeId, answer: Result<Vec<u8>>) -> Result<()> {
        let reply =
            self.0.get_mut(&id).and_then(|replies| replies.get_mut(&from)).filter(|reply| reply.is_none());
        *reply.ok_or_else(|| error!("it answered command {id}, which is not open"))? =
            Some(answer.map_err(|cause| cause.prefixed(from)));
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn fail_all(&mut self, error: &Error) {
        for reply in self.0.values_mut().flat_map(Replies::values_mut) {
            reply.get_or_insert_with(|| Err(error.clone()));
        }
    }

    /// The servers' replies to a command, in rank order, once all have answered.
    pub fn take_replies(&mut self, CallId(id): CallId) -> Option<Result<Vec<Vec<u8>>>> {
        let complete = self.0.get(&id)?.values().all(Option::is_some);
        Some(complete.then(|| self.0.remove(&id))??.into_values().flatten().collect())
    }
}
