//! What a call asks of one key.

use crate::base::{Result, ensure};
use crate::engine::Array;
use crate::protocol::Key;
use crate::tensor::Layout;

/// One key's part of a push, a pull or both.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub key: Key<'a>,
    /// Summed, and pushed.
    pub sources: &'a [&'a Array],
    /// Each filled with the pulled value.
    pub targets: &'a [&'a Array],
    /// The rows to pull, if not all.
    pub rows: Option<&'a Array>,
}

impl Transfer<'_> {
    /// Checks that its arrays suit a key that was initialised with `layout`.
    #[inline]
    pub fn check_fit(self, layout: &Layout) -> Result<()> {
        let Self { key, sources, targets, rows } = self;
        for given in sources.iter().chain(targets).map(|array| array.layout()) {
            ensure!(
                given.shape == layout.shape,
                "{key} has the shape {}, but the array has {}",
                layout.shape,
                given.shape
            );
            ensure!(
                given.dtype == layout.dtype,
                "{key} has the dtype {}, but the array has {}",
                layout.dtype,
                given.dtype
            );
        }
        if let Some(ids) = rows {
            ensure!(layout.is_sparse(), "cannot pull rows of {key}, which was initialised as dense");
            ensure!(
                targets.iter().all(|target| target.layout().is_sparse()),
                "rows of {key} need a row-sparse output"
            );
            ensure!(!ids.layout().is_sparse(), "the row ids for {key} must be a dense array");
        }
        Ok(())
    }
}
