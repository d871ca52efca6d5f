//! Spreads spans over tracks, because Perfetto drops one that partly overlaps another on its track.
//!
//! Spans arrive roughly in the order in which they ended.

/// How many spans a lane remembers singly. Older ones count as one long span.
const HISTORY: usize = 4096;

/// Lanes on which spans never overlap.
#[derive(Default)]
pub struct Disjoint {
    /// A binary tree of the earliest time at which a lane below each node is free. The second half
    /// holds the lanes themselves.
    free_at: Vec<u64>,
}

impl Disjoint {
    /// The first lane that is free from `start` on.
    pub fn place(&mut self, start: u64, end: u64) -> usize {
        if self.free_at.get(1).is_none_or(|&earliest| earliest > start) {
            self.double();
        }
        let lanes = self.free_at.len() / 2;
        let mut node = 1;
        while node < lanes {
            node = 2 * node + usize::from(self.free_at[2 * node] > start);
        }
        let lane = node - lanes;
        // Spans that merely touch could be read as nested.
        self.free_at[node] = end.saturating_add(1);
        while node > 1 {
            node /= 2;
            self.refresh(node);
        }
        lane
    }

    fn double(&mut self) {
        let old = self.free_at.split_off(self.free_at.len() / 2);
        let lanes = (2 * old.len()).max(1);
        self.free_at = vec![0; 2 * lanes];
        self.free_at[lanes..][..old.len()].copy_from_slice(&old);
        (1..lanes).rev().for_each(|node| self.refresh(node));
    }

    fn refresh(&mut self, node: usize) {
        self.free_at[node] = self.free_at[2 * node].min(self.free_at[2 * node + 1]);
    }
}

/// Lanes on which spans may nest.
#[derive(Default)]
pub struct Nested {
    /// The outermost spans of each lane, in order.
    lanes: Vec<Vec<(u64, u64)>>,
}

impl Nested {
    /// The first lane on which the span contains every span that it meets.
    pub fn place(&mut self, start: u64, end: u64) -> usize {
        let outside =
            |spans: &[(u64, u64)]| spans.iter().rposition(|&(other, _)| other < start).map_or(0, |at| at + 1);
        let fits = |spans: &Vec<(u64, u64)>| {
            spans.last().is_none_or(|&(_, last)| last <= end)
                && spans[..outside(spans)].last().is_none_or(|&(_, before)| before <= start)
        };
        let lane = self.lanes.iter().position(fits).unwrap_or_else(|| {
            self.lanes.push(Vec::new());
            self.lanes.len() - 1
        });
        let spans = &mut self.lanes[lane];
        spans.truncate(outside(spans));
        if spans.len() == HISTORY {
            spans[HISTORY / 2].0 = spans[0].0;
            spans.drain(..HISTORY / 2);
        }
        spans.push((start, end));
        lane
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Random spans in roughly the order of their ends.
    fn spans(count: u64) -> impl Iterator<Item = (u64, u64)> {
        let mut random = fastrand::Rng::with_seed(7);
        (0..count).map(move |at| {
            let end = 100_000 + 10 * at + random.u64(..30);
            (end - random.u64(..if at % 97 == 0 { 90_000 } else { 40 }), end)
        })
    }

    fn assert_apart(placed: &[((u64, u64), usize)], allowed: impl Fn((u64, u64), (u64, u64)) -> bool) {
        for (at, &(a, lane)) in placed.iter().enumerate() {
            for &(b, _) in placed[..at].iter().filter(|&&(_, other)| other == lane) {
                assert!(allowed(a, b), "{a:?} and {b:?} share lane {lane}");
            }
        }
    }

    #[test]
    fn disjoint_lanes_never_overlap_and_are_reused() {
        let mut lanes = Disjoint::default();
        let placed: Vec<_> = spans(2000).map(|span| (span, lanes.place(span.0, span.1))).collect();
        assert_apart(&placed, |a, b| a.1 < b.0 || b.1 < a.0);
        assert_eq!(lanes.place(1 << 40, 1 << 41), 0);
    }

    #[test]
    fn nested_lanes_hold_no_partial_overlap() {
        let mut lanes = Nested::default();
        let placed: Vec<_> =
            spans(3 * HISTORY as u64).map(|span| (span, lanes.place(span.0, span.1))).collect();
        assert_apart(&placed, |a, b| a.1 <= b.0 || b.1 <= a.0 || (a.0 <= b.0 && b.1 <= a.1));
    }

    #[test]
    fn a_parent_shares_the_lane_of_its_children() {
        let mut lanes = Nested::default();
        assert_eq!(
            [(2, 3), (4, 5), (1, 6), (5, 8)].map(|(start, end)| lanes.place(start, end)),
            [0, 0, 0, 1]
        );
    }
}
