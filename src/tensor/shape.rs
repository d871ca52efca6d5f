//! Shapes, and the layout that a shape, an element type and a storage type make together.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use super::DType;
use crate::base::{Result, ensure, error};

const MAX_DIMENSIONS: usize = 32;
/// Keeps every size in bytes, for any element type, well inside `isize`.
const MAX_ELEMENTS: usize = isize::MAX as usize / 16;

/// The extent of an array along each axis.
#[derive(Debug, PartialEq, Eq)]
pub struct Shape(SmallVec<[usize; 4]>);

impl Serialize for Shape {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.extents().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&Vec::<u64>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// Every claim clones one, and `SmallVec` would do so an element at a time.
impl Clone for Shape {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl Shape {
    /// A shape with these extents, which must not be negative or absurdly large.
    pub fn new<T>(extents: &[T]) -> Result<Self>
    where
        T: Copy + TryInto<usize> + fmt::Debug,
    {
        let count = extents.len();
        ensure!(count <= MAX_DIMENSIONS, "a shape has at most {MAX_DIMENSIONS} dimensions, not {count}");
        let converted: Option<SmallVec<[usize; 4]>> = extents.iter().map(|&n| n.try_into().ok()).collect();
        let converted = converted.ok_or_else(|| error!("the shape {extents:?} has a negative extent"))?;
        let elements = converted.iter().try_fold(1usize, |product, &n| product.checked_mul(n.max(1)));
        ensure!(elements.is_some_and(|n| n <= MAX_ELEMENTS), "the shape {extents:?} is too large");
        Ok(Self(converted))
    }

    /// The extent along each axis.
    pub fn extents(&self) -> &[usize] {
        &self.0
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.0.iter().product()
    }

    /// The extent along the first axis.
    pub fn rows(&self) -> usize {
        self.0.first().copied().unwrap_or(1)
    }

    /// The number of elements in one row.
    pub fn row_width(&self) -> usize {
        self.0.iter().skip(1).product()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let extents: Vec<String> = self.0.iter().map(usize::to_string).collect();
        write!(f, "({})", extents.join(", "))
    }
}

/// How an array holds its elements, numbered as in MXNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum StorageType {
    /// Every element.
    Dense = 0,
    /// Some rows; the rest are zero.
    RowSparse = 1,
}

/// Everything about an array but its values.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Layout {
    pub shape: Shape,
    pub dtype: DType,
    pub storage: StorageType,
}

impl Layout {
    /// The layout of a dense array.
    pub fn dense(shape: Shape, dtype: DType) -> Self {
        Self { shape, dtype, storage: StorageType::Dense }
    }

    /// The size of all the elements, stored or not.
    pub fn bytes(&self) -> usize {
        self.shape.elements() * self.dtype.size()
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> usize {
        self.shape.row_width() * self.dtype.size()
    }

    /// Whether only some rows are stored.
    pub fn is_sparse(&self) -> bool {
        self.storage == StorageType::RowSparse
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let storage = if self.is_sparse() { "row-sparse " } else { "" };
        write!(f, "{storage}{} {}", self.dtype, self.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_shapes_are_refused() {
        let message = |extents: &[i64]| Shape::new(extents).unwrap_err().to_string();
        assert!(message(&[3, -1]).contains("negative"));
        assert!(message(&[1 << 40, 1 << 40]).contains("too large"));
        assert!(message(&[0, 1 << 40, 1 << 40]).contains("too large"));
        assert!(message(&[1; 33]).contains("at most 32"));
    }
}
