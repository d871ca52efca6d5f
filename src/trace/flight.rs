//! The flight recorder: a node's latest requests, kept at all times in case its job fails.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Name, Operation};

const CAPACITY: usize = 256;

/// A request that a server got, or that a worker sent.
#[derive(Clone, Copy)]
pub struct Entry<K = Name> {
    pub operation: Operation,
    pub key: K,
    pub round: u64,
    /// The worker that asked, as a server sees it.
    pub worker: Option<u32>,
}

/// What a request was for: a key, or some growing tables under their label.
#[derive(Clone, Copy)]
pub enum Target<K> {
    Key(K),
    Tables(Name),
}

/// The latest entries. It reads no clock: each gets the time of the event loop's next turn.
/// A key can be any `K` until the entries are read, so that no name is needed before.
pub struct Flight<K = Name> {
    recent: VecDeque<(Entry<K>, Duration)>,
    unstamped: usize,
    /// Each worker's last push, however long ago that was.
    last_pushes: Vec<Option<Entry<K>>>,
}

impl<K> Default for Flight<K> {
    fn default() -> Self {
        Self { recent: VecDeque::new(), unstamped: 0, last_pushes: Vec::new() }
    }
}

impl<K: Copy> Flight<K> {
    pub fn record(&mut self, entry: Entry<K>) {
        if self.recent.len() == CAPACITY {
            self.recent.pop_front();
        }
        self.recent.push_back((entry, Duration::ZERO));
        self.unstamped += 1;
        if let Some(worker) = entry.worker.filter(|_| entry.operation.pushes()).map(|rank| rank as usize) {
            self.last_pushes.resize(self.last_pushes.len().max(worker + 1), None);
            self.last_pushes[worker] = Some(entry);
        }
    }

    /// Gives the newest entries their time since the node started.
    pub fn stamp(&mut self, now: Duration) {
        self.recent.iter_mut().rev().take(std::mem::take(&mut self.unstamped)).for_each(|(_, at)| *at = now);
    }
}

impl<K: Copy> Flight<Target<K>> {
    /// A copy in which each key has its name.
    pub fn named(&self, name: impl Fn(K) -> Name) -> Flight {
        let name = |target| match target {
            Target::Key(key) => name(key),
            Target::Tables(name) => name,
        };
        let named =
            |Entry { operation, key, round, worker }| Entry { operation, key: name(key), round, worker };
        Flight {
            recent: self.recent.iter().map(|&(entry, at)| (named(entry), at)).collect(),
            unstamped: self.unstamped,
            last_pushes: self.last_pushes.iter().map(|entry| entry.map(named)).collect(),
        }
    }
}

impl Flight {
    pub fn recent(&self) -> impl Iterator<Item = &(Entry, Duration)> {
        self.recent.iter()
    }

    pub fn last_pushes(&self) -> Vec<LastPush> {
        let describe = |entry: &Entry| {
            Some(LastPush {
                node: format!("worker{}", entry.worker?),
                key: entry.key.label().text.to_string(),
                round: entry.round,
            })
        };
        self.last_pushes.iter().flatten().filter_map(describe).collect()
    }
}

/// What a node knew when its job failed.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Failure {
    pub error: String,
    /// When it failed, by the node's own wall clock.
    pub unix_ms: u64,
    /// The node whose loss ended the job.
    pub lost: Option<String>,
    /// A server's: the last push that it had from each worker.
    pub last_pushes: Vec<LastPush>,
    /// A server's rounds that were under way; a worker's that it was waiting on.
    pub open_rounds: Vec<OpenRound>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LastPush {
    pub node: String,
    pub key: String,
    pub round: u64,
}

/// A round of a key that has begun and not ended.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct OpenRound {
    pub key: String,
    pub round: u64,
    pub waiting_for: Vec<String>,
}
