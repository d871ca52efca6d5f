//! Matches the workers' records of each collective. `analysis` learns from that who waits for whom, and
//! `recording` aligns the clocks of a job that has no scheduler.
//!
//! All members launch a group's collectives in one order, so the nth of a name is the same on each.

use std::collections::BTreeMap;

use super::activity::{Activity, Span};
use super::correction::Correction;
use super::process::ProcessTrace;
use crate::trace::Origin;

/// How many collectives of a name to look at, to learn how two captures line up.
const SAMPLES: usize = 64;
/// How far that may be from where their times suggest.
const MOST_SLIP: isize = 8;
/// A clock's offset is measured at up to this many moments, each over at least this many collectives.
const MOST_KNOTS: usize = 32;
const COLLECTIVES_PER_KNOT: usize = 50;

/// For each name, the places of its collectives in a worker's list, and their times.
type ByName = BTreeMap<u32, (Vec<usize>, Vec<Span>)>;

fn by_name(activity: &Activity) -> ByName {
    let mut lists = ByName::new();
    for (at, collective) in activity.collectives.iter().enumerate() {
        let (places, spans) = lists.entry(collective.span.number).or_default();
        places.push(at);
        spans.push(collective.span);
    }
    lists
}

/// For each worker and each of its collectives, a number that the other members' records of it share. The numbers
/// are small. The workers' clocks must agree, because their captures may have begun at different collectives.
pub fn number_collectives(workers: &[&Activity]) -> Vec<Vec<u32>> {
    let lists: Vec<_> = workers.iter().map(|activity| by_name(activity)).collect();
    let mut members = BTreeMap::<u32, Vec<usize>>::new();
    for (worker, lists) in lists.iter().enumerate() {
        lists.keys().for_each(|&name| members.entry(name).or_default().push(worker));
    }
    let mut numbers: Vec<Vec<u32>> =
        workers.iter().map(|activity| vec![0; activity.collectives.len()]).collect();
    let mut next = 0;
    for (name, members) in members {
        let spans = |worker: usize| &lists[worker][&name].1[..];
        // Whoever waits longest overlaps the others. Two receivers of a broadcast need not overlap each other.
        let waited = |spans: &&[Span]| spans.iter().map(|span| i128::from(span.length())).sum::<i128>();
        let longest = members.iter().map(|&worker| spans(worker)).max_by_key(waited).unwrap_or_default();
        let shifts: Vec<isize> = members.iter().map(|&worker| shift(spans(worker), longest)).collect();
        let first = next - shifts.iter().copied().min().unwrap_or(0);
        for (&worker, shift) in members.iter().zip(shifts) {
            for (number, &place) in (first + shift..).zip(&lists[worker][&name].0) {
                numbers[worker][place] = number as u32;
                next = next.max(number + 1);
            }
        }
    }
    numbers
}

/// What to add to a place in `own` to get that of the same collective in `other`: whatever makes most of them
/// overlap in time.
fn shift(own: &[Span], other: &[Span]) -> isize {
    let middle = own.len() / 2;
    let guess = other.partition_point(|span| span.start < own[middle].start) as isize - middle as isize;
    let overlaps = |shift: isize| {
        // They are taken in a row, so that a pattern of several in each step cannot hide a slip.
        let samples = own.iter().enumerate().skip(middle.saturating_sub(SAMPLES / 2)).take(SAMPLES);
        let pairs = samples.filter_map(|(at, span)| Some((span, other.get(at.checked_add_signed(shift)?)?)));
        pairs.filter(|(a, b)| a.start <= b.end && b.start <= a.end).count()
    };
    let shifts = (guess - MOST_SLIP..=guess + MOST_SLIP).chain([0]);
    shifts.max_by_key(|&shift| (overlaps(shift), -shift.abs())).unwrap_or(0)
}

/// The worker whose clock the others are put on.
pub struct ReferenceWorker<'a> {
    origin: &'a Origin,
    collectives: ByName,
}

impl<'a> ReferenceWorker<'a> {
    pub fn new(process: &'a ProcessTrace) -> Self {
        Self { origin: &process.origin, collectives: by_name(&process.activity) }
    }
}

/// Puts `worker` on the clock of `reference`, if they may differ. A collective in which all members hear from all
/// ends at about the same moment on each.
pub fn clock_correction(
    worker: &ProcessTrace,
    reference: &ReferenceWorker,
    names: &[String],
) -> Option<(Correction, f64)> {
    let [own, other] = [&worker.origin, reference.origin];
    if own.job == other.job && (own.job.is_some() || own.clock_error_us.and(other.clock_error_us).is_some()) {
        return None;
    }
    let is_mutual = |name: &u32| {
        let name = names[*name as usize].to_lowercase();
        name.starts_with("all") || name.starts_with("barrier")
    };
    let own_lists = by_name(&worker.activity);
    let pair_up = |is_shifted: bool| {
        let mut pairs: Vec<(Span, Span)> = Vec::new();
        for (name, (_, spans)) in own_lists.iter().filter(|(name, _)| is_mutual(name)) {
            let Some((_, others)) = reference.collectives.get(name) else { continue };
            let shift = if is_shifted { shift(spans, others) } else { 0 };
            pairs.extend(
                spans
                    .iter()
                    .enumerate()
                    .filter_map(|(at, &span)| Some((span, *others.get(at.checked_add_signed(shift)?)?))),
            );
        }
        pairs.sort_unstable_by_key(|(own, _)| own.end);
        pairs
    };
    // Either the clocks differ, or the captures began at different collectives. With the right pairs, the difference of
    // their ends hardly changes from one to the next.
    let (by_order, by_time) = (pair_up(false), pair_up(true));
    let is_same_host = own.host == other.host;
    let pairs = match (unsteadiness(&by_order), unsteadiness(&by_time)) {
        (order, time) if time < order / 2 || (is_same_host && time / 2 <= order) => by_time,
        _ => by_order,
    };
    let (start, end) = (pairs.first()?.0.end, pairs.last()?.0.end);
    // Processes that share a host share its wall clock, unless it ran differently for one of them.
    let apart = pairs.iter().filter(|(a, b)| a.start > b.end || b.start > a.end).count();
    if is_same_host && 10 * apart <= pairs.len() {
        return None;
    }

    let count = (pairs.len() / COLLECTIVES_PER_KNOT).clamp(1, MOST_KNOTS);
    let mut correction =
        Correction { start, step: (end - start) / (count as i64 - 1).max(1), knots: Vec::new() };
    for knot in 0..count as i64 {
        let nearest = pairs.partition_point(|(own, _)| own.end < start + knot * correction.step);
        let width = pairs.len() / count;
        let near = &pairs[nearest.saturating_sub(width / 2).min(pairs.len() - width)..][..width];
        correction.knots.push(middle(near.iter().map(|(own, other)| other.end - own.end)));
    }
    if correction.is_steep() {
        correction.knots = vec![middle(correction.knots.iter().copied())];
    }
    let error = middle(pairs.iter().map(|(own, other)| (other.end - correction.apply(own.end)).abs()));
    Some((correction, error as f64 / 1000.0))
}

fn unsteadiness(pairs: &[(Span, Span)]) -> i64 {
    let change =
        |two: &[(Span, Span)]| (two[1].1.end - two[1].0.end).abs_diff(two[0].1.end - two[0].0.end) as f64;
    // The mean, because a step's buckets may agree with each other under any pairing.
    (pairs.windows(2).map(change).sum::<f64>() / pairs.len().saturating_sub(1) as f64).min(i64::MAX as f64)
        as i64
}

fn middle(values: impl Iterator<Item = i64>) -> i64 {
    let mut values: Vec<i64> = values.collect();
    let at = values.len() / 2;
    *values.select_nth_unstable(at).1
}

#[cfg(test)]
mod tests {
    use super::super::activity::Collective;
    use super::*;

    /// Steps of three buckets each, which all end together.
    fn buckets(steps: std::ops::Range<i64>, late: i64) -> Activity {
        let bucket = |step: i64, at: i64| Span::unnamed(100 * step + late + 10 * at, 100 * step + 80 + at);
        let spans = steps.flat_map(|step| (0..3).map(move |at| bucket(step, at)));
        Activity {
            collectives: spans.map(|span| Collective { span, bytes: 0.0 }).collect(),
            ..Activity::default()
        }
    }

    #[test]
    fn a_late_and_an_early_receiver_of_broadcasts_line_up_through_their_root() {
        let broadcasts = |start: i64, end: i64, first: Span| {
            let spans =
                [first].into_iter().chain((1..20).map(|at| Span::unnamed(100 * at + start, 100 * at + end)));
            Activity {
                collectives: spans.map(|span| Collective { span, bytes: 0.0 }).collect(),
                ..Activity::default()
            }
        };
        let root = broadcasts(0, 82, Span::unnamed(0, 99));
        // By chance its first overlaps the early one's second.
        let late = broadcasts(80, 82, Span::unnamed(98, 101));
        let early = broadcasts(0, 2, Span::unnamed(0, 2));
        assert_eq!(number_collectives(&[&root, &late, &early]), vec![Vec::from_iter(0..20); 3]);
    }

    #[test]
    fn captures_that_began_at_different_steps_line_up() {
        let numbers = number_collectives(&[&buckets(0..40, 0), &buckets(7..45, 50), &buckets(0..40, 5)]);
        assert_eq!(numbers[0], Vec::from_iter(0..120));
        assert_eq!(numbers[1], Vec::from_iter(21..135));
        assert_eq!(numbers[2], numbers[0]);
    }
}
