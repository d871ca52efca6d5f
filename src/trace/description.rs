//! What a trace file says about itself, in its `kvscope` member. `docs/trace-format.md` describes it.

use serde::{Deserialize, Serialize};

use super::flight::Failure;
use super::{Alignment, Hang, NonFinite};
use crate::base::clock::Anchor;

/// The version of the trace files that this build writes.
pub const FORMAT_VERSION: u32 = 1;

/// The `kvscope` member of a node's file, or of a merged one.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Description {
    pub version: u32,
    #[serde(flatten)]
    pub origin: Origin,
    /// When the file was begun, and when it last got events.
    pub clock: Vec<ClockSample>,
    /// How this node's clock stands to its scheduler's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alignment: Option<Alignment>,
    /// In a merged file: its processes, in the order of their pids, which count from 1.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<Origin>,
}

impl Description {
    /// The text that closes a file's list of events, and the file.
    pub fn ending(&self) -> Vec<u8> {
        let description = serde_json::to_string(self).unwrap_or_default();
        format!("\n],\n\"displayTimeUnit\":\"ms\",\n\"kvscope\":{description}}}\n").into_bytes()
    }
}

/// The process that recorded some events.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Origin {
    pub node: String,
    pub role: Option<String>,
    pub rank: Option<u32>,
    pub job: Option<String>,
    pub workers: Option<u32>,
    pub servers: Option<u32>,
    /// By rank: the most of a dense key that each server is meant to hold. Empty if all hold the same.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<f64>,
    pub host: String,
    /// In a job that survives losses: what tells this process from others that have had its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub incarnation: Option<u32>,
    /// In such a job: when the last scheduler that it knew had started. Another may have another clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduler_started_ms: Option<u64>,
    /// In a merged file: the process's own pid, by which a later merge knows another trace of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// Events that were recorded but are not in the file.
    pub dropped: u64,
    /// In a merged file: how far the process's times may be off, if that was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_error_us: Option<f64>,
    /// In a flight recorder's file: what the node knew of the failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// What `KVSCOPE_CHECK_FINITE` has found on this node, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub non_finite: Vec<NonFinite>,
    /// In the file that `kvscope profile` adds to the capture of a job that hangs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hang: Option<Hang>,
}

impl Origin {
    /// Adds what another file of the same node says has gone wrong.
    pub fn add_faults(&mut self, other: Origin) {
        self.failure = self.failure.take().or(other.failure);
        // The list only grows.
        if other.non_finite.len() > self.non_finite.len() {
            self.non_finite = other.non_finite;
        }
    }
}

/// One moment, on the clock of the file's timestamps and as time since 1970.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct ClockSample {
    pub monotonic_us: u64,
    pub unix_us: u64,
}

impl From<Anchor> for ClockSample {
    fn from(anchor: Anchor) -> Self {
        Self { monotonic_us: anchor.monotonic_ns / 1000, unix_us: anchor.unix_ns / 1000 }
    }
}
