//! Identifies the request that a message, or an entry of a batch, belongs to.

use super::key::StoreId;
use crate::tensor::DType;
use crate::trace::Operation;

/// What a request's chunks and its reply have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope {
    /// The worker's number for the request.
    pub id: i32,
    pub store: StoreId,
    /// The key's number, and the rank of the server whose shard of it is meant.
    pub key: u32,
    pub server: u32,
    pub operation: Operation,
    /// Whether a pushpull stands for a push and the pull after it. Traces show those, the pull with the next id.
    pub is_fused: bool,
    pub dtype: DType,
    /// Among the messages that wait for one link, higher goes first.
    pub priority: i32,
}
