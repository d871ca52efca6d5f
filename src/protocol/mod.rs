//! What nodes say to each other, as types: a [`Message`], the keys and commands in it, and where a key's
//! shards live. `wire` turns messages into bytes, and a [`Machine`] acts on them.

mod batch;
pub mod change;
pub mod checkpoint;
mod command;
pub mod compression;
mod control;
mod envelope;
mod features;
mod key;
mod machine;
mod message;
mod node_id;
mod outbox;
mod placement;
pub mod recovery;
mod status;
pub mod tables;
mod topology;
pub mod view;

pub use batch::{Batch, MAX_BATCH_BYTES, MAX_BATCHED_BYTES};
pub use command::{
    Command, FoundKeys, NameValues, OptimizerChange, ProfilerCommand, StatsQuery, StoreCommand,
};
pub use control::{Applicant, BarrierKind, Control, Expectation, Failure};
pub use envelope::Envelope;
pub use features::Features;
pub use key::{Key, KeyInfo, KeyTable, OwnedKey, StoreId};
pub use machine::{Machine, Peer};
pub use message::{CallTag, Encoding, MAX_MESSAGE_BYTES, Message, Refused, Reply, Request};
pub use node_id::{Address, Group, NodeId};
pub use outbox::{Action, LinkId, Outbox};
pub use placement::{Balancer, Home, KeyTraits, Placement, Shard};
pub use status::{Answer, CopyStatus, Inquiry, Registration, Status, Traffic};
pub use topology::Topology;
