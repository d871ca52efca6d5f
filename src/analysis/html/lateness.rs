//! The map of who is late in each step. The notable workers have a row each. Of many workers there is also
//! an overview, whose size does not grow with their number.

use std::fmt::Write;

use super::axis::StepAxis;
use crate::analysis::report::Report;

const ROW_PITCH: f64 = 18.0;
const MOST_OVERVIEW_ROWS: usize = 128;
const OVERVIEW_HEIGHT: f64 = 256.0;
/// How many strengths of colour the overview has.
const SHADES: usize = 5;
/// The least distance between two labels.
const LABEL_PITCH: f64 = 13.0;

pub struct LatenessMap<'a> {
    /// The lateness that has the full colour.
    pub full_ms: f64,
    pub rows: Vec<Row<'a>>,
    pub height: f64,
    pub overview: Option<Overview<'a>>,
}

pub struct Row<'a> {
    pub label: Label<'a>,
    pub cells: Vec<Cell>,
}

pub struct Label<'a> {
    pub node: &'a str,
    pub is_blamed: bool,
    pub y: f64,
}

pub struct Cell {
    pub x: f64,
    pub opacity: f64,
    pub step: u32,
    pub ms: f64,
}

pub struct Overview<'a> {
    pub workers_per_row: usize,
    pub row_height: f64,
    pub height: f64,
    /// The opacity of each shade, and its cells as a path in units of columns and rows.
    pub shades: Vec<(f64, String)>,
    pub labels: Vec<Label<'a>>,
}

/// The lateness that has the full colour. It has a lower bound, so that a healthy job's jitter stays pale.
pub fn full_colour_ms(late_ms: impl Iterator<Item = f64>, step_ms: f64) -> f64 {
    late_ms.fold(0.0, f64::max).min(step_ms / 2.0).max(step_ms / 4.0).max(1.0)
}

impl<'a> LatenessMap<'a> {
    pub fn new(report: &'a Report, axis: &StepAxis) -> Self {
        let late_ms = report.history.iter().flat_map(|range| &range.late_ms).copied();
        let full_ms = full_colour_ms(late_ms, report.step_ms);
        let row = |(place, &worker): (usize, &usize)| {
            let cells = report.history.iter().enumerate().filter_map(|(column, range)| {
                let ms = *range.late_ms.get(worker)?;
                let opacity = (100.0 * ms / full_ms).round().min(100.0) / 100.0;
                (opacity > 0.04).then(|| Cell { x: axis.x(column), opacity, step: range.first_step, ms })
            });
            Row { label: Label::new(report, worker, place as f64 * ROW_PITCH), cells: cells.collect() }
        };
        let rows: Vec<Row> = report.notable_workers().iter().enumerate().map(row).collect();
        Self {
            full_ms,
            height: rows.len() as f64 * ROW_PITCH,
            overview: (rows.len() < report.workers.len()).then(|| Overview::new(report, full_ms)),
            rows,
        }
    }
}

impl<'a> Label<'a> {
    fn new(report: &'a Report, worker: usize, y: f64) -> Self {
        let node = &report.workers[worker].node;
        Self { node, is_blamed: report.blames(node), y }
    }
}

impl<'a> Overview<'a> {
    fn new(report: &'a Report, full_ms: f64) -> Self {
        let workers = report.workers.len();
        let workers_per_row = workers.div_ceil(MOST_OVERVIEW_ROWS);
        let rows = workers.div_ceil(workers_per_row);
        let row_height = (OVERVIEW_HEIGHT / rows as f64).floor().min(6.0);

        let mut paths = vec![String::new(); SHADES];
        for row in 0..rows {
            let shades: Vec<usize> = (report.history.iter())
                .map(|range| range.late_ms.iter().skip(row * workers_per_row).take(workers_per_row))
                .map(|late| (late.copied().fold(0.0, f64::max) / full_ms).min(1.0))
                .map(|share| (share * SHADES as f64).round() as usize)
                .collect();
            let mut column = 0;
            for run in shades.chunk_by(|a, b| a == b) {
                if let Some(shade) = run[0].checked_sub(1) {
                    write!(paths[shade], "M{column} {row}h{}", run.len()).ok();
                }
                column += run.len();
            }
        }

        // The blamed workers are labelled first, and then some of the others where there is room.
        let blamed =
            report.notable_workers().into_iter().filter(|&at| report.blames(&report.workers[at].node));
        let mut labels: Vec<Label> = Vec::new();
        for worker in blamed.chain((0..workers).step_by(workers.div_ceil(8))) {
            let y = ((worker / workers_per_row) as f64 + 0.5) * row_height;
            if labels.iter().all(|label| (label.y - y).abs() >= LABEL_PITCH) {
                labels.push(Label::new(report, worker, y));
            }
        }
        Self {
            workers_per_row,
            row_height,
            height: rows as f64 * row_height,
            shades: (1..).zip(paths).map(|(shade, path)| (f64::from(shade) / SHADES as f64, path)).collect(),
            labels,
        }
    }
}
