//! The parts of ZMTP 3.0 that ps-lite uses: the greeting, the READY command and frame prefixes.

use byteorder::{BigEndian, ByteOrder};

use crate::base::{Result, bail, ensure, error};

pub const GREETING_LEN: usize = 64;
pub const MORE: u8 = 1;
const LONG: u8 = 2;
pub const COMMAND: u8 = 4;

const READY: &[u8] = b"\x05READY";
const EXTENSION_PROPERTY: &str = "X-Kvscope";
const PROOF: &[u8] = b"\x05PROOF";
pub(super) const BATCH: &[u8] = b"\x01B";
const RECEIPT: &[u8] = b"\x01R";
const LANE_PROPERTY: &str = "X-Kvscope-Lane";
const NONCE_PROPERTY: &str = "X-Kvscope-Nonce";
/// The extension's version (2 bytes) and its capability bits (8 bytes), both big-endian.
const EXTENSION_VALUE: [u8; 10] = [0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
/// The capabilities in the last of those bytes. [`Hello`] says what they mean. Bit 0 is retired.
const STORES: u8 = 2;
const ANY_CHUNKS: u8 = 4;
const RECEIPTS: u8 = 8;

/// Which end of a link a node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketType {
    /// It dialled.
    Dealer,
    /// It accepted.
    Router,
}

/// What one end of a link says about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// The node id of a dialler that has one.
    pub identity: Option<u32>,
    /// In a job that survives losses: that node's incarnation, and the link's lane.
    pub lane: Option<[u32; 2]>,
    /// Whether it speaks the kvscope extension.
    pub extended: bool,
    /// Whether it knows of several stores, and of keys with optimizers of their own.
    pub has_stores: bool,
    /// Whether rows and compressed values may come in chunks, or be lent, as dense ones may.
    pub has_any_chunks: bool,
    /// Whether it sends receipts for spliced values.
    pub sends_receipts: bool,
    /// The challenge of an end that requires the job's token.
    pub nonce: Option<[u8; 16]>,
}

/// The answer to a challenge.
pub type Proof = [u8; 32];

pub(super) fn write_proof(proof: Proof, out: &mut Vec<u8>) {
    write_prefix(out, COMMAND, PROOF.len() + proof.len());
    out.extend(PROOF.iter().chain(&proof));
}

/// The proof in a command's payload, if that is what it holds.
pub(super) fn parse_proof(command: &[u8]) -> Option<Proof> {
    command.strip_prefix(PROOF)?.try_into().ok()
}

/// Appends a receipt for `count` more spliced values.
pub(super) fn write_receipt(count: u32, out: &mut Vec<u8>) {
    write_prefix(out, COMMAND, RECEIPT.len() + 4);
    out.extend(RECEIPT.iter().chain(&count.to_le_bytes()));
}

/// The count in a command's payload, if that is a receipt.
pub(super) fn parse_receipt(command: &[u8]) -> Option<u32> {
    command.strip_prefix(RECEIPT)?.try_into().ok().map(u32::from_le_bytes)
}

impl Hello {
    /// That of this version, or of a stock node unless it is `extended`.
    pub const fn new(identity: Option<u32>, extended: bool, nonce: Option<[u8; 16]>) -> Self {
        Self {
            identity,
            lane: None,
            extended,
            has_stores: extended,
            has_any_chunks: extended,
            sends_receipts: extended,
            nonce,
        }
    }

    /// Appends the greeting and the READY command.
    pub(super) fn write(self, socket_type: SocketType, out: &mut Vec<u8>) {
        let mut greeting = [0; GREETING_LEN];
        greeting[0] = 0xff;
        greeting[9..16].copy_from_slice(b"\x7f\x03\x00NULL");
        out.extend_from_slice(&greeting);

        let mut ready = READY.to_vec();
        let mut property = |name: &str, value: &[u8]| {
            ready.push(name.len() as u8);
            ready.extend_from_slice(name.as_bytes());
            ready.extend_from_slice(&(value.len() as u32).to_be_bytes());
            ready.extend_from_slice(value);
        };
        property("Socket-Type", if socket_type == SocketType::Dealer { b"DEALER" } else { b"ROUTER" });
        property("Identity", self.identity.map(|id| format!("ps{id}")).unwrap_or_default().as_bytes());
        if self.extended {
            let mut value = EXTENSION_VALUE;
            value[9] |= u8::from(self.has_stores) * STORES;
            value[9] |= u8::from(self.has_any_chunks) * ANY_CHUNKS + u8::from(self.sends_receipts) * RECEIPTS;
            property(EXTENSION_PROPERTY, &value);
        }
        if let Some(lane) = self.lane {
            property(LANE_PROPERTY, lane.map(u32::to_be_bytes).as_flattened());
        }
        if let Some(nonce) = &self.nonce {
            property(NONCE_PROPERTY, nonce);
        }
        write_prefix(out, COMMAND, ready.len());
        out.extend_from_slice(&ready);
    }

    /// Reads the payload of a READY command.
    pub(super) fn parse(command: &[u8]) -> Result<Self> {
        let mut rest = command.strip_prefix(READY).ok_or_else(|| error!("expected a READY command"))?;
        let mut hello = Hello::default();
        while !rest.is_empty() {
            let (name, value) =
                take_property(&mut rest).ok_or_else(|| error!("the READY command is cut short"))?;
            if name.eq_ignore_ascii_case(b"Identity") {
                let digits = value.strip_prefix(b"ps").and_then(|digits| str::from_utf8(digits).ok());
                hello.identity = digits.and_then(|digits| digits.parse().ok());
            } else if name.eq_ignore_ascii_case(EXTENSION_PROPERTY.as_bytes()) {
                // Later versions only add to the first, so any version will do.
                hello.extended = value.len() >= EXTENSION_VALUE.len();
                let has = |bit: u8| value.get(9).is_some_and(|bits| bits & bit != 0);
                hello.has_stores = has(STORES);
                hello.has_any_chunks = has(ANY_CHUNKS);
                hello.sends_receipts = has(RECEIPTS);
            } else if name.eq_ignore_ascii_case(LANE_PROPERTY.as_bytes()) && value.len() == 8 {
                hello.lane = Some([0, 4].map(|at| BigEndian::read_u32(&value[at..])));
            } else if name.eq_ignore_ascii_case(NONCE_PROPERTY.as_bytes()) {
                hello.nonce = value.try_into().ok();
            }
        }
        Ok(hello)
    }
}

fn take_property<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let name_len = *rest.split_off_first()?;
    let name = rest.split_off(..name_len.into())?;
    let value_len = BigEndian::read_u32(rest.split_off(..4)?);
    Some((name, rest.split_off(..value_len as usize)?))
}

/// What a peer's first bytes show it to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opening {
    Tls,
    Kvscope,
    Stock,
    #[default]
    Unknown,
}

impl Opening {
    pub fn of(bytes: &[u8]) -> Self {
        match bytes {
            // An alert or a handshake.
            [0x15 | 0x16] | [0x15 | 0x16, 3, ..] => Self::Tls,
            // libzmq puts a length in the greeting's padding.
            [0xff, _, _, _, _, _, _, _, 0, 0x7f, ..] => Self::Kvscope,
            [0xff, _, _, _, _, _, _, _, _, 0x7f, ..] => Self::Stock,
            _ => Self::Unknown,
        }
    }
}

/// Checks as much of a greeting as has arrived.
pub fn check_greeting(bytes: &[u8]) -> Result<()> {
    let holds = |at: usize, test: fn(u8) -> bool| bytes.get(at).is_none_or(|&byte| test(byte));
    ensure!(Opening::of(bytes) != Opening::Tls, "it uses TLS, and KVSCOPE_TLS is not set here");
    ensure!(holds(0, |b| b == 0xff) && holds(9, |b| b == 0x7f), "the peer does not speak ZMTP");
    ensure!(holds(10, |major| major >= 3), "the peer speaks a ZMTP older than 3.0");
    ensure!(bytes.get(12..17).is_none_or(|name| name == b"NULL\0"), "the peer wants ZMTP security");
    Ok(())
}

/// Appends a frame's flags and length.
pub fn write_prefix(out: &mut Vec<u8>, flags: u8, len: usize) {
    match u8::try_from(len) {
        Ok(short) => out.extend_from_slice(&[flags, short]),
        Err(_) => {
            out.push(flags | LONG);
            out.extend_from_slice(&(len as u64).to_be_bytes());
        }
    }
}

/// A frame's flags and length.
#[derive(Clone, Copy)]
pub struct Prefix {
    pub flags: u8,
    /// The size of the frame's payload.
    pub len: usize,
    /// The size of the prefix itself.
    pub size: usize,
}

/// Reads the prefix at the start of `bytes`, if all of it has arrived.
pub fn read_prefix(bytes: &[u8]) -> Result<Option<Prefix>> {
    Ok(match *bytes {
        [flags, ..] if flags & !(MORE | LONG | COMMAND) != 0 => bail!("unknown frame flags {flags:#04x}"),
        [flags, len, ..] if flags & LONG == 0 => Some(Prefix { flags, len: len.into(), size: 2 }),
        [flags, ref len @ ..] if len.len() >= 8 => {
            let len = usize::try_from(BigEndian::read_u64(len)).unwrap_or(usize::MAX);
            Some(Prefix { flags, len, size: 9 })
        }
        _ => None,
    })
}
