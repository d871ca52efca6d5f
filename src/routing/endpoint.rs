//! This node's end of its transfers with one other node. Here each request's way is chosen.
//!
//! A machine sends a whole source and names a sink. They are lent if the peer shares our memory, cut into
//! chunks if it is a kvscope node, and sent inline otherwise. A reply reaches the machine once its sink is full.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::piecewise::PiecewiseSender;
use crate::base::clock::Ticks;
use crate::base::{Error, ErrorKind, KEPT_CAPACITY, Result, ensure, error};
use crate::protocol::{Encoding, Envelope, Message, Refused, Reply, Request};
use crate::shm::SharedMemory;
use crate::trace::Operation;
use crate::transfer::{Borrower, Chunk, Loan, PIECE_BYTES, Pieces, ReadTarget, Sink};

/// A request whose reply will fill a sink, or end a loan.
struct Pending {
    sink: Sink,
    /// How many bytes of the reply have come, and how many its first chunk announced.
    received: usize,
    total: Option<usize>,
    /// When the reply began to arrive. That of a pushpull overlaps its push, so only its last chunk counts.
    began: Option<Ticks>,
    is_push: bool,
    /// With the rest of the request, in case it has to be sent again.
    loan: Option<Box<(Loan, Request)>>,
    pieces: Option<Box<Pieces>>,
}

impl Pending {
    /// Notes that the reply has reached `end`, and hands on each piece that this completes.
    fn reach(&mut self, end: usize, total: usize) {
        let [from, to] = [self.received, end].map(|at| at / PIECE_BYTES * PIECE_BYTES);
        self.received = end;
        let Some(Pieces { start, deliver: Some(deliver), .. }) = self.pieces.as_deref() else { return };
        let is_in_place = self.sink.read_target(0, 0, total).is_some()
            && self.loan.as_ref().is_none_or(|loan| loan.0.has_sink_in_place());
        if let Some(bytes) = self.sink.written(from..to).filter(|_| is_in_place && from < to) {
            deliver(start + from, bytes);
        }
    }
}

#[derive(Default)]
pub struct Endpoint {
    /// Whether the peer takes values in chunks.
    pub is_extended: bool,
    /// Whether it also takes those that are not dense so, or lent.
    pub has_any_chunks: bool,
    pub shared: Option<SharedMemory>,
    /// Whether the peer may be given up in the middle of a write, and so is lent memory only to read.
    pub keeps_sinks: bool,
    pending: FxHashMap<i32, Pending>,
    pub piecewise: PiecewiseSender,
    borrower: Borrower,
}

/// What becomes of a message that has arrived.
pub enum Arrival {
    Deliver(Message),
    /// A loan was of no use, so this request goes out again.
    Resend(Message),
    Partial,
}

impl Endpoint {
    /// Hands `write` the messages that carry `message` to the peer. Returns how many bytes were lent.
    #[inline]
    pub fn send(&mut self, mut message: Message, mut write: impl FnMut(Message)) -> usize {
        let mut lent = 0;
        if let Message::Request(mut request) = message {
            if !request.is_continuation() {
                lent = self.open(&mut request);
            }
            if request.pieces.is_some() || !self.piecewise.is_empty() {
                let Some(whole) = self.piecewise.take(request) else {
                    self.piecewise.resume(write);
                    return lent;
                };
                request = whole;
            }
            message = Message::Request(request);
        }
        match &mut message {
            Message::Request(request) => {
                if let Some(chunks) = request.values.split().filter(|_| self.takes_in_ranges(request)) {
                    for chunk in chunks {
                        // Only the first chunk says what the values are.
                        let encoding = std::mem::replace(&mut request.encoding, Encoding::Dense);
                        let request = Request::dense(request.envelope, request.capture, chunk);
                        write(Message::Request(Request { encoding, ..request }));
                    }
                    return 0;
                }
            }
            Message::Reply(reply) => {
                if let Some(chunks) = reply
                    .values
                    .split()
                    .filter(|_| self.is_extended && (self.has_any_chunks || reply.rows.is_none()))
                {
                    for chunk in chunks {
                        let record = reply.record.take_if(|_| chunk.is_last());
                        write(Message::Reply(Reply { record, ..Reply::new(reply.envelope, chunk) }));
                    }
                    return 0;
                }
            }
            &mut Message::Refusal(Refused::Request { id, .. }, _) => self.borrower.forget(id),
            _ => {}
        }
        write(message);
        lent
    }

    /// Whether the peer can take the request's values other than whole and inline.
    #[inline]
    fn takes_in_ranges(&self, request: &Request) -> bool {
        self.is_extended
            && request.envelope.operation != Operation::Init
            && (self.has_any_chunks || request.encoding.is_divisible())
    }

    /// Keeps a request's sink for the reply, and lends its memory if that is better than sending it.
    #[inline]
    fn open(&mut self, request: &mut Request) -> usize {
        let sink = std::mem::take(&mut request.sink);
        let loan = match &self.shared {
            Some(SharedMemory::Own(arena)) if self.takes_in_ranges(request) => {
                let is_filling = request.pieces.as_ref().is_some_and(|pieces| pieces.filled.is_some());
                let sink = if self.keeps_sinks { &Sink::Inline } else { &sink };
                Loan::new(arena, &mut request.values.bytes, sink, is_filling)
            }
            _ => None,
        };
        if let Some(loan) = &loan {
            request.values = Chunk::default();
            request.lent = Some(Box::new(loan.ranges));
        }
        let Envelope { id, operation, .. } = request.envelope;
        if operation.pulls() || loan.is_some() {
            let rest = || Request {
                encoding: request.encoding.clone(),
                ..Request::dense(request.envelope, request.capture, Chunk::default())
            };
            let loan = loan.map(|loan| Box::new((loan, rest())));
            let (is_push, pieces) = (operation.pushes(), request.pieces.clone());
            self.pending
                .insert(id, Pending { sink, received: 0, total: None, began: None, is_push, loan, pieces });
        }
        request.lent.as_ref().map_or(0, |lent| lent.len as usize)
    }

    /// Where this range of a reply goes. A value of another size than its sink has no place there.
    #[inline]
    pub fn read_target(&self, id: i32, range: Range<usize>, total: usize) -> Result<Option<ReadTarget>> {
        let pending = self
            .pending
            .get(&id)
            .ok_or_else(|| error!("it sent values for request {id}, which is not open"))?;
        Ok(pending.sink.read_target(range.start, range.len(), total))
    }

    #[inline]
    pub fn receive(&mut self, mut message: Message) -> Result<Arrival> {
        match &mut message {
            Message::Request(request) => match self.accept(request) {
                Ok(true) => {}
                Ok(false) => return Ok(Arrival::Partial),
                Err(error) => {
                    ensure!(!request.is_continuation(), "{error}");
                    message = Message::Malformed(request.envelope.into(), error);
                }
            },
            Message::Reply(reply) => {
                let is_complete = self.fill(reply)?;
                if !is_complete {
                    return Ok(Arrival::Partial);
                }
            }
            &mut Message::Refusal(Refused::Request { id, .. }, ref error) => {
                self.piecewise.cancel(id);
                if let Some(request) = self.close(id).and_then(|pending| self.retry(pending, error)) {
                    return Ok(Arrival::Resend(Message::Request(request)));
                }
            }
            _ => {}
        }
        Ok(Arrival::Deliver(message))
    }

    /// Gives a worker's request its source and its sink, as this server reaches them. Returns whether it is wanted.
    #[inline]
    fn accept(&mut self, Request { envelope, values, sink, lent, .. }: &mut Request) -> Result<bool> {
        *sink = if self.is_extended { Sink::Chunked } else { Sink::Inline };
        match (lent.take(), &mut self.shared) {
            (None, _) => Ok(true),
            (Some(lent), Some(SharedMemory::Peer(arena))) => {
                self.borrower.resolve((envelope.id, *lent), arena, envelope.dtype.size(), values, sink)
            }
            (Some(_), _) => Err(error!("the request names shared memory, and its link has none")),
        }
    }

    /// Takes one message of a reply. Returns whether the machine is to have it: each chunk if its sink is
    /// [`Sink::Chunked`], and otherwise only the last, made to stand for them all.
    #[inline]
    fn fill(&mut self, Reply { envelope, values, arrived, .. }: &mut Reply) -> Result<bool> {
        let total = values.total;
        let is_delivered = values.is_delivered();
        if is_delivered && !values.is_last() {
            let pending = self.pending.get_mut(&envelope.id);
            let is_next = |pending: &&mut Pending| pending.loan.is_some() && pending.received < values.offset;
            let pending =
                pending.filter(is_next).ok_or_else(|| error!("it wrote a piece that was not due"))?;
            pending.reach(values.offset, total);
            return Ok(false);
        }
        if !(values.is_whole() || is_delivered) {
            let pending =
                self.pending.get_mut(&envelope.id).ok_or_else(|| error!("its reply has no request"))?;
            values.check_follows(pending.received, *pending.total.get_or_insert(total))?;
            pending.reach(values.end(), total);
            *arrived = pending.began.filter(|_| !pending.is_push).unwrap_or(*arrived);
            pending.began = Some(*arrived);
            if !values.is_last() {
                return Ok(matches!(pending.sink, Sink::Chunked));
            }
        }
        let pending = self.close(envelope.id);
        if !matches!(pending, Some(Pending { sink: Sink::Chunked, .. })) {
            *values = Chunk::delivered(total);
        }
        match pending {
            Some(Pending { mut sink, loan: Some(loan), .. }) if is_delivered => {
                loan.0.settle(&mut sink, total)?
            }
            _ => ensure!(!is_delivered, "it claims to have written memory that it was not lent"),
        }
        Ok(true)
    }

    #[inline]
    fn close(&mut self, id: i32) -> Option<Pending> {
        let pending = self.pending.remove(&id);
        if self.pending.is_empty() && self.pending.capacity() > KEPT_CAPACITY {
            self.pending = FxHashMap::default();
        }
        pending
    }

    /// The request again, with its bytes, if the server could not reach them. Nothing more is lent to it.
    fn retry(&mut self, Pending { sink, loan, pieces, .. }: Pending, error: &Error) -> Option<Request> {
        let (loan, request) = *loan.filter(|_| error.kind() == ErrorKind::TryAgain)?;
        if self.shared.take().is_some() {
            log::info!(
                "values for server{} travel as messages from now on: {error}",
                request.envelope.server
            );
        }
        Some(Request { sink, pieces, values: Chunk::whole(loan.recall()), ..request })
    }
}
