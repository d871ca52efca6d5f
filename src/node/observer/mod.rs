//! Looks at a running job from outside: its status, and its nodes' traces. It can also drain a server.

mod client;
mod drain;
mod hang;
mod job;
mod local;
mod performance;
mod resilience;
mod status;
mod targets;
mod text;
mod traces;

pub use self::job::{Census, Observer, scheduler_address};
pub use self::local::JobLocation;
pub use self::performance::performance;
pub use self::resilience::{EventStatus, ResilienceStatus};
pub use self::status::{JobStatus, NodeStatus};
pub use self::traces::{Gathered, collect};
