//! Gives a forked child arrays of its own. It would otherwise share the arena's pages with its parent.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::MapFlags;

use super::arena::{Arena, Block};
use super::mapping::Mapping;

/// What a child is to have in the place of one block. The parent makes it before the fork, and drops it after.
pub struct ForkCopy {
    block: Arc<Block>,
    copy: io::Result<Mapping>,
}

impl ForkCopy {
    /// Copies of the blocks that a child can reach. One that cannot call the library has only the exposed ones.
    pub fn of(arena: &Arena, can_call: bool) -> impl Iterator<Item = Self> + use<> {
        let reachable =
            arena.blocks().into_iter().filter(move |block| can_call || block.is_exposed.load(Relaxed));
        reachable.map(|block| Self { copy: block.mapping.copy(), block })
    }

    /// Why there is no copy, if there is none.
    pub fn failure(&self) -> Option<&io::Error> {
        self.copy.as_ref().err()
    }

    /// Puts the copy in place. After an error the child still cannot write the parent's pages, but it may
    /// see the parent's later writes.
    ///
    /// # Safety
    /// This must be the newly forked child.
    pub unsafe fn install(self) -> io::Result<()> {
        let Block { file, offset, mapping, .. } = &*self.block;
        // SAFETY: the child has one thread, and no device has its pages.
        unsafe {
            self.copy.and_then(|copy| mapping.replace(copy)).or_else(|cause| {
                file.segment
                    .map_over(mapping, *offset, MapFlags::PRIVATE | MapFlags::NORESERVE)
                    .and(Err(cause))
            })
        }
    }
}
