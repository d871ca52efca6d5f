//! Which server holds which of a table's shards.

use serde::{Deserialize, Serialize};

/// How many shards every table has. It is part of the protocol and of checkpoints.
pub const SHARDS: usize = 1024;

/// The rank of each shard's server.
#[derive(Clone)]
pub struct ShardMap {
    owners: Box<[u32; SHARDS]>,
    servers: u32,
}

impl ShardMap {
    /// Each server has one run of shards. So after a change of their number, it reads few of a checkpoint's files.
    pub fn even(servers: u32) -> Self {
        let owner = |shard: usize| (shard * servers as usize / SHARDS) as u32;
        Self { owners: Box::new(std::array::from_fn(owner)), servers }
    }

    pub fn servers(&self) -> u32 {
        self.servers
    }

    #[inline]
    pub fn owner(&self, shard: usize) -> u32 {
        self.owners[shard]
    }

    pub fn shards_of(&self, server: u32) -> Shards {
        let mut runs = Vec::<[usize; 2]>::new();
        for shard in (0..SHARDS).filter(|&shard| self.owners[shard] == server) {
            match runs.last_mut() {
                Some([_, end]) if *end == shard => *end += 1,
                _ => runs.push([shard, shard + 1]),
            }
        }
        Shards(runs)
    }
}

/// Some shards, as runs from a first up to but without a last.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Shards(Vec<[usize; 2]>);

impl Shards {
    #[inline]
    pub fn contains(&self, shard: usize) -> bool {
        self.0.iter().any(|&[start, end]| (start..end).contains(&shard))
    }

    pub fn are_all(&self) -> bool {
        self.0 == [[0, SHARDS]]
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..SHARDS).filter(|&shard| self.contains(shard))
    }

    pub fn overlaps(&self, other: &Shards) -> bool {
        self.iter().any(|shard| other.contains(shard))
    }

    /// Their part of a whole table's `total`. The parts of all servers add up to it exactly.
    pub fn share_of(&self, total: u64) -> u64 {
        let before = |shard: usize| (u128::from(total) * shard as u128 / SHARDS as u128) as u64;
        self.0.iter().map(|&[start, end]| before(end) - before(start)).sum()
    }
}
