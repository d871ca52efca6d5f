//! Many small dense requests, or their replies, as one message.
//!
//! A worker writes each straight into the open batch for its server, and the server answers in the same way.
//! Routing and framing are then paid once for all of them. `docs/protocol.md` gives the layout.

use byteorder::{ByteOrder, LittleEndian};

use super::envelope::Envelope;
use crate::base::clock::Ticks;
use crate::base::{Buffer, Pool, Result, ensure, error};
use crate::tensor::DType;
use crate::trace::{self, Operation};

/// Values up to this size cost less to copy than to send by themselves.
pub const MAX_BATCHED_BYTES: usize = 4 << 10;
/// The most bytes in one batch. It is part of the protocol.
pub const MAX_BATCH_BYTES: usize = 64 << 10;
/// The number of the capture.
const HEAD: usize = 4;
/// An entry's id, store, key and priority, the length of its values, its type and its flags.
const FIXED: usize = 20;
const PUSH: u8 = 1;
const PULL: u8 = 2;
const FUSED: u8 = 4;

#[derive(Debug)]
pub struct Batch {
    buffer: Buffer,
    len: usize,
    count: u32,
    /// The highest of its entries'.
    pub priority: i32,
    /// When its first and its last byte were read, or zeros if nothing was being recorded.
    pub arrived: [Ticks; 2],
    /// A server's records, to complete once this has been written, each with whether its request was fused.
    pub records: Vec<(trace::Request, bool)>,
}

impl Batch {
    pub fn new(pool: &Pool) -> Result<Self> {
        let mut buffer = pool.take(MAX_BATCH_BYTES)?;
        buffer[..HEAD].fill(0);
        Ok(Self { buffer, len: HEAD, count: 0, priority: i32::MIN, arrived: [0; 2], records: Vec::new() })
    }

    /// The batch that has arrived as `buffer`, if that is a whole number of sound entries.
    pub fn parse(buffer: Buffer, arrived: [Ticks; 2]) -> Result<Self> {
        let mut rest = buffer.get(HEAD..).ok_or_else(|| error!("a batch is cut short"))?;
        let mut count = 0;
        while !rest.is_empty() {
            let (_, values) = take_entry(&mut rest, 0).ok_or_else(|| error!("a batch is malformed"))?;
            ensure!(values.len() <= MAX_BATCHED_BYTES, "a batch holds a value of {} bytes", values.len());
            count += 1;
        }
        Ok(Self { len: buffer.len(), buffer, count, priority: 0, arrived, records: Vec::new() })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn value_bytes(&self) -> usize {
        self.len - HEAD - FIXED * self.count as usize
    }

    /// The number of the worker's capture that the server should follow, or 0.
    pub fn capture(&self) -> u32 {
        LittleEndian::read_u32(&self.buffer)
    }

    /// Whether an entry with this many bytes of values fits.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.len + FIXED + bytes <= self.buffer.len()
    }

    /// Adds an entry, which must fit.
    #[inline]
    pub fn push(&mut self, envelope: &Envelope, capture: u32, values: &[u8]) {
        let &Envelope { id, store, key, server: _, operation, is_fused, dtype, priority } = envelope;
        let bytes = &mut *self.buffer;
        if capture != 0 {
            LittleEndian::write_u32(bytes, capture);
        }
        let (fixed, rest) = bytes[self.len..].split_at_mut(FIXED);
        LittleEndian::write_u32_into(&[id as u32, store, key, priority as u32], &mut fixed[..16]);
        LittleEndian::write_u16(&mut fixed[16..], values.len() as u16);
        fixed[18] = dtype.code() as u8;
        fixed[19] = u8::from(operation.pushes()) * PUSH
            + u8::from(operation.pulls()) * PULL
            + u8::from(is_fused) * FUSED;
        rest[..values.len()].copy_from_slice(values);
        self.len += FIXED + values.len();
        self.count += 1;
        self.priority = self.priority.max(priority);
    }

    /// Each entry's envelope and values, in a batch to or from the server of this rank.
    #[inline]
    pub fn entries(&self, server: u32) -> impl Iterator<Item = (Envelope, &[u8])> {
        let mut rest = &self.bytes()[HEAD..];
        std::iter::from_fn(move || take_entry(&mut rest, server))
    }

    /// Gives back the room that it does not use, for a long wait.
    pub fn shrink(&mut self) {
        if let Some(Ok(exact)) = (self.len < self.buffer.len() / 4).then(|| Buffer::copy_of(self.bytes())) {
            self.buffer = exact;
        }
    }
}

#[inline]
fn take_entry<'a>(rest: &mut &'a [u8], server: u32) -> Option<(Envelope, &'a [u8])> {
    let (fixed, after) = rest.split_first_chunk::<FIXED>()?;
    let (values, after) = after.split_at_checked(LittleEndian::read_u16(&fixed[16..]).into())?;
    *rest = after;
    let [id, store, key, priority] = [0, 4, 8, 12].map(|at| LittleEndian::read_u32(&fixed[at..]));
    let (operation, is_fused) = match fixed[19] {
        PUSH => (Operation::Push, false),
        PULL => (Operation::Pull, false),
        flags if flags & !FUSED == PUSH | PULL => (Operation::PushPull, flags & FUSED != 0),
        _ => return None,
    };
    let dtype = DType::from_code(fixed[18].into()).ok()?;
    let (id, priority) = (id as i32, priority as i32);
    Some((Envelope { id, store, key, server, operation, is_fused, dtype, priority }, values))
}
