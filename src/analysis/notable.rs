//! Which workers to show when there are too many, for the command's text and the `html` page.

use std::collections::BTreeSet;

use super::report::{Report, WorkerRow};
use super::statistics::median;

/// Up to this many workers are all shown.
const FEW_WORKERS: usize = 16;
/// Of more, this many are shown besides the blamed ones.
const EXTREME_WORKERS: usize = 8;

impl Report {
    /// Whether a finding names this node.
    pub fn blames(&self, node: &str) -> bool {
        self.findings.iter().any(|finding| finding.node.as_deref() == Some(node))
    }

    /// Places in `workers`. Of a few it has all, in order. Of many it has the blamed ones, the costliest first,
    /// and then in order those furthest from the median in any time.
    pub fn notable_workers(&self) -> Vec<usize> {
        let everyone = 0..self.workers.len();
        if everyone.len() <= FEW_WORKERS {
            return everyone.collect();
        }
        let place = |node: &str| self.workers.iter().position(|row| row.node == node);
        let mut seen = BTreeSet::new();
        let blamed = self.findings.iter().filter_map(|finding| place(finding.node.as_deref()?));
        let mut notable: Vec<usize> = blamed.filter(|&at| seen.insert(at)).collect();

        let distances = distances_from_median(&self.workers);
        let mut others: Vec<usize> = everyone.filter(|at| !seen.contains(at)).collect();
        others.sort_by(|&a, &b| distances[b].total_cmp(&distances[a]));
        others.truncate(EXTREME_WORKERS);
        others.sort_unstable();
        notable.extend(others);
        notable
    }

    /// Says which workers those are, unless they are all.
    pub fn notable_workers_caption(&self) -> Option<String> {
        let all = self.workers.len();
        let blamed = self.workers.iter().filter(|row| self.blames(&row.node)).count();
        let shown = self.notable_workers().len();
        (shown < all).then(|| match blamed {
            0 => format!("the {shown} most extreme of {all} workers"),
            _ => format!("the {blamed} blamed and the {} most extreme of {all} workers", shown - blamed),
        })
    }
}

/// For each worker, the most that any of its times differs from the median worker's.
fn distances_from_median(workers: &[WorkerRow]) -> Vec<f64> {
    let times = |row: &WorkerRow| -> Vec<f64> {
        let phases = row.phases.iter().map(|time| time.ms);
        row.split.parts().into_iter().map(|(_, ms)| ms).chain([row.late_ms]).chain(phases).collect()
    };
    let rows: Vec<Vec<f64>> = workers.iter().map(times).collect();
    let column_median = |at: usize| median(rows.iter().filter_map(|row| row.get(at).copied()));
    let medians: Vec<f64> = (0..).map_while(column_median).collect();
    let distance =
        |row: &Vec<f64>| row.iter().zip(&medians).map(|(ms, median)| (ms - median).abs()).fold(0.0, f64::max);
    rows.iter().map(distance).collect()
}
