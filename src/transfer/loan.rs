//! A request whose bytes do not travel: the worker names places in its arena, and the server uses them.

use super::chunk::{Chunk, Source};
use super::sink::Sink;
use crate::base::{Result, ensure};
use crate::shm::{Arena, MIN_SHARED_BYTES, PeerArena, Staging};

/// Where a request's source and sink lie in the worker's arena. Each has `len` bytes; offset 0 is nowhere.
#[derive(Clone, Copy, Debug)]
pub struct ArenaRanges {
    pub len: u64,
    pub source: u64,
    pub sink: u64,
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
        if self.source != 0 {
            *values = Chunk::whole(Source::Shared(arena.range(self.source, self.len)?));
        }
        if self.sink != 0 {
            *sink = Sink::Shared(arena.range(self.sink, self.len)?);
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
    pub fn new(arena: &Arena, source: &mut Source, sink: &Sink) -> Option<Self> {
        let sink: &[u8] = if let Sink::Memory(memory) = sink { memory } else { &[] };
        let len = source.len().max(sink.len());
        if len < MIN_SHARED_BYTES {
            return None;
        }
        let [source_at, sink_at] =
            [&**source, sink].map(|bytes| if bytes.is_empty() { Some(0) } else { arena.offset_of(bytes) });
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
        };
        Some(Self { ranges, source, staging })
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
