//! How a `node` has ended, here or behind an `agent`.

use std::fmt;
use std::process::ExitStatus;

#[derive(Clone)]
pub enum NodeExit {
    Exited(ExitStatus),
    /// With the reason.
    NotStarted(String),
    Disconnected,
}

impl fmt::Display for NodeExit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => status.fmt(f),
            Self::NotStarted(cause) => f.write_str(cause),
            Self::Disconnected => f.write_str("the launcher lost its connection to the host"),
        }
    }
}
