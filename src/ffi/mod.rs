//! The C boundary. Each function converts its arguments, calls the library and reports.
//!
//! The documentation of each function here is the C header's, so it is written for C programmers.
//! Every function has the same contract: a pointer that is not null must be valid for the length
//! that the other arguments give it, and text must end in a zero byte. [`pointer`] is the one
//! place that relies on this. Handles are numbers that are looked up, so any value is safe there.

#![expect(non_snake_case, reason = "the names are MXNet's")]
#![expect(clippy::undocumented_unsafe_blocks, reason = "each passes the contract above on to `pointer`")]

mod array;
mod backend;
mod callbacks;
mod checkpoint;
mod device;
mod dlpack;
mod elastic;
mod guard;
mod handles;
mod library;
mod lookup;
mod marks;
mod optimizer;
mod plugin;
mod pointer;
mod process;
mod profiler;
mod server_profiler;
mod slots;
mod spans;
mod sparse;
mod stats;
mod store;
mod tables;
mod transfer;

pub use process::runtime;
