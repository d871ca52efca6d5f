//! The live page. It is rendered here from a `snapshot`, with the report's styles, cards and tables, so the templates
//! escape all of its text. The script only fetches the content again, shows tooltips, and asks for captures.

mod heat_map;
mod run_chart;
mod tables;

use askama::Template;

use self::heat_map::HeatMap;
use self::run_chart::RunChart;
use super::snapshot::{JobState, Snapshot};
use super::source::Source;
use crate::analysis::html::{Card, PageTable, Palette, Segment};
use crate::analysis::{Performance, Verdict, counted, human_ms, human_seconds};
use crate::base::{Error, Result};

pub const SCRIPT: &str = include_str!("../templates/dashboard.js");

#[derive(Template)]
#[template(path = "dashboard.html", config = "src/dashboard/templates/askama.toml")]
struct WholePage<'a> {
    source: &'a Source,
    content: &'a Content<'a>,
}

/// All that changes.
#[derive(Template)]
#[template(path = "content.html", config = "src/dashboard/templates/askama.toml")]
pub struct Content<'a> {
    snapshot: &'a Snapshot,
    /// What holds the job up, apart from its findings.
    notices: Vec<String>,
    chart: Option<RunChart>,
    recent: Option<RecentSteps<'a>>,
    cards: Vec<Card<'a>>,
    tables: Vec<PageTable>,
}

struct RecentSteps<'a> {
    job: &'a Performance,
    split: Vec<Segment<'a>>,
    heat_map: HeatMap<'a>,
}

impl<'a> Content<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let job = snapshot.performance();
        let cards = |job: &'a Performance| job.findings.iter().map(|finding| Card::new(finding, job.step_ms));
        Self {
            snapshot,
            notices: notices(snapshot),
            chart: RunChart::new(snapshot),
            recent: job.filter(|job| job.recent_steps > 0).map(RecentSteps::new),
            cards: job.into_iter().flat_map(cards).collect(),
            tables: tables::all(snapshot),
        }
    }

    pub fn fragment(&self) -> Result<String> {
        self.render().map_err(Error::new)
    }

    pub fn whole_page(&self, source: &Source) -> Result<String> {
        WholePage { source, content: self }.render().map_err(Error::new)
    }

    /// One word, which is also a class of the style sheet.
    fn state(&self) -> &'static str {
        match self.snapshot.state {
            JobState::Awaited(_) => "waiting",
            JobState::Running if self.snapshot.is_stale() => "stale",
            JobState::Running => "running",
            JobState::Ended(_) => "ended",
        }
    }

    /// A recorded job has none.
    fn members(&self, role: &str) -> usize {
        let nodes = self.snapshot.status().into_iter().flat_map(|status| &status.nodes);
        nodes.filter(|node| node.node.starts_with(role)).count()
    }

    /// As in "4 workers and 2 servers (sync), 310 steps".
    fn headline(&self) -> String {
        if self.snapshot.status().is_none() {
            return String::new();
        }
        let job = self.snapshot.performance();
        let mut text = counted(self.members("worker").max(job.map_or(0, |job| job.workers.len())), "worker");
        if self.members("server") > 0 {
            text += &format!(" and {}", counted(self.members("server"), "server"));
            text.extend(job.filter(|job| job.recent_steps > 0).map(|job| format!(" ({})", job.mode)));
        }
        text.extend(job.map(|job| format!(", {}", counted(job.steps as usize, "step"))));
        text
    }

    /// A class and a sentence, for when there is no finding.
    fn no_finding(&self) -> (&'static str, String) {
        let Some(job) = self.snapshot.performance() else {
            return ("inconclusive", "There is no step to judge yet.".to_owned());
        };
        (if job.verdict == Verdict::Clear { "clear" } else { "inconclusive" }, job.all_clear())
    }

    fn ms(&self, ms: &f64) -> String {
        human_ms(*ms)
    }
}

impl WholePage<'_> {
    fn is_recorded(&self) -> bool {
        matches!(self.source, Source::Recording(_))
    }
}

impl<'a> RecentSteps<'a> {
    fn new(job: &'a Performance) -> Self {
        let palette = Palette::preferring(&job.phases, |at| job.phases[at].ms);
        Self {
            job,
            split: palette.segments(&job.split, &job.phases, job.step_ms),
            heat_map: HeatMap::new(job),
        }
    }
}

fn notices(snapshot: &Snapshot) -> Vec<String> {
    let Some(status) = snapshot.current() else { return Vec::new() };
    let age = human_seconds(snapshot.age().as_secs_f64());
    let stale = snapshot
        .is_stale()
        .then(|| format!("These figures are {age} old, because the next are slow to come."));
    let still = status.performance.as_ref().filter(|job| job.stands_still());
    let still =
        still.map(|job| format!("The job has made no step for {}.", human_seconds(job.idle_ms / 1e3)));
    // A healthy job passes through barriers all the time.
    let wait = status.wait_sentence().filter(|_| still.is_some() || status.unregistered > 0);
    let silent: Vec<String> = status.silence_sentences().collect();
    let silent = silent.first().map(|first| match silent.len() {
        1 => format!("{first}."),
        all => format!("{first}. Nor do {} more.", all - 1),
    });
    let of_resilience = status.resilience.iter().flat_map(|job| job.warnings());
    [stale, still, wait, silent].into_iter().flatten().chain(of_resilience).collect()
}
