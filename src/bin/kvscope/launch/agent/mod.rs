//! The agent, which runs one node on a host of a cluster, and the launcher's connection to it.
//!
//! `remote` starts the agents, and the `supervisor` then holds their connections. An agent sends back its
//! node's output, exit status and trace, and kills the node when its connection to the launcher ends.

pub mod announcement;
pub mod channel;
pub mod connection;
mod run;

pub use self::run::run_agent;
