//! All the memory that a worker and a server share on one host.
//!
//! A worker's large arrays are born in its [`Arena`], which a server maps as a [`PeerArena`]. Messages go
//! through [`Rings`]. Each is a nameless file that `net` hands over on a socket, and that vanishes with its
//! last user. `transfer` decides which values use the arena.

mod arena;
mod fork;
mod mapping;
mod peer;
mod ring;
mod word;

pub use arena::{Arena, Block, Staging};
pub use fork::ForkCopy;
pub use mapping::Segment;
pub use peer::{PeerArena, PeerRange, revoked};
pub use ring::{BYTES, End, ROOM, Rings};

/// Values smaller than this cost less to copy than to share.
pub const MIN_SHARED_BYTES: usize = 64 << 10;

/// A worker's arena, as one end of a link has it.
#[derive(Clone)]
pub enum SharedMemory {
    Own(Arena),
    Peer(PeerArena),
}
