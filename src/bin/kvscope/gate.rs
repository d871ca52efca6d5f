//! The exit status by which `report` and `diff` fail a CI job.

use std::process::ExitCode;

use crate::console::warn;

/// An error is 1, and wrong usage 2.
const FAILED_GATE: u8 = 3;

/// Says why the run does not pass, and returns the status for that.
pub fn fail(reason: &str) -> ExitCode {
    warn(reason);
    ExitCode::from(FAILED_GATE)
}
