//! Looks at a running job from outside: its status, and its nodes' traces.

mod client;
mod hang;
mod job;
mod local;
mod status;
mod traces;

pub use self::job::Observer;
pub use self::local::local_schedulers;
pub use self::status::{JobStatus, NodeStatus};
pub use self::traces::{Gathered, collect};
