//! What every worker and server keeps about its steps at all times, in fixed memory. `analysis` explains a running job's
//! speed from it, with no capture.
//!
//! A worker's `account` divides its time into own and blocked, and `steps` cuts that where its exchanges end. A server
//! adds its requests up by worker and round in `rounds`. Both keep a `history` of the whole run, and answer an observer
//! with the `messages`.

mod account;
mod history;
mod messages;
pub mod rounds;
pub mod steps;

pub use self::account::MAX_PHASES;
pub use self::history::MAX_RANGES;
pub use self::messages::{KeySummary, RangeSummary, RoundSummary, StepSummary, Summary};

/// About how many steps all of a job's workers keep together, and how many workers' rounds all its servers keep. So
/// asking costs about the same in a job of any size.
const JOB_BUDGET: usize = 8192;
/// No node keeps more steps than this. They cover two seconds of any job whose steps are long enough for a finding.
pub const MAX_STEPS: usize = 2048;
/// A key is small if one push of it has fewer bytes than this.
pub const SMALL_KEY_BYTES: u64 = 16_000;
