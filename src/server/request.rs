//! What a key is handed: a request, or more of one.

use super::policy::{QueuedBytes, Reservation};
use super::reply::PendingReply;
use crate::protocol::{Encoding, KeyInfo, NodeId, Outbox, Request};
use crate::trace::{self, Name, Side};
use crate::transfer::{Chunk, Reassembler, Sink};

/// A request that a server has taken in. Whether it suits its key is for the key to say.
pub struct KeyRequest {
    pub reply: PendingReply,
    pub encoding: Encoding,
    pub declaration: Option<Box<KeyInfo>>,
    pub values: Reassembler,
    /// While it waits behind others.
    pub reservation: Option<Box<Reservation>>,
}

impl KeyRequest {
    #[inline]
    pub fn new(from: NodeId, request: Request, out: &mut Outbox) -> Self {
        let Request { envelope, encoding, declaration, values, sink, arrived: [first, last], .. } = request;
        let record = (first != 0).then(|| {
            out.boxed(trace::Request {
                peer: from.rank(),
                id: envelope.id as u32,
                bytes: values.total as u64,
                ready: last.max(first),
                ..trace::Request::begun(Side::Server, envelope.operation, Name::UNKNOWN, first)
            })
        });
        Self {
            reply: PendingReply { to: from, envelope, sink, record },
            encoding,
            declaration,
            values: Reassembler::starting_with(values),
            reservation: None,
        }
    }

    pub fn from(&self) -> NodeId {
        self.reply.to
    }

    /// Counts it against its sender while it waits.
    pub fn reserve(&mut self, queued: &QueuedBytes) {
        let rows = if let Encoding::Rows(rows) = &self.encoding { size_of_val(&rows[..]) } else { 0 };
        self.reservation = queued.reserve(self.from(), rows + self.values.total());
    }
}

/// Something for a key to do.
pub enum Work {
    Request(KeyRequest),
    /// More values for the request with this id.
    Chunk {
        from: NodeId,
        id: i32,
        chunk: Chunk,
    },
    /// See whether the open round can still end.
    Review,
}

impl Work {
    /// Whether it costs time in proportion to the values.
    pub fn is_heavy(&self) -> bool {
        match self {
            Work::Request(request) => {
                request.values.total() > 0
                    || request.encoding == Encoding::OnHost
                    || matches!(&request.encoding, Encoding::Rows(rows) if !rows.is_empty())
                    || matches!(request.reply.sink, Sink::Shared { .. })
            }
            Work::Chunk { .. } => true,
            Work::Review => false,
        }
    }
}
