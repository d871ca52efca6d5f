//! After `align`, moves processes later, as little as possible, until no message arrives before it was
//! sent.
//!
//! A message through shared memory takes less time than a clock's offset wanders. So where no one move
//! suits a whole capture, the move is worked out at several moments and is linear between them.

use super::correction::Correction;
use super::event::MAX_TIME;
use super::pair::NodePair;
use super::process::ProcessTrace;

/// Covers the rounding of a request's moments.
const MARGIN_NS: i64 = 200;
/// How many moments to try, in turn.
const KNOTS: [usize; 4] = [1, 8, 64, 512];
const PASSES: usize = 3;

/// The least corrections with the knots of `blank`, if there are any.
fn solve(blank: &Correction, processes: &[ProcessTrace]) -> Option<Vec<Correction>> {
    // For each knot, the shortest delay near it from one process to another.
    let mut hops = vec![Vec::new(); blank.knots.len()];
    for pair @ NodePair { worker, server } in NodePair::all(processes) {
        let mut least = vec![[i64::MAX; 2]; hops.len()];
        for (way, (sent, delay)) in pair.messages(processes).flat_map(|ways| ways.into_iter().enumerate()) {
            blank.locate(sent).0.into_iter().for_each(|knot| least[knot][way] = delay.min(least[knot][way]));
        }
        for (hops, [there, back]) in hops.iter_mut().zip(least).filter(|(_, least)| *least != [i64::MAX; 2]) {
            hops.extend([(worker, server, there), (server, worker, back)]);
        }
    }
    let mut corrections = vec![blank.clone(); processes.len()];
    for (knot, hops) in hops.iter().enumerate() {
        (0..=processes.len()).find(|_| {
            hops.iter().fold(true, |is_settled, &(from, to, delay)| {
                let needed = corrections[from].knots[knot].saturating_sub(delay).saturating_add(MARGIN_NS);
                let given = &mut corrections[to].knots[knot];
                (std::mem::replace(given, needed.clamp(*given, MAX_TIME)) >= needed) & is_settled
            })
        })?;
    }
    (!corrections.iter().any(Correction::is_steep)).then_some(corrections)
}

/// Returns whether it could be done.
pub fn keep_causal(processes: &mut [ProcessTrace]) -> bool {
    // A correction that varies also changes a little while a message travels. Another makes up for that.
    let is_causal = |processes: &[ProcessTrace]| {
        let mut delays = NodePair::all(processes).into_iter().filter_map(|pair| pair.least_delays(processes));
        delays.all(|(there, back)| there.min(back) >= MARGIN_NS / 2)
    };
    (0..PASSES).any(|_| is_causal(processes) || (correct(processes) && is_causal(processes)))
}

/// Returns whether there was a correction to be found.
fn correct(processes: &mut [ProcessTrace]) -> bool {
    let starts = || processes.iter().flat_map(|process| &process.requests).map(|request| request.start);
    let start = starts().min().unwrap_or(0);
    let end = starts().max().unwrap_or(0);
    let blank = |count: usize| Correction {
        start,
        step: (end - start) / (count as i64 - 1).max(1),
        knots: vec![0; count],
    };
    let Some(corrections) = KNOTS.into_iter().find_map(|count| solve(&blank(count), processes)) else {
        return false;
    };
    for (process, correction) in processes.iter_mut().zip(corrections) {
        let most = correction.knots.iter().copied().max().unwrap_or(0);
        if most > 0 {
            process.origin.clock_error_us.iter_mut().for_each(|error| *error += most as f64 / 1000.0);
            process.correct(correction);
        }
    }
    true
}
