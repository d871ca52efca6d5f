//! What a backend must provide, and the arrays that it is given.

use crate::base::{Result, error};
use crate::tensor::{DType, Layout};

/// A dense array that a backend reads and replaces.
pub struct Tensor<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) bytes: &'a mut [u8],
}

impl Tensor<'_> {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// Its extent along each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape.extents()
    }

    /// Its elements, in row-major order and aligned for their type.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.bytes
    }
}

/// A way for workers to share values. Register one with [`register_backend`](crate::register_backend).
///
/// The library checks and sums the caller's arrays, fills the outputs, and profiles each call. It makes
/// one call at a time, in the program's order. An integer key arrives as its decimal digits.
pub trait Backend: Send {
    /// This worker's number, from 0.
    fn rank(&self) -> u32;

    /// How many workers there are.
    fn workers(&self) -> u32;

    /// Replaces `value` with rank 0's.
    fn broadcast(&mut self, key: &str, value: &mut Tensor) -> Result<()>;

    /// Replaces `value` with the sum of every worker's or, under an optimizer, with the updated weights.
    fn pushpull(&mut self, key: &str, value: &mut Tensor, priority: i32) -> Result<()>;

    /// Whether it has an optional ability. The only one so far is `optimizer`, which is the next method.
    fn is_capable(&self, _capability: &str) -> bool {
        false
    }

    /// Sets the optimizer, with the name and settings that `KVScopeSetOptimizer` was given.
    fn set_optimizer(&mut self, _name: &str, _settings: &[(String, String)]) -> Result<()> {
        Err(error!("it cannot set an optimizer; ask KVScopeIsCapable, and update the weights locally"))
    }

    /// Saves the optimizer's state, for `KVScopeSaveCheckpoint`.
    fn save(&mut self, _path: &str) -> Result<()> {
        Err(error!("it cannot save a checkpoint"))
    }

    /// Loads the optimizer's state, for `KVScopeLoadCheckpoint`.
    fn load(&mut self, _path: &str) -> Result<()> {
        Err(error!("it cannot load a checkpoint"))
    }
}
