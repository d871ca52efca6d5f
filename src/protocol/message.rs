//! Everything that one node sends to another.

use super::batch::Batch;
use super::command::Command;
use super::control::Control;
use super::envelope::Envelope;
use super::key::{KeyInfo, StoreId};
use super::recovery::Recovery;
use crate::base::Error;
use crate::base::clock::Ticks;
use crate::trace;
use crate::transfer::{ArenaRanges, Chunk, Pieces, Sink};

/// The most bytes in a message, apart from the rows and the values of a request or a reply.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// One message, in either direction.
#[derive(Debug)]
pub enum Message {
    /// A push, a pull or both, or a later chunk of a push.
    Request(Request),
    /// All of a request's answer, or a chunk of it.
    Reply(Reply),
    /// Small requests, or the replies to such.
    Batch(Batch),
    Command(CallTag, Box<Command>),
    /// A command's answer.
    Done(CallTag, Vec<u8>),
    /// The answer to a request or a command that failed.
    Refusal(Refused, Error),
    /// A request or a command that cannot be read, and what to answer it with. It is never sent.
    Malformed(Refused, Error),
    Control(Box<Control>),
}

/// How a request's values are written.
#[derive(Clone, Debug, PartialEq)]
pub enum Encoding {
    Dense,
    /// These rows, counted within the shard.
    Rows(Vec<i64>),
    /// Two bits for each of this many elements.
    TwoBit(usize),
    /// There are none: they are part of the sum that the sender's host makes, and the reply's go there too.
    OnHost,
    /// Dense, from a server: the sum of the pushes of this many workers on its host.
    HostSum(u32),
}

impl Encoding {
    /// Whether any range of the values means something by itself.
    pub fn is_divisible(&self) -> bool {
        matches!(self, Encoding::Dense | Encoding::HostSum(_))
    }
}

/// What a worker asks of one shard of one key.
#[derive(Debug)]
pub struct Request {
    pub envelope: Envelope,
    /// The number of the worker's capture that the server should follow, or 0.
    pub capture: u32,
    pub encoding: Encoding,
    /// What a kvscope worker says about a key that it initialises.
    pub declaration: Option<Box<KeyInfo>>,
    pub values: Chunk,
    /// Where the pulled value goes. It does not travel: each end's `routing` stands in for the other's.
    pub sink: Sink,
    /// If the values or the sink are a GPU's. It does not travel either.
    pub pieces: Option<Box<Pieces>>,
    /// On a link: where the values and the sink lie, if they are lent.
    pub lent: Option<Box<ArenaRanges>>,
    /// When its first and its last byte were read, or zeros if nothing was being recorded.
    pub arrived: [Ticks; 2],
}

impl Request {
    /// A request for dense values that is answered inline.
    pub fn dense(envelope: Envelope, capture: u32, values: Chunk) -> Self {
        Self {
            envelope,
            capture,
            encoding: Encoding::Dense,
            declaration: None,
            values,
            sink: Sink::Inline,
            pieces: None,
            lent: None,
            arrived: [0; 2],
        }
    }

    /// A worker's request for sending, while this one is kept for the case that it is lost. There may be only one at a time.
    pub fn attempt(&self) -> Self {
        Self {
            encoding: self.encoding.clone(),
            declaration: self.declaration.clone(),
            sink: self.sink.stand_in(),
            ..Self::dense(self.envelope, self.capture, self.values.duplicate())
        }
    }

    /// Whether it only brings more of an earlier request's values.
    pub fn is_continuation(&self) -> bool {
        self.values.offset > 0
    }
}

/// What a server answers.
#[derive(Debug)]
pub struct Reply {
    pub envelope: Envelope,
    /// The rows that were pulled, if not all. Only a stock worker needs them back.
    pub rows: Option<Vec<i64>>,
    /// Empty for a push.
    pub values: Chunk,
    /// When it began to arrive, or zero if nothing was being recorded.
    pub arrived: Ticks,
    /// The server's record of the request, to complete once this has been written.
    pub record: Option<Box<trace::Request>>,
}

impl Reply {
    pub fn new(envelope: Envelope, values: Chunk) -> Self {
        Self { envelope, rows: None, values, arrived: 0, record: None }
    }
}

/// What a command and its answer have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallTag {
    pub id: i32,
    pub store: StoreId,
    pub priority: i32,
    /// Whether it is for the profiler, whose failures never end a job.
    pub is_for_profiler: bool,
}

/// What a refusal answers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refused {
    Request { id: i32, priority: i32 },
    Command(CallTag),
}

impl From<Envelope> for Refused {
    fn from(Envelope { id, priority, .. }: Envelope) -> Self {
        Refused::Request { id, priority }
    }
}

impl Message {
    /// Among the messages that wait for one link, higher goes first.
    pub fn priority(&self) -> i32 {
        match self {
            Message::Request(Request { envelope, .. }) | Message::Reply(Reply { envelope, .. }) => {
                envelope.priority
            }
            Message::Batch(batch) => batch.priority,
            Message::Command(tag, _) | Message::Done(tag, _) => tag.priority,
            Message::Refusal(refused, _) | Message::Malformed(refused, _) => match *refused {
                Refused::Request { priority, .. } | Refused::Command(CallTag { priority, .. }) => priority,
            },
            Message::Control(control) => {
                if control.is_urgent() {
                    i32::MAX
                } else {
                    0
                }
            }
        }
    }

    /// About how much memory it holds besides itself.
    pub fn weight(&self) -> usize {
        match self {
            Message::Request(Request { encoding: Encoding::Rows(rows), values, .. })
            | Message::Reply(Reply { rows: Some(rows), values, .. }) => {
                size_of_val(&rows[..]) + values.bytes.len()
            }
            Message::Request(Request { values, .. }) | Message::Reply(Reply { values, .. }) => {
                values.bytes.len()
            }
            Message::Batch(batch) => batch.bytes().len(),
            Message::Command(_, command) => command.weight(),
            Message::Done(_, body) => body.len(),
            Message::Control(control) => control.weight(),
            _ => 0,
        }
    }
}

impl From<Recovery> for Message {
    fn from(recovery: Recovery) -> Self {
        Control::Recovery(Box::new(recovery)).into()
    }
}

impl From<Control> for Message {
    fn from(control: Control) -> Self {
        Message::Control(Box::new(control))
    }
}
