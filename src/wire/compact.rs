//! A small dense request or reply as one frame of fixed layout.
//!
//! Protobuf and three more frames would cost more than such a message's values do.

use byteorder::{ByteOrder, LittleEndian};

use super::header::Header;
use super::packet::Packet;
use super::zmtp::{self, COMMAND};

/// The name of the ZMTP command, with its length before it.
const NAME: [u8; 2] = *b"\x01D";
/// The name, the flags, the head, the id, the priority, the capture and the key.
const FIXED: usize = 24;

const REQUEST: u8 = 1;
const PUSH: u8 = 2;
const PULL: u8 = 4;
const HAS_DATA: u8 = 8;
/// The store's number follows the key.
const HAS_STORE: u8 = 16;
const FUSED: u8 = 32;

/// What a compact frame holds.
pub struct Compact<'a> {
    pub header: Header,
    /// The one key and the values.
    pub data: Option<(u64, &'a [u8])>,
}

/// Appends the message if this form can hold it, with at most `most` bytes of values.
#[inline]
pub fn write(Packet { header, frames }: &Packet, most: usize, out: &mut Vec<u8>) -> bool {
    // Naming every field makes a new one a compile error here.
    let &Header {
        head: head @ 0..=255,
        ref body,
        control: None,
        request,
        push,
        command: false,
        app: Some(0),
        id: Some(id),
        customer,
        pull,
        extension: None,
        capture,
        priority,
        total: 0,
        offset: 0,
        source: 0,
        target: 0,
        summands: None,
        is_spliced: false,
        is_fused,
    } = header
    else {
        return false;
    };
    let (key, values) = match frames.as_ref().map(|frames| (&frames.keys[..], &*frames.values, &frames.lens))
    {
        _ if !body.is_empty() => return false,
        None => (0, &[][..]),
        Some((&[key], values, None)) if values.len() <= most => (key, values),
        Some(_) => return false,
    };
    let flags = [
        (request, REQUEST),
        (push, PUSH),
        (pull, PULL),
        (frames.is_some(), HAS_DATA),
        (customer != 0, HAS_STORE),
        (is_fused, FUSED),
    ];
    let mut fixed = [0; FIXED];
    fixed[..4].copy_from_slice(&[
        NAME[0],
        NAME[1],
        flags.map(|(on, bit)| u8::from(on) * bit).iter().sum(),
        head as u8,
    ]);
    LittleEndian::write_i32_into(&[id, priority, capture as i32], &mut fixed[4..16]);
    LittleEndian::write_u64(&mut fixed[16..], key);
    zmtp::write_prefix(out, COMMAND, FIXED + 4 * usize::from(customer != 0) + values.len());
    out.extend_from_slice(&fixed);
    if customer != 0 {
        out.extend_from_slice(&customer.to_le_bytes());
    }
    out.extend_from_slice(values);
    true
}

/// The message in a command's payload, if that is what it holds.
#[inline]
pub fn parse(command: &[u8]) -> Option<Compact<'_>> {
    let (fixed, values) = command.split_first_chunk::<FIXED>().filter(|(fixed, _)| fixed[..2] == NAME)?;
    let has = |bit: u8| fixed[2] & bit != 0;
    let (store, values) = if has(HAS_STORE) { values.split_first_chunk()? } else { (&[0; 4], values) };
    let header = Header {
        customer: i32::from_le_bytes(*store),
        head: fixed[3].into(),
        request: has(REQUEST),
        push: has(PUSH),
        pull: has(PULL),
        is_fused: has(FUSED),
        app: Some(0),
        id: Some(LittleEndian::read_i32(&fixed[4..])),
        priority: LittleEndian::read_i32(&fixed[8..]),
        capture: LittleEndian::read_u32(&fixed[12..]),
        ..Header::default()
    };
    Some(Compact { header, data: has(HAS_DATA).then(|| (LittleEndian::read_u64(&fixed[16..]), values)) })
}
