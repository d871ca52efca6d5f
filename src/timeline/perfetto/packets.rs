//! Writes the packets of `events` to the file, in compressed groups. It adds the end of each span.

use std::collections::BTreeMap;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use prost::Message;
use prost::encoding::message;

use super::messages::{
    INCREMENTAL_STATE_CLEARED, NEEDS_INCREMENTAL_STATE, PACKET_FIELD, SLICE_END, TracePacket, TrackEvent,
};

/// How much is compressed at a time. Perfetto asks for compressed packets of under 512 kB.
const GROUP_BYTES: usize = 384 << 10;
/// Every packet is of one sequence, which shares its interned texts.
const SEQUENCE: u32 = 1;
/// The end of a span that has none.
pub const NEVER: u64 = u64::MAX;

pub struct PacketWriter<'a> {
    sink: &'a mut dyn Write,
    group: Vec<u8>,
    is_first: bool,
    /// For each track, the ends of the spans that are open, the innermost last.
    open_spans: BTreeMap<u64, Vec<u64>>,
}

impl<'a> PacketWriter<'a> {
    pub fn new(sink: &'a mut dyn Write) -> Self {
        Self { sink, group: Vec::new(), is_first: true, open_spans: BTreeMap::new() }
    }

    pub fn packet(&mut self, packet: TracePacket) -> io::Result<()> {
        let is_first = std::mem::take(&mut self.is_first);
        let sequence_flags = if is_first { INCREMENTAL_STATE_CLEARED } else { NEEDS_INCREMENTAL_STATE };
        let packet = TracePacket { trusted_packet_sequence_id: Some(SEQUENCE), sequence_flags, ..packet };
        message::encode(PACKET_FIELD, &packet, &mut self.group);
        if self.group.len() >= GROUP_BYTES { self.compress() } else { Ok(()) }
    }

    /// Writes an encoded [`TrackEvent`].
    pub fn event(&mut self, time: u64, track_event: Vec<u8>) -> io::Result<()> {
        self.packet(TracePacket { timestamp: Some(time), track_event, ..TracePacket::default() })
    }

    /// Writes the event that begins a span, or the instant that stands for one of no length.
    ///
    /// An end belongs to the innermost open span, and Perfetto takes events of the same time in the file's
    /// order. So a track's spans must come in order of their starts, each before those inside it.
    pub fn span(&mut self, track: u64, start: u64, end: u64, begin: Vec<u8>) -> io::Result<()> {
        self.end_spans(track, start)?;
        if end > start {
            let open = self.open_spans.entry(track).or_default();
            // One that outlasts the span around it would trade ends with that.
            open.push(open.last().map_or(end, |&outer| end.min(outer)));
        }
        self.event(start, begin)
    }

    fn end_spans(&mut self, track: u64, until: u64) -> io::Result<()> {
        while let Some(end) =
            self.open_spans.get_mut(&track).and_then(|open| open.pop_if(|end| *end <= until))
        {
            self.event(
                end,
                TrackEvent { r#type: SLICE_END, track_uuid: track, ..TrackEvent::default() }.encode_to_vec(),
            )?;
        }
        Ok(())
    }

    pub fn finish(&mut self) -> io::Result<()> {
        let tracks: Vec<u64> = self.open_spans.keys().copied().collect();
        tracks.into_iter().try_for_each(|track| self.end_spans(track, NEVER - 1))?;
        if self.group.is_empty() { Ok(()) } else { self.compress() }
    }

    fn compress(&mut self) -> io::Result<()> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::new(2));
        encoder.write_all(&self.group)?;
        let packet = TracePacket { compressed_packets: encoder.finish()?, ..TracePacket::default() };
        self.group.clear();
        message::encode(PACKET_FIELD, &packet, &mut self.group);
        self.sink.write_all(&self.group).map(|()| self.group.clear())
    }
}
