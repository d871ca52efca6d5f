//! Tells whether a job hangs, from each node's status before and after the capture that `traces` makes.
//!
//! Some round is open at almost any moment of a healthy job. So a job hangs only if a wait has lasted through
//! the whole capture, and no node has sent or received a request or a value meanwhile.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

use super::client::NodeClient;
use crate::base::{Context, Result, WriteSignalGuard};
use crate::protocol::Status;
use crate::trace::{Description, FORMAT_VERSION, Hang, Origin, recorder};

/// A shorter wait says nothing, so one that outlasts a shorter capture is watched for this long.
const LEAST_WAIT: Duration = Duration::from_secs(2);
const LOOK_PERIOD: Duration = Duration::from_millis(100);
/// How many open rounds a trace keeps.
const MOST_ROUNDS: usize = 100;

/// One node, since the start of a capture.
pub struct NodeWatch {
    node: String,
    started: Instant,
    /// Its status then, for as long as it has not moved.
    still: Option<Status>,
    watched: Duration,
}

impl NodeWatch {
    pub fn start(node: &str, client: &mut NodeClient) -> Result<Self> {
        let still = Some(client.status()?);
        Ok(Self { node: node.to_owned(), started: Instant::now(), still, watched: Duration::ZERO })
    }

    /// Looks at the node again, until it is clear whether it is stuck or `stop` is set.
    pub fn finish(mut self, client: &mut NodeClient, stop: &AtomicBool) -> Result<Self> {
        loop {
            self.watched = self.started.elapsed();
            let now = client.status()?;
            self.still.take_if(|before| has_moved(before, &now));
            if !self.is_waiting() || self.watched >= LEAST_WAIT || stop.load(Ordering::Relaxed) {
                return Ok(self);
            }
            std::thread::sleep(LOOK_PERIOD);
        }
    }

    fn is_waiting(&self) -> bool {
        self.still.as_ref().is_some_and(|status| {
            !status.open_rounds.is_empty() || !status.barrier_waits_for.is_empty() || status.unfinished > 0
        })
    }
}

fn has_moved(before: &Status, now: &Status) -> bool {
    let progress = |status: &Status| (status.traffic, status.barriers_passed, status.unfinished);
    progress(before) != progress(now)
        || before.barrier_waits_for != now.barrier_waits_for
        || before.open_rounds != now.open_rounds
}

/// The hang that the `watches` show, if any. Those of the `nodes` that have none did not answer.
pub fn diagnose(nodes: &[String], watches: &[NodeWatch]) -> Option<Hang> {
    let watched = watches.iter().filter(|watch| watch.is_waiting()).map(|watch| watch.watched).min()?;
    let mut hang = Hang { seconds: watched.as_secs_f64(), ..Hang::default() };
    for node in nodes {
        let Some(watch) = watches.iter().find(|watch| watch.node == *node) else {
            hang.silent.push(node.clone());
            continue;
        };
        let status = watch.still.as_ref()?;
        hang.open_rounds.extend_from_slice(&status.open_rounds);
        hang.barrier_waits_for.extend_from_slice(&status.barrier_waits_for);
        hang.waiting.extend((status.unfinished > 0).then(|| node.clone()));
    }
    hang.open_rounds.sort_by(|a, b| (a.round, &a.key).cmp(&(b.round, &b.key)));
    hang.open_rounds.dedup();
    // Rounds that wait for the same nodes tell the same story, so those beyond the limit can go.
    let mut stories = BTreeSet::new();
    let mut count = 0;
    hang.open_rounds.retain(|open| {
        count += 1;
        stories.insert(open.waiting_for.clone()) || count <= MOST_ROUNDS
    });
    // Workers that wait with no round open have a server that is at work, unless it is silent.
    let has_cause = !hang.open_rounds.is_empty()
        || !hang.barrier_waits_for.is_empty()
        || hang.silent.iter().any(|node| node.starts_with("server"));
    (has_cause && watched >= LEAST_WAIT).then_some(hang)
}

/// Writes a trace that holds one marker, and the hang in its description.
pub fn write_trace(hang: Hang, path: &Path) -> Result<()> {
    let now = recorder::anchor();
    let marker = json!({
        "ph": "i", "s": "g", "cat": "hang", "name": "the job hangs", "pid": 1, "tid": 1, "ts": now.monotonic_ns / 1000
    });
    let description = Description {
        version: FORMAT_VERSION,
        origin: Origin { node: "observer".to_owned(), hang: Some(hang), ..Origin::default() },
        clock: vec![now.into()],
        ..Description::default()
    };
    let text = [format!("{{\"traceEvents\":[\n{marker}").into_bytes(), description.ending()].concat();
    let _signals = WriteSignalGuard::new();
    std::fs::write(path, text).context(|| format!("the observer: cannot write {}", path.display()))
}
