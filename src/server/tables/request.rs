//! A request for tables, read and checked against its own length.

use bytemuck::try_cast_slice;

use crate::base::{Result, ensure, error};
use crate::protocol::tables::{RequestKind, SegmentRanges, TableRequest, read_numbers, unframe};
use crate::table::Contribution;

/// Ids and uses are copied, since a worker could change those that it has lent. Gradients are read where they lie.
pub struct ReadRequest {
    pub head: TableRequest,
    /// For each segment.
    pub ids: Vec<Vec<u64>>,
    /// For each segment of a lookup for training.
    pub uses: Vec<Vec<u32>>,
    ranges: Vec<SegmentRanges>,
}

impl ReadRequest {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let (head, start) = unframe::<TableRequest>(bytes)?;
        let (ranges, len) = head.layout(start);
        ensure!(len == bytes.len(), "a request for tables has {} bytes, but describes {len}", bytes.len());
        let ids =
            ranges.iter().map(|ranges| read_numbers(&bytes[ranges.ids.clone()])).collect::<Result<_>>()?;
        let of_training = ranges.iter().filter(|_| head.kind == RequestKind::Train);
        let uses =
            of_training.map(|ranges| read_numbers(&bytes[ranges.numbers.clone()])).collect::<Result<_>>()?;
        Ok(Self { head, ids, uses, ranges })
    }

    /// A segment's gradient, if it has one.
    pub fn contribution<'a>(&'a self, segment: usize, bytes: &'a [u8]) -> Option<Result<Contribution<'a>>> {
        self.head.segments[segment].ids?;
        let values = try_cast_slice(&bytes[self.ranges[segment].numbers.clone()]);
        let values = values.map_err(|_| error!("the gradient is not aligned"));
        Some(values.map(|values| Contribution { ids: &self.ids[segment], values }))
    }
}
