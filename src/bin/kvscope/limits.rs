//! The command's resource limits. `main` sets them for each subcommand, and `launch` for the size of its job.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::SIGXFSZ;

/// Raises the soft limit on open files to `count`, as far as the hard limit allows. Children inherit it.
pub fn allow_open_files(count: u64) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = count.min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < wanted) {
        // If this is refused, the old limit may still be enough.
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).ok();
    }
}

/// The error's text, with the limit on open files if that is its cause.
pub fn explain(error: &io::Error) -> String {
    match getrlimit(Resource::Nofile).current {
        Some(limit) if Errno::from_io_error(error) == Some(Errno::MFILE) => {
            format!("{error}; the limit is {limit}, so raise the hard limit (ulimit -Hn)")
        }
        _ => error.to_string(),
    }
}

/// Has a write past `ulimit -f` fail as on a full disk, where it would kill us. The signal is caught
/// rather than ignored, which children would inherit.
pub fn catch_file_size_signal() {
    signal_hook::flag::register(SIGXFSZ, Arc::default()).ok();
}
