//! What an operation remembers of its request for one shard, and the ways in which that can go.

use std::ops::Range;

use crate::protocol::{Encoding, Envelope, Request};
use crate::transfer::Chunk;

/// The request to one shard's server.
pub struct ShardRequest {
    pub server: u32,
    pub is_answered: bool,
    /// The server on this host that was given the values, until it has answered too.
    pub relay: Option<u32>,
    pub way: Way,
    pub pushed: usize,
    /// Which bytes of all that is pulled come from it.
    pub pulled: Range<usize>,
    /// In a job that survives losses: a relayed request as it would have gone straight to its server.
    pub direct: Option<Box<Request>>,
    /// Whether its server has had it before.
    pub is_duplicate: bool,
}

/// How a shard's values go to its server, and come back.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Direct,
    Batched,
    /// Through the server on this host.
    Relayed,
}

/// What a server has answered.
#[derive(Clone, Copy)]
pub enum Answer<'a> {
    /// It has put this many bytes into the request's sink.
    Delivered(usize),
    /// These values, in a batch.
    Batched(&'a [u8]),
}

/// The request, numbered `id`, for the relay on this host. It takes over the values and the sink of one that is
/// [`Way::Relayed`]. Otherwise it only tells the relay not to wait for this worker's.
pub fn split_for_relay(request: &mut Request, way: Way, id: i32) -> Request {
    let mut relayed = Request::dense(Envelope { id, ..request.envelope }, request.capture, Chunk::default());
    if way == Way::Relayed {
        std::mem::swap(&mut relayed.values, &mut request.values);
        std::mem::swap(&mut relayed.sink, &mut request.sink);
        relayed.pieces = request.pieces.take();
        request.encoding = Encoding::OnHost;
    }
    relayed
}
