//! How a shard's bytes travel, apart from what they mean.
//!
//! Bytes move from a [`Source`] into a [`Sink`], as one or more [`Chunk`]s in order. They go inline in
//! one message, in several messages, or not at all where both ends reach the same memory (a [`Loan`]).
//! Those of a GPU's array may come and go in [`Pieces`], as they are copied.
//! `routing` chooses for each request. Workers and servers see only sources, sinks and ranges.

mod chunk;
mod loan;
mod pieces;
mod reassembler;
mod sink;

pub use chunk::{CHUNK_BYTES, Chunk, MAX_SHARD_BYTES, Source};
pub use loan::{ArenaRanges, Borrower, Loan};
pub use pieces::{PIECE_BYTES, Pieces};
pub use reassembler::Reassembler;
pub use sink::{ReadTarget, Sink};
