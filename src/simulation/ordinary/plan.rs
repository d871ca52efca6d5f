//! A simulated job, and an independent account of what its workers should see.

use fastrand::Rng;

/// Keys with at least this many elements are split over the servers.
pub const BIG_ARRAY_BOUND: u64 = 50;
pub const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
/// The elements in a row of a table.
pub const WIDTH: usize = 2;

#[derive(Clone, Debug)]
pub struct Plan {
    pub workers: u32,
    pub servers: u32,
    /// The keys take turns at this many stores, and so have the same names in each.
    pub stores: usize,
    /// The number of elements of each key.
    pub sizes: Vec<usize>,
    /// The key that is a row-sparse table, if there is such a key.
    pub table: usize,
    pub rounds: u32,
    pub synchronous: bool,
    /// Whether the servers add each push to the value, instead of replacing it with the round's sum.
    pub accumulates: bool,
    pub deterministic: bool,
    /// Otherwise the scheduler does without the extension, as a stock scheduler does.
    pub native: bool,
    pub has_token: bool,
    /// Whether the last rank enters a barrier where the others go on to the last round.
    pub deadlocks: bool,
    /// The chance that a worker and a server share memory.
    pub nearby: f32,
    /// How many hosts the nodes are dealt out to.
    pub hosts: usize,
}

impl Plan {
    pub fn draw(random: &mut Rng, workers: u32, servers: u32) -> Self {
        let size = |random: &mut Rng| WIDTH * [random.usize(1..25), random.usize(25..750)][random.usize(..2)];
        Self {
            workers,
            servers,
            stores: random.usize(1..=2),
            sizes: (0..random.usize(1..=NAMES.len())).map(|_| size(random)).collect(),
            table: random.usize(..NAMES.len()),
            rounds: random.u32(1..6),
            synchronous: random.u8(..4) > 0,
            accumulates: random.bool(),
            deterministic: random.u8(..3) == 0,
            native: random.u8(..4) > 0,
            has_token: random.bool(),
            deadlocks: false,
            nearby: 0.0,
            hosts: random.usize(1..=4),
        }
    }

    pub fn stores(&self) -> usize {
        if self.native { self.stores } else { 1 }
    }

    pub fn accumulates(&self) -> bool {
        self.accumulates || !self.synchronous
    }

    /// Whether a rank's push holds this row. The first value has them all.
    pub fn has_row(&self, rank: u32, key: usize, round: u32, row: usize) -> bool {
        key != self.table || round == 0 || (row + (rank + round) as usize).is_multiple_of(3)
    }

    /// A whole number that differs with each argument, so that a lost, doubled or misplaced push shows.
    pub fn pushed(&self, rank: u32, key: usize, round: u32, element: usize) -> f64 {
        let value = f64::from(rank + 1).powi(2) * ((1 + element % 97 + 100 * key) * 7usize.pow(round)) as f64;
        if self.has_row(rank, key, round, element / WIDTH) { value } else { 0.0 }
    }

    /// Each key's elements after each round. Round 0 is rank 0's first value.
    pub fn expected(&self) -> Vec<Vec<Vec<f64>>> {
        let history = |(key, &size): (usize, &usize)| {
            let mut values = vec![(0..size).map(|at| self.pushed(0, key, 0, at)).collect::<Vec<_>>()];
            for round in 1..=self.rounds {
                let before = values[values.len() - 1]
                    .iter()
                    .map(|&value| if self.accumulates() { value } else { 0.0 });
                let sum = |at| (0..self.workers).map(|rank| self.pushed(rank, key, round, at)).sum::<f64>();
                values.push(before.enumerate().map(|(at, value)| value + sum(at)).collect());
            }
            values
        };
        self.sizes.iter().enumerate().map(history).collect()
    }
}
