//! Memory for one message that is no array's.

use std::ops::{Deref, DerefMut};

use super::Engine;
use crate::base::{Buffer, Result, Unmoving};
use crate::shm::Staging;

/// Bytes that hold whatever their last user left there.
pub enum Scratch {
    Heap(Buffer),
    /// Where a server on this host can reach them.
    Arena(Staging),
}

impl Scratch {
    /// `len` bytes, for a request whose longer side has `longest`. Both sides are lent, or neither.
    pub fn new(engine: &Engine, len: usize, longest: usize) -> Result<Self> {
        match engine.allocator.stage(len, longest) {
            Some(staging) => Ok(Self::Arena(staging)),
            None => engine.pool().take(len).map(Self::Heap),
        }
    }
}

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Arena(bytes) => bytes,
        }
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Arena(bytes) => bytes,
        }
    }
}

// SAFETY: both kinds only point to their bytes, which nothing else in this process can reach.
unsafe impl Unmoving for Scratch {}
