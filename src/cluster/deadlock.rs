//! Finds out when every worker waits for something that only another could do.
//!
//! A worker reports that it is stuck once all its threads have waited for a while, and each server
//! has confirmed that it has dealt with all that the worker sent. When every worker has reported,
//! the scheduler has them all confirm once more, which flushes out any reply that another worker's
//! request had set off. If nobody has moved by then, nobody ever will.

use std::collections::BTreeMap;

use crate::base::{Error, error};
use crate::protocol::{Control, NodeId, Outbox};

/// How many workers' waits the error spells out.
const MAX_NAMED: usize = 8;

/// The scheduler's side.
#[derive(Default)]
pub struct Deadlock {
    /// The question that each stuck worker last answered, and what it waits for.
    reports: BTreeMap<NodeId, (u64, String)>,
    question: u64,
    is_asking: bool,
}

impl Deadlock {
    pub fn hear(&mut self, from: NodeId, question: u64, waiting_for: Option<String>) {
        match waiting_for {
            Some(what) => drop(self.reports.insert(from, (question, what))),
            None => {
                self.reports.remove(&from);
                self.is_asking = false;
            }
        }
    }

    /// Takes the next step, given the workers that could still act. Returns the verdict if there is one.
    pub fn review(&mut self, workers: &[NodeId], out: &mut Outbox) -> Option<Error> {
        let reports: Vec<_> =
            workers.iter().map(|worker| Some((worker, self.reports.get(worker)?))).collect::<Option<_>>()?;
        if reports.is_empty() {
            return None;
        }
        if !self.is_asking {
            self.question += 1;
            self.is_asking = true;
            workers.iter().for_each(|&worker| {
                out.send(worker, Control::Stuck { question: self.question, waiting_for: None })
            });
        }
        if reports.iter().any(|(_, (question, _))| *question != self.question) {
            return None;
        }
        let waits: Vec<_> =
            reports.iter().take(MAX_NAMED).map(|(worker, (_, what))| format!("{worker} {what}")).collect();
        let more = if reports.len() > MAX_NAMED { "; and so on" } else { "" };
        Some(error!(
            "the job is deadlocked, with every worker waiting for another: {}{more}",
            waits.join("; ")
        ))
    }
}
