//! A request whose bytes do not travel: the worker names places in its arena, and the server uses them.

use super::chunk::{CHUNK_BYTES, Chunk, Source};
use super::sink::Sink;
use crate::base::{Result, ensure};
use crate::shm::{Arena, MIN_SHARED_BYTES, PeerArena, Staging};

/// Where a request's source and sink lie in the worker's arena. Each has `len` bytes; offset 0 is nowhere.
#[derive(Clone, Copy, Debug)]
pub struct ArenaRanges {
    pub len: u64,
    pub source: u64,
    pub sink: u64,
    /// If it goes in pieces: where this one begins and ends in the source. Its reply then comes in pieces too.
    pub piece: Option<[u64; 2]>,
}

impl ArenaRanges {
    /// Replaces a request's `values` and `sink`, which hold elements of `alignment` bytes, with these.
    pub fn resolve(
        self,
        arena: &mut PeerArena,
        alignment: usize,
        values: &mut Chunk,
        sink: &mut Sink,
    ) -> Result<()> {
        let is_aligned = (self.source | self.sink).is_multiple_of(alignment as u64);
        ensure!(is_aligned, "the request's shared memory is not aligned for its elements");
        let [start, end] = self.piece.unwrap_or([0, self.len]);
        let is_edge = |at: u64| at.is_multiple_of(CHUNK_BYTES as u64) || at == self.len;
        let is_piece = start < end && end <= self.len && is_edge(start) && is_edge(end);
        ensure!(
            self.piece.is_none() || (is_piece && (self.source != 0 || start == 0)),
            "bytes {start} to {end} are no piece of {} bytes of shared memory",
            self.len
        );
        if self.source != 0 {
            // If the first piece can be mapped, so can the rest.
            arena.range(self.source, self.len)?;
            let bytes = Source::Shared(arena.range(self.source + start, end - start)?);
            *values = Chunk { offset: start as usize, total: self.len as usize, bytes };
        }
        if self.sink != 0 && start == 0 {
            *sink =
                Sink::Shared { range: arena.range(self.sink, self.len)?, in_pieces: self.piece.is_some() };
        }
        Ok(())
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
        let len = source.len().max(sink.len());
        if len < MIN_SHARED_BYTES {
            return None;
        }
        let [source_at, sink_at] =
            [&**source, sink].map(|bytes| if bytes.is_empty() { Some(0) } else { arena.offset_of(bytes) });
        if is_filling && source_at.is_none() {
            return None;
        }
        let staging = source_at.and(sink_at).is_none().then(|| arena.stage(len)).transpose();
        let mut staging = staging.inspect_err(|cause| log::debug!("cannot stage a value: {cause}")).ok()?;
        let staged_at = staging.as_ref().map_or(0, Staging::offset);
        let mut source = Some(std::mem::take(source));
        if let Some((staging, source)) = staging.as_mut().zip(source.take_if(|_| source_at.is_none())) {
            staging.copy_from_slice(&source);
        }
        let ranges = ArenaRanges {
            len: len as u64,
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
            self.ranges.sink != 0 && self.ranges.len == total as u64,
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
