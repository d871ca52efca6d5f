//! The requests to one server that go out a piece at a time, as their values come from a GPU.

use crate::base::Bytes;
use crate::protocol::{Message, Request};
use crate::transfer::{ArenaRanges, CHUNK_BYTES, Chunk, PIECE_BYTES, Pieces, Source};

struct Unsent {
    /// What each of its messages says, apart from the values.
    request: Request,
    pieces: Pieces,
    /// `None` if they are lent.
    values: Option<Bytes>,
    total: usize,
    sent: usize,
    /// A later message about the same request, which must not overtake it.
    follower: Option<Request>,
}

impl Unsent {
    /// The message that brings the next bytes, if there are any yet.
    fn next(&mut self) -> Option<Request> {
        let most = if self.values.is_some() { CHUNK_BYTES } else { PIECE_BYTES };
        let range = self.sent..self.pieces.sendable(self.total).min(self.sent + most);
        if range.is_empty() {
            return None;
        }
        self.sent = range.end;
        let piece = Some([range.start as u64, range.end as u64]);
        let lent = self.request.lent.as_deref().map(|&ranges| Box::new(ArenaRanges { piece, ..ranges }));
        let values = self.values.clone().map_or_else(Chunk::default, |values| Chunk {
            offset: range.start,
            total: self.total,
            bytes: Source::Borrowed(values.slice(range)),
        });
        Some(Request { lent, ..Request::dense(self.request.envelope, self.request.capture, values) })
    }
}

#[derive(Default)]
pub struct PiecewiseSender(Vec<Unsent>);

impl PiecewiseSender {
    /// Takes a request that is to go in pieces, or that follows one. Gives back any other.
    pub fn take(&mut self, mut request: Request) -> Option<Request> {
        if let Some(earlier) = self.0.iter_mut().find(|each| each.request.envelope.id == request.envelope.id)
        {
            earlier.follower = Some(request);
            return None;
        }
        let Some(pieces) = request.pieces.take() else { return Some(request) };
        let (values, total) = match (&request.values.bytes, request.lent.as_deref_mut()) {
            (_, Some(lent)) if lent.source != 0 => (None, lent.len as usize),
            (_, Some(lent)) => {
                lent.piece = Some([0, lent.len]);
                return Some(request);
            }
            (Source::Borrowed(values), None) if !values.is_empty() => (Some(values.clone()), values.len()),
            _ => return Some(request),
        };
        self.0.push(Unsent { request, pieces: *pieces, values, total, sent: 0, follower: None });
        None
    }

    /// Hands `write` every piece that can go by now.
    pub fn resume(&mut self, mut write: impl FnMut(Message)) {
        self.0.retain_mut(|unsent| {
            std::iter::from_fn(|| unsent.next()).for_each(|request| write(Message::Request(request)));
            let is_sent = unsent.sent == unsent.total;
            if let Some(follower) = unsent.follower.take_if(|_| is_sent) {
                write(Message::Request(follower));
            }
            !is_sent
        });
    }

    /// Sends no more of a request that has been refused.
    pub fn cancel(&mut self, id: i32) {
        self.0.retain(|unsent| unsent.request.envelope.id != id);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
