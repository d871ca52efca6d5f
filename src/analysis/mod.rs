//! Where a step's time goes in a recording, and who or what is to blame. `docs/report.md` explains the
//! method.
//!
//! `job` picks the requests, `steps` sorts them, `tables` and `findings` fill in the `model`, and `text`
//! and `html` present it.

mod failure;
mod html;
mod report;
mod statistics;
mod store;
mod text;

pub use self::report::Report;
use self::report::VERSION;
use self::store::job::RecordedJob;
use self::store::steps::Steps;
use self::store::{findings, tables};
pub use self::text::{Table, human_bytes, human_ms};
use crate::base::Result;
use crate::timeline::Recording;

impl Recording {
    /// Analyses the job that the files record.
    pub fn report(&self) -> Result<Report> {
        let failure = failure::explain(self);
        let job = match RecordedJob::choose(self) {
            Err(_) if !failure.is_empty() => {
                return Ok(Report {
                    findings: failure,
                    version: VERSION,
                    notes: self.warnings.clone(),
                    ..Report::default()
                });
            }
            chosen => chosen?,
        };
        let steps = Steps::gather(&job);
        let mut report = tables::tabulate(&job, &steps);
        report.findings = failure.into_iter().chain(findings::diagnose(&job, &steps, &report)).collect();
        report.notes = [&self.warnings[..], &job.notes, &steps.notes].concat();
        Ok(report)
    }
}
