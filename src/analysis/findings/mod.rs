//! Names what makes a step slow. Only a worker's own time is ever blamed on it.
//!
//! The own time is taken apart in turn: `pauses` are what is rare and long, `input` the wait for data that all have,
//! `slow_workers` what one worker does habitually, and `shared` what is left. The `store` examines the exchange.

mod advice;
mod input;
mod pauses;
mod shared;
mod slow_workers;

use self::input::SharedInput;
use self::pauses::Pauses;
use super::diagnosis::Diagnosis;
use super::replay::Replay;
use super::report::{Finding, LEAST_STEPS, MUCH_WAITING, Report, Verdict};
use super::run::Run;
use super::store::{self, RecordedStore};

/// Gives a report that has its figures the findings and the verdict.
pub fn judge(report: &mut Report, run: &Run, replay: &Replay, store: Option<&RecordedStore>) {
    if report.steps < LEAST_STEPS {
        return;
    }
    report.findings = diagnose(run, replay, store, report);
    let is_whole = !run.lacks_workers && !run.lacks_waits;
    if !report.findings.is_empty() {
        report.verdict = Verdict::Findings;
    } else if is_whole && report.split.blocked_ms() < MUCH_WAITING * report.step_ms {
        report.verdict = Verdict::Clear;
    }
}

/// The findings, costliest first. `report` has the figures.
fn diagnose(run: &Run, replay: &Replay, store: Option<&RecordedStore>, report: &Report) -> Vec<Finding> {
    let mut usual = replay.own.clone();
    let mut pauses = Pauses::take_rare(run, &mut usual, report.median_step_ms);
    let diagnosis = Diagnosis::new(run, replay, &usual);
    let input = SharedInput::take(&diagnosis, &mut usual);
    // Where a wait looks like own time, nobody can be blamed for it.
    if run.lacks_waits {
        let mut findings = pauses.findings(&diagnosis);
        findings.retain(|finding| finding.node.is_none());
        findings.extend(input.and_then(|input| input.finding(&diagnosis, &usual)));
        return costliest_first(findings);
    }

    let mut findings = slow_workers::examine(&diagnosis, &mut usual);
    pauses.take_the_rest(run, &mut usual, report.median_step_ms);
    findings.extend(pauses.findings(&diagnosis));
    let of_store =
        store.map(|store| store::findings::examine(store, &diagnosis, report, &findings)).unwrap_or_default();
    let stalls = pauses::stalls(&diagnosis, report.median_step_ms);
    let stalled_ms = stalls.as_ref().map_or(0.0, |stalls| stalls.ms_per_step);
    findings.extend(stalls.filter(|stalls| stalls.ms_per_step >= diagnosis.threshold));
    findings.extend(input.and_then(|input| input.finding(&diagnosis, &usual)));

    let is_exchange_explained = !of_store.is_empty();
    findings.extend(of_store);
    let imbalance = shared::imbalance(&diagnosis, &usual);
    findings.extend(imbalance.filter(|finding| finding.ms_per_step >= diagnosis.threshold));
    if !is_exchange_explained {
        // Much waiting that nothing else explains lowers the bar.
        let is_last_resort =
            findings.is_empty() && report.split.blocked_ms() >= MUCH_WAITING * report.step_ms;
        let least = if is_last_resort { diagnosis.threshold } else { diagnosis.shared_threshold() };
        let network = shared::network_bound(&diagnosis, report, stalled_ms);
        findings.extend(network.filter(|finding| finding.ms_per_step >= least));
    }
    costliest_first(findings)
}

fn costliest_first(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by(|a, b| b.ms_per_step.total_cmp(&a.ms_per_step));
    findings
}
