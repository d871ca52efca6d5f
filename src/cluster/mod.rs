//! Membership: the [`Scheduler`], and the [`Member`] inside every server and worker that talks to it.

mod deadlock;
mod member;
mod open_stores;
mod rendezvous;
mod resilient;
mod scheduler;

pub use member::{Member, Membership};
pub use open_stores::MAX_OPEN_STORES;
pub use resilient::{ResilientScheduler, Step};
pub use scheduler::Scheduler;
