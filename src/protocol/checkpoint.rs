//! The commands by which a worker copies a server's values and optimizer state out, and back in.

/// The most bytes of values in one command or reply.
pub const BLOCK_BYTES: usize = 4 << 20;

/// What a [`CheckpointMessage`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum CheckpointStep {
    /// Forget whatever was exported or staged.
    Discard = 0,
    /// Reply with the key's tensors, its counts and its own optimizer.
    Describe = 1,
    /// The same, and keep the tensors as they are now.
    Export = 2,
    /// Reply with a block of an exported tensor.
    Read = 3,
    /// Reply with the store's optimizer: its pickle, if there is one, and its progress.
    GetOptimizer = 4,
    /// Begin to stage a load, with this optimizer for the store.
    Begin = 5,
    /// Stage a key with these tensors, counts and own optimizer.
    Stage = 6,
    /// Fill a block of a tensor of the key that was staged last.
    Write = 7,
    /// Put everything staged in place.
    Commit = 8,
    /// Reply with the number of sums that have been applied to the key.
    Count = 9,
}

/// A command or its reply.
#[derive(Clone, PartialEq, prost::Message)]
pub struct CheckpointMessage {
    #[prost(enumeration = "CheckpointStep", tag = "1")]
    pub step: i32,
    /// The key's number on the wire.
    #[prost(uint32, tag = "2")]
    pub key: u32,
    /// The weights; for 16-bit floats their `f32` master copy; then the optimizer's state arrays.
    #[prost(message, repeated, tag = "3")]
    pub tensors: Vec<TensorForm>,
    /// How many sums have been applied to the key.
    #[prost(uint64, tag = "4")]
    pub rounds: u64,
    /// The optimizer's count for the key, or its highest for any key.
    #[prost(uint64, optional, tag = "5")]
    pub updates: Option<u64>,
    /// The number that the optimizer carries from update to update.
    #[prost(double, optional, tag = "6")]
    pub carried: Option<f64>,
    /// Which of the key's tensors a block belongs to, and where in it.
    #[prost(uint32, tag = "7")]
    pub tensor: u32,
    #[prost(uint64, tag = "8")]
    pub offset: u64,
    /// A block, or the pickle of the store's optimizer.
    #[prost(bytes = "vec", tag = "9")]
    pub bytes: Vec<u8>,
    /// The pickle of the key's own optimizer, if it has one. It is empty for plain sums.
    #[prost(bytes = "vec", optional, tag = "10")]
    pub own_optimizer: Option<Vec<u8>>,
}

/// The form of one array of a shard.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct TensorForm {
    #[prost(int32, tag = "1")]
    pub dtype: i32,
    /// Whether it has one element for each row, and not for each element, of the weights.
    #[prost(bool, tag = "2")]
    pub per_row: bool,
}

impl CheckpointMessage {
    pub fn new(step: CheckpointStep, key: u32) -> Self {
        Self { step: step as i32, key, ..Self::default() }
    }
}
