//! What a worker did: its steps, phases and collectives, and when it was blocked. `scan` fills it from the spans
//! that kvscope records, and `pytorch` from those of PyTorch's profiler.

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::event::{RawEvent, unquote};
use super::names::Numbering;
use crate::trace::{
    API_CATEGORY, BLOCKED_CATEGORY, COLLECTIVE_CATEGORY, COPY_CATEGORY, GPU_WAIT_CATEGORY, PHASE_CATEGORY,
    STEP_CATEGORY,
};

// The categories that only the PyTorch recorder writes.
pub const OPTIMIZER_STEP_CATEGORY: &str = "kvscope.optimizer_step";
const GC_CATEGORY: &str = "kvscope.gc";
const BUSY_LOADER_CATEGORY: &str = "kvscope.busy_loader";
const LAUNCH_CATEGORY: &str = "kvscope.launch";

/// The phase that a garbage collection counts as.
pub const GC_PHASE: &str = "gc";
/// A program may name every span anew, so only this many names are counted.
const MAX_ANNOTATIONS: usize = 1024;

/// A stretch of time in nanoseconds, with the number of its name or of its step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub start: i64,
    pub end: i64,
    pub number: u32,
}

impl Span {
    pub fn unnamed(start: i64, end: i64) -> Self {
        Self { start, end, number: 0 }
    }

    pub fn length(&self) -> i64 {
        self.end.saturating_sub(self.start)
    }

    pub fn contains(&self, other: Span) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn convert(&mut self, convert: impl Fn(i64) -> i64) {
        self.start = convert(self.start);
        self.end = convert(self.end).max(self.start);
    }
}

/// A collective, from its launch to its end on one worker.
#[derive(Clone, Copy)]
pub struct Collective {
    pub span: Span,
    /// Zero if the trace does not say.
    pub bytes: f32,
}

/// All of a program's own spans of one name.
#[derive(Clone, Copy)]
pub struct Annotation {
    pub count: u64,
    pub total_ns: f64,
    pub longest: Span,
}

#[derive(Default)]
pub struct Activity {
    /// The steps that the program marked, and those that its optimizer's updates show.
    pub marked_steps: Vec<Span>,
    pub optimizer_steps: Vec<Span>,
    /// They may nest, and then the innermost counts.
    pub phases: Vec<Span>,
    pub blocked: Vec<Span>,
    /// When a copy waited for the program's own work on a GPU. They may overlap.
    pub gpu_waits: Vec<Span>,
    pub collectives: Vec<Collective>,
    /// By name, as JSON.
    pub annotations: FxHashMap<Box<str>, Annotation>,
    /// How many of its fetches found every process of the loader at work.
    pub busy_fetches: usize,
    /// Whether it queued collectives on a GPU, whose ends the trace does not have.
    pub has_unseen_collectives: bool,
}

#[derive(Deserialize)]
struct SizeArguments {
    bytes: f32,
}

/// The number at the end of a name such as `step 7` or `ProfilerStep#7`.
pub fn step_number(name: &str) -> Option<u32> {
    let name = name.trim_end_matches('"');
    name[name.trim_end_matches(|letter: char| letter.is_ascii_digit()).len()..].parse().ok()
}

impl Activity {
    /// Whether it says anything of a worker's steps.
    pub fn is_empty(&self) -> bool {
        [&self.marked_steps, &self.optimizer_steps, &self.phases, &self.blocked]
            .iter()
            .all(|spans| spans.is_empty())
            && self.collectives.is_empty()
    }

    /// From its first span to its last, once they are in order.
    pub fn extent(&self) -> Span {
        let lists = [&self.marked_steps, &self.optimizer_steps, &self.phases, &self.blocked];
        let ends = lists.into_iter().flat_map(|spans| spans.first().into_iter().chain(spans.last()));
        let collectives = self.collectives.first().into_iter().chain(self.collectives.last());
        let spans = ends.chain(collectives.map(|collective| &collective.span)).copied();
        spans
            .reduce(|a, b| Span::unnamed(a.start.min(b.start), a.end.max(b.end)))
            .unwrap_or(Span::unnamed(0, 0))
    }

    /// Takes in a span that is no request, and none of PyTorch's profiler.
    pub fn take(&mut self, event: &RawEvent, span: Span, names: &mut Numbering) {
        let mut named = |name: &str| Span { number: names.number(name), ..span };
        let step = || step_number(event.name).map(|number| Span { number, ..span });
        match event.cat.trim_matches('"') {
            STEP_CATEGORY => self.marked_steps.extend(step()),
            OPTIMIZER_STEP_CATEGORY => self.optimizer_steps.extend(step()),
            PHASE_CATEGORY => self.phases.push(named(&unquote(event.name))),
            GC_CATEGORY => self.phases.push(named(GC_PHASE)),
            BLOCKED_CATEGORY => self.blocked.push(span),
            GPU_WAIT_CATEGORY => self.gpu_waits.push(span),
            COLLECTIVE_CATEGORY => self.collectives.push(Collective {
                span: named(&unquote(event.name)),
                bytes: event.arguments().map_or(0.0, |SizeArguments { bytes }| bytes),
            }),
            BUSY_LOADER_CATEGORY => self.busy_fetches += 1,
            LAUNCH_CATEGORY => self.has_unseen_collectives = true,
            API_CATEGORY | COPY_CATEGORY => {}
            _ => self
                .annotate(event.name, Annotation { count: 1, total_ns: span.length() as f64, longest: span }),
        }
    }

    fn annotate(&mut self, name: &str, more: Annotation) {
        if let Some(known) = self.annotations.get_mut(name) {
            known.count += more.count;
            known.total_ns += more.total_ns;
            known.longest = std::cmp::max_by_key(known.longest, more.longest, Span::length);
        } else if self.annotations.len() < MAX_ANNOTATIONS {
            self.annotations.insert(name.into(), more);
        }
    }

    /// Adds what another capture of the same process holds.
    pub fn absorb(&mut self, other: Self) {
        append(&mut self.marked_steps, other.marked_steps);
        append(&mut self.optimizer_steps, other.optimizer_steps);
        append(&mut self.phases, other.phases);
        append(&mut self.blocked, other.blocked);
        append(&mut self.gpu_waits, other.gpu_waits);
        append(&mut self.collectives, other.collectives);
        other.annotations.iter().for_each(|(name, &annotation)| self.annotate(name, annotation));
        self.busy_fetches += other.busy_fetches;
        self.has_unseen_collectives |= other.has_unseen_collectives;
    }

    /// A copy with only the spans that lie inside `stretch`. What is known only in total is taken to be spread evenly.
    pub fn within(&self, stretch: Span) -> Self {
        let inside = |spans: &[Span]| spans.iter().filter(|&&span| stretch.contains(span)).copied().collect();
        let phases: Vec<Span> = inside(&self.phases);
        let whole = self.extent();
        let kept = Span::unnamed(whole.start.max(stretch.start), whole.end.min(stretch.end));
        let share = (kept.length() as f64 / whole.length().max(1) as f64).clamp(0.0, 1.0);
        let mut annotations = self.annotations.clone();
        for Annotation { count, total_ns, .. } in annotations.values_mut() {
            *count = (*count as f64 * share).ceil() as u64;
            *total_ns *= share;
        }
        Self {
            busy_fetches: self.busy_fetches * phases.len() / self.phases.len().max(1),
            phases,
            marked_steps: inside(&self.marked_steps),
            optimizer_steps: inside(&self.optimizer_steps),
            blocked: inside(&self.blocked),
            gpu_waits: inside(&self.gpu_waits),
            collectives: self
                .collectives
                .iter()
                .filter(|each| stretch.contains(each.span))
                .copied()
                .collect(),
            annotations,
            has_unseen_collectives: self.has_unseen_collectives,
        }
    }

    /// Moves it to another clock.
    pub fn convert(&mut self, convert: impl Fn(i64) -> i64) {
        let lists = [&mut self.marked_steps, &mut self.optimizer_steps, &mut self.phases, &mut self.blocked];
        let collectives = self.collectives.iter_mut().map(|collective| &mut collective.span);
        let longest = self.annotations.values_mut().map(|annotation| &mut annotation.longest);
        let spans = lists.into_iter().flatten().chain(&mut self.gpu_waits).chain(collectives).chain(longest);
        spans.for_each(|span| span.convert(&convert));
    }

    /// Orders every list but the GPU waits by start, with a span before those inside it. Two captures of one
    /// process may hold the same span, and then one is dropped.
    pub fn put_in_order(&mut self) {
        const SAME_NS: u64 = 2_000;
        let order = |span: &Span| (span.start, std::cmp::Reverse(span.end));
        let is_same = |a: &Span, b: &Span| {
            a.number == b.number && a.start.abs_diff(b.start) < SAME_NS && a.end.abs_diff(b.end) < SAME_NS
        };
        for spans in [&mut self.marked_steps, &mut self.optimizer_steps, &mut self.phases, &mut self.blocked]
        {
            spans.sort_by_key(order);
            spans.dedup_by(|a, b| is_same(a, b));
        }
        self.collectives.sort_by_key(|collective| order(&collective.span));
        self.collectives.dedup_by(|a, b| is_same(&a.span, &b.span));
    }
}

/// Copies nothing if `list` is empty, as it mostly is.
pub fn append<T>(list: &mut Vec<T>, more: Vec<T>) {
    if list.is_empty() { *list = more } else { list.extend(more) }
}

/// The time that some spans cover, as spans that lie apart and in order. Those closer than `least_gap` become one.
pub fn union(mut spans: Vec<Span>, least_gap: i64) -> Vec<Span> {
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, kept| {
        let meets = next.start.saturating_sub(kept.end) < least_gap;
        kept.end = if meets { kept.end.max(next.end) } else { kept.end };
        meets
    });
    spans
}

/// The parts of `spans` that lie in none of `holes`. In each list the spans lie apart and in order.
pub fn difference(spans: &[Span], holes: &[Span]) -> Vec<Span> {
    let mut parts = Vec::with_capacity(spans.len());
    for &span in spans {
        let later = &holes[holes.partition_point(|hole| hole.end <= span.start)..];
        let mut start = span.start;
        for hole in later.iter().take_while(|hole| hole.start < span.end) {
            parts.extend((start < hole.start).then_some(Span { start, end: hole.start, ..span }));
            start = hole.end;
        }
        parts.extend((start == span.start || start < span.end).then_some(Span { start, ..span }));
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_may_cut_split_or_cover_a_span() {
        let spans = |ends: &[(i64, i64)]| Vec::from_iter(ends.iter().map(|&(a, b)| Span::unnamed(a, b)));
        let whole = spans(&[(0, 10), (20, 30), (40, 50), (60, 70)]);
        let holes = spans(&[(2, 4), (8, 22), (40, 50), (55, 60), (70, 80)]);
        assert_eq!(difference(&whole, &holes), spans(&[(0, 2), (4, 8), (22, 30), (60, 70)]));
        assert_eq!(difference(&whole, &[]), whole);
    }
}
