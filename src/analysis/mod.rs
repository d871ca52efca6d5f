//! Where a step's time goes in a recording, and who or what is to blame. `docs/report.md` explains the method.
//!
//! `readers` build one model of the `run`, whatever recorded it, and `replay` runs that again with a cause removed.
//! `summary` and `findings` fill in the `report`, with what `store` reads from requests and `failure` from a job that
//! broke. `growing` adds the growing tables, and `losses` what a job survived. `text` and `html` present it, and `diff` compares two.
//! `live` does the same for the summaries of a running job, and gives its `performance`.

mod diagnosis;
mod diff;
mod failure;
mod findings;
mod growing;
pub mod html;
mod live;
mod losses;
mod notable;
mod own_time;
mod performance;
mod readers;
mod replay;
mod report;
mod run;
mod statistics;
mod store;
mod summary;
mod text;

pub use self::diff::{Change, ChangeVerdict, Diff, LoadChange};
pub use self::growing::TableParts;
pub use self::live::JobSummaries;
pub use self::performance::{HistoryRange, Performance, ServerPerformance, WorkerPerformance};
use self::replay::Replay;
pub use self::report::{Finding, KINDS, PhaseTime, Report, Split, TableSummary, Verdict};
use self::report::{LEAST_STEPS, VERSION};
pub use self::statistics::{of_the_others, quantile};
use self::store::RecordedStore;
pub use self::text::{Table, TableKind, counted, human_bytes, human_ms, human_seconds, short_list};
use crate::base::Result;
use crate::timeline::{JobHistory, ProcessTrace, Recording};

/// With fewer steps than this, a run of bad luck can look like a habit.
const FEW_STEPS: usize = 10;

impl Recording {
    /// Analyses the job that the files record.
    pub fn report(&self) -> Result<Report> {
        let faults = failure::explain(self);
        let measured =
            self.resilient_member().map_or_else(|| self.measure(), |member| self.measure_resilient(member));
        let mut report = match measured {
            Err(_) if !faults.is_empty() => Report { version: VERSION, ..Report::default() },
            measured => measured?,
        };
        report.findings.splice(..0, faults);
        report.notes.splice(..0, self.warnings.iter().cloned());
        if !report.findings.is_empty() {
            report.verdict = Verdict::Findings;
        }
        Ok(report)
    }

    /// Measures the steadiest part of `member`'s job, and adds what happened in the rest.
    fn measure_resilient(&self, member: &ProcessTrace) -> Result<Report> {
        let history = JobHistory::of(&self.processes, member);
        let Some(training) = self.training_time() else { return self.measure() };
        let mut report = Report { version: VERSION, ..Report::default() };
        if let Some((stretch, steady)) = self.steady_stretch(&history) {
            report = steady.measure()?;
            report.notes.extend(losses::note_on_stretch(stretch, training, self.origin));
            report.notes.extend(losses::note_on_owners(&steady));
        }
        report.tables = growing::tabulate(self);
        report.remarks = growing::remark_on(&report.tables);
        report.events = losses::tabulate(&history, self.origin);
        if let Some(finding) = losses::explain(&history, training, &report) {
            let place = report.findings.partition_point(|other| other.ms_per_step > finding.ms_per_step);
            report.findings.insert(place, finding);
        }
        Ok(report)
    }

    fn measure(&self) -> Result<Report> {
        let store = RecordedStore::new(self);
        let run = readers::read(self, store.as_ref())?;
        let replay = Replay::new(&run);
        let mut report = summary::summarize(&run, &replay, store.as_ref());
        report.tables = growing::tabulate(self);
        report.remarks = growing::remark_on(&report.tables);
        findings::judge(&mut report, &run, &replay, store.as_ref());
        let of_store = store.iter().flat_map(|store| store.job.notes.iter().chain(&store.steps.notes));
        // The store's requests and the workers' activity may show the same limit.
        let of_run = run.notes.iter().filter(|&note| !of_store.clone().any(|other| other == note));
        report.notes = of_store.clone().chain(of_run).cloned().chain(note_on_few_steps(&report)).collect();
        report.notes.extend(run.lacks_waits.then(|| note_on_data(&report)).flatten());
        Ok(report)
    }
}

/// A slow loader shows on the host even where waits do not, though a GPU's queue may hide it.
fn note_on_data(report: &Report) -> Option<String> {
    let data = report.phases.iter().position(|time| time.phase == "data")?;
    let times = || report.workers.iter().map(|row| row.phases[data].ms);
    let slowest = &report.workers[statistics::largest(times())];
    let excess = slowest.phases[data].ms - statistics::median(times())?;
    (excess >= report.step_ms / 10.0).then(|| {
        format!(
            "{} waits {} ms per step longer for its data than the median worker",
            slowest.node,
            human_ms(excess)
        )
    })
}

/// What a short capture can and cannot show.
fn note_on_few_steps(report: &Report) -> Option<String> {
    let steps = text::counted(report.steps, "complete step");
    if report.steps >= LEAST_STEPS {
        let is_risky = report.steps < FEW_STEPS && !report.findings.is_empty();
        return is_risky.then(|| {
            format!("the capture holds only {steps}, so chance may look like a habit, and a pause be missed")
        });
    }
    let by_wait =
        |a: &&report::WorkerRow, b: &&report::WorkerRow| a.split.wait_ms.total_cmp(&b.split.wait_ms);
    let extremes = report.workers.iter().min_by(by_wait).zip(report.workers.iter().max_by(by_wait));
    let seen =
        extremes.filter(|(least, most)| most.split.wait_ms - least.split.wait_ms > report.step_ms / 10.0);
    let seen = seen.map(|(least, most)| {
        let [short, long] = [least, most].map(|row| human_ms(row.split.wait_ms));
        format!(
            ". Here {} waited least for the others ({short} ms per step) and {} most ({long} ms)",
            least.node, most.node
        )
    });
    Some(format!(
        "the capture holds only {steps}; a verdict needs at least {LEAST_STEPS}{}",
        seen.unwrap_or_default()
    ))
}
