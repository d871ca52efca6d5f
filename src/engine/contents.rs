//! Reading and replacing a claimed array's contents, whichever way it stores them.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice};

use super::Claim;
use super::storage::Body;
use crate::base::{Pool, Result, bail, ensure};
use crate::tensor::{DType, Rows, Sum, View};

impl Claim {
    /// The rows of a row-sparse array, which may be only half built. A dense array has none.
    pub fn rows(&self) -> Arc<Rows> {
        match &*self.array().storage.body {
            Body::Sparse(rows) => rows.lock().clone(),
            Body::Dense(_) | Body::Gpu(_) => Arc::default(),
        }
    }

    /// The rows of a row-sparse array, if they are well formed.
    pub fn checked_rows(&self) -> Result<Arc<Rows>> {
        let (rows, layout) = (self.rows(), self.array().layout());
        rows.check(layout.shape.rows(), layout.row_bytes())?;
        Ok(rows)
    }

    /// Calls `look` with the contents.
    pub fn view<T>(&self, look: impl FnOnce(View) -> Result<T>) -> Result<T> {
        match self.array().layout().is_sparse() {
            true => look(View::Rows(&*self.checked_rows()?)),
            false => look(View::Dense(&self.read())),
        }
    }

    /// The sum of one or more arrays of one shape and element type.
    pub fn sum<'a>(mut terms: impl Iterator<Item = &'a Claim>, pool: &Pool) -> Result<Sum> {
        let Some(first) = terms.next() else { bail!("there is nothing to sum") };
        let dtype = first.array().layout().dtype;
        let mut sum = first.view(|first| Sum::copy_of(dtype, first, pool))?;
        terms.try_for_each(|term| term.view(|term| sum.add(dtype, term, pool)))?;
        Ok(sum)
    }

    /// The elements of a dense array of row ids, as they stand.
    pub(super) fn integers(&self) -> Result<Vec<i64>> {
        fn whole<T: Pod + Into<f64>>(bytes: &[u8]) -> Result<Vec<i64>> {
            let convert = |&id: &T| {
                ensure!(id.into().fract() == 0.0, "the row id {} is not a whole number", id.into());
                Ok(id.into() as i64)
            };
            cast_slice(bytes).iter().map(convert).collect()
        }
        let bytes = self.read();
        Ok(match self.array().layout().dtype {
            DType::I64 => cast_slice(&bytes).to_vec(),
            DType::I32 => whole::<i32>(&bytes)?,
            DType::F32 => whole::<f32>(&bytes)?,
            DType::F64 => whole::<f64>(&bytes)?,
            other => bail!("row ids must be int64, int32, float32 or float64, not {other}"),
        })
    }

    /// The distinct row numbers in a dense array, ascending. They must lie in a table of `rows` rows.
    pub fn row_ids(&self, rows: usize) -> Result<Vec<i64>> {
        let mut ids = self.integers()?;
        ids.sort_unstable();
        ids.dedup();
        Rows::check_ids(&ids, rows)?;
        Ok(ids)
    }

    /// Makes the array hold `rows`. In a dense array the other rows become zero.
    pub fn set_rows(&self, rows: Arc<Rows>) {
        match &*self.array().storage.body {
            Body::Sparse(current) => *current.lock() = rows,
            Body::Dense(_) | Body::Gpu(_) => {
                let mut table = self.write();
                table.fill(0);
                rows.scatter(&mut table);
            }
        }
    }

    /// Makes the array hold `table`. A row-sparse array keeps the rows that are not all zero bytes.
    pub fn set_dense(&self, table: &[u8], pool: &Pool) -> Result<()> {
        let layout = self.array().layout();
        if !layout.is_sparse() {
            self.write().copy_from_slice(table);
            return Ok(());
        }
        let rows = (0..).zip(table.chunks_exact(layout.row_bytes().max(1)));
        let ids = rows.filter(|(_, row)| row.iter().any(|&byte| byte != 0)).map(|(id, _)| id).collect();
        self.set_rows(Arc::new(Rows::gather(table, ids, layout.row_bytes(), pool)?));
        Ok(())
    }

    /// Makes the array hold what a dense array of the same size does. The two may overlap.
    pub fn copy_from(&self, source: &Claim, pool: &Pool) -> Result<()> {
        if self.array().layout().is_sparse() {
            return self.set_dense(&source.read(), pool);
        }
        self.move_from(source);
        Ok(())
    }
}
