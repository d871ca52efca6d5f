//! Row-sparse data: some rows of a table, with the rest taken as zero.

use super::{DType, kernels};
use crate::base::{Buffer, Pool, Result, bail, ensure};

/// Row numbers, and the values of those rows back to back.
#[derive(Debug, Default)]
pub struct Rows {
    pub ids: Vec<i64>,
    pub values: Buffer,
}

impl Rows {
    /// Checks that `ids` ascend without repeats and lie inside a table of `table_rows` rows.
    pub fn check_ids(ids: &[i64], table_rows: usize) -> Result<()> {
        if let Some(pair) = ids.windows(2).find(|pair| pair[0] >= pair[1]) {
            let (earlier, later) = (pair[0], pair[1]);
            bail!("row ids must ascend without repeats, but {later} follows {earlier}");
        }
        for &id in ids.first().into_iter().chain(ids.last()) {
            ensure!((0..table_rows as i64).contains(&id), "row {id} is outside a table of {table_rows} rows");
        }
        Ok(())
    }

    /// Checks that these are well-formed rows of a table.
    pub fn check(&self, table_rows: usize, row_bytes: usize) -> Result<()> {
        let (ids, bytes) = (self.ids.len(), self.values.len());
        ensure!(
            ids.checked_mul(row_bytes) == Some(bytes),
            "{ids} row ids do not match {bytes} bytes of values, at {row_bytes} bytes a row"
        );
        Self::check_ids(&self.ids, table_rows)
    }

    /// A copy in a buffer from `pool`.
    pub fn copy(&self, pool: &Pool) -> Result<Self> {
        Ok(Self { ids: self.ids.clone(), values: pool.copy_of(&self.values)? })
    }

    /// Copies the rows `ids` out of a dense table.
    pub fn gather(table: &[u8], ids: Vec<i64>, row_bytes: usize, pool: &Pool) -> Result<Self> {
        let mut values = pool.take(ids.len() * row_bytes)?;
        let row_of = |&id: &i64| &table[id as usize * row_bytes..][..row_bytes];
        for (at, (row, id)) in values.chunks_exact_mut(row_bytes.max(1)).zip(&ids).enumerate() {
            ids.get(at + kernels::PREFETCHED_ROWS).into_iter().for_each(|id| kernels::prefetch(row_of(id)));
            row.copy_from_slice(row_of(id));
        }
        Ok(Self { ids, values })
    }

    /// The size of one row, or zero if there are none.
    pub fn row_bytes(&self) -> usize {
        self.values.len().checked_div(self.ids.len()).unwrap_or(0)
    }

    /// Each row's number and values.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.ids.iter().map(|&id| id as usize).zip(self.values.chunks_exact(self.row_bytes().max(1)))
    }

    /// Copies these rows into their places in a dense table, and leaves its other rows alone.
    pub fn scatter(&self, table: &mut [u8]) {
        for (id, row) in self.iter() {
            table[id * row.len()..][..row.len()].copy_from_slice(row);
        }
    }

    /// The whole table, of `table_bytes` bytes.
    pub fn to_dense(&self, table_bytes: usize, pool: &Pool) -> Result<Buffer> {
        let mut table = pool.take_zeroed(table_bytes)?;
        self.scatter(&mut table);
        Ok(table)
    }

    /// The sum of two sets of rows, over their union.
    pub fn sum(&self, other: &Rows, dtype: DType, pool: &Pool) -> Result<Self> {
        let row_bytes = self.row_bytes().max(other.row_bytes());
        let mut ids = [&self.ids[..], &other.ids[..]].concat();
        // The stable sort merges two ascending runs in one pass.
        ids.sort();
        ids.dedup();
        let mut values = pool.take(ids.len() * row_bytes)?;
        let (mut left, mut right) = (self.iter().peekable(), other.iter().peekable());
        for (row, &id) in values.chunks_exact_mut(row_bytes.max(1)).zip(&ids) {
            let here = |&(next, _): &(usize, &[u8])| next == id as usize;
            let mut parts = left.next_if(here).into_iter().chain(right.next_if(here));
            if let Some((_, first)) = parts.next() {
                row.copy_from_slice(first);
            }
            if let Some((_, second)) = parts.next() {
                kernels::add(dtype, row, second);
            }
        }
        Ok(Self { ids, values })
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice;

    use super::*;

    fn rows(ids: &[i64], values: &[f32]) -> Rows {
        Rows { ids: ids.to_vec(), values: Buffer::copy_of(cast_slice(values)).unwrap() }
    }

    #[test]
    fn a_sum_covers_the_union_of_rows() {
        let pool = Pool::default();
        let sum = rows(&[0, 3], &[1., 2., 3., 4.]).sum(&rows(&[1, 3], &[5., 6., 7., 8.]), DType::F32, &pool);
        let sum = sum.unwrap();
        assert_eq!(sum.ids, [0, 1, 3]);
        let table = sum.to_dense(32, &pool).unwrap();
        assert_eq!(cast_slice::<_, f32>(&table), [1., 2., 5., 6., 0., 0., 10., 12.]);
    }

    #[test]
    fn malformed_rows_are_refused() {
        let message = |ids: &[i64]| rows(ids, &[0.; 2]).check(5, 4).unwrap_err().to_string();
        assert!(message(&[2, 2]).contains("2 follows 2"));
        assert!(message(&[-1, 2]).contains("row -1 is outside"));
        assert!(message(&[1, 5]).contains("row 5 is outside a table of 5 rows"));
        assert!(message(&[1]).contains("do not match"));
    }
}
