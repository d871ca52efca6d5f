//! The event schema: raw ticks and interned names.

use super::Name;
use crate::base::clock::Ticks;

/// Something that the program, or the API on its behalf, reported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// A task, frame, event or API call.
    Span { name: Name, start: Ticks, end: Ticks },
    /// A counter's new value.
    Counter { name: Name, at: Ticks, value: i64 },
    /// A moment.
    Marker { name: Name, at: Ticks, scope: MarkerScope },
}

impl Event {
    pub fn name(&self) -> Name {
        let (Event::Span { name, .. } | Event::Counter { name, .. } | Event::Marker { name, .. }) = *self;
        name
    }

    /// When it began.
    #[inline]
    pub fn start(&self) -> Ticks {
        let (Event::Span { start, .. } | Event::Counter { at: start, .. } | Event::Marker { at: start, .. }) =
            *self;
        start
    }
}

/// How much of the timeline a marker is drawn across.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkerScope {
    Global,
    Process,
    Thread,
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Init,
    Push,
    Pull,
    PushPull,
}

impl Operation {
    /// The name in traces and messages.
    pub fn name(self) -> &'static str {
        match self {
            Operation::Init => "init",
            Operation::Push => "push",
            Operation::Pull => "pull",
            Operation::PushPull => "pushpull",
        }
    }

    /// Whether values travel to the server.
    pub fn pushes(self) -> bool {
        self != Operation::Pull
    }

    /// Whether values travel back.
    pub fn pulls(self) -> bool {
        matches!(self, Operation::Pull | Operation::PushPull)
    }
}

/// Which end of a request recorded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Worker,
    Server,
    /// A store inside one process, which is both ends.
    Local,
}

/// One request as one node saw it. A trace expands it into a span for each phase.
///
/// A phase that did not happen has zero ticks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub side: Side,
    pub operation: Operation,
    /// Whether the store applies each push by itself.
    pub is_async: bool,
    /// Whether it is for growing tables. Only a server says so, and only to its summary.
    pub is_tables: bool,
    pub key: Name,
    /// The rank of the server that was asked, or of the worker that asked.
    pub peer: u32,
    /// The worker's number for the request. Both ends record the same one.
    pub id: u32,
    /// How many pushes of the key this one makes, or how many a pull follows.
    pub round: u64,
    /// The size of the values pushed, or else of those pulled.
    pub bytes: u64,
    /// The call on a worker; the first byte's arrival on a server.
    pub start: Ticks,
    /// When a worker's arrays and key came free; when a server had the last byte.
    pub ready: Ticks,
    /// When a server added the values to the round's sum, or read the rows of a table's lookup.
    pub sum: [Ticks; 2],
    /// When a server applied the round to the stored value.
    pub update: [Ticks; 2],
    /// When a server queued its reply; when the reply began to reach a worker.
    pub reply: Ticks,
    /// When the reply's last byte left the server, or reached the worker.
    pub end: Ticks,
}

impl Request {
    /// A request that began at `start`, with nothing else known yet.
    pub fn begun(side: Side, operation: Operation, key: Name, start: Ticks) -> Self {
        Self {
            side,
            operation,
            key,
            is_async: false,
            is_tables: false,
            peer: 0,
            id: 0,
            round: 0,
            bytes: 0,
            start,
            ready: 0,
            sum: [0; 2],
            update: [0; 2],
            reply: 0,
            end: 0,
        }
    }
}
