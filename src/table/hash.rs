//! The hash of an id, and the random numbers that follow from one. Checkpoints depend on both, so they never change.

use super::shards::SHARDS;

/// SplitMix64's increment.
const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser. No two values give the same result.
#[inline]
pub fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// A number that follows from a table's name.
pub fn seed_of(name: &str) -> u64 {
    name.bytes().fold(GAMMA, |seed, byte| mix(seed ^ u64::from(byte)))
}

/// Hashes the ids of one table. An id that many tables have does not fall on one server in them all.
#[derive(Clone, Copy)]
pub struct IdHasher(u64);

impl IdHasher {
    pub fn new(table: &str) -> Self {
        Self(seed_of(table))
    }

    #[inline]
    pub fn hash(self, id: u64) -> u64 {
        mix(id ^ self.0)
    }

    #[inline]
    pub fn shard(self, id: u64) -> usize {
        shard_of(self.hash(id))
    }
}

/// A hash table uses the lowest and the highest bits, so a shard is chosen by those between.
#[inline]
pub fn shard_of(hash: u64) -> usize {
    (hash >> 40) as usize % SHARDS
}

/// Random bits that depend only on the seed.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64, id: u64) -> Self {
        Self(mix(mix(seed.wrapping_add(GAMMA)) ^ id))
    }

    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GAMMA);
        mix(self.0)
    }

    /// Two numbers from 0 up to but without 1.
    #[inline]
    pub fn fractions(&mut self) -> [f32; 2] {
        let bits = self.bits();
        [bits as u32, (bits >> 32) as u32].map(|bits| (bits >> 8) as f32 / (1 << 24) as f32)
    }

    #[inline]
    pub fn below(&mut self, bound: u32) -> u32 {
        (((self.bits() >> 32) * u64::from(bound)) >> 32) as u32
    }
}
