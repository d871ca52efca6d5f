//! The protobuf header that starts every message. Field numbers under 100 are ps-lite's.

/// What ps-lite writes where a number has no value.
pub const EMPTY: i32 = i32::MAX;

/// ps-lite's `PBMeta`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Header {
    /// The command, or the kind and dtype of a data request.
    #[prost(int32, tag = "1")]
    pub head: i32,
    #[prost(bytes = "vec", tag = "2")]
    pub body: Vec<u8>,
    #[prost(message, optional, boxed, tag = "3")]
    pub control: Option<Box<Control>>,
    #[prost(bool, tag = "4")]
    pub request: bool,
    #[prost(bool, tag = "5")]
    pub push: bool,
    /// Set on commands, which carry no data frames.
    #[prost(bool, tag = "6")]
    pub command: bool,
    /// Always 0, but stock nodes abort on a data message or command that leaves it out.
    #[prost(int32, optional, tag = "7")]
    pub app: Option<i32>,
    /// The sender's number for a request, which the reply echoes.
    #[prost(int32, optional, tag = "8")]
    pub id: Option<i32>,
    /// Which of the worker's stores it is about.
    #[prost(int32, tag = "10")]
    pub customer: i32,
    #[prost(bool, tag = "12")]
    pub pull: bool,
    /// Sent and believed only on links where both ends announced the extension.
    #[prost(message, optional, boxed, tag = "100")]
    pub extension: Option<Box<Extension>>,
    /// On a data request: the number of the worker's capture that the server should follow, or 0.
    /// Like the extension, this field and those below are for kvscope nodes only.
    #[prost(uint32, tag = "101")]
    pub capture: u32,
    /// Among messages waiting for one link, higher goes first. A reply has its request's.
    #[prost(sint32, tag = "102")]
    pub priority: i32,
    /// The size of the shard, if the values frame holds only a chunk of it or nothing.
    #[prost(uint64, tag = "103")]
    pub total: u64,
    /// Where a chunk starts in the shard.
    #[prost(uint64, tag = "104")]
    pub offset: u64,
    /// Where the pushed values lie in the worker's shared memory, or 0.
    #[prost(uint64, tag = "105")]
    pub source: u64,
    /// Where the pulled values go there, or 0.
    #[prost(uint64, tag = "106")]
    pub target: u64,
    /// From a server: how many workers' pushes the values are the sum of. From a worker, 0: its host has them.
    #[prost(uint32, optional, tag = "107")]
    pub summands: Option<u32>,
    /// Whether the sender keeps the values unchanged until it is told that they have been read.
    #[prost(bool, tag = "108")]
    pub is_spliced: bool,
    /// Whether a pushpull stands for a push and the pull after it.
    #[prost(bool, tag = "109")]
    pub is_fused: bool,
    /// If shared memory is lent in pieces: where the bytes end that the server may read, or that it has written.
    #[prost(uint64, tag = "110")]
    pub piece_end: u64,
    /// The size of the lent place for the pulled values, if it is not that of the pushed ones.
    #[prost(uint64, tag = "111")]
    pub target_len: u64,
}

/// ps-lite's `PBControl`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Control {
    #[prost(enumeration = "ControlKind", required, tag = "1")]
    pub kind: i32,
    #[prost(message, repeated, tag = "2")]
    pub nodes: Vec<NodeEntry>,
    #[prost(int32, tag = "3")]
    pub barrier_group: i32,
    /// Which message an acknowledgement is for.
    #[prost(uint64, tag = "4")]
    pub signature: u64,
}

/// What a control message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum ControlKind {
    Empty = 0,
    Terminate = 1,
    AddNode = 2,
    Barrier = 3,
    Ack = 4,
    Heartbeat = 5,
}

/// ps-lite's `PBNode`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct NodeEntry {
    /// 0 server, 1 worker, 2 scheduler.
    #[prost(int32, required, tag = "1")]
    pub role: i32,
    #[prost(int32, optional, tag = "2")]
    pub id: Option<i32>,
    #[prost(string, tag = "3")]
    pub host: String,
    #[prost(int32, tag = "4")]
    pub port: i32,
}

/// What kvscope nodes tell each other beyond ps-lite.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Extension {
    #[prost(enumeration = "Purpose", tag = "1")]
    pub purpose: i32,
    /// Why a request, a barrier or the whole job failed.
    #[prost(string, optional, tag = "2")]
    pub error: Option<String>,
    /// The key that a request initialises, or the keys that rank 0 publishes.
    #[prost(message, repeated, tag = "3")]
    pub keys: Vec<KeyEntry>,
    /// In the node table: every node of the job is a kvscope node.
    #[prost(bool, tag = "4")]
    pub native: bool,
    /// In the node table: a number that tells this job's traces from another's.
    #[prost(fixed64, tag = "5")]
    pub job: u64,
    /// In a registration: how many workers the node expects.
    #[prost(uint32, tag = "6")]
    pub workers: u32,
    /// In a registration: how many servers the node expects.
    #[prost(uint32, tag = "7")]
    pub servers: u32,
    /// The settings of an optimizer or profiler command, which may hold any text.
    #[prost(message, repeated, tag = "8")]
    pub settings: Vec<SettingEntry>,
    /// In an abort: the id of the node that was lost.
    #[prost(uint32, optional, tag = "9")]
    pub lost: Option<u32>,
    /// In a ping: when it was sent. In the answer: that, and when it was answered.
    #[prost(fixed64, repeated, tag = "10")]
    pub times: Vec<u64>,
    /// In an inquiry: where to read from. In a search for a deadlock: the number of the question.
    /// In an optimizer command: how many pushes its sender has made.
    #[prost(uint64, tag = "11")]
    pub offset: u64,
    /// With the last chunk of a trace's body: the text that completes it.
    #[prost(bytes = "vec", optional, tag = "12")]
    pub ending: Option<Vec<u8>>,
    /// In a registration: the rank that the node asks for.
    #[prost(uint32, optional, tag = "13")]
    pub rank: Option<u32>,
    /// In a registration: how long the node will wait for the others.
    #[prost(uint64, optional, tag = "14")]
    pub timeout_ms: Option<u64>,
    /// In a barrier: the call that entered it.
    #[prost(uint32, tag = "15")]
    pub barrier_kind: u32,
    /// With a reply's error: its kind.
    #[prost(uint32, tag = "16")]
    pub error_kind: u32,
    /// In an optimizer command: the keys that it is for, if not the store.
    #[prost(message, optional, tag = "17")]
    pub key_list: Option<KeyList>,
    /// On a change of optimizer: only check it.
    #[prost(bool, tag = "18")]
    pub is_dry_run: bool,
    /// In a registration: the node's `Features`. In the node table: the job's.
    #[prost(bool, tag = "19")]
    pub uneven_shards: bool,
    #[prost(bool, tag = "20")]
    pub host_sums: bool,
    #[prost(bool, tag = "21")]
    pub batches: bool,
    #[prost(bool, tag = "22")]
    pub pieces: bool,
    #[prost(bool, tag = "23")]
    pub tables: bool,
    #[prost(bool, tag = "24")]
    pub averages: bool,
}

/// The numbers of some keys.
#[derive(Clone, PartialEq, prost::Message)]
pub struct KeyList {
    #[prost(uint32, repeated, tag = "1")]
    pub numbers: Vec<u32>,
}

/// A setting's name and value.
#[derive(Clone, PartialEq, prost::Message)]
pub struct SettingEntry {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

/// What a message with an [`Extension`] is for, where ps-lite has no word for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Purpose {
    /// What the rest of the header says.
    Plain = 0,
    /// The job has failed.
    Abort = 1,
    /// The worker will make no more requests in a store.
    Leave = 2,
    /// Rank 0 has stored these keys or, with an error, will store no more.
    Publish = 3,
    /// The body is an optimizer for the server itself, not for its controller.
    SetOptimizer = 4,
    /// The settings are changes to the current optimizer.
    UpdateOptimizer = 5,
    /// A question about the time or its answer; without times, a heartbeat.
    Ping = 6,
    /// A question from an observer, or its answer.
    Inquiry = 7,
    /// A worker's report in a search for a deadlock, or the scheduler's question.
    Stuck = 8,
    /// A command that the server answers once it has dealt with all that came before.
    Probe = 9,
    /// A command that saves or loads; the body is a `CheckpointMessage`.
    Checkpoint = 10,
    /// The worker has created another store.
    Open = 11,
    /// No worker has a store any more, and the job is over.
    End = 12,
    /// A command to do without an optimizer.
    PlainSums = 13,
    /// A command that some keys use the store's optimizer again.
    InheritOptimizer = 14,
    /// A command for growing tables.
    Tables = 15,
    /// A message of a job that survives losses; the body is a `Recovery` in JSON.
    Recovery = 16,
    /// A command whose body is a `StoreCommand` in JSON.
    Store = 17,
}

/// A key: its name, its layout and where it lives.
#[derive(Clone, PartialEq, prost::Message)]
pub struct KeyEntry {
    /// The key's number on the wire.
    #[prost(uint32, tag = "1")]
    pub number: u32,
    /// The key, if it is a string.
    #[prost(string, optional, tag = "2")]
    pub name: Option<String>,
    #[prost(uint64, repeated, tag = "3")]
    pub shape: Vec<u64>,
    #[prost(int32, tag = "4")]
    pub dtype: i32,
    #[prost(bool, tag = "5")]
    pub row_sparse: bool,
    /// The server that holds the whole value. Without one it is split over them all.
    #[prost(uint32, optional, tag = "6")]
    pub server: Option<u32>,
    /// Whether pushes are compressed, which decides where a split value is cut.
    #[prost(bool, tag = "7")]
    pub compressed: bool,
    /// Where each server's part of a split value ends, unless the split is even.
    #[prost(uint64, repeated, tag = "8")]
    pub ends: Vec<u64>,
    /// Whether each host sums its workers' pushes before they leave it.
    #[prost(bool, tag = "9")]
    pub host_summed: bool,
}

impl Header {
    /// The header of a control message.
    pub fn control(kind: ControlKind, control: Control) -> Self {
        let control = Some(Box::new(Control { kind: kind as i32, ..control }));
        Self { head: EMPTY, control, ..Self::default() }
    }

    /// The header of a message that only kvscope nodes understand.
    pub fn extended(purpose: Purpose, extension: Extension) -> Self {
        Self::default().with(Extension { purpose: purpose as i32, ..extension })
    }

    /// This header with an extension.
    pub fn with(self, extension: Extension) -> Self {
        Self { extension: Some(Box::new(extension)), ..self }
    }

    /// Removes what only kvscope nodes understand.
    pub fn strip(&mut self) {
        (self.extension, self.capture, self.priority) = (None, 0, 0);
        (self.total, self.offset, self.source, self.target, self.piece_end) = (0, 0, 0, 0, 0);
        (self.summands, self.is_spliced, self.is_fused, self.target_len) = (None, false, false, 0);
    }

    /// The extension's purpose. One from a later version reads as [`Purpose::Plain`].
    pub fn purpose(&self) -> Purpose {
        self.extension.as_ref().map_or(Purpose::Plain, |extension| extension.purpose())
    }

    /// The error that the sender reports, if any.
    pub fn error(&self) -> Option<&str> {
        self.extension.as_ref()?.error.as_deref()
    }
}
