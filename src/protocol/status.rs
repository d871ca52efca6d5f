//! What a node tells an observer, and how it is asked.

use serde::{Deserialize, Serialize};

use super::node_id::Address;
use super::view::View;
use crate::table::TableStats;
use crate::trace::binary::CaptureFormat;
use crate::trace::flight::OpenRound;

/// A question from outside the job. Each link reads from one trace at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Inquiry {
    /// Reply with a [`Status`], as JSON.
    Status,
    /// Start a capture that lasts as long as this link, and read from it.
    StartCapture(CaptureFormat),
    /// Flush and end this link's capture.
    StopCapture,
    /// Flush the program's own capture, and read from it.
    Attach,
    /// Reply with the trace's body from this offset on.
    Read(u64),
    /// Have the server of this rank leave the job once its shards are elsewhere.
    Drain(u32),
    /// Reply with the summary of the node's steps.
    Summary,
}

/// What an [`Inquiry`] brings.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub body: Vec<u8>,
    /// With the last of a trace's body: the text that completes it, which is empty for a binary one.
    pub ending: Option<Vec<u8>>,
}

/// A node's state at one moment.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub traffic: Traffic,
    /// By the node's wall clock.
    pub unix_ms: u64,
    /// The scheduler's: the servers and workers that have registered.
    pub members: Vec<Registration>,
    /// The scheduler's: how many servers and workers have yet to register.
    pub unregistered: u32,
    /// The scheduler's: which those are, in words.
    pub missing: Option<String>,
    /// The scheduler's: who the open barriers are waiting for.
    pub barrier_waits_for: Vec<String>,
    pub barriers_passed: u64,
    /// The node whose loss ended the job.
    pub lost: Option<String>,
    /// The keys that a server holds, or that a worker has initialised.
    pub keys: u64,
    /// The size of a server's values.
    pub bytes: u64,
    /// A server's rounds that some workers have pushed in, and not yet all.
    pub open_rounds: Vec<OpenRound>,
    /// A worker's operations that have not finished.
    pub unfinished: u64,
    /// A server's parts of growing tables.
    pub tables: Vec<TableStats>,
    /// A server's copies of shards, in a job that survives losses.
    pub copies: Vec<CopyStatus>,
    /// The scheduler's, in such a job.
    pub view: Option<View>,
    /// Whether that is its predecessor's, and it has yet to hear from some members.
    pub is_rebuilding: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CopyStatus {
    pub shard: u32,
    pub lane: u32,
    pub is_owner: bool,
    pub is_built: bool,
    /// How many changes of the shard's log it has, and how many of those every later copy has too.
    pub position: u64,
    pub confirmed: u64,
}

/// What a node has sent and received since it started. Only keys' values count as bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Traffic {
    pub requests: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// A node as its scheduler knows it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Registration {
    /// Its name, or only its role while the job is not yet full.
    pub node: String,
    pub address: Address,
    pub stock: bool,
}
