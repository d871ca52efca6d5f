//! The step time over the run, above a lane for each finding that happens in only part of it.

use std::collections::BTreeSet;

use super::axis::{StepAxis, WIDTH, rounded};
use crate::analysis::report::{Finding, Report};

const PLOT_HEIGHT: f64 = 130.0;
const LANE_PITCH: f64 = 16.0;
/// So that a mark on one column of hundreds can be seen.
const LEAST_MARK_WIDTH: f64 = 3.0;

pub struct StepChart {
    /// The height and time of each horizontal rule.
    pub rules: Vec<(f64, f64)>,
    pub columns: Vec<Column>,
    pub lanes: Vec<Lane>,
    /// Of the plot and the lanes together.
    pub height: f64,
}

pub struct Column {
    pub x: f64,
    pub y: f64,
    pub height: f64,
    pub step: u32,
    pub ms: f64,
    /// Whether a finding lists one of its steps.
    pub is_marked: bool,
}

pub struct Lane {
    /// The finding's place in the list, from 1.
    pub number: usize,
    pub y: f64,
    /// Where it began, and in which step.
    pub onset: Option<(f64, u32)>,
    /// The left edge and width of each stretch in which it happens.
    pub marks: Vec<(f64, f64)>,
}

impl StepChart {
    pub fn new(report: &Report, axis: &StepAxis) -> Self {
        let top_ms = report.history.iter().map(|range| range.step_ms).fold(1e-9, f64::max);
        let columns_of = |finding: &Finding| {
            finding.steps.iter().map(|&step| axis.column_of(step)).collect::<BTreeSet<_>>()
        };
        let marked: BTreeSet<usize> = report.findings.iter().flat_map(columns_of).collect();
        let columns = report.history.iter().enumerate().map(|(at, range)| {
            let height = rounded(PLOT_HEIGHT * range.step_ms.max(0.0) / top_ms);
            Column {
                x: axis.x(at),
                y: rounded(PLOT_HEIGHT - height),
                height,
                step: range.first_step,
                ms: range.step_ms,
                is_marked: marked.contains(&at),
            }
        });
        let mut lanes = Vec::new();
        for (number, finding) in (1..).zip(&report.findings) {
            let onset = finding.from_step.map(|step| (axis.x(axis.column_of(step)), step));
            let mark = |column| (axis.x(column), axis.width.max(LEAST_MARK_WIDTH));
            let mut marks: Vec<_> = columns_of(finding).into_iter().map(mark).collect();
            if marks.is_empty() {
                marks.extend(onset.map(|(x, _)| (x, rounded(WIDTH - x))));
            }
            if !marks.is_empty() {
                lanes.push(Lane {
                    number,
                    y: PLOT_HEIGHT + 8.0 + LANE_PITCH * lanes.len() as f64,
                    onset,
                    marks,
                });
            }
        }
        Self {
            rules: [0.0, 0.5, 1.0].map(|share| (PLOT_HEIGHT * (1.0 - share), share * top_ms)).into(),
            columns: columns.collect(),
            height: PLOT_HEIGHT + LANE_PITCH * lanes.len() as f64,
            lanes,
        }
    }
}
