//! Moves another tool's span to a further track if it partly overlaps one on its own, since Perfetto would drop it.
//!
//! Such a file may list a thread's spans in any order. So `merge` copies it twice: into a [`SpanSurvey`], which
//! works out what must move, and then through a [`SpanMover`] into the timeline.

use std::io;

use rustc_hash::FxHashMap;

use super::writer::{TimelineEvent, TimelineWriter, TrackId};
use crate::trace::Description;

/// What decides the lane of an event. A track's lane 0 is the track itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Placed {
    Span {
        start: i64,
        end: i64,
    },
    /// An arrow's end that attaches to the innermost span around this time.
    ArrowWithin(i64),
    /// An arrow's end that attaches to the first span from this time on.
    ArrowBefore(i64),
}

impl Placed {
    fn of(event: &TimelineEvent) -> Option<Self> {
        let &TimelineEvent { kind, time, duration, rest, .. } = event;
        match kind {
            b'X' => {
                Some(Self::Span { start: time, end: time.saturating_add_unsigned(duration.unwrap_or(0)) })
            }
            b'f' if !rest.contains(&("\"bp\"", "\"e\"")) => Some(Self::ArrowBefore(time)),
            b's' | b't' | b'f' => Some(Self::ArrowWithin(time)),
            _ => None,
        }
    }

    /// In order of time, with each span before those inside it and before the arrows that attach to it.
    fn order(&self) -> (i64, u8, i64) {
        match *self {
            Self::ArrowBefore(time) => (time, 0, 0),
            Self::Span { start, end } => (start, 1, -end),
            Self::ArrowWithin(time) => (time, 2, 0),
        }
    }
}

/// The lanes of the events that leave their track.
type Moves = FxHashMap<Placed, usize>;

/// A writer that only notes where each track's spans and arrows lie.
#[derive(Default)]
pub struct SpanSurvey(FxHashMap<u32, Vec<Placed>>);

impl TimelineWriter for SpanSurvey {
    fn name_process(&mut self, _: usize, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn name_track(&mut self, _: TrackId, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn event(&mut self, event: &TimelineEvent) -> io::Result<()> {
        self.0.entry(event.place.track).or_default().extend(Placed::of(event));
        Ok(())
    }

    fn finish(&mut self, _: &Description) -> io::Result<()> {
        Ok(())
    }
}

/// No real thread has this many spans that overlap. Beyond it they share the last lane.
const MAX_LANES: usize = 1024;

/// Gives each span the first lane on which it lies inside every span that is open at its start.
fn plan(mut events: Vec<Placed>) -> Moves {
    events.sort_unstable_by_key(Placed::order);
    let mut moves = Moves::default();
    // For each lane, the start and end of its open spans, outermost first.
    let mut lanes: Vec<Vec<(i64, i64)>> = Vec::new();
    let mut awaiting_span = Vec::new();
    for event in events {
        let lane = match event {
            Placed::ArrowBefore(_) => {
                awaiting_span.push(event);
                continue;
            }
            Placed::ArrowWithin(time) => {
                let innermost = |(lane, open): (usize, &Vec<(i64, i64)>)| {
                    let &(start, end) = open.iter().rfind(|&&(start, end)| time < end || time == start)?;
                    Some((-start, end, lane))
                };
                lanes.iter().enumerate().filter_map(innermost).min().map_or(0, |(.., lane)| lane)
            }
            Placed::Span { start, end } => {
                let fits = |open: &mut Vec<(i64, i64)>| {
                    while open.pop_if(|&mut (_, other_end)| other_end <= start).is_some() {}
                    open.last().is_none_or(|&(_, outer_end)| end <= outer_end)
                };
                let lane = lanes.iter_mut().position(fits).unwrap_or(lanes.len().min(MAX_LANES - 1));
                lanes.resize_with(lanes.len().max(lane + 1), Vec::new);
                lanes[lane].push((start, end));
                moves.extend(awaiting_span.drain(..).filter(|_| lane > 0).map(|arrow| (arrow, lane)));
                lane
            }
        };
        if lane > 0 {
            moves.insert(event, lane);
        }
    }
    moves
}

/// A track from which some events move.
struct SpreadTrack {
    moves: Moves,
    /// The track of lane 1. Those of the other lanes follow.
    first_added: u32,
}

/// A writer that passes events on, each to the track of its lane.
pub struct SpanMover<'a> {
    out: &'a mut dyn TimelineWriter,
    tracks: FxHashMap<u32, SpreadTrack>,
}

impl<'a> SpanMover<'a> {
    /// Adds the further tracks that the surveyed `tracks` need, numbered from `next_track` on.
    pub fn new<'n>(
        mut survey: SpanSurvey,
        tracks: impl Iterator<Item = (TrackId, &'n str)>,
        next_track: &mut u32,
        out: &'a mut dyn TimelineWriter,
    ) -> io::Result<Self> {
        let mut spread = FxHashMap::default();
        for (place, name) in tracks {
            let moves = plan(survey.0.remove(&place.track).unwrap_or_default());
            let Some(&last_lane) = moves.values().max() else { continue };
            spread.insert(place.track, SpreadTrack { moves, first_added: *next_track });
            for lane in 1..=last_lane {
                out.name_track(TrackId { track: *next_track, ..place }, &format!("{name} ({})", lane + 1))?;
                *next_track += 1;
            }
        }
        Ok(Self { out, tracks: spread })
    }
}

impl TimelineWriter for SpanMover<'_> {
    fn name_process(&mut self, process: usize, name: &str) -> io::Result<()> {
        self.out.name_process(process, name)
    }

    fn name_track(&mut self, place: TrackId, name: &str) -> io::Result<()> {
        self.out.name_track(place, name)
    }

    fn event(&mut self, event: &TimelineEvent) -> io::Result<()> {
        let moved = self.tracks.get(&event.place.track).and_then(|SpreadTrack { moves, first_added }| {
            Some(first_added + *moves.get(&Placed::of(event)?)? as u32 - 1)
        });
        match moved {
            Some(track) => {
                self.out.event(&TimelineEvent { place: TrackId { track, ..event.place }, ..*event })
            }
            None => self.out.event(event),
        }
    }

    fn finish(&mut self, description: &Description) -> io::Result<()> {
        self.out.finish(description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_any_order_a_span_moves_exactly_if_it_must() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let spans: Vec<(i64, i64)> = (0..30)
                .map(|_| random.i64(0..100))
                .collect::<Vec<_>>()
                .into_iter()
                .map(|start| (start, start + random.i64(0..25)))
                .collect();
            let moves = plan(spans.iter().map(|&(start, end)| Placed::Span { start, end }).collect());
            let lane =
                |&(start, end): &(i64, i64)| moves.get(&Placed::Span { start, end }).map_or(0, |&lane| lane);
            for span in &spans {
                let crossed =
                    spans.iter().filter(|other| other.0 < span.0 && span.0 < other.1 && other.1 < span.1);
                let taken: Vec<usize> = crossed.map(lane).collect();
                assert_eq!(
                    (0..).find(|lane| !taken.contains(lane)),
                    Some(lane(span)),
                    "{span:?} in {spans:?}"
                );
            }
        }
    }
}
