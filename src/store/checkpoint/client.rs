//! The caller's end of a save or a load.

use crate::base::Result;
use crate::protocol::checkpoint::{CheckpointMessage, CheckpointStep};
use crate::worker::KeyLocation;

/// Sends the server of this rank one step, and returns its reply.
pub type Ask<'a> = &'a mut dyn FnMut(u32, CheckpointMessage) -> Result<CheckpointMessage>;

/// The servers of a store, and the keys on them. A local store is its own one server.
pub struct CheckpointClient<'a> {
    pub keys: Vec<KeyLocation>,
    pub servers: u32,
    pub ask: Ask<'a>,
}

impl CheckpointClient<'_> {
    /// Has every server take a step that needs no key.
    pub(super) fn ask_all(&mut self, step: CheckpointStep) -> Result<Vec<CheckpointMessage>> {
        (0..self.servers).map(|server| (self.ask)(server, CheckpointMessage::new(step, 0))).collect()
    }

    /// Runs `work`, and then has the servers let go of whatever it left with them.
    pub(super) fn then_discard(mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outcome = work(&mut self);
        outcome.and(self.ask_all(CheckpointStep::Discard).map(drop))
    }
}
