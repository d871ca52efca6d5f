//! Carries a state machine's messages to and from the other nodes of its job.
//!
//! The [`Router`] knows which link leads to which node, dials, sends heartbeats, and chooses how each
//! request's bytes travel. It runs on any `net::Network`: `node` gives it sockets, and the simulation memory.

mod dialer;
mod endpoint;
mod flow;
mod inbound;
mod liveness;
mod piecewise;
mod resends;
mod router;
mod table;
mod unanswered;

pub use inbound::Query;
pub use liveness::heartbeat_period;
pub use router::Router;
