//! Divides a step into coloured segments: its own time by phase in colours, then its blocked time in greys.

use crate::analysis::report::{PhaseTime, Report, Split};

/// The style sheet's classes. Phases beyond these are shown together, as the rest of compute.
const PHASE_CLASSES: [&str; 7] = ["phase0", "phase1", "phase2", "phase3", "phase4", "phase5", "phase6"];
const BLOCKED_CLASSES: [&str; 3] = ["transfer", "wait", "server"];

pub struct Segment<'a> {
    pub name: &'a str,
    pub class: &'static str,
    pub ms: f64,
    /// Of the bar's full length.
    pub percent: f64,
}

/// The phases that have a colour of their own, with their places in the report's phases.
pub struct Palette<'a>(Vec<(usize, &'a str)>);

/// How much of a bar `part` fills, if `whole` fills all of it.
pub fn percent(part: f64, whole: f64) -> f64 {
    (1e4 * part / whole.max(1e-9)).round().clamp(0.0, 1e4) / 100.0
}

impl<'a> Palette<'a> {
    /// Prefers the phases that are long on any worker, since one worker's may be why the job is slow.
    pub fn new(report: &'a Report) -> Self {
        let longest = |at: usize| {
            report.workers.iter().filter_map(|row| row.phases.get(at)).map(|time| time.ms).fold(0.0, f64::max)
        };
        Self::preferring(&report.phases, longest)
    }

    /// Prefers the phases that are `longest`, which is given their places.
    pub fn preferring(phases: &'a [PhaseTime], longest: impl Fn(usize) -> f64) -> Self {
        let mut phases: Vec<_> = phases.iter().map(|time| time.phase.as_str()).enumerate().collect();
        phases.sort_by(|a, b| longest(b.0).total_cmp(&longest(a.0)));
        phases.truncate(PHASE_CLASSES.len());
        phases.sort_unstable();
        Self(phases)
    }

    /// Leaves out those that take no time.
    pub fn segments(&self, split: &Split, phases: &[PhaseTime], whole_ms: f64) -> Vec<Segment<'a>> {
        let segment = |name, class, ms| Segment { name, class, ms, percent: percent(ms, whole_ms) };
        let phase = |(&(at, name), class): (&(usize, &'a str), _)| {
            segment(name, class, phases.get(at).map_or(0.0, |time| time.ms))
        };
        let mut segments: Vec<Segment> = self.0.iter().zip(PHASE_CLASSES).map(phase).collect();
        let [(compute, compute_ms), blocked @ ..] = split.parts();
        let rest_ms = compute_ms - segments.iter().map(|segment| segment.ms).sum::<f64>();
        segments.push(match self.0.is_empty() {
            true => segment(compute, PHASE_CLASSES[0], compute_ms),
            false => segment("rest of compute", "rest", rest_ms),
        });
        segments.extend(
            blocked.into_iter().zip(BLOCKED_CLASSES).map(|((name, ms), class)| segment(name, class, ms)),
        );
        segments.retain(|segment| segment.ms >= 0.0005);
        segments
    }
}
