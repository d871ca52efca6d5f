//! Turns a link's bytes, in pieces of any size, into messages.
//!
//! Small frames are parsed from a staging buffer. For the values frame the decoder asks a
//! [`Placer`] where they go, and then has the socket read straight into that place.

use std::ops::Range;

use byteorder::{ByteOrder, LittleEndian};
use prost::Message as _;

use super::data::locate;
use super::header::Header;
use super::numbering::{Addressing, Signature};
use super::packet::{Frames, Packet};
use super::translate::to_message;
use super::zmtp::{self, BATCH, COMMAND, GREETING_LEN, Hello, MORE, Opening, Proof};
use crate::base::clock::Ticks;
use crate::base::limits::ensure_memory;
use crate::base::{Context, Result, bail, ensure, error};
use crate::protocol::{Batch, MAX_BATCH_BYTES, MAX_MESSAGE_BYTES, Message};
use crate::transfer::{MAX_SHARD_BYTES, ReadTarget};

/// A link starts with a small staging buffer, which doubles while reads keep filling it.
const FIRST_STAGING: usize = 1 << 10;
const USUAL_STAGING: usize = 64 << 10;
/// One that a huge frame has made larger than this is given back afterwards.
const KEPT_STAGING: usize = 16 << 20;
/// How far to read past large values. More would only copy the next values twice.
const LOOKAHEAD: usize = 4 << 10;
const MAX_COMMAND: usize = 64 << 10;
const MAX_INDEX: usize = 1 << 30;

/// What some arriving values belong to.
pub enum Destination {
    Request,
    /// This range of the `total` bytes that answer the request `id`.
    Reply {
        id: i32,
        range: Range<usize>,
        total: usize,
    },
}

/// Decides where incoming values go.
pub trait Placer {
    /// Space for exactly `len` bytes. Only a stock node's messages have a `signature`.
    fn place(
        &mut self,
        destination: Destination,
        len: usize,
        signature: Option<Signature>,
    ) -> Result<ReadTarget>;
}

/// Something that has arrived whole.
#[derive(Debug)]
pub enum Incoming {
    Hello(Hello),
    Proof(Proof),
    Message(Message, Option<Signature>),
    /// A message whose sender keeps its values unchanged until it has a receipt.
    Spliced(Message),
    /// This many more of our own spliced values have been read.
    Receipt(u32),
}

#[derive(Clone, Copy, PartialEq)]
enum Expecting {
    Greeting,
    Ready,
    Header,
    Keys,
    Values,
    RestOfValues { filled: usize, more: bool },
    Lens,
}

/// The receiving half of a link.
pub struct Decoder {
    staging: Vec<u8>,
    /// The unparsed bytes are `staging[start..end]`.
    start: usize,
    end: usize,
    expecting: Expecting,
    extended: bool,
    /// Whether the latest values were large, as the next then tend to be.
    had_large_values: bool,
    /// Whether the peer belongs to the job. A stranger may send only small headers.
    pub is_trusted: bool,
    addressing: Addressing,
    /// The message that is arriving, the place of its values, and when it began.
    packet: Packet,
    read_target: ReadTarget,
    began: Ticks,
    /// Whether those values are a batch, and so the whole message.
    is_batch: bool,
}

fn unfilled(read_target: &mut ReadTarget, expecting: Expecting) -> &mut [u8] {
    let Expecting::RestOfValues { filled, .. } = expecting else { return &mut [] };
    &mut read_target.bytes_mut()[filled..]
}

#[inline]
fn place(header: &Header, len: usize, extended: bool, placer: &mut impl Placer) -> Result<ReadTarget> {
    let destination = match header.request {
        _ if len == 0 => return Ok(ReadTarget::default()),
        true => Destination::Request,
        false => locate(header, len).map(|(range, total)| Destination::Reply {
            id: header.id.unwrap_or(0),
            range,
            total,
        })?,
    };
    placer.place(destination, len, if extended { None } else { Signature::of(header) })
}

impl Decoder {
    /// The decoder of an end that speaks the extension if `extended`.
    pub fn new(extended: bool, addressing: Addressing) -> Self {
        Self {
            staging: vec![0; FIRST_STAGING],
            start: 0,
            end: 0,
            expecting: Expecting::Greeting,
            extended,
            had_large_values: false,
            is_trusted: false,
            addressing,
            packet: Packet::default(),
            read_target: ReadTarget::default(),
            began: 0,
            is_batch: false,
        }
    }

    /// Whether the peer has opened with TLS in place of a greeting.
    pub fn has_met_tls(&self) -> bool {
        self.expecting == Expecting::Greeting
            && Opening::of(&self.staging[self.start..self.end]) == Opening::Tls
    }

    /// How many bytes the values that are arriving still lack.
    pub fn missing_values(&mut self) -> usize {
        unfilled(&mut self.read_target, self.expecting).len()
    }

    /// Where the next bytes go: fill the first slice, which may be empty, before the second.
    pub fn space(&mut self) -> Result<[&mut [u8]; 2]> {
        let was_full = self.end == self.staging.len();
        if self.start > 0 {
            self.staging.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == 0 && self.staging.len() > KEPT_STAGING {
            self.staging = vec![0; USUAL_STAGING];
        }
        // Growth follows the bytes that arrive, never a length that a peer merely declares.
        if self.end == self.staging.len() || (was_full && self.staging.len() < USUAL_STAGING) {
            // What a frame is parsed into is about as large again.
            ensure_memory(4 * self.staging.len())?;
            self.staging.resize(2 * self.staging.len(), 0);
        }
        let values = unfilled(&mut self.read_target, self.expecting);
        let staging = &mut self.staging[self.end..];
        let len = if self.had_large_values && self.end < LOOKAHEAD {
            staging.len().min(LOOKAHEAD)
        } else {
            staging.len()
        };
        Ok([values, &mut staging[..len]])
    }

    /// Notes that `count` bytes were written to [`space`](Self::space). Follow it with calls to
    /// [`next`](Self::next) until that has nothing more.
    pub fn advance(&mut self, count: usize) {
        let direct = count.min(unfilled(&mut self.read_target, self.expecting).len());
        if let Expecting::RestOfValues { filled, .. } = &mut self.expecting {
            *filled += direct;
        }
        self.end += count - direct;
    }

    /// The next thing that has arrived whole. `now` stamps the messages that begin or end here.
    ///
    /// After an error the stream cannot be followed any further.
    pub fn next(&mut self, placer: &mut impl Placer, now: Ticks) -> Result<Option<Incoming>> {
        loop {
            let staged = &self.staging[self.start..self.end];
            let more = match self.expecting {
                Expecting::Greeting => {
                    zmtp::check_greeting(staged)?;
                    if staged.len() < GREETING_LEN {
                        return Ok(None);
                    }
                    self.start += GREETING_LEN;
                    self.expecting = Expecting::Ready;
                    continue;
                }
                Expecting::Values => {
                    let Some(prefix) = zmtp::read_prefix(staged)? else { return Ok(None) };
                    ensure!(prefix.flags & COMMAND == 0, "a ZMTP command interrupts a message");
                    ensure!(
                        prefix.len <= MAX_SHARD_BYTES,
                        "values of {} bytes are over the limit of {MAX_SHARD_BYTES}",
                        prefix.len
                    );
                    self.read_target = place(&self.packet.header, prefix.len, self.extended, placer)?;
                    self.had_large_values = prefix.len >= USUAL_STAGING;
                    self.start += prefix.size;
                    self.expecting = Expecting::RestOfValues { filled: 0, more: prefix.flags & MORE != 0 };
                    continue;
                }
                Expecting::RestOfValues { filled, more } => {
                    let values = unfilled(&mut self.read_target, self.expecting);
                    let count = values.len().min(staged.len());
                    values[..count].copy_from_slice(&staged[..count]);
                    self.start += count;
                    if count < values.len() {
                        self.expecting = Expecting::RestOfValues { filled: filled + count, more };
                        return Ok(None);
                    }
                    let values = std::mem::take(&mut self.read_target);
                    if std::mem::take(&mut self.is_batch) {
                        self.expecting = Expecting::Header;
                        let ReadTarget::Buffer(buffer) = values else { bail!("a batch has no buffer") };
                        let batch = Batch::parse(buffer, [self.began, now])?;
                        return Ok(Some(Incoming::Message(Message::Batch(batch), None)));
                    }
                    self.packet.frames.get_or_insert_default().values = values.filled();
                    self.expecting = Expecting::Lens;
                    more
                }
                _ => {
                    if self.expecting == Expecting::Header && self.begin_batch(placer, now)? {
                        continue;
                    }
                    let Some((flags, frame)) = self.take_frame()? else { return Ok(None) };
                    if self.expecting == Expecting::Ready {
                        ensure!(flags & COMMAND != 0, "a message came before the READY command");
                        let hello = Hello::parse(&self.staging[frame])?;
                        self.extended &= hello.extended;
                        self.expecting = Expecting::Header;
                        return Ok(Some(Incoming::Hello(Hello { extended: self.extended, ..hello })));
                    }
                    if flags & COMMAND != 0 {
                        ensure!(self.expecting == Expecting::Header, "a ZMTP command interrupts a message");
                        let command = &self.staging[frame];
                        let receipt = zmtp::parse_receipt(command).map(Incoming::Receipt);
                        match receipt.or_else(|| zmtp::parse_proof(command).map(Incoming::Proof)) {
                            None => continue,
                            known => return Ok(known),
                        }
                    }
                    self.parse_frame(frame, flags & MORE != 0, now)?;
                    flags & MORE != 0
                }
            };
            if !more {
                self.expecting = Expecting::Header;
                let packet = std::mem::take(&mut self.packet);
                let signature = Signature::of(&packet.header).filter(|_| !self.extended);
                let is_spliced = packet.header.is_spliced && packet.frames.is_some();
                let message = to_message(packet, [self.began, now], self.addressing)?;
                return Ok(Some(match is_spliced {
                    true => Incoming::Spliced(message),
                    false => Incoming::Message(message, signature),
                }));
            }
        }
    }

    /// If the next frame is a batch, has its bytes read as values are, and returns true.
    #[inline]
    fn begin_batch(&mut self, placer: &mut impl Placer, now: Ticks) -> Result<bool> {
        let staged = &self.staging[self.start..self.end];
        let Some(prefix) = zmtp::read_prefix(staged)?.filter(|prefix| {
            prefix.flags & COMMAND != 0
                && prefix.len > BATCH.len()
                && staged[prefix.size..].starts_with(BATCH)
        }) else {
            return Ok(false);
        };
        let len = prefix.len - BATCH.len();
        ensure!(self.is_trusted && self.extended, "the sender is not a member of this job");
        ensure!(len <= MAX_BATCH_BYTES, "a batch of {len} bytes is over the limit of {MAX_BATCH_BYTES}");
        self.read_target = placer.place(Destination::Request, len, None)?;
        self.had_large_values = len >= MAX_BATCH_BYTES / 2;
        self.start += prefix.size + BATCH.len();
        self.expecting = Expecting::RestOfValues { filled: 0, more: false };
        self.began = now;
        self.is_batch = true;
        Ok(true)
    }

    /// Looks in `bytes` for the peer's hello, if that is still to come, and ignores all else.
    pub fn skim(&mut self, bytes: &[u8]) -> Option<Hello> {
        struct Nowhere;
        impl Placer for Nowhere {
            fn place(&mut self, _: Destination, _: usize, _: Option<Signature>) -> Result<ReadTarget> {
                bail!("the link is closing")
            }
        }
        if !matches!(self.expecting, Expecting::Greeting | Expecting::Ready) || self.end > MAX_COMMAND {
            return None;
        }
        self.staging.splice(self.end.., bytes.iter().copied());
        self.end = self.staging.len();
        if let Ok(Some(Incoming::Hello(hello))) = self.next(&mut Nowhere, 0) { Some(hello) } else { None }
    }

    /// Takes the flags and the place in staging of the next frame, once all of it is there.
    fn take_frame(&mut self) -> Result<Option<(u8, Range<usize>)>> {
        let Some(prefix) = zmtp::read_prefix(&self.staging[self.start..self.end])? else { return Ok(None) };
        let (what, limit) = match self.expecting {
            Expecting::Ready => ("READY command", MAX_COMMAND),
            Expecting::Header if !self.is_trusted => ("header from outside the job", MAX_COMMAND),
            _ if !self.is_trusted => bail!("the sender is not a member of this job"),
            Expecting::Header => ("header", MAX_MESSAGE_BYTES),
            _ => ("list of keys or lengths", MAX_INDEX),
        };
        ensure!(prefix.len <= limit, "a {what} of {} bytes is over the limit of {limit}", prefix.len);
        let frame = self.start + prefix.size..self.start + prefix.size + prefix.len;
        if frame.end > self.end {
            return Ok(None);
        }
        self.start = frame.end;
        Ok(Some((prefix.flags, frame)))
    }

    fn parse_frame(&mut self, frame: Range<usize>, more: bool, now: Ticks) -> Result<()> {
        let frame = &self.staging[frame];
        let ragged = |what| error!("a {what} frame of {} bytes ends inside a number", frame.len());
        match self.expecting {
            Expecting::Header => {
                self.had_large_values &= more;
                self.packet.header.merge(frame).context(|| "malformed header")?;
                if !self.extended {
                    self.packet.header.strip();
                }
                self.began = now;
                self.expecting = Expecting::Keys;
            }
            Expecting::Keys if !more => bail!("a message has keys but no values frame"),
            Expecting::Keys if !frame.len().is_multiple_of(8) => return Err(ragged("keys")),
            Expecting::Keys => {
                let keys = frame.chunks_exact(8).map(LittleEndian::read_u64).collect();
                self.packet.frames = Some(Frames { keys, ..Frames::default() });
                self.expecting = Expecting::Values;
            }
            _ if more => bail!("a message has more than three data frames"),
            _ if !frame.len().is_multiple_of(4) => return Err(ragged("lengths")),
            // The sizes of the other frames say all that the lengths do.
            _ => {}
        }
        Ok(())
    }
}
