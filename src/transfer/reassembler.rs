//! Holds the chunks of a value that have arrived and have not been used yet.

use std::collections::VecDeque;
use std::ops::Range;

use super::chunk::{Chunk, Source};
use crate::base::{Buffer, Pool, Result, ensure};

/// A value that fills from its start, and is used up from its start. Ranges need not match its chunks.
#[derive(Debug, Default)]
pub struct Reassembler {
    total: usize,
    received: usize,
    granularity: usize,
    /// If it lies in a worker's arena: its address.
    shared_at: Option<usize>,
    /// The chunks and their offsets. The first lies apart, so that a whole value allocates nothing.
    first: Option<(usize, Source)>,
    rest: VecDeque<(usize, Source)>,
}

impl Reassembler {
    pub fn starting_with(first: Chunk) -> Self {
        Self {
            total: first.total,
            received: first.end(),
            granularity: first.granularity(),
            shared_at: first.shared_at(),
            first: Some((0, first.bytes)),
            rest: VecDeque::new(),
        }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// The shortest range of it that is worth handling at a time.
    pub fn granularity(&self) -> usize {
        self.granularity
    }

    /// How many bytes have arrived, from the start.
    pub fn received(&self) -> usize {
        self.received
    }

    /// Moves a complete value out of a worker's arena, if it lies there.
    pub fn copy_if_lent(&mut self, pool: &Pool) -> Result<()> {
        if self.shared_at.is_some() {
            *self = Self::starting_with(Chunk::whole(Source::Owned(self.take(0..self.total, pool)?)));
        }
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.received == self.total
    }

    /// Whether all of it has arrived and been used.
    pub fn is_spent(&self) -> bool {
        self.is_complete() && self.first.is_none()
    }

    /// Makes it empty, for bytes that are only ever appended.
    pub fn clear(&mut self) {
        self.received = 0;
        self.first = None;
        self.rest.clear();
    }

    /// Adds the next chunk.
    pub fn push(&mut self, chunk: Chunk) -> Result<()> {
        chunk.check_follows(self.received, self.total)?;
        ensure!(chunk.shared_at() == self.shared_at, "its chunks do not lie together");
        self.append(chunk.bytes);
        Ok(())
    }

    /// Adds the next bytes.
    pub fn append(&mut self, bytes: Source) {
        let offset = self.received;
        self.received += bytes.len();
        match self.first {
            None => self.first = Some((offset, bytes)),
            Some(_) => self.rest.push_back((offset, bytes)),
        }
    }

    /// Removes the first chunk, if it is in a buffer of its own.
    pub fn pop_owned(&mut self) -> Option<(usize, Buffer)> {
        match self.pop_if(|_, bytes| matches!(bytes, Source::Owned(_)))? {
            (offset, Source::Owned(buffer)) => Some((offset, buffer)),
            _ => None,
        }
    }

    fn pop_if(&mut self, is_wanted: impl FnOnce(usize, &Source) -> bool) -> Option<(usize, Source)> {
        let first = self.first.take_if(|(offset, bytes)| is_wanted(*offset, bytes))?;
        self.first = self.rest.pop_front();
        Some(first)
    }

    /// The bytes that it holds in `range`, in order, each with its offset in that range.
    pub fn slices(&self, range: Range<usize>) -> impl Iterator<Item = (usize, &[u8])> {
        let chunks = self.first.iter().chain(&self.rest).take_while(move |(offset, _)| *offset < range.end);
        chunks.filter_map(move |(offset, bytes)| {
            let (at, part) = overlap(*offset, bytes.len(), &range)?;
            Some((at, &bytes[part]))
        })
    }

    /// Copies the bytes in `range`, which must have arrived.
    pub fn copy_to(&self, range: Range<usize>, to: &mut [u8]) {
        self.slices(range).for_each(|(at, bytes)| to[at..][..bytes.len()].copy_from_slice(bytes));
    }

    /// The bytes in `range`, if one chunk holds them all.
    pub fn contiguous(&self, range: Range<usize>) -> Option<&[u8]> {
        self.slices(range.clone()).next().map(|(_, bytes)| bytes).filter(|bytes| bytes.len() == range.len())
    }

    /// As [`slices`](Self::slices), for the chunks that can be changed.
    pub fn slices_mut(&mut self, range: Range<usize>) -> impl Iterator<Item = (usize, &mut [u8])> {
        let skipped = self.rest.partition_point(|(offset, bytes)| offset + bytes.len() <= range.start);
        let chunks = self.first.iter_mut().chain(self.rest.range_mut(skipped..));
        chunks.take_while(move |(offset, _)| *offset < range.end).filter_map(move |(offset, bytes)| {
            let (at, part) = overlap(*offset, bytes.len(), &range)?;
            if let Source::Owned(buffer) = bytes { Some((at, &mut buffer[part])) } else { None }
        })
    }

    /// Fails if its bytes may have changed while they were being read.
    pub fn check_intact(&self) -> Result<()> {
        self.first.as_ref().map_or(Ok(()), |(_, bytes)| bytes.check_intact())
    }

    /// Lets go of the chunks before `end`, which have been read. Fails if they changed meanwhile.
    pub fn release(&mut self, end: usize) -> Result<()> {
        let intact = self.check_intact();
        while self.pop_if(|offset, bytes| offset + bytes.len() <= end).is_some() {}
        intact
    }

    /// Removes `range`, which must have arrived, as one buffer. A chunk that is exactly that is not copied.
    pub fn take(&mut self, range: Range<usize>, pool: &Pool) -> Result<Buffer> {
        let is_exact = |offset, bytes: &Source| {
            matches!(bytes, Source::Owned(_)) && range == (offset..offset + bytes.len())
        };
        if let Some((_, Source::Owned(buffer))) = self.pop_if(is_exact) {
            return Ok(buffer);
        }
        let mut joined = pool.take(range.len())?;
        self.copy_to(range.clone(), &mut joined);
        self.release(range.end).map(|()| joined)
    }
}

/// Where the `len` bytes at `offset` begin within `range`, and which of them lie there.
fn overlap(offset: usize, len: usize, range: &Range<usize>) -> Option<(usize, Range<usize>)> {
    let common = offset.max(range.start)..(offset + len).min(range.end);
    (!common.is_empty()).then(|| (common.start - range.start, common.start - offset..common.end - offset))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_come_out_right_however_the_chunks_were_cut() {
        let pool = Pool::default();
        let value: Vec<u8> = (0..=255).collect();
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut reassembler = Reassembler::starting_with(Chunk { total: 256, ..Chunk::default() });
            let mut taken = Vec::new();
            while taken.len() < value.len() {
                let offset = reassembler.received();
                let bytes = pool.copy_of(&value[offset..random.usize(offset..offset + 40).min(256)]).unwrap();
                reassembler.push(Chunk { offset, total: 256, bytes: Source::Owned(bytes) }).unwrap();
                let range = taken.len()..random.usize(taken.len()..=reassembler.received());
                reassembler
                    .slices_mut(range.clone())
                    .flat_map(|(_, bytes)| bytes)
                    .for_each(|byte| *byte ^= 1);
                taken.extend(reassembler.take(range, &pool).unwrap().iter().map(|byte| byte ^ 1));
            }
            assert_eq!(taken, value);
        }
    }

    #[test]
    fn a_value_that_began_in_an_arena_takes_no_chunk_from_elsewhere() {
        let chunk = |offset| Chunk { offset, total: 8, bytes: Source::Owned(Buffer::zeroed(4).unwrap()) };
        let mut reassembler = Reassembler { shared_at: Some(4096), ..Reassembler::starting_with(chunk(0)) };
        assert!(reassembler.push(chunk(4)).is_err());
    }

    #[test]
    fn a_chunk_out_of_order_is_refused() {
        let chunk = |offset, total| Chunk { offset, total, bytes: Source::Owned(Buffer::zeroed(4).unwrap()) };
        let mut reassembler = Reassembler::starting_with(chunk(0, 12));
        assert!(reassembler.push(chunk(8, 12)).is_err() && reassembler.push(chunk(4, 16)).is_err());
        assert!(reassembler.push(chunk(4, 12)).is_ok());
    }
}
