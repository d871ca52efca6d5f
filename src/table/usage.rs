//! When and how often a row has been used, in 32 bits. Expiry and eviction go by it.

/// Steps are counted modulo 2^24, so the age of a row that is waiting to be swept must stay well below that.
pub const MAX_EXPIRY: u32 = 1 << 22;
const USE_BITS: u32 = 8;
const MAX_USES: u32 = (1 << USE_BITS) - 1;

/// The step of a row's latest use, and below that the number of its uses.
#[derive(Clone, Copy, Default)]
pub struct Usage(pub u32);

impl Usage {
    /// This, after `count` more uses when the table has had `now` steps.
    #[inline]
    pub fn used(self, now: u64, count: u32) -> Self {
        Self((now as u32) << USE_BITS | self.uses().saturating_add(count).min(MAX_USES))
    }

    #[inline]
    fn uses(self) -> u32 {
        self.0 & MAX_USES
    }

    /// How many steps have ended since the latest use, with the one that it was part of.
    #[inline]
    pub fn age(self, now: u64) -> u32 {
        ((now as u32) << USE_BITS).wrapping_sub(self.0 & !MAX_USES) >> USE_BITS
    }

    /// What keeping the row is worth. One that has just had its first use is worth 1.
    #[inline]
    pub fn worth(self, now: u64) -> f32 {
        self.uses() as f32 / (1 + self.age(now)) as f32
    }
}
