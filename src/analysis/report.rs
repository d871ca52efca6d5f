//! The report as data, which is also its JSON. `text`, `html` and `diff` present it.

use serde::{Serialize, Serializer};

/// The version of the report's JSON.
pub const VERSION: u32 = 1;
/// Fewer steps than this cannot tell a habit from chance.
pub const LEAST_STEPS: usize = 3;
/// A job whose workers are blocked for this share of the step is never clear.
pub const MUCH_WAITING: f64 = 0.3;

/// The verdict on a job. Times are in milliseconds per step unless their names say otherwise.
#[derive(Default, Serialize)]
pub struct Report {
    /// The costliest first.
    pub findings: Vec<Finding>,
    /// The version of this form as JSON.
    pub version: u32,
    /// Whether there is a finding and, if there is none, whether that means that all is well.
    pub verdict: Verdict,
    /// `sync` or `async`.
    pub mode: &'static str,
    /// How many complete steps were measured.
    pub steps: usize,
    /// The mean length of a step.
    pub step_ms: f64,
    /// Half of the steps take no longer than this.
    pub median_step_ms: f64,
    /// 99% of the steps take no longer than this.
    pub p99_step_ms: f64,
    /// The parts of that step.
    pub split: Split,
    /// The parts of its compute. Empty if the job has no phases.
    pub phases: Vec<PhaseTime>,
    /// In the order of their ranks.
    pub workers: Vec<WorkerRow>,
    /// In the order of their ranks.
    pub servers: Vec<ServerRow>,
    /// The largest first.
    pub keys: Vec<KeyRow>,
    #[serde(skip)]
    pub(super) key_sizes: KeySizes,
    /// The growing tables, the largest first.
    pub tables: Vec<TableRow>,
    /// What stands out in those. It has no part in the verdict.
    pub remarks: Vec<Remark>,
    /// The losses and recoveries of a job that survives them, in order.
    pub events: Vec<EventRow>,
    /// The run from start to end, in at most a few hundred ranges of steps.
    pub history: Vec<StepRange>,
    /// What limits the verdict.
    pub notes: Vec<String>,
}

/// What a report comes to.
#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// There is at least one.
    Findings,
    /// All is well.
    Clear,
    /// There is no finding, but the capture cannot rule one out.
    #[default]
    Inconclusive,
}

/// Something that makes the step slower than it need be.
#[derive(Default, Serialize)]
pub struct Finding {
    /// One of the [`KINDS`].
    pub kind: &'static str,
    /// The node to blame, if there is one.
    pub node: Option<String>,
    /// The key to blame, if there is one.
    pub key: Option<String>,
    /// Its cost.
    pub ms_per_step: f64,
    /// What is wrong, and what to do about it.
    pub message: String,
    /// The phase in which most of the time goes.
    pub phase: Option<String>,
    /// The step at which it began, if that is after the capture did.
    pub from_step: Option<u32>,
    /// The steps in which it happens, if it does only now and then.
    pub steps: Vec<u32>,
    /// The mean step with this cause removed, and nothing else changed.
    pub fixed_step_ms: Option<f64>,
    /// The times that were compared to reach it.
    pub evidence: Vec<Evidence>,
}

/// The kinds of finding.
pub const KINDS: [&str; 13] = [
    "slow_worker",
    "pauses",
    "imbalance",
    "input_bound",
    "network_bound",
    "slow_link",
    "hot_server",
    "slow_update",
    "small_keys",
    "losses",
    "failure",
    "hang",
    "non_finite",
];

/// A time that supports a finding. The first is the one that is too long.
#[derive(Serialize)]
pub struct Evidence {
    pub what: String,
    pub ms: f64,
}

/// A worker's own time in one phase.
#[derive(Clone, Serialize)]
pub struct PhaseTime {
    /// Its name.
    pub phase: String,
    /// Per step.
    pub ms: f64,
}

/// A worker's times in each of its steps.
#[derive(Default)]
pub struct Series {
    pub step_ms: Vec<f64>,
    pub splits: Vec<Split>,
    /// For each of the report's phases.
    pub phase_ms: Vec<Vec<f64>>,
}

/// The parts of a step.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Split {
    /// The worker's own time.
    pub compute_ms: f64,
    /// Blocked, with no worker late.
    pub transfer_ms: f64,
    /// Waiting for other workers.
    pub wait_ms: f64,
    /// Blocked while the servers work.
    pub server_ms: f64,
}

#[derive(Serialize)]
pub struct WorkerRow {
    pub node: String,
    pub step_ms: f64,
    #[serde(flatten)]
    pub split: Split,
    /// How much less than the other workers it waits. Without rounds: how much longer it takes.
    pub late_ms: f64,
    /// Its shortest round trip to the farthest server.
    pub round_trip_ms: Option<f64>,
    /// The report's phases, in its order.
    pub phases: Vec<PhaseTime>,
    #[serde(skip)]
    pub series: Series,
}

#[derive(Serialize)]
pub struct ServerRow {
    pub node: String,
    pub keys: usize,
    /// What one worker pushes to it in a step.
    pub bytes: u64,
    pub sum_ms: f64,
    pub update_ms: f64,
    /// Reading the rows of growing tables, and making new ones.
    pub lookup_ms: f64,
    /// The growing tables' part of its `bytes`.
    #[serde(skip)]
    pub table_bytes: u64,
}

impl ServerRow {
    pub fn work_ms(&self) -> f64 {
        self.sum_ms + self.update_ms + self.lookup_ms
    }
}

/// A growing table at one moment. Counts are since the job began.
#[derive(Serialize)]
pub struct TableSummary {
    /// Its name.
    pub table: String,
    /// How many rows it holds.
    pub rows: u64,
    /// The memory of its rows, their state, their index and its candidates.
    pub bytes: u64,
    /// How many ids have been given a row.
    pub created: u64,
    /// How many rows have been dropped for room.
    pub evicted: u64,
    /// How many have been dropped for lack of use.
    pub expired: u64,
    /// How many ids are being counted towards admission.
    pub candidates: u64,
    /// An id that has much of the uses.
    pub hot_id: Option<HotId>,
    /// A server that has much more than its share.
    pub hot_server: Option<HotServer>,
}

/// In JSON the id is text, since many readers round a number of 64 bits.
#[derive(Serialize)]
pub struct HotId {
    /// As an int64 tensor holds it.
    #[serde(serialize_with = "as_text")]
    pub id: i64,
    #[serde(serialize_with = "as_text")]
    pub unsigned_id: u64,
    /// It has at least this share of the ids in lookups for training.
    pub share: f64,
}

#[derive(Serialize)]
pub struct HotServer {
    pub node: String,
    pub share: f64,
    /// Which rows: `fetched` or `held`.
    pub of: &'static str,
}

fn as_text<S: Serializer>(id: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(id)
}

/// A growing table at the end of the capture. It has no figures per step unless two of its steps were recorded.
#[derive(Serialize)]
pub struct TableRow {
    #[serde(flatten)]
    pub summary: TableSummary,
    pub created_per_step: Option<f64>,
    pub evicted_per_step: Option<f64>,
    pub expired_per_step: Option<f64>,
    pub fetched_per_step: Option<f64>,
}

/// Something about growing tables that is worth a look, and has no cost in time.
#[derive(Serialize)]
pub struct Remark {
    pub kind: &'static str,
    /// The message describes the first.
    pub tables: Vec<String>,
    pub message: String,
}

/// The sizes of a worker's pushes, over all keys.
#[derive(Clone, Copy, Default)]
pub struct KeySizes {
    pub bytes: f64,
    /// How many keys are small, and the size of a typical one.
    pub small_keys: usize,
    pub small_key_bytes: f64,
}

#[derive(Default, Serialize)]
pub struct KeyRow {
    pub key: String,
    pub servers: Vec<String>,
    /// The size of one push.
    pub bytes: u64,
    /// How long one push waits for the rest of its round.
    pub wait_ms: f64,
    /// The time of one round's update, over all its servers.
    pub update_ms: f64,
    /// Whether it stands for some growing tables.
    #[serde(skip)]
    pub is_tables: bool,
}

/// Something that happened to a job that survives losses.
#[derive(Serialize)]
pub struct EventRow {
    pub number: u64,
    /// Such as `lost` or `took_over`.
    pub kind: String,
    pub node: String,
    /// Such as the cause of a loss, or the shard. It may be empty.
    pub detail: String,
    /// On the timeline's clock.
    pub at_ms: f64,
    /// The longest that it held a worker up.
    pub pause_ms: Option<f64>,
    /// How long a copy took to build.
    pub rebuild_ms: Option<f64>,
}

/// Some steps in a row.
#[derive(Serialize)]
pub struct StepRange {
    pub first_step: u32,
    pub step_ms: f64,
    /// For each worker, in the order of the table.
    pub late_ms: Vec<f64>,
}

impl Finding {
    /// Whether it says that the job has gone wrong, and not merely slowly.
    pub fn is_fault(&self) -> bool {
        matches!(self.kind, "failure" | "hang" | "non_finite")
    }
}

impl Evidence {
    /// A time that is too long, and what it is measured against.
    pub fn pair(what: impl Into<String>, ms: f64, usual: impl Into<String>, usual_ms: f64) -> Vec<Self> {
        vec![Self { what: what.into(), ms }, Self { what: usual.into(), ms: usual_ms }]
    }
}

impl Split {
    /// What the diff's JSON and the metrics call the [`parts`](Self::parts).
    pub const NAMES: [&str; 4] = ["compute", "transfer", "wait", "server"];

    /// The time that is not the worker's own.
    pub fn blocked_ms(&self) -> f64 {
        self.transfer_ms + self.wait_ms + self.server_ms
    }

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
