//! Everything that `page.html` shows, gathered from the other files here.

use askama::Template;

use super::axis::{LEFT, StepAxis, WIDTH};
use super::bars::{Palette, Segment};
use super::findings::Card;
use super::lateness::LatenessMap;
use super::step_chart::StepChart;
use super::tables::PageTable;
use super::workers::WorkerBars;
use crate::analysis::report::{Report, Verdict};
use crate::analysis::text::human_ms;

#[derive(Template)]
#[template(path = "page.html", config = "src/analysis/templates/askama.toml")]
pub struct Page<'a> {
    report: &'a Report,
    cards: Vec<Card<'a>>,
    /// The mean step.
    split: Vec<Segment<'a>>,
    workers: WorkerBars<'a>,
    /// The charts need at least one step.
    charts: Option<(StepAxis, StepChart, LatenessMap<'a>)>,
    tables: Vec<PageTable>,
}

impl<'a> Page<'a> {
    pub fn new(report: &'a Report) -> Self {
        let palette = Palette::new(report);
        let charts = StepAxis::new(&report.history).map(|axis| {
            let steps = StepChart::new(report, &axis);
            let lateness = LatenessMap::new(report, &axis);
            (axis, steps, lateness)
        });
        Self {
            report,
            cards: report.findings.iter().map(|finding| Card::new(finding, report.step_ms)).collect(),
            split: palette.segments(&report.split, &report.phases, report.step_ms),
            workers: WorkerBars::new(report, &palette),
            charts,
            tables: PageTable::all(report),
        }
    }

    fn is_clear(&self) -> bool {
        self.report.verdict == Verdict::Clear
    }

    fn ms(&self, ms: &f64) -> String {
        human_ms(*ms)
    }

    /// The charts' left edge.
    fn left(&self) -> f64 {
        LEFT
    }

    /// The charts' right edge.
    fn right(&self) -> f64 {
        WIDTH
    }
}
