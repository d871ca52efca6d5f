//! A *spawner* is a run of ssh, mpirun or srun that starts agents. `ssh` and `tasks` make them, and the
//! `rendezvous` starts them.

use std::ffi::OsString;
use std::ops::Range;
use std::process::Command;

/// Runs the first of its arguments that is a program, as an agent.
const FIND_AGENT: &str = "for program do command -v \"$program\" >/dev/null && exec \"$program\" agent; done; \
                          echo \"kvscope is not on $(uname -n): looked for $*\" >&2; exit 127";

/// One run of ssh, mpirun or srun.
pub struct Spawner {
    /// What its messages are labelled with.
    pub name: String,
    pub command: Command,
    /// The tasks whose agents it starts.
    pub tasks: Range<usize>,
    /// What is added to the error if it ends too soon.
    pub hint: String,
    /// Whether it runs on when one of its agents fails, and so does not show that one could not start.
    pub is_tolerant: bool,
}

/// The command that runs an agent. `programs` are the places where kvscope may be, apart from the `PATH`.
pub fn agent_command(programs: &[OsString]) -> Vec<OsString> {
    [&["/bin/sh", "-c", FIND_AGENT, "sh"].map(OsString::from), programs, &["kvscope".into()]].concat()
}
