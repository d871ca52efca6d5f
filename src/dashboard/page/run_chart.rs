//! The step time over the whole run, on an axis of time that ends at the present or at the last step.

use crate::analysis::html::{LEFT, WIDTH, rounded};
use crate::analysis::{HistoryRange, human_ms, human_seconds, quantile};
use crate::dashboard::snapshot::Snapshot;

const HEIGHT: f64 = 150.0;
/// The distances that labels of time may have, in seconds. After these come whole days.
const TICKS: [f64; 14] = [1., 2., 5., 10., 30., 60., 120., 300., 600., 1800., 3600., 7200., 21600., 43200.];
const MOST_TICKS: f64 = 8.0;
const MARK_WIDTH: f64 = 9.0;

pub struct RunChart {
    pub left: f64,
    pub right: f64,
    pub height: f64,
    /// The height and label of each horizontal rule.
    pub rules: Vec<(f64, String)>,
    /// The place and label of each moment that is named.
    pub ticks: Vec<(f64, String)>,
    pub columns: Vec<Column>,
    /// The place and text of each loss and recovery.
    pub events: Vec<(f64, String)>,
    /// Whether blocked time and the longest steps are known.
    pub is_split: bool,
}

pub struct Column {
    pub x: f64,
    pub width: f64,
    /// The tops of the own time, of the mean step and of the longest.
    pub own_y: f64,
    pub mean_y: f64,
    pub longest_y: f64,
    /// Whether the mean is beyond the scale.
    pub is_clipped: bool,
    pub tip: String,
}

impl RunChart {
    pub fn new(snapshot: &Snapshot) -> Option<Self> {
        let job = snapshot.performance()?;
        let (first, last) = job.history.first().zip(job.history.last())?;
        // A long standstill must not squeeze the steps out of the chart.
        let run_ms = last.end_unix_ms.saturating_sub(first.start_unix_ms) as f64;
        let ends_now = snapshot.current().is_some() && job.idle_ms <= run_ms;
        let [shown_idle_ms, hidden_idle_ms] = if ends_now { [job.idle_ms, 0.0] } else { [0.0, job.idle_ms] };
        let end_ms = last.end_unix_ms as f64 + shown_idle_ms;
        let seconds_ago = |unix_ms: u64| (end_ms - unix_ms as f64).max(0.0) / 1e3;
        let span = seconds_ago(first.start_unix_ms).max(1e-3);
        let x = |seconds_ago: f64| rounded(WIDTH - (WIDTH - LEFT) * (seconds_ago / span).min(1.0));
        // One long step, such as a first that compiles, must not flatten the rest.
        let mut means: Vec<f64> = job.history.iter().map(|range| range.step_ms).collect();
        let top_ms = round_up(1.15 * quantile(&mut means, 0.95)?.max(job.median_step_ms));
        let y = |ms: f64| rounded(HEIGHT * (1.0 - (ms / top_ms).clamp(0.0, 1.0)));
        let is_split = job.history.iter().any(|range| range.blocked_ms > 0.0);
        let [end, before] = if ends_now { ["now", "ago"] } else { ["last step", "before the last"] };

        let column = |range: &HistoryRange| {
            let start = seconds_ago(range.start_unix_ms);
            Column {
                x: x(start),
                width: rounded(x(seconds_ago(range.end_unix_ms)) - x(start)).max(0.5),
                own_y: y(range.step_ms - range.blocked_ms),
                mean_y: y(range.step_ms),
                longest_y: y(range.max_step_ms),
                is_clipped: range.step_ms > top_ms,
                tip: tip(range, &format!("{} {before}", human_seconds(start)), is_split),
            }
        };
        let least = span / MOST_TICKS;
        let pitch =
            TICKS.into_iter().find(|&tick| tick >= least).unwrap_or((least / 86400.0).ceil() * 86400.0);
        let ticks = (1..=(span / pitch) as u32).map(|count| f64::from(count) * pitch);
        let ticks = ticks.map(|seconds| (x(seconds), format!("\u{2212}{}", tick_label(seconds, pitch))));
        let events =
            snapshot.status().into_iter().flat_map(|status| &status.resilience).flat_map(|job| &job.events);
        let events = events.map(|event| ((event.seconds_ago - hidden_idle_ms / 1e3).max(0.0), &event.text));
        let events = events.filter(|&(seconds, _)| seconds <= span);
        Some(Self {
            left: LEFT,
            right: WIDTH,
            height: HEIGHT,
            rules: vec![
                (HEIGHT, "0".to_owned()),
                (HEIGHT / 2.0, time_label(top_ms / 2.0)),
                (0.0, time_label(top_ms)),
            ],
            ticks: [(WIDTH, end.to_owned())].into_iter().chain(ticks).collect(),
            columns: job.history.iter().map(column).collect(),
            events: merge_marks(events.map(|(seconds, text)| (x(seconds), text.clone())).collect()),
            is_split,
        })
    }
}

/// Marks that would cover each other become one, with all their texts.
fn merge_marks(mut marks: Vec<(f64, String)>) -> Vec<(f64, String)> {
    marks.dedup_by(|(x, text), (kept_x, kept_text)| {
        let is_near = (*x - *kept_x).abs() < MARK_WIDTH;
        kept_text.extend(is_near.then(|| format!("\n{text}")));
        is_near
    });
    marks
}

/// A round number, so that the scale seldom changes.
fn round_up(ms: f64) -> f64 {
    let unit = 10f64.powf(ms.max(0.01).log10().floor());
    let multiples = [1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0].map(|factor| factor * unit);
    multiples.into_iter().find(|&top| top >= ms).unwrap_or(10.0 * unit)
}

fn time_label(ms: f64) -> String {
    if ms < 1e3 { format!("{} ms", ms as f32) } else { format!("{} s", (ms / 1e3) as f32) }
}

fn tick_label(seconds: f64, pitch: f64) -> String {
    let mut units = [(86400.0, "d"), (3600.0, "h"), (60.0, "min")].into_iter();
    let (length, name) = units.find(|&(length, _)| pitch >= length).unwrap_or((1.0, "s"));
    format!("{} {name}", seconds / length)
}

fn tip(range: &HistoryRange, when: &str, is_split: bool) -> String {
    let [mean, blocked, longest] = [range.step_ms, range.blocked_ms, range.max_step_ms].map(human_ms);
    let first = range.first_step;
    let mut text = match range.steps {
        0 | 1 => format!("Step {first}, {when}\n{mean} ms"),
        steps => format!("Steps {first} to {}, {when}\n{mean} ms per step", first.saturating_add(steps - 1)),
    };
    text.extend(is_split.then(|| format!(", of which {blocked} ms blocked")));
    text.extend((is_split && range.steps > 1).then(|| format!("\nThe longest took {longest} ms")));
    text
}
