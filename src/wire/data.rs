//! Pushes, pulls and their replies as packets.

use std::ops::Range;

use super::header::{Extension, Header, KeyEntry};
use super::numbering::{Addressing, Head, ValueForm};
use super::packet::{Frames, Keys, Packet};
use crate::base::clock::Ticks;
use crate::base::{Result, bail, ensure};
use crate::protocol::tables::TABLES_KEY;
use crate::protocol::{Encoding, Envelope, KeyInfo, Message, Refused, Reply, Request};
use crate::tensor::DType;
use crate::trace::Operation;
use crate::transfer::{ArenaRanges, CHUNK_BYTES, Chunk, MAX_SHARD_BYTES, Sink, Source};

#[inline]
fn header_of(envelope: Envelope, form: ValueForm, values: &Chunk) -> Header {
    let is_whole = values.is_whole();
    Header {
        head: Head { form, dtype: envelope.dtype }.code(),
        push: envelope.operation.pushes(),
        pull: envelope.operation.pulls(),
        is_fused: envelope.is_fused,
        app: Some(0),
        id: Some(envelope.id),
        customer: envelope.store as i32,
        priority: envelope.priority,
        total: if is_whole { 0 } else { values.total as u64 },
        offset: if values.bytes.is_empty() { 0 } else { values.offset as u64 },
        ..Header::default()
    }
}

fn row_keys(key: u64, rows: &[i64]) -> Keys {
    [key].into_iter().chain(rows.iter().map(|&row| key.wrapping_add(row as u64))).collect()
}

/// The lengths frame for `total` units of values, which belong to the last of `keys` or to their rows.
fn lens(keys: &Keys, has_preface: bool, total: usize) -> Vec<i32> {
    let parts = keys.len() - usize::from(has_preface);
    let each = i32::try_from(total / parts.max(1)).unwrap_or(i32::MAX);
    has_preface.then_some(0).into_iter().chain(std::iter::repeat_n(each, parts)).collect()
}

#[inline]
pub fn write_request(request: Request, extended: bool, addressing: Addressing) -> Packet {
    let Request { envelope, capture, encoding, declaration, values, lent, .. } = request;
    let key = addressing.encode(envelope.server, envelope.key.into());
    let (form, keys) = match &encoding {
        _ if envelope.key == TABLES_KEY => {
            (ValueForm::Tables, Keys::from_slice(&[addressing.encode(envelope.server, 0)]))
        }
        Encoding::Dense | Encoding::OnHost | Encoding::HostSum(_) => {
            (ValueForm::Dense, Keys::from_buf_and_len([key, 0], 1))
        }
        Encoding::Rows(rows) => (ValueForm::Rows, row_keys(key, rows)),
        &Encoding::TwoBit(elements) => {
            (ValueForm::TwoBit, [addressing.encode(envelope.server, elements as u64), key].into())
        }
    };
    let summands = match encoding {
        Encoding::OnHost => Some(0),
        Encoding::HostSum(workers) => Some(workers),
        _ => None,
    };
    let mut header = Header { request: true, capture, summands, ..header_of(envelope, form, &values) };
    if let Some(lent) = lent {
        (header.total, header.source, header.target) = (lent.len, lent.source, lent.sink);
        header.target_len = if lent.sink_len == lent.len { 0 } else { lent.sink_len };
        [header.offset, header.piece_end] = lent.piece.unwrap_or_default();
    }
    if let Some(info) = declaration {
        header = header.with(Extension { keys: vec![KeyEntry::from(*info)], ..Extension::default() });
    }
    let lens = (header.push && !extended).then(|| lens(&keys, form != ValueForm::Dense, values.total));
    Packet { header, frames: Some(Frames { keys, values: values.bytes, lens }) }
}

#[inline]
pub fn write_reply(
    Reply { envelope, rows, values, .. }: Reply,
    extended: bool,
    addressing: Addressing,
) -> Packet {
    let header =
        header_of(envelope, if rows.is_some() { ValueForm::Rows } else { ValueForm::Dense }, &values);
    if !header.pull || values.is_delivered() {
        return Header { piece_end: if values.is_last() { 0 } else { values.offset as u64 }, ..header }
            .into();
    }
    let key = addressing.encode(envelope.server, envelope.key.into());
    let keys = match rows.as_ref().filter(|_| !extended) {
        Some(rows) => row_keys(key, rows),
        None => Keys::from_buf_and_len([key, 0], 1),
    };
    // A stock worker takes a dense length as that of its next push. For rows it wants elements, not bytes.
    let unit = if rows.is_some() { envelope.dtype.size() } else { 1 };
    let lens = (!extended).then(|| lens(&keys, rows.is_some(), values.total / unit));
    Packet { header, frames: Some(Frames { keys, values: values.bytes, lens }) }
}

/// Where `len` bytes of values under `header` lie in their shard, and the size of the shard.
#[inline]
pub fn locate(header: &Header, len: usize) -> Result<(Range<usize>, usize)> {
    let (offset, total) = (header.offset as usize, header.total as usize);
    if total == 0 {
        return Ok((0..len, len));
    }
    let fits = total <= MAX_SHARD_BYTES && offset.is_multiple_of(CHUNK_BYTES);
    ensure!(
        fits && len > 0 && total.checked_sub(offset).is_some_and(|rest| len == rest.min(CHUNK_BYTES)),
        "{len} bytes at offset {offset} are no piece of {total} bytes"
    );
    Ok((offset..offset + len, total))
}

#[inline]
fn chunk_of(header: &Header, bytes: Source) -> Result<Chunk> {
    locate(header, bytes.len()).map(|(range, total)| Chunk { offset: range.start, total, bytes })
}

/// A request that makes no sense is refused. A later chunk cannot be, because a round may be waiting for it.
#[inline]
pub fn read_request(packet: Packet, arrived: [Ticks; 2], addressing: Addressing) -> Result<Message> {
    let refused = Refused::Request { id: packet.header.id.unwrap_or(0), priority: packet.header.priority };
    let is_continuation = packet.header.offset != 0;
    match parse_request(packet, arrived, addressing) {
        Ok(request) => Ok(Message::Request(request)),
        Err(error) if is_continuation => Err(error),
        Err(error) => Ok(Message::Malformed(refused, error)),
    }
}

#[inline]
fn parse_request(
    Packet { header, frames }: Packet,
    arrived: [Ticks; 2],
    addressing: Addressing,
) -> Result<Request> {
    let Some(Frames { keys, values, .. }) = frames else { bail!("the request has no keys") };
    let operation = match (header.push, header.pull) {
        (true, true) => Operation::PushPull,
        (true, false) => Operation::Push,
        (false, true) => Operation::Pull,
        (false, false) => bail!("the request neither pushes nor pulls"),
    };
    let Head { form, dtype } = Head::from_code(header.head)?;
    let is_dense = matches!(form, ValueForm::Dense | ValueForm::Tables);
    ensure!(
        operation != Operation::PushPull || is_dense,
        "only dense values can be pushed and pulled at once"
    );
    let (key, encoding) = match (form, header.push, &keys[..]) {
        (ValueForm::Rows, _, &[key, ref rows @ ..]) => {
            (key, Encoding::Rows(rows.iter().map(|row| row.wrapping_sub(key) as i64).collect()))
        }
        (ValueForm::TwoBit, true, &[elements, key]) => {
            (key, Encoding::TwoBit(addressing.split(elements).1 as usize))
        }
        (ValueForm::Dense, true, &[key]) if header.summands.is_some() => {
            (key, header.summands.filter(|&count| count > 0).map_or(Encoding::OnHost, Encoding::HostSum))
        }
        (ValueForm::Dense | ValueForm::Tables, _, &[key]) | (ValueForm::TwoBit, false, &[key]) => {
            (key, Encoding::Dense)
        }
        _ => bail!("the request has {} keys, where one was expected", keys.len()),
    };
    let (server, key) = addressing.decode(key)?;
    let key = if form == ValueForm::Tables { TABLES_KEY } else { key };
    let (id, store) = (header.id.unwrap_or(0), header.customer as u32);
    let is_fused = header.is_fused && operation == Operation::PushPull;
    let envelope = Envelope { id, store, key, server, operation, is_fused, dtype, priority: header.priority };
    let lent = (header.source != 0 || header.target != 0).then(|| {
        Box::new(ArenaRanges {
            len: header.total,
            sink_len: if header.target_len == 0 { header.total } else { header.target_len },
            source: header.source,
            sink: header.target * u64::from(header.pull),
            piece: (header.piece_end != 0).then_some([header.offset, header.piece_end]),
        })
    });
    let values = match lent.as_ref().map(|lent| lent.piece) {
        Some(Some([start, _])) => Chunk { offset: start as usize, ..Chunk::default() },
        Some(None) => Chunk::whole(values),
        None => chunk_of(&header, values)?,
    };
    let entry = header.extension.and_then(|mut extension| extension.keys.pop());
    let declaration = entry.map(|entry| KeyInfo::try_from(entry).map(Box::new)).transpose()?;
    Ok(Request {
        envelope,
        capture: header.capture,
        encoding,
        declaration,
        values,
        sink: Sink::Inline,
        pieces: None,
        lent,
        arrived,
    })
}

/// A worker knows its request by the id, so the rest of the envelope is not read.
#[inline]
pub fn read_reply(Packet { header, frames }: Packet, arrived: Ticks) -> Result<Reply> {
    let values = match frames {
        Some(frames) => chunk_of(&header, frames.values)?,
        None if header.piece_end == 0 => Chunk::delivered(header.total as usize),
        None => {
            let (end, total) = (header.piece_end, header.total);
            ensure!(end < total, "no piece of {total} bytes ends at {end}");
            Chunk { offset: end as usize, ..Chunk::delivered(total as usize) }
        }
    };
    let (id, priority) = (header.id.unwrap_or(0), header.priority);
    let envelope = Envelope {
        id,
        store: 0,
        key: 0,
        server: 0,
        operation: Operation::Pull,
        is_fused: false,
        dtype: DType::U8,
        priority,
    };
    Ok(Reply { arrived, ..Reply::new(envelope, values) })
}
