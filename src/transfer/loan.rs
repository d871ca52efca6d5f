//! A request whose bytes do not travel: the worker names places in its arena, and the server uses them.

use rustc_hash::FxHashMap;

use super::chunk::{CHUNK_BYTES, Chunk, Source};
use super::sink::Sink;
use crate::base::{Result, ensure, error};
use crate::shm::{Arena, MIN_SHARED_BYTES, PeerArena, PeerRange, Staging};

/// Where a request's source and sink lie in the worker's arena. Offset 0 is nowhere.
#[derive(Clone, Copy, Debug)]
pub struct ArenaRanges {
    pub len: u64,
    /// The same as the source's `len`, except in a lookup in tables.
    pub sink_len: u64,
    pub source: u64,
    pub sink: u64,
    /// If it goes in pieces: where this one begins and ends in the source. Its reply then comes in pieces too.
    pub piece: Option<[u64; 2]>,
}

/// What one worker has lent a server.
#[derive(Default)]
pub struct Borrower {
    /// The sources of which more pieces are to come, by their requests' ids. They are mapped once, whole.
    unfinished: FxHashMap<i32, PeerRange>,
}

impl Borrower {
    /// Replaces the `values` and `sink` of the request `id`, which hold elements of `alignment` bytes, with those that
    /// it has `lent`. Returns false for a later piece of a request that has been refused.
    pub fn resolve(
        &mut self,
        (id, lent): (i32, ArenaRanges),
        arena: &mut PeerArena,
        alignment: usize,
        values: &mut Chunk,
        sink: &mut Sink,
    ) -> Result<bool> {
        let is_aligned = (lent.source | lent.sink).is_multiple_of(alignment as u64);
        ensure!(is_aligned, "the request's shared memory is not aligned for its elements");
        let [start, end] = lent.piece.unwrap_or([0, lent.len]).map(|at| at as usize);
        let source = match (start, self.unfinished.remove(&id)) {
            (0, _) => (lent.source != 0).then(|| arena.range(lent.source, lent.len)).transpose()?,
            (_, None) => return Ok(false),
            (_, source) => source,
        };
        if lent.sink != 0 && start == 0 {
            *sink = Sink::Shared {
                range: arena.range(lent.sink, lent.sink_len)?,
                in_pieces: lent.piece.is_some(),
            };
        }
        if let Some(source) = source {
            let total = source.len();
            let piece = source.part(start..end).filter(|_| end == total || end.is_multiple_of(CHUNK_BYTES));
            let piece =
                piece.ok_or_else(|| error!("bytes {start} to {end} are no piece of {total} bytes"))?;
            *values = Chunk { offset: start, total, bytes: Source::Shared(piece) };
            self.unfinished.extend((end < total).then_some((id, source)));
        }
        Ok(true)
    }

    /// Expects no more of a request that has been refused.
    pub fn forget(&mut self, id: i32) {
        self.unfinished.remove(&id);
    }
}

/// What a worker has lent to a server for one request. It holds the memory until the reply.
pub struct Loan {
    pub ranges: ArenaRanges,
    /// The source, if the server reads it where it lies.
    source: Option<Source>,
    /// What the server uses in place of a source or a sink that is not in the arena.
    staging: Option<Staging>,
}

impl Loan {
    /// Takes `source`, and lends it and `sink`. Small values are not worth it, and the arena may be full.
    /// A source that `is_filling` cannot be copied yet, and so must lie in the arena.
    pub fn new(arena: &Arena, source: &mut Source, sink: &Sink, is_filling: bool) -> Option<Self> {
        let sink: &[u8] = if let Sink::Memory(memory) = sink { memory } else { &[] };
        let [len, sink_len] = [[source.len(), sink.len()], [sink.len(), source.len()]]
            .map(|[own, other]| if own > 0 { own } else { other });
        if len.max(sink_len) < MIN_SHARED_BYTES {
            return None;
        }
        let [source_at, sink_at] =
            [&**source, sink].map(|bytes| if bytes.is_empty() { Some(0) } else { arena.offset_of(bytes) });
        // One staging buffer stands for both, and so can have only one length.
        if source_at.is_none() && (is_filling || len != sink_len) {
            return None;
        }
        let staging = source_at.and(sink_at).is_none().then(|| arena.stage(sink_len)).transpose();
        let mut staging = staging.inspect_err(|cause| log::debug!("cannot stage a value: {cause}")).ok()?;
        let staged_at = staging.as_ref().map_or(0, Staging::offset);
        let mut source = Some(std::mem::take(source));
        if let Some((staging, source)) = staging.as_mut().zip(source.take_if(|_| source_at.is_none())) {
            staging.copy_from_slice(&source);
        }
        let ranges = ArenaRanges {
            len: len as u64,
            sink_len: sink_len as u64,
            source: source_at.unwrap_or(staged_at),
            sink: sink_at.unwrap_or(staged_at),
            piece: None,
        };
        Some(Self { ranges, source, staging })
    }

    /// Whether the server writes the sink itself, and not a copy.
    pub fn has_sink_in_place(&self) -> bool {
        self.ranges.sink != 0
            && self.staging.as_ref().is_none_or(|staging| staging.offset() != self.ranges.sink)
    }

    /// Completes the `sink`, now that the server says that it has written `total` bytes.
    pub fn settle(self, sink: &mut Sink, total: usize) -> Result<()> {
        ensure!(
            self.ranges.sink != 0 && self.ranges.sink_len == total as u64,
            "it claims to have written memory that it was not lent"
        );
        let staging = self.staging.filter(|staging| staging.offset() == self.ranges.sink);
        if let (Some(staging), Sink::Memory(memory)) = (staging, sink) {
            memory.copy_from_slice(&staging);
        }
        Ok(())
    }

    /// The source again, to send to a server that could not reach it.
    pub fn recall(self) -> Source {
        match (self.source, self.staging) {
            (None, Some(staging)) => {
                Source::Borrowed(crate::base::Bytes::within(staging.into(), |bytes| bytes))
            }
            (source, _) => source.unwrap_or_default(),
        }
    }
}
