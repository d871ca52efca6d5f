//! Where large arrays are born: in an arena if servers on this host may use them, and else on the heap.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::limits::ensure_memory;
use crate::shm::{Arena, Block, ForkCopy, MIN_SHARED_BYTES, Staging};

#[derive(Default)]
pub struct Allocator(Mutex<State>);

#[derive(Default)]
struct State {
    is_sharing: bool,
    /// Only the last can be allocated from. The others may still hold arrays.
    arenas: Vec<Arena>,
}

impl Allocator {
    /// Says whether new arrays should be born shareable.
    pub fn set_sharing(&self, is_sharing: bool) {
        self.0.lock().is_sharing = is_sharing;
    }

    /// The arena to offer to servers.
    pub fn arena(&self) -> io::Result<Arena> {
        let arenas = &mut self.0.lock().arenas;
        if let Some(current) = arenas.last().filter(|arena| arena.is_usable()) {
            return Ok(current.clone());
        }
        Arena::new().inspect(|arena| arenas.push(arena.clone()))
    }

    /// `len` shareable zeros, if they are wanted and can be had.
    pub(super) fn shareable(&self, len: usize) -> Option<Arc<Block>> {
        (len >= MIN_SHARED_BYTES && self.0.lock().is_sharing).then(|| self.block(len))?
    }

    /// Room for `len` bytes of a request whose longer side has `longest`, if it is worth lending and can be had.
    pub(super) fn stage(&self, len: usize, longest: usize) -> Option<Staging> {
        if longest < MIN_SHARED_BYTES || !self.0.lock().is_sharing {
            return None;
        }
        ensure_memory(len).ok()?;
        let staging = self.arena().and_then(|arena| arena.stage(len));
        staging.inspect_err(|cause| log::debug!("a request cannot be shared: {cause}")).ok()
    }

    /// `len` zeros in pages of their own, if they can be had.
    pub(super) fn block(&self, len: usize) -> Option<Arc<Block>> {
        ensure_memory(len).ok()?;
        let block = self.arena().and_then(|arena| arena.allocate(len));
        block.inspect_err(|cause| log::debug!("an array cannot be shared: {cause}")).ok()
    }

    /// Gets ready for a fork, whose child `can_call` the library or not.
    pub fn fork_copies(&self, can_call: bool) -> Vec<ForkCopy> {
        self.0.lock().arenas.iter().flat_map(|arena| ForkCopy::of(arena, can_call)).collect()
    }
}
