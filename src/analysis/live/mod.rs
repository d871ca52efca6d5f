//! The `performance` of a running job, from the summaries that its nodes keep.
//!
//! `window` chooses the recent steps. From there on they are treated as a capture's are: `readers` make the model of a
//! run, `store` reads the servers' rounds, and the report's findings follow. `history` adds the whole run.

mod history;
#[cfg(test)]
mod tests;
pub mod window;

use std::collections::BTreeSet;

pub use self::window::JobSummaries;
use self::window::{Window, nanoseconds};
use super::performance::{Performance, ServerPerformance};
use super::replay::Replay;
use super::report::{Report, Verdict};
use super::run::{Run, milliseconds};
use super::store::{RecordedStore, summaries};
use super::text::{SHOWN_NODES, human_ms, short_list};
use super::{findings, readers, summary};
use crate::trace::summary::Summary;

/// A job stands still if no step has ended for this many milliseconds, and for this many times its step.
const STILL_MS: f64 = 5000.0;
const STILL_STEPS: f64 = 5.0;

impl Performance {
    /// Explains the recent steps in some summaries.
    pub fn of(job: &JobSummaries) -> Self {
        let window = Window::of(job);
        let stepping: BTreeSet<u32> = window.workers.iter().map(|worker| worker.rank).collect();
        let pushing = window.servers.iter().flat_map(|server| server.rounds.keys());
        let ranks: Vec<u32> = BTreeSet::from_iter(pushing.chain(&stepping).copied()).into_iter().collect();
        let store = summaries::read(&window.servers, &ranks);
        let own_run = readers::summaries::read(&window.workers).filter(|_| stepping.len() == ranks.len());
        let is_servers_view = own_run.is_none() && store.is_some();
        let mut run =
            own_run.or_else(|| store.as_ref().map(readers::requests::read)).unwrap_or_else(Run::empty);
        run.lacks_workers = store.is_none() && !job.silent_workers.is_empty();
        // A worker may be waiting for a server that has given no summary.
        run.lacks_waits = is_servers_view && !job.silent_servers.is_empty();

        let replay = Replay::new(&run);
        let mut report = summary::summarize(&run, &replay, store.as_ref());
        if store.is_some() {
            summaries::add_loads(&window.servers, &mut report);
        }
        findings::judge(&mut report, &run, &replay, store.as_ref());
        let mut notes = note_on_sources(job, &window, store.as_ref(), is_servers_view);
        let idle_ms = milliseconds(window.idle_ns);
        if is_still(idle_ms, report.step_ms) {
            notes.insert(
                0,
                format!(
                    "no step has ended for {} s, so these are the steps before that",
                    human_ms(idle_ms / 1000.0)
                ),
            );
            report.verdict = if report.findings.is_empty() { Verdict::Inconclusive } else { report.verdict };
        }
        Self {
            steps: history::count_steps(job),
            idle_ms,
            mode: if job.workers.values().chain(job.servers.values()).any(is_async) {
                "async"
            } else {
                "sync"
            },
            servers: describe_servers(job, store.as_ref(), &report),
            history: history::read(job),
            notes,
            ..report.into()
        }
    }

    /// Whether the job has made steps, and none for a long while.
    pub fn stands_still(&self) -> bool {
        self.steps > 0 && is_still(self.idle_ms, self.step_ms)
    }
}

fn is_still(idle_ms: f64, step_ms: f64) -> bool {
    idle_ms >= STILL_MS.max(STILL_STEPS * step_ms)
}

fn is_async(summary: &Summary) -> bool {
    summary.is_async && !summary.history.is_empty()
}

/// Where the servers' rounds are not known, each server's own means stand in.
fn describe_servers(
    job: &JobSummaries,
    store: Option<&RecordedStore>,
    report: &Report,
) -> Vec<ServerPerformance> {
    let rounds =
        store.filter(|store| store.steps.count() > 0).map(|store| store.steps.rounds_in(report.step_ms));
    let describe = |(at, (rank, summary)): (usize, (&u32, &Summary))| {
        let (busy_ms, bytes) = match rounds.zip(report.servers.get(at)) {
            Some((rounds, row)) => (rounds * row.work_ms(), row.bytes),
            None => (milliseconds(nanoseconds(summary.work)), summary.bytes),
        };
        ServerPerformance { node: format!("server{rank}"), busy_ms, bytes }
    };
    job.servers.iter().enumerate().map(describe).collect()
}

fn note_on_sources(
    job: &JobSummaries,
    window: &Window,
    store: Option<&RecordedStore>,
    is_servers_view: bool,
) -> Vec<String> {
    let workers = job.silent_workers.iter().map(|rank| format!("worker{rank}"));
    let silent: Vec<String> =
        job.silent_servers.iter().map(|rank| format!("server{rank}")).chain(workers).collect();
    let lacks_rounds = store.is_none() && !window.follows_event && !window.workers.is_empty();
    let notes = [
        (!silent.is_empty()).then(|| format!("there is no summary from {}", short_list(&silent, SHOWN_NODES))),
        is_servers_view.then(|| {
            "the steps are the servers' view of the workers, so compute between a step's pushes may count as transfer".to_owned()
        }),
        lacks_rounds.then(|| {
            "the servers' rounds are not known, so their work counts as transfer, and no link, server or key is examined".to_owned()
        }),
        window.follows_event.then(|| "only the steps since the last loss or recovery are measured".to_owned()),
    ];
    notes.into_iter().flatten().collect()
}
