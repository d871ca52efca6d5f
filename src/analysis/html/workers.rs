//! Each worker's step by phase. The notable workers have a bar each, and many workers also stand side by
//! side as columns.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::axis::{LEFT, WIDTH, rounded};
use super::bars::{Palette, Segment};
use crate::analysis::report::{Report, WorkerRow};

const MOST_COLUMNS: usize = 290;
/// The least distance between two labels.
const LABEL_PITCH: f64 = 84.0;

pub struct WorkerBars<'a> {
    /// The step that fills a bar.
    pub longest_ms: f64,
    pub bars: Vec<Bar<'a>>,
    pub columns: Option<Columns<'a>>,
}

pub struct Bar<'a> {
    pub worker: &'a WorkerRow,
    pub is_blamed: bool,
    pub segments: Vec<Segment<'a>>,
}

pub struct Columns<'a> {
    /// A column stands for the blamed one of these, or else for the one with the most compute.
    pub workers_per_column: usize,
    pub pitch: f64,
    /// For each class of segment, a path in units of columns and of percent of the longest step.
    pub paths: BTreeMap<&'static str, String>,
    /// The middle of each blamed worker's column, and its name if there is room.
    pub blamed: Vec<(f64, Option<&'a str>)>,
    pub first: &'a str,
    pub last: &'a str,
}

impl<'a> WorkerBars<'a> {
    pub fn new(report: &'a Report, palette: &Palette<'a>) -> Self {
        let longest_ms = report.workers.iter().map(|worker| worker.step_ms).fold(0.0, f64::max);
        let bar = |worker: &'a WorkerRow| Bar {
            worker,
            is_blamed: report.blames(&worker.node),
            segments: palette.segments(&worker.split, &worker.phases, longest_ms),
        };
        let bars: Vec<Bar> =
            report.notable_workers().into_iter().map(|at| bar(&report.workers[at])).collect();
        let columns = (bars.len() < report.workers.len())
            .then(|| Columns::new(&report.workers.iter().map(bar).collect::<Vec<_>>()));
        Self { longest_ms, bars, columns }
    }
}

impl<'a> Columns<'a> {
    fn new(bars: &[Bar<'a>]) -> Self {
        let workers_per_column = bars.len().div_ceil(MOST_COLUMNS);
        let pitch = (WIDTH - LEFT) / bars.len().div_ceil(workers_per_column) as f64;
        let shown = bars.chunks(workers_per_column).filter_map(|group| {
            let compute = |bar: &Bar| bar.worker.split.compute_ms;
            group.iter().max_by(|a, b| a.is_blamed.cmp(&b.is_blamed).then(compute(a).total_cmp(&compute(b))))
        });
        let mut paths = BTreeMap::<_, String>::new();
        let mut blamed = Vec::new();
        let mut last_label = f64::MIN;
        for (column, bar) in shown.enumerate() {
            let mut base = 0.0;
            for segment in &bar.segments {
                let path = paths.entry(segment.class).or_default();
                let top = base + segment.percent;
                write!(path, "M{column} {base:.1}h1V{top:.1}h-1z").ok();
                base = top;
            }
            if bar.is_blamed {
                let x = rounded(LEFT + (column as f64 + 0.5) * pitch);
                let has_room = x - last_label >= LABEL_PITCH;
                if has_room {
                    last_label = x;
                }
                blamed.push((x, has_room.then_some(bar.worker.node.as_str())));
            }
        }
        let first = &bars[0].worker.node;
        let last = &bars[bars.len() - 1].worker.node;
        Self { workers_per_column, pitch, paths, blamed, first, last }
    }
}
