//! The handles of arrays and stores. A call keeps its object alive even if another thread frees it.

use std::ffi::{CString, c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;

use super::table::{Kind, Table};
use crate::base::limits::ensure_memory;
use crate::base::{Result, bail, ensure, error};
use crate::engine::Array;
use crate::store::Store;

/// An array. Free it with `MXNDArrayFree`.
pub type NDArrayHandle = *mut c_void;
/// A store. Free it with `MXKVStoreFree`.
pub type KVStoreHandle = *mut c_void;

/// About what an array takes besides its elements.
const ARRAY_OVERHEAD: usize = 512;

pub static ARRAYS: Objects<ArrayObject> = Objects(Table::new(Kind::Array));
pub static STORES: Objects<StoreObject> = Objects(Table::new(Kind::Store));

pub struct Objects<T>(Table<Mutex<Option<Arc<T>>>>);

impl<T> Objects<T> {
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

/// MXNet's device type and number. All memory is the CPU's, so they are only remembered.
#[derive(Clone, Copy, Default)]
pub struct Device(pub c_int, pub c_int);

impl Device {
    pub(super) const CPU: Device = Device(1, 0);

    pub fn new(dev_type: c_int, dev_id: c_int) -> Result<Self> {
        ensure!(dev_id >= 0, "the device id is {dev_id}");
        match dev_type {
            1 | 3 | 5 => Ok(Self(dev_type, dev_id)),
            2 => bail!("a GPU context is not supported; kvscope's arrays live on the CPU (dev_type 1)"),
            _ => bail!("unknown dev_type {dev_type}; expected 1 (CPU)"),
        }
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
