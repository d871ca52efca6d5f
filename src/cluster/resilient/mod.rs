//! Membership in a job that survives losses. `docs/resilience.md` describes the whole.
//!
//! The [`ResilientScheduler`] turns what members tell it into views: `roster` lets nodes in and out, `placement` moves
//! shards' copies, and `boundary` runs barriers and admissions. A member's side is its [`Follower`].

mod boundary;
mod contacts;
mod costs;
mod follower;
mod placement;
mod roster;
mod scheduler;
mod suspicion;

pub use follower::{Follower, Step};
pub use scheduler::ResilientScheduler;
