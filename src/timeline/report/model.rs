//! The report as data, which is also its JSON. `tables`, `findings` and `failure` fill it in.

use serde::Serialize;

/// The version of the report's JSON.
pub const VERSION: u32 = 1;
/// Fewer steps than this show nothing.
pub const LEAST_STEPS: usize = 5;

/// The verdict on a job. Times are in milliseconds a step unless their names say otherwise.
#[derive(Default, Serialize)]
pub struct Report {
    /// The costliest first.
    pub findings: Vec<Finding>,
    /// The version of this form as JSON.
    pub version: u32,
    /// `sync` or `async`.
    pub mode: &'static str,
    /// How many complete steps were measured.
    pub steps: usize,
    /// The length of the average worker's step.
    pub step_ms: f64,
    /// The parts of that step.
    pub split: Split,
    /// In the order of their ranks.
    pub workers: Vec<WorkerRow>,
    /// In the order of their ranks.
    pub servers: Vec<ServerRow>,
    /// The largest first.
    pub keys: Vec<KeyRow>,
    /// The run from start to end, in at most a few hundred ranges of steps.
    pub history: Vec<StepRange>,
    /// What limits the verdict.
    pub notes: Vec<String>,
}

/// Something that makes the step slower than it need be.
#[derive(Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub node: Option<String>,
    pub key: Option<String>,
    pub ms_per_step: f64,
    pub message: String,
}

/// The parts of a step.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Split {
    pub compute_ms: f64,
    pub transfer_ms: f64,
    /// Waiting for other workers.
    pub wait_ms: f64,
    pub server_ms: f64,
}

#[derive(Serialize)]
pub struct WorkerRow {
    pub node: String,
    pub step_ms: f64,
    #[serde(flatten)]
    pub split: Split,
    /// How long after the other workers' its last push arrives. Without rounds: how much longer it takes.
    pub late_ms: f64,
    /// Its longest shortest round trip to a server.
    pub round_trip_ms: Option<f64>,
}

#[derive(Serialize)]
pub struct ServerRow {
    pub node: String,
    pub keys: usize,
    /// What one worker pushes to it in a step.
    pub bytes: u64,
    pub sum_ms: f64,
    pub update_ms: f64,
}

#[derive(Serialize)]
pub struct KeyRow {
    pub key: String,
    pub servers: Vec<String>,
    /// The size of one push.
    pub bytes: u64,
    /// How long one push waits for the rest of its round.
    pub wait_ms: f64,
    /// The time of one round's update, over all its servers.
    pub update_ms: f64,
}

/// Some steps in a row.
#[derive(Serialize)]
pub struct StepRange {
    pub first_step: u32,
    pub step_ms: f64,
    /// For each worker, in the order of the table.
    pub late_ms: Vec<f64>,
}

impl Split {
    /// Each part's name and time.
    pub fn parts(&self) -> [(&'static str, f64); 4] {
        [
            ("compute", self.compute_ms),
            ("transfer", self.transfer_ms),
            ("waiting for other workers", self.wait_ms),
            ("server work", self.server_ms),
        ]
    }
}
