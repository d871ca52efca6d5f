//! What an operation sends, and each shard's part of it.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use super::directory::Entry;
use crate::base::limits::ensure_memory;
use crate::base::{Buffer, Bytes, Pool, Result, ensure};
use crate::engine::Claim;
use crate::protocol::compression::compressed_len;
use crate::protocol::{Encoding, Shard};
use crate::tensor::{Elements, Layout, Rows};
use crate::transfer::Source;

/// The values of a push, or the rows of a pull, ready to be cut into shards.
pub enum Payload {
    /// A pull of everything.
    Nothing,
    RowIds(Vec<i64>),
    Dense(Bytes),
    Compressed(Bytes),
    Rows(Arc<Rows>),
}

impl Payload {
    /// The sum of the `sources`. A lone one is used where it lies, unless a target would overwrite it unread.
    #[inline]
    pub fn sum(sources: &[Claim], targets: &[Claim], pool: &Pool) -> Result<Self> {
        let is_overwritten =
            |source: &Claim| targets.iter().any(|target| target.array().partly_overlaps(source.array()));
        Ok(match sources {
            [source] if source.array().layout().is_sparse() => Payload::Rows(source.checked_rows()?),
            [source] if !is_overwritten(source) => Payload::Dense(source.read()),
            sources => match Claim::sum(sources.iter(), pool)?.elements {
                Elements::Dense(sum) => Payload::Dense(sum.into()),
                Elements::Rows(sum) => Payload::Rows(Arc::new(sum)),
            },
        })
    }

    /// As a key's first value. Servers take a table's size from that, so it must have every row.
    pub fn into_first_value(self, layout: &Layout) -> Result<Self> {
        Ok(match self {
            Payload::Rows(rows) if rows.ids.len() < layout.shape.rows() => {
                let values = rows.to_dense(layout.bytes(), &Pool::default())?;
                ensure_memory(24 * layout.shape.rows())?;
                Payload::Rows(Arc::new(Rows { ids: (0..layout.shape.rows() as i64).collect(), values }))
            }
            whole => whole,
        })
    }

    /// In the form that the key is pushed in.
    #[inline]
    pub fn into_gradient(self, entry: &mut Entry, pool: &Pool) -> Result<Self> {
        let (Payload::Dense(gradient), Some(compression)) = (&self, entry.compression) else {
            return Ok(self);
        };
        let mut packed = pool.take(compressed_len(entry.layout.shape.elements()))?;
        let residual =
            entry.residual.take().map_or_else(|| Buffer::zeroed(gradient.len()).map(Box::new), Ok)?;
        compression.compress(
            cast_slice(gradient),
            cast_slice_mut(entry.residual.insert(residual)),
            &mut packed,
        );
        Ok(Payload::Compressed(packed.into()))
    }

    /// Checks that servers can take it for a key of this layout, in these shards.
    #[inline]
    pub fn check(&self, layout: &Layout, shards: &[Shard], is_native: bool) -> Result<()> {
        let has_rows = matches!(self, Payload::Rows(_));
        ensure!(
            has_rows == layout.is_sparse() || is_native,
            "in a job with stock nodes, a push must have the key's storage type"
        );
        let is_aligned = |shard: &Shard| shard.elements.start.is_multiple_of(layout.shape.row_width());
        ensure!(
            !has_rows || shards.iter().all(is_aligned),
            "its rows are split between servers; initialise it as row-sparse"
        );
        Ok(())
    }

    /// What a request for these bytes of the key sends, if it is dense.
    #[inline]
    pub fn plain_part(&self, bytes: Range<usize>) -> Option<&[u8]> {
        match self {
            Payload::Nothing => Some(&[]),
            Payload::Dense(all) => Some(&all[bytes]),
            _ => None,
        }
    }

    /// One shard's encoding and values, and which bytes of all that is pulled come from it.
    #[inline]
    pub fn cut(&self, shard: &Shard, layout: &Layout) -> (Encoding, Source, Range<usize>) {
        let bytes = shard.bytes(layout.dtype);
        // This shard's rows among `ids`, counted within it, and where their values lie.
        let rows_among = |ids: &[i64]| {
            let row_bytes = layout.row_bytes();
            let [first, end] = [bytes.start, bytes.end].map(|at| (at / row_bytes.max(1)) as i64);
            let [from, to] = [first, end].map(|row| ids.partition_point(|&id| id < row));
            (
                Encoding::Rows(ids[from..to].iter().map(|id| id - first).collect()),
                from * row_bytes..to * row_bytes,
            )
        };
        match self {
            Payload::Nothing => (Encoding::Dense, Source::default(), bytes),
            Payload::RowIds(ids) => {
                let (encoding, pulled) = rows_among(ids);
                (encoding, Source::default(), pulled)
            }
            Payload::Dense(all) => {
                (Encoding::Dense, Source::Borrowed(all.clone().slice(bytes.clone())), bytes)
            }
            Payload::Compressed(all) => {
                let packed = compressed_len(shard.elements.start)..compressed_len(shard.elements.end);
                (Encoding::TwoBit(shard.elements.len()), Source::Borrowed(all.clone().slice(packed)), bytes)
            }
            Payload::Rows(rows) => {
                let (encoding, range) = rows_among(&rows.ids);
                (encoding, Source::Borrowed(Bytes::within(rows.clone(), |rows| &rows.values[range])), bytes)
            }
        }
    }
}
