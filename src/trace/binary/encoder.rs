//! Turns what the recorder collected into a block. It runs beside the job, so it only copies numbers.

use super::{
    BLOCK_HEADER_BYTES, COUNTER, LABEL, MAGIC, MARKER, OPERATIONS, Previous, REQUEST, SCOPES, SIDES, SPAN,
    THREAD, VERSION,
};
use crate::base::clock::Anchor;
use crate::trace::recorder::Batch;
use crate::trace::{Description, Event, Name, Request};

/// Room for the longest record without text: a request's 2 bytes and 13 numbers of up to 10 bytes.
const RECORD_BYTES: usize = 132;

/// The blocks of one file.
#[derive(Default)]
pub struct Encoder {
    /// The buffer that every block reuses. Only the first `len` bytes count.
    buffer: Vec<u8>,
    len: usize,
    previous: Previous,
    /// Which names the file has the labels of.
    labelled: Vec<bool>,
}

/// One record being written, into room that is already there.
struct Record<'a> {
    room: &'a mut [u8; RECORD_BYTES],
    len: usize,
}

impl Record<'_> {
    #[inline(always)]
    fn byte(&mut self, byte: u8) {
        self.room[self.len] = byte;
        self.len += 1;
    }

    #[inline(always)]
    fn number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.byte(number as u8 | 0x80);
            number >>= 7;
        }
        self.byte(number as u8);
    }

    /// Writes how far `number` is from `last`, which it then replaces.
    #[inline(always)]
    fn difference(&mut self, number: u64, last: &mut u64) {
        let difference = number.wrapping_sub(std::mem::replace(last, number)) as i64;
        self.number((difference << 1 ^ difference >> 63) as u64);
    }
}

#[inline(always)]
fn place<T: PartialEq>(list: &[T], item: T) -> u8 {
    list.iter().position(|other| *other == item).unwrap_or(0) as u8
}

impl Encoder {
    /// What a file begins with.
    pub fn header(pid: u32) -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes(), &pid.to_le_bytes()].concat()
    }

    /// Has the labels of names that have been freed written again at their next use.
    pub fn forget(&mut self, names: &[Name]) {
        for name in names {
            if let Some(labelled) = self.labelled.get_mut(name.index()) {
                *labelled = false;
            }
        }
    }

    /// The block for one flush. Its ticks are to be scaled between the two `anchors`.
    pub fn block(&mut self, description: &Description, anchors: [Anchor; 2], batches: &[Batch]) -> &[u8] {
        self.len = BLOCK_HEADER_BYTES;
        self.previous = Previous::default();
        self.text(&serde_json::to_string(description).unwrap_or_default());
        self.record(|record, _| {
            for anchor in anchors {
                record.number(anchor.ticks);
                record.number(anchor.monotonic_ns);
            }
        });
        for batch in batches {
            self.record(|record, _| {
                record.byte(THREAD);
                record.number(batch.thread.number.into());
            });
            self.text(batch.thread.name());
            batch.events.iter().for_each(|event| self.event(event));
            batch.requests.iter().for_each(|request| self.request(request));
        }
        let (header, contents) = self.buffer[..self.len].split_at_mut(BLOCK_HEADER_BYTES);
        header[..4].copy_from_slice(&(contents.len() as u32).to_le_bytes());
        header[4..].copy_from_slice(&crc32fast::hash(contents).to_le_bytes());
        &self.buffer[..self.len]
    }

    #[inline(always)]
    fn event(&mut self, event: &Event) {
        self.label(event.name());
        self.record(|record, previous| {
            record.byte(match event {
                Event::Span { .. } => SPAN,
                Event::Counter { .. } => COUNTER,
                Event::Marker { .. } => MARKER,
            });
            record.number(event.name().index() as u64);
            record.difference(event.start(), &mut previous.start);
            match *event {
                Event::Span { mut start, end, .. } => record.difference(end, &mut start),
                Event::Counter { value, .. } => record.difference(value as u64, &mut 0),
                Event::Marker { scope, .. } => record.byte(place(&SCOPES, scope)),
            }
        });
    }

    #[inline(always)]
    fn request(&mut self, request: &Request) {
        self.label(request.key);
        self.record(|record, previous| {
            let &Request { start, ready, sum, update, reply, end, .. } = request;
            record.byte(REQUEST);
            record.byte(
                place(&OPERATIONS, request.operation)
                    | place(&SIDES, request.side) << 2
                    | u8::from(request.is_async) << 4,
            );
            record.number(request.key.index() as u64);
            record.number(request.peer.into());
            record.difference(request.id.into(), &mut previous.id);
            record.difference(request.round, &mut previous.round);
            record.number(request.bytes);
            record.difference(start, &mut previous.start);
            let mut last = start;
            for (bit, ticks) in
                [ready, sum[0], sum[1], update[0], update[1], reply, end].into_iter().enumerate()
            {
                if ticks != 0 {
                    record.room[0] |= 1 << bit;
                    record.difference(ticks, &mut last);
                }
            }
        });
    }

    /// Writes the name's label, unless the file has it.
    #[inline(always)]
    fn label(&mut self, name: Name) {
        if self.labelled.get(name.index()) != Some(&true) {
            self.new_label(name);
        }
    }

    #[cold]
    fn new_label(&mut self, name: Name) {
        self.labelled.resize(self.labelled.len().max(name.index() + 1), false);
        self.labelled[name.index()] = true;
        self.record(|record, _| {
            record.byte(LABEL);
            record.number(name.index() as u64);
        });
        let label = name.label();
        self.text(&label.category);
        self.text(&label.text);
    }

    fn text(&mut self, text: &str) {
        self.record(|record, _| record.number(text.len() as u64));
        self.make_room(text.len());
        self.buffer[self.len..][..text.len()].copy_from_slice(text.as_bytes());
        self.len += text.len();
    }

    #[inline(always)]
    fn record(&mut self, write: impl FnOnce(&mut Record, &mut Previous)) {
        self.make_room(RECORD_BYTES);
        let room = self.buffer[self.len..].first_chunk_mut().expect("there is room for a record");
        let mut record = Record { room, len: 0 };
        write(&mut record, &mut self.previous);
        self.len += record.len;
    }

    #[inline(always)]
    fn make_room(&mut self, bytes: usize) {
        if self.buffer.len() < self.len + bytes {
            self.buffer.resize((self.len + bytes).next_multiple_of(16 << 10), 0);
        }
    }
}
