//! What nodes of different versions and settings agree on as a job begins.

use crate::base::settings::Settings;

/// What a job does only if every one of its nodes takes part.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Features {
    /// Rank 0 may give some servers more of a key than others.
    pub uneven_shards: bool,
    /// A server may sum the pushes of its host's workers for other servers.
    pub host_sums: bool,
    /// Small requests go in batches.
    pub batches: bool,
    /// Memory may be lent a piece at a time.
    pub pieces: bool,
    /// Stores may have growing tables.
    pub tables: bool,
    /// Servers can divide a sum by the number of its contributors.
    pub averages: bool,
}

impl Features {
    /// Those of a node with these settings. A sum in the order of the ranks cannot be begun on each host.
    pub fn of(settings: &Settings) -> Self {
        Self {
            uneven_shards: settings.uneven_shards,
            host_sums: settings.host_sums && !settings.deterministic,
            batches: true,
            pieces: true,
            tables: true,
            averages: true,
        }
    }

    /// Those of a job that survives losses. A request that may be sent again goes whole, and by itself.
    pub fn of_resilient_job() -> Self {
        Self { tables: true, averages: true, ..Self::default() }
    }

    pub fn shared_with(self, other: Self) -> Self {
        Self {
            uneven_shards: self.uneven_shards && other.uneven_shards,
            host_sums: self.host_sums && other.host_sums,
            batches: self.batches && other.batches,
            pieces: self.pieces && other.pieces,
            tables: self.tables && other.tables,
            averages: self.averages && other.averages,
        }
    }
}
