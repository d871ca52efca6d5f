//! The ps-lite adapter: it turns a `protocol::Message` into a link's bytes, and back. No sockets here.
//!
//! The bytes are ZMTP 3.0 frames around ps-lite's protobuf header. Nothing outside this module sees that
//! header. `docs/protocol.md` describes what kvscope nodes add to it.

mod command;
mod control;
mod data;
mod decoder;
mod encoder;
mod header;
mod numbering;
mod packet;
mod translate;
mod zmtp;

pub use decoder::{Decoder, Destination, Incoming, Placer};
pub use encoder::Encoder;
pub use numbering::{Addressing, Signature};
pub use zmtp::{Hello, Opening, Proof, SocketType};

#[cfg(test)]
mod tests;
