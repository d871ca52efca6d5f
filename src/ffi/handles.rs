//! The handles of arrays and stores. A call keeps its object alive even if another thread frees it.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use parking_lot::Mutex;

use super::device::Device;
use super::slots::{Kind, Slots};
use crate::base::limits::ensure_memory;
use crate::base::{Result, error};
use crate::engine::Array;
use crate::store::{Store, Tables};

/// An array. Free it with `MXNDArrayFree`.
pub type NDArrayHandle = *mut c_void;
/// A store. Free it with `MXKVStoreFree`.
pub type KVStoreHandle = *mut c_void;

/// About what an array takes besides its elements.
const ARRAY_OVERHEAD: usize = 512;

pub static ARRAYS: Objects<ArrayObject> = Objects::new(Kind::Array);
pub static STORES: Objects<StoreObject> = Objects::new(Kind::Store);

pub struct Objects<T>(Slots<Mutex<Option<Arc<T>>>>);

impl<T> Objects<T> {
    pub const fn new(kind: Kind) -> Self {
        Self(Slots::new(kind))
    }

    pub fn insert(&self, object: T) -> Result<*mut c_void> {
        self.0.insert(|slot| *slot.lock() = Some(Arc::new(object)))
    }

    pub fn get(&self, handle: *mut c_void) -> Result<Arc<T>> {
        self.0.get(handle)?.lock().clone().ok_or_else(|| self.0.refusal(handle))
    }

    /// Ends a handle. As with `free`, a null one is ignored.
    pub fn remove(&self, handle: *mut c_void) -> Result<Option<Arc<T>>> {
        if handle.is_null() { Ok(None) } else { self.0.remove(handle, |slot| slot.lock().take()) }
    }
}

#[derive(Default)]
pub struct ArrayObject {
    /// Absent from the result of `MXNDArrayCreateNone`.
    pub array: Option<Array>,
    pub device: Device,
}

impl ArrayObject {
    pub fn array(&self) -> Result<&Array> {
        self.array.as_ref().ok_or_else(|| error!("the array is empty: it came from MXNDArrayCreateNone"))
    }
}

/// A new handle for `array`.
pub fn export(array: Array, device: Device) -> Result<NDArrayHandle> {
    ensure_memory(ARRAY_OVERHEAD)?;
    ARRAYS.insert(ArrayObject { array: Some(array), device })
}

/// A new handle for an array made from the one behind `handle`.
pub fn derive(handle: NDArrayHandle, make: impl FnOnce(&Array) -> Result<Array>) -> Result<NDArrayHandle> {
    let object = ARRAYS.get(handle)?;
    export(make(object.array()?)?, object.device)
}

pub struct StoreObject {
    pub store: Arc<dyn Store>,
    pub kind: CString,
    pub scheduler_address: Option<CString>,
}

pub fn store(handle: KVStoreHandle) -> Result<Arc<dyn Store>> {
    STORES.get(handle).map(|object| object.store.clone())
}

pub fn tables(handle: KVStoreHandle) -> Result<Arc<Tables>> {
    store(handle)?.tables("hold tables").cloned()
}
