//! The report on a recording's recent steps, as a job's performance.

use crate::analysis::{Performance, Report, WorkerPerformance};

impl From<Report> for Performance {
    fn from(report: Report) -> Self {
        let workers = report.workers.iter().map(|row| {
            let splits = &row.series.splits;
            let ranges = splits.chunks(splits.len().div_ceil(Self::MAX_SERIES).max(1));
            WorkerPerformance {
                node: row.node.clone(),
                step_ms: row.step_ms,
                own_ms: row.split.compute_ms,
                blocked_ms: row.split.blocked_ms(),
                late_ms: row.late_ms,
                recent_own_ms: ranges
                    .map(|range| range.iter().map(|split| split.compute_ms).sum::<f64>() / range.len() as f64)
                    .collect(),
            }
        });
        Self {
            recent_steps: report.steps,
            mode: report.mode,
            step_ms: report.step_ms,
            median_step_ms: report.median_step_ms,
            p99_step_ms: report.p99_step_ms,
            split: report.split,
            verdict: report.verdict,
            workers: workers.collect(),
            phases: report.phases,
            findings: report.findings,
            notes: report.notes,
            ..Self::default()
        }
    }
}

impl Performance {
    /// Whether a finding names this node.
    pub fn blames(&self, node: &str) -> bool {
        self.findings.iter().any(|finding| finding.node.as_deref() == Some(node))
    }
}
