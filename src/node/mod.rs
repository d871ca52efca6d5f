//! Runs a state machine in a real process: on sockets, with threads, a clock and the profiler.
//!
//! An `event_loop` drives a `routing::Router` on the reactor. A server or the scheduler runs one on its
//! caller's thread (`serve`). A worker's is shared by the program's threads and one of its own (`worker`).

mod clock_sync;
mod compute;
mod event_loop;
mod handoff;
mod host;
mod inspector;
mod listen;
mod non_finite;
pub mod observer;
mod profiler_thread;
mod recovery;
mod serve;
mod stalls;
mod summary;
mod sync;
mod worker;

pub use host::{Controller, ServerHooks};
pub use serve::serve;
pub use worker::WorkerNode;
