//! The process around a server.

use std::sync::Arc;

use super::value::Updater;
use crate::cluster::Membership;

/// It is called on the server's own thread, with no lock held.
pub trait Host {
    /// The server has learnt its rank, and how much of a key each server may be given.
    fn joined(&mut self, _membership: Membership, _shares: Vec<f64>) {}

    /// Offers a command to the user's controller. Returns whether there is one.
    fn control(&mut self, _head: i32, _body: &[u8]) -> bool {
        false
    }

    /// The user's updater, if one has been set since the last call.
    fn new_updater(&mut self) -> Option<Arc<dyn Updater>> {
        None
    }
}

/// A process with no callbacks.
pub struct BareHost;

impl Host for BareHost {}
