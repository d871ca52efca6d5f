//! Turns messages into a link's bytes, as slices for one vectored write.
//!
//! Headers and small values are packed together, so that many requests leave in one system call.
//! Large values are written from where they lie. Messages are encoded only as the socket makes
//! room, which lets an urgent one overtake those still waiting.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use prost::Message as _;
use slab::Slab;

use super::header::{ControlKind, EMPTY};
use super::numbering::Addressing;
use super::packet::Packet;
use super::translate::to_packets;
use super::zmtp::{self, Hello, MORE, Proof, SocketType};
use crate::base::{KEPT_CAPACITY, Result, ensure};
use crate::protocol::{Batch, Message};
use crate::trace::{Probe, Request};
use crate::transfer::Source;

/// Values up to this size cost less to copy than to describe to the kernel.
const COPY_LIMIT: usize = 4 << 10;
/// From this size on, saving the kernel its copy is worth a receipt.
const SPLICE_BYTES: usize = 128 << 10;
/// With this many spliced values unread, more are copied. A request's lie in an array that exists anyway, but
/// each reply keeps a buffer of the server's from being used again.
const MOST_UNREAD_REQUESTS: usize = 256;
const MOST_UNREAD_REPLIES: usize = 6;
/// How many bytes to keep encoded ahead of the socket.
const WINDOW: usize = 128 << 10;

enum Segment {
    Packed(Vec<u8>),
    InPlace(Source),
    /// As that, and kept until the peer has read it.
    Spliced(Source),
    Batch(Batch),
}

impl Segment {
    fn bytes(&self) -> &[u8] {
        match self {
            Segment::Packed(bytes) => bytes,
            Segment::InPlace(values) | Segment::Spliced(values) => values,
            Segment::Batch(batch) => batch.bytes(),
        }
    }
}

/// The sending half of a link.
pub struct Encoder {
    /// What the peer can read. Messages wait until it has told us.
    peer: Option<Hello>,
    addressing: Addressing,
    next_control_id: i32,
    waiting: Slab<Message>,
    /// Priority, arrival number and place in `waiting`.
    order: BinaryHeap<(i32, Reverse<u64>, usize)>,
    arrivals: u64,
    /// About how much memory the waiting messages hold.
    waiting_bytes: usize,
    segments: VecDeque<Segment>,
    /// The segment being packed, which follows all of `segments`.
    packing: Vec<u8>,
    spare: Vec<Vec<u8>>,
    /// How much of the first segment has been written.
    offset: usize,
    encoded: u64,
    written: u64,
    /// Whether the stream can take values without a copy, and those that the peer has yet to read.
    pub may_splice: bool,
    unread: VecDeque<Source>,
    /// Requests to record when `written` reaches their mark, each with whether it is fused.
    records: VecDeque<(u64, Request, bool)>,
}

impl Encoder {
    /// A link that opens with `hello`.
    pub fn new(socket_type: SocketType, hello: Hello, addressing: Addressing) -> Self {
        let mut packing = Vec::new();
        hello.write(socket_type, &mut packing);
        Self {
            peer: None,
            addressing,
            next_control_id: 0,
            waiting: Slab::new(),
            order: BinaryHeap::new(),
            arrivals: 0,
            waiting_bytes: 0,
            segments: VecDeque::new(),
            encoded: packing.len() as u64,
            packing,
            spare: Vec::new(),
            offset: 0,
            written: 0,
            may_splice: false,
            unread: VecDeque::new(),
            records: VecDeque::new(),
        }
    }

    /// Lets messages flow, now that the peer has said what it can read.
    pub fn open(&mut self, peer: Hello) {
        self.peer = Some(peer);
        self.refill();
    }

    /// Queues the answer to the peer's challenge.
    pub fn prove(&mut self, proof: Proof) {
        self.pack(|out| zmtp::write_proof(proof, out));
    }

    /// Tells the peer that `count` more of its spliced values have been read.
    pub fn send_receipt(&mut self, count: u32) {
        self.pack(|out| zmtp::write_receipt(count, out));
    }

    /// Lets go of the `count` oldest spliced values.
    pub fn take_receipt(&mut self, count: u32) -> Result<()> {
        ensure!(count as usize <= self.unread.len(), "it sent a receipt for values that were not sent");
        self.unread.drain(..count as usize);
        Ok(())
    }

    /// Whether the peer may still read memory that is ours again once this is dropped.
    pub fn has_spliced(&self) -> bool {
        !self.unread.is_empty() || matches!(self.segments.front(), Some(Segment::Spliced(_)))
    }

    /// About how many bytes are queued behind those that are ready.
    pub fn backlog(&self) -> usize {
        self.waiting_bytes
    }

    /// Queues a message.
    pub fn push(&mut self, mut message: Message) {
        if self.order.is_empty() && self.has_room() {
            return self.encode(message);
        }
        if let Message::Batch(batch) = &mut message {
            batch.shrink();
        }
        self.arrivals += 1;
        self.waiting_bytes += size_of::<Message>() + message.weight();
        self.order.push((message.priority(), Reverse(self.arrivals), self.waiting.insert(message)));
    }

    /// How many bytes are ready to be written.
    pub fn ready_bytes(&self) -> usize {
        (self.encoded - self.written) as usize
    }

    /// Whether everything queued has been written.
    pub fn is_empty(&self) -> bool {
        self.ready_bytes() == 0 && self.order.is_empty()
    }

    /// The bytes to write next, in order, each with whether they may be spliced.
    pub fn slices(&self) -> impl Iterator<Item = (&[u8], bool)> {
        let mut skip = self.offset;
        let segments =
            self.segments.iter().map(|segment| (segment.bytes(), matches!(segment, Segment::Spliced(_))));
        let segments = segments.chain([(&self.packing[..], false)]);
        segments.map(move |(bytes, is_spliced)| (&bytes[std::mem::take(&mut skip)..], is_spliced))
    }

    /// Notes that the first `count` bytes of [`slices`](Self::slices) were written.
    pub fn advance(&mut self, count: usize, probe: &dyn Probe) {
        self.written += count as u64;
        self.offset += count;
        while let Some(len) =
            self.segments.front().map(|first| first.bytes().len()).filter(|&len| len <= self.offset)
        {
            self.offset -= len;
            match self.segments.pop_front() {
                Some(Segment::Packed(mut bytes)) => {
                    bytes.clear();
                    self.spare.push(bytes);
                }
                Some(Segment::Spliced(values)) => self.unread.push_back(values),
                _ => {}
            }
        }
        if self.ready_bytes() == 0 {
            self.packing.clear();
            self.offset = 0;
        }
        let count = self.records.partition_point(|&(mark, ..)| mark <= self.written);
        let end = if count > 0 { probe.now() } else { 0 };
        for (_, request, is_fused) in self.records.drain(..count) {
            Request { end, ..request }.record(is_fused, probe);
        }
        self.refill();
    }

    fn has_room(&self) -> bool {
        self.peer.is_some() && self.ready_bytes() < WINDOW
    }

    fn refill(&mut self) {
        while self.has_room() {
            let Some((_, _, place)) = self.order.pop() else { break };
            let message = self.waiting.remove(place);
            self.waiting_bytes -= size_of::<Message>() + message.weight();
            self.encode(message);
        }
        if self.order.is_empty() && self.order.capacity() > KEPT_CAPACITY {
            self.order = BinaryHeap::new();
            self.waiting = Slab::new();
        }
    }

    fn encode(&mut self, mut message: Message) {
        if self.packing.len() >= WINDOW {
            self.seal();
        }
        let peer = self.peer.unwrap_or_default();
        let record = match &mut message {
            Message::Reply(reply) => reply.record.take().map(|record| (record, reply.envelope.is_fused)),
            _ => None,
        };
        if let Message::Batch(batch) = message {
            return self.encode_batch(batch);
        }
        to_packets(message, peer.extended, self.addressing, |packet| self.encode_frames(packet, peer));
        if let Some((record, is_fused)) = record {
            self.records.push_back((self.encoded, *record, is_fused));
        }
    }

    fn encode_batch(&mut self, mut batch: Batch) {
        let records = std::mem::take(&mut batch.records);
        let len = batch.bytes().len();
        self.pack(|out| {
            zmtp::write_prefix(out, zmtp::COMMAND, zmtp::BATCH.len() + len);
            out.extend_from_slice(zmtp::BATCH);
            out.extend_from_slice(if len <= COPY_LIMIT { batch.bytes() } else { &[] });
        });
        if len > COPY_LIMIT {
            self.seal();
            self.encoded += len as u64;
            self.segments.push_back(Segment::Batch(batch));
        }
        self.records.extend(records.into_iter().map(|(record, is_fused)| (self.encoded, record, is_fused)));
    }

    fn encode_frames(&mut self, Packet { mut header, frames: data }: Packet, peer: Hello) {
        header.is_spliced = self.may_splice
            && self.unread.len() < if header.request { MOST_UNREAD_REQUESTS } else { MOST_UNREAD_REPLIES }
            && peer.sends_receipts
            && data.as_ref().is_some_and(|data| data.values.len() >= SPLICE_BYTES);
        if !peer.extended {
            header.strip();
            // Under `PS_RESEND` a stock node tells messages apart by their ids.
            let is_ack = header.control.as_ref().is_some_and(|control| control.kind() == ControlKind::Ack);
            if header.id.is_none() && !is_ack {
                header.id = Some(self.next_control_id);
                self.next_control_id = (self.next_control_id + 1) % EMPTY;
            }
        }
        self.pack(|out| {
            zmtp::write_prefix(out, if data.is_some() { MORE } else { 0 }, header.encoded_len());
            header.encode_raw(out);
        });
        if let Some(data) = data {
            let small = data.values.len() <= COPY_LIMIT;
            self.pack(|out| {
                zmtp::write_prefix(out, MORE, 8 * data.keys.len());
                out.extend(data.keys.iter().flat_map(|key| key.to_le_bytes()));
                zmtp::write_prefix(out, if data.lens.is_some() { MORE } else { 0 }, data.values.len());
                if small {
                    out.extend_from_slice(&data.values);
                }
            });
            if !small {
                self.seal();
                self.encoded += data.values.len() as u64;
                let segment = if header.is_spliced { Segment::Spliced } else { Segment::InPlace };
                self.segments.push_back(segment(data.values));
            }
            if let Some(lens) = data.lens {
                self.pack(|out| {
                    zmtp::write_prefix(out, 0, 4 * lens.len());
                    out.extend(lens.iter().flat_map(|len| len.to_le_bytes()));
                });
            }
        }
    }

    fn pack(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let before = self.packing.len();
        write(&mut self.packing);
        self.encoded += (self.packing.len() - before) as u64;
    }

    fn seal(&mut self) {
        let full = std::mem::replace(&mut self.packing, self.spare.pop().unwrap_or_default());
        self.segments.push_back(Segment::Packed(full));
    }
}
