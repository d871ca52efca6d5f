//! Chooses the rows that a full table drops: each the least used of some that are drawn at random.

use super::hash::Random;
use super::rows::Rows;

/// More rows are drawn, up to the most, while all so far are worth more than a new row.
const DRAWN_AT_ONCE: usize = 8;
const MOST_DRAWN: usize = 64;

/// Each choice is made one ahead, and its rows are drawn one before that, so that their memory has come by then.
pub struct Victims {
    random: Random,
    drawn: [u32; DRAWN_AT_ONCE],
    upcoming: Option<u32>,
}

impl Victims {
    pub fn new(seed: u64) -> Self {
        Self { random: Random::new(seed, 0), drawn: [0; DRAWN_AT_ONCE], upcoming: None }
    }

    /// Drops the choice that has been made ahead, since rows have been used or have moved.
    pub fn reconsider(&mut self) {
        self.upcoming = None;
    }

    /// The slot of the row to drop, if there are any, when the table has had `now` steps.
    pub fn next(&mut self, rows: &Rows, now: u64) -> Option<u32> {
        if rows.len() as usize <= MOST_DRAWN {
            return least_used(0..rows.len(), rows, now);
        }
        let made_ahead = self.upcoming.filter(|&slot| slot < rows.len());
        let victim = made_ahead.or_else(|| {
            self.draw(rows);
            self.choose(rows, now)
        });
        self.upcoming = self.choose(rows, now).filter(|&slot| Some(slot) != victim);
        self.upcoming.into_iter().for_each(|slot| rows.prefetch_row(slot));
        victim
    }

    /// Gives the rows that were drawn last, and draws the next.
    fn draw(&mut self, rows: &Rows) -> [u32; DRAWN_AT_ONCE] {
        let next = std::array::from_fn(|_| self.random.below(rows.len()));
        next.iter().for_each(|&slot| rows.slab().prefetch_header(slot));
        std::mem::replace(&mut self.drawn, next)
    }

    fn choose(&mut self, rows: &Rows, now: u64) -> Option<u32> {
        let mut least = None;
        for _ in 0..MOST_DRAWN / DRAWN_AT_ONCE {
            least = least_used(
                self.draw(rows).into_iter().filter(|&slot| slot < rows.len()).chain(least),
                rows,
                now,
            );
            if least.is_some_and(|slot| rows.slab().usage(slot).worth(now) <= 1.0) {
                break;
            }
        }
        least
    }
}

fn least_used(slots: impl Iterator<Item = u32>, rows: &Rows, now: u64) -> Option<u32> {
    // The bits of floats that are not negative are in their order.
    slots
        .map(|slot| u64::from(rows.slab().usage(slot).worth(now).to_bits()) << 32 | u64::from(slot))
        .min()
        .map(|least| least as u32)
}
