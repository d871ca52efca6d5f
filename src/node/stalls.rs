//! Logs the rounds and barriers that have been open for too long, and whom a job is still missing.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::Machine;

/// How many stalled rounds get a line each.
const MAX_LINES: usize = 5;

pub struct Stalls {
    limit: Option<Duration>,
    last_look: Duration,
    last_reminder: Duration,
    /// What was open at the last look, and when it was first seen unless it has been logged.
    open: BTreeMap<String, Option<Duration>>,
}

impl Stalls {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { limit, last_look: Duration::ZERO, last_reminder: Duration::ZERO, open: BTreeMap::new() }
    }

    /// Looks if that is due, and returns when it next is.
    pub fn advance(&mut self, now: Duration, machine: &impl Machine) -> Option<Duration> {
        let limit = self.limit?;
        if now >= self.last_look + limit / 4 {
            self.last_look = now;
            self.look(now, limit, machine);
        }
        Some(self.last_look + limit / 4)
    }

    fn look(&mut self, now: Duration, limit: Duration, machine: &impl Machine) {
        let status = machine.status();
        if let Some(missing) = status.missing.filter(|_| now >= self.last_reminder + limit) {
            self.last_reminder = now;
            log::warn!("after {}s the job is still missing {missing}", now.as_secs());
        }
        let rounds = status
            .open_rounds
            .into_iter()
            .map(|open| (format!("round {} of key {:?}", open.round, open.key), open.waiting_for));
        let barrier = (format!("barrier {}", status.barriers_passed), status.barrier_waits_for);
        let before = std::mem::take(&mut self.open);
        let mut overdue = 0;
        for (what, missing) in rounds.chain([barrier]).filter(|(_, missing)| !missing.is_empty()) {
            let mut since = before.get(&what).copied().unwrap_or(Some(now));
            if since.take_if(|since| now - *since >= limit).is_some() {
                overdue += 1;
                if overdue <= MAX_LINES {
                    log::warn!("{what} has waited over {limit:?} for {}", missing.join(", "));
                }
            }
            self.open.insert(what, since);
        }
        if overdue > MAX_LINES {
            log::warn!("so have {} more rounds", overdue - MAX_LINES);
        }
    }
}
