//! Element types, shapes, dense and row-sparse data, and the vector kernels over them.

mod dtype;
mod finite;
pub mod kernels;
mod reshape;
mod rows;
mod shape;
mod sum;

pub use dtype::DType;
pub use finite::find_non_finite;
pub use rows::Rows;
pub use shape::{Layout, Shape, StorageType};
pub use sum::{Elements, Sum, View};
