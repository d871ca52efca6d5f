//! Stores that others provide. A backend moves one dense array at a time, and the library does the rest.

mod adapter;
mod contract;
mod registry;
mod teststore;

pub(super) use self::adapter::BackendStore;
pub use self::contract::{Backend, Tensor};
pub use self::registry::Registry;
