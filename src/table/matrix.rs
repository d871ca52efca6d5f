//! Rows of floats in a caller's memory, which may be some columns of a wider array.

use crate::base::{Result, ensure};

#[derive(Clone, Copy)]
pub struct Matrix<Floats> {
    floats: Floats,
    rows: usize,
    width: usize,
    stride: usize,
}

impl<Floats> Matrix<Floats> {
    /// `floats` reach from the start of the first row to the end of the last.
    pub fn new(floats: Floats, rows: usize, width: usize, stride: usize) -> Self {
        Self { floats, rows, width, stride }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn check_shape(&self, what: &str, rows: usize, width: usize) -> Result<()> {
        ensure!(
            (self.rows, self.width) == (rows, width),
            "{what} has {} rows of width {}; expected {rows} of width {width}",
            self.rows,
            self.width
        );
        Ok(())
    }
}

impl<'a> Matrix<&'a [f32]> {
    #[inline]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.floats[row * self.stride..][..self.width]
    }
}

impl Matrix<&mut [f32]> {
    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.floats[row * self.stride..][..self.width]
    }
}
