//! The signals that a job may be sent, and the one queue on which the launcher or one of its agents waits.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use kvscope::{Error, Result};
use signal_hook::consts::{
    SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2, SIGXCPU,
};

/// These ask a job to stop.
pub const STOPS: [i32; 4] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
/// These warn a job that its time is short. What follows is the workers' decision.
pub const WARNINGS: [i32; 5] = [SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM, SIGURG];

/// Has a program start with these signals ignored. It may still install handlers of its own.
pub fn ignore_in(command: &mut Command, signals: Vec<i32>) {
    let ignore = move || {
        for &signal in &signals {
            // SAFETY: no handler is involved.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls that are allowed between fork and exec.
    unsafe { command.pre_exec(ignore) };
}

/// A flag that the first SIGINT or SIGTERM sets. A second ends the command.
pub fn stop_flag() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        let registered = signal_hook::flag::register_conditional_default(signal, stop.clone());
        registered.and_then(|_| signal_hook::flag::register(signal, stop.clone())).map_err(Error::new)?;
    }
    Ok(stop)
}

/// Caught signals. `SIGCHLD` says only that a node may have changed, so other threads send it too.
pub struct Signals {
    sender: Sender<i32>,
    receiver: Receiver<i32>,
}

impl Signals {
    /// Catches `SIGCHLD`, the [`STOPS`] and the [`WARNINGS`].
    pub fn watch() -> Result<Self> {
        let failed = |cause| Error::new(format!("cannot watch for signals: {cause}"));
        let watched = [SIGCHLD].iter().chain(&STOPS).chain(&WARNINGS);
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
