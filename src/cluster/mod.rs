//! Membership: the [`Scheduler`], and the [`Member`] inside every server and worker that talks to it.

mod attendance;
mod deadlock;
mod member;
mod rendezvous;
mod scheduler;

pub use attendance::MAX_OPEN_STORES;
pub use member::{Member, Membership};
pub use scheduler::Scheduler;
