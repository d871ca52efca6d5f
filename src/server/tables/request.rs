//! A request for tables, read and checked against its own length.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut, try_cast_slice};

use crate::base::limits::ensure_memory;
use crate::base::{Error, Result, ensure, error};
use crate::protocol::tables::{RequestKind, TableRequest, frame_len, unframe};
use crate::table::Contribution;
use crate::transfer::Reassembler;

/// Ids and uses are copied, since a worker could change those that it has lent. Gradients are read where they lie.
pub struct ReadRequest {
    pub head: TableRequest,
    /// For each segment.
    pub ids: Vec<Vec<u64>>,
    /// For each segment of a lookup for training.
    pub uses: Vec<Option<Vec<u32>>>,
    gradients: Vec<Range<usize>>,
    bytes: Reassembler,
    /// Why a step's ids could not be read. It still takes its place in its rounds, or they would stay one behind.
    failure: Option<Error>,
}

/// The whole numbers in a range that has arrived.
fn copy<T: Pod>(bytes: &Reassembler, range: Range<usize>) -> Result<Vec<T>> {
    ensure_memory(range.len())?;
    let mut numbers = vec![T::zeroed(); range.len() / size_of::<T>()];
    bytes.copy_to(range, cast_slice_mut(&mut numbers));
    Ok(numbers)
}

impl ReadRequest {
    /// All its `bytes` must have arrived.
    pub fn new(bytes: Reassembler) -> Result<Self> {
        let total = bytes.total();
        let head_len = frame_len(&copy(&bytes, 0..total.min(8))?)?;
        let (head, start) = unframe::<TableRequest>(&copy(&bytes, 0..total.min(head_len))?)?;
        let (ranges, len) = head.layout(start);
        ensure!(len == total, "a request for tables has {total} bytes, but describes {len}");
        let (ids, failure) = match ranges.iter().map(|ranges| copy(&bytes, ranges.ids.clone())).collect() {
            Ok(ids) => (ids, None),
            Err(error) if head.kind == RequestKind::Step => (vec![Vec::new(); ranges.len()], Some(error)),
            Err(error) => return Err(error),
        };
        let of_training = ranges.iter().filter(|_| head.kind == RequestKind::Train);
        let uses = of_training
            .map(|ranges| copy(&bytes, ranges.numbers.clone()).map(Some))
            .collect::<Result<_>>()?;
        let gradients = ranges.into_iter().map(|ranges| ranges.numbers).collect();
        Ok(Self { head, ids, uses, gradients, bytes, failure })
    }

    /// The gradient of a step's segment that has been checked, if it has one.
    /// With `is_checked`, it is an error if the request [`is_revoked`](Self::is_revoked).
    pub fn contribution(&self, segment: usize, is_checked: bool) -> Option<Result<Contribution<'_>>> {
        self.head.segments[segment].ids?;
        if is_checked && let Err(revoked) = self.bytes.check_intact() {
            return Some(Err(revoked));
        }
        let rows = self.rows(self.gradients[segment].clone(), 4 * self.head.segments[segment].width as usize);
        Some(rows.map(|rows| Contribution { ids: &self.ids[segment], rows }))
    }

    /// Whether its sender has taken back the memory that it lies in.
    pub fn is_revoked(&self) -> bool {
        self.bytes.check_intact().is_err()
    }

    /// Runs of whole rows. Only a row that lies in two chunks is copied.
    fn rows(&self, mut rest: Range<usize>, row_bytes: usize) -> Result<Vec<Cow<'_, [f32]>>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let mut runs = Vec::new();
        while let Some((_, together)) = self.bytes.slices(rest.clone()).next() {
            let run = match &together[..together.len() / row_bytes * row_bytes] {
                [] => Cow::Owned(copy(&self.bytes, rest.start..rest.start + row_bytes)?),
                whole => {
                    Cow::Borrowed(try_cast_slice(whole).map_err(|_| error!("the gradient is not aligned"))?)
                }
            };
            rest.start += size_of_val(&*run);
            runs.push(run);
        }
        Ok(runs)
    }
}
