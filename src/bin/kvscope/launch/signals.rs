//! The one queue on which the `supervisor` or an `agent` waits.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use kvscope::{Error, Result};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

/// Caught signals. `SIGCHLD` says only that a node may have changed, so other threads send it too.
pub struct Signals {
    sender: Sender<i32>,
    receiver: Receiver<i32>,
}

impl Signals {
    /// Catches `SIGCHLD`, the signals that ask a process to stop, and `others`.
    pub fn watch(others: &[i32]) -> Result<Self> {
        let failed = |cause| Error::new(format!("cannot watch for signals: {cause}"));
        let watched = [SIGCHLD, SIGINT, SIGTERM, SIGHUP].iter().chain(others);
        let mut caught = signal_hook::iterator::Signals::new(watched).map_err(failed)?;
        let (sender, receiver) = channel();
        let queue = sender.clone();
        std::thread::Builder::new()
            .spawn(move || caught.forever().try_for_each(|signal| queue.send(signal)))
            .map_err(failed)?;
        Ok(Self { sender, receiver })
    }

    pub fn sender(&self) -> Sender<i32> {
        self.sender.clone()
    }

    /// The next signal, unless `patience` runs out.
    pub fn next(&self, patience: Duration) -> Option<i32> {
        self.receiver.recv_timeout(patience).ok()
    }
}
