//! Building a row-sparse array from its two parts, and taking them out again.

use std::sync::Arc;

use bytemuck::cast_slice;

use super::Array;
use crate::base::{Buffer, Result, ensure};
use crate::tensor::{DType, Layout, Rows, Shape};

impl Array {
    /// Copies a dense array over this one's values. A row-sparse array takes any number of rows.
    pub fn set_values(&self, source: &Array) -> Result<()> {
        let (own, given) = (self.layout(), source.layout());
        ensure!(
            given.dtype == own.dtype,
            "cannot copy {} values into an array of {}",
            given.dtype,
            own.dtype
        );
        // Holding one array while waiting for another could deadlock with a thread that does the reverse.
        let values = source.values()?;
        if !own.is_sparse() {
            ensure!(values.len() == own.bytes(), "cannot copy {given} into {own}");
            return self.copy_from(&values);
        }
        let fits = values.len().is_multiple_of(own.row_bytes()) && values.len() <= own.bytes();
        ensure!(fits, "{given} does not hold whole rows of {own}");
        let access = self.write()?;
        access.set_rows(Arc::new(Rows { ids: access.rows().ids.clone(), values }));
        Ok(())
    }

    /// Makes the numbers in a dense array this one's row ids.
    pub fn set_row_ids(&self, source: &Array) -> Result<()> {
        ensure!(self.layout().is_sparse(), "a dense array has no row ids");
        ensure!(!source.layout().is_sparse(), "row ids must come from a dense array");
        let on_host = source.is_on_gpu().then(|| source.copy_of_values()).transpose()?;
        let ids = on_host.as_ref().unwrap_or(source).read()?.integers()?;
        let access = self.write()?;
        let rows = access.rows();
        // With the array's own reference gone, the values can usually move instead of being copied.
        access.set_rows(Arc::default());
        let values = Arc::try_unwrap(rows)
            .map(|rows| rows.values)
            .or_else(|shared| Buffer::copy_of(&shared.values))?;
        access.set_rows(Arc::new(Rows { ids, values }));
        Ok(())
    }

    /// A dense copy, in host memory, of the stored values: for a row-sparse array, of the rows that it holds.
    pub fn copy_of_values(&self) -> Result<Array> {
        let (values, layout) = (self.values()?, self.layout());
        let mut extents = layout.shape.extents().to_vec();
        if layout.is_sparse() {
            extents[0] = values.len().checked_div(layout.row_bytes()).unwrap_or(0);
        }
        Array::over(self.engine(), values.into(), Layout::dense(Shape::new(&extents)?, layout.dtype))
    }

    /// A dense copy of a row-sparse array's row ids.
    pub fn copy_of_row_ids(&self) -> Result<Array> {
        ensure!(self.layout().is_sparse(), "a dense array has no row ids");
        let rows = self.read()?.rows();
        let layout = Layout::dense(Shape::new(&[rows.ids.len()])?, DType::I64);
        Array::over(self.engine(), Buffer::copy_of(cast_slice(&rows.ids))?.into(), layout)
    }

    fn values(&self) -> Result<Buffer> {
        let pool = self.engine().pool();
        if self.layout().is_sparse() {
            return pool.copy_of(&self.read()?.rows().values);
        }
        let mut values = pool.take(self.layout().bytes())?;
        self.copy_to(&mut values).map(|()| values)
    }
}
