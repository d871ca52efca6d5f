//! What the observer saw of a job in which nothing moved. A trace's description carries it to the report.

use serde::{Deserialize, Serialize};

use super::flight::OpenRound;

/// The waits that lasted through a whole capture.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Hang {
    /// How long they were watched.
    pub seconds: f64,
    /// The lowest rounds first. One that is open on several servers is listed once.
    pub open_rounds: Vec<OpenRound>,
    pub barrier_waits_for: Vec<String>,
    /// The workers that had unfinished operations.
    pub waiting: Vec<String>,
    /// The nodes that did not answer the observer.
    pub silent: Vec<String>,
}
