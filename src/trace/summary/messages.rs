//! A node's summary as it travels to an observer. Times are in nanoseconds. An *age* counts back from when the summary
//! was taken.

use std::collections::BTreeMap;

/// A worker fills in `steps` and `phases`, and a server the members from `rounds` on.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Summary {
    /// When it was taken: on the scheduler's clock, and in milliseconds since 1970 on the node's own.
    #[prost(uint64, tag = "1")]
    pub taken_at: u64,
    #[prost(uint64, tag = "2")]
    pub unix_ms: u64,
    /// In a job that survives losses: the age of the last loss or recovery that the node has learnt of.
    #[prost(uint64, optional, tag = "3")]
    pub last_event_age: Option<u64>,
    #[prost(bool, tag = "4")]
    pub is_async: bool,
    /// The whole run, the oldest first.
    #[prost(message, repeated, tag = "5")]
    pub history: Vec<RangeSummary>,
    /// The latest steps, the oldest first.
    #[prost(message, repeated, tag = "6")]
    pub steps: Vec<StepSummary>,
    #[prost(string, repeated, tag = "7")]
    pub phases: Vec<String>,
    /// Each worker's latest rounds, the oldest first. A very large job's servers leave them out.
    #[prost(message, repeated, tag = "8")]
    pub rounds: Vec<RoundSummary>,
    /// The shortest round trip to each worker, by rank.
    #[prost(btree_map = "uint32, uint64", tag = "9")]
    pub round_trips: BTreeMap<u32, u64>,
    /// The part of the bytes that it is meant to get, relative to the other servers' shares.
    #[prost(double, tag = "10")]
    pub share: f64,
    /// Of the last round: the largest key, and the one with the longest update.
    #[prost(message, repeated, tag = "11")]
    pub keys: Vec<KeySummary>,
    /// Its mean work in one round, and the mean size of one worker's pushes.
    #[prost(uint64, tag = "12")]
    pub work: u64,
    #[prost(uint64, tag = "13")]
    pub bytes: u64,
}

/// A worker's time from when one step's pushes had all been answered until the next step's had.
#[derive(Clone, PartialEq, prost::Message)]
pub struct StepSummary {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    /// The age of its end.
    #[prost(uint64, tag = "2")]
    pub age: u64,
    #[prost(uint64, tag = "3")]
    pub length: u64,
    #[prost(uint64, tag = "4")]
    pub blocked: u64,
    /// The own time before its last push left, if it pushed.
    #[prost(uint64, optional, tag = "5")]
    pub own_before_push: Option<u64>,
    /// The own time in each phase: before that push, and after it.
    #[prost(uint64, repeated, tag = "6")]
    pub phases_before: Vec<u64>,
    #[prost(uint64, repeated, tag = "7")]
    pub phases_after: Vec<u64>,
}

/// One worker's requests of one round, on one server.
#[derive(Clone, PartialEq, prost::Message)]
pub struct RoundSummary {
    #[prost(uint32, tag = "1")]
    pub worker: u32,
    #[prost(uint64, tag = "2")]
    pub round: u64,
    /// The number and the bytes of its pushes, of the small keys among them, and the bytes for growing tables.
    #[prost(uint32, tag = "3")]
    pub pushes: u32,
    #[prost(uint64, tag = "4")]
    pub bytes: u64,
    #[prost(uint32, tag = "5")]
    pub small_pushes: u32,
    #[prost(uint64, tag = "6")]
    pub small_bytes: u64,
    #[prost(uint64, tag = "7")]
    pub table_bytes: u64,
    /// Whether some push brought no values back.
    #[prost(bool, tag = "8")]
    pub has_plain_push: bool,
    /// The age at which the first push began to arrive. The moments below count from then.
    #[prost(uint64, tag = "9")]
    pub age: u64,
    /// When the last push began to arrive, when all were whole, and when all were answered.
    #[prost(uint64, tag = "10")]
    pub last_push: u64,
    #[prost(uint64, tag = "11")]
    pub pushed: u64,
    #[prost(uint64, tag = "12")]
    pub answered: u64,
    /// When the first lookup in a growing table began.
    #[prost(uint64, optional, tag = "13")]
    pub first_lookup: Option<u64>,
    /// When the first reply with values was queued, if it pulled.
    #[prost(uint64, optional, tag = "14")]
    pub first_reply: Option<u64>,
    /// When the last reply had left.
    #[prost(uint64, tag = "15")]
    pub done: u64,
    /// How long its pushes took to arrive, added up.
    #[prost(uint64, tag = "16")]
    pub receiving: u64,
    /// The server's work. With rounds, every worker's summary has the same updates.
    #[prost(uint64, tag = "17")]
    pub sum: u64,
    #[prost(uint64, tag = "18")]
    pub update: u64,
    #[prost(uint64, tag = "19")]
    pub table_update: u64,
    #[prost(uint64, tag = "20")]
    pub lookup: u64,
}

/// One push of a key to one server.
#[derive(Clone, PartialEq, prost::Message)]
pub struct KeySummary {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    #[prost(uint64, tag = "3")]
    pub update: u64,
}

/// Some steps in a row.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct RangeSummary {
    #[prost(uint64, tag = "1")]
    pub first_step: u64,
    #[prost(uint64, tag = "2")]
    pub steps: u64,
    /// The age of the last one's end.
    #[prost(uint64, tag = "3")]
    pub age: u64,
    /// Their length together, the longest one's, and the blocked time in all.
    #[prost(uint64, tag = "4")]
    pub length: u64,
    #[prost(uint64, tag = "5")]
    pub longest: u64,
    #[prost(uint64, tag = "6")]
    pub blocked: u64,
}
