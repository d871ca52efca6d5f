//! Backends written in C, given as a table of callbacks.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Arc;

use super::guard::api;
use super::handles::{KVStoreHandle, store};
use super::pointer::{self, c_string, slice, text};
use super::process::runtime;
use crate::base::{Error, Result, ensure, error};
use crate::store::backend::{Backend, Tensor};

/// A dense array that a backend reads and replaces. It lasts until the callback returns.
#[repr(C)]
pub struct KVScopeTensor {
    /// The size of this struct. Later versions add fields only at the end.
    pub struct_size: usize,
    /// The elements, in row-major order.
    pub data: *mut c_void,
    pub elements: usize,
    pub bytes: usize,
    /// Numbered as for `MXNDArrayCreateEx`.
    pub dtype: c_int,
    pub ndim: usize,
    pub shape: *const usize,
}

/// A backend's callbacks. Each returns null on success, or else a message that lasts until its next
/// call. A store makes one call at a time. An integer key arrives as its decimal digits.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KVScopeBackend {
    /// Set it to `sizeof(KVScopeBackend)`. Later versions add fields only at the end.
    pub struct_size: usize,
    /// Passed to `create`.
    pub context: *mut c_void,
    /// Makes a store: sets `*state`, which the other callbacks get, and `*rank` and `*workers`, which
    /// start as 0 and 1. It may be null, and then the state is `context`.
    pub create: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            state: *mut *mut c_void,
            rank: *mut c_int,
            workers: *mut c_int,
        ) -> *const c_char,
    >,
    /// Ends a store. It may be null.
    pub destroy: Option<unsafe extern "C" fn(state: *mut c_void)>,
    /// Replaces `value` with rank 0's.
    pub broadcast: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            key: *const c_char,
            value: *const KVScopeTensor,
        ) -> *const c_char,
    >,
    /// Replaces `value` with the sum of every worker's or, under an optimizer, with the updated weights.
    pub pushpull: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            key: *const c_char,
            value: *const KVScopeTensor,
            priority: c_int,
        ) -> *const c_char,
    >,
    /// Takes the arguments of `KVScopeSetOptimizer`. It is null if the backend has no optimizer.
    pub set_optimizer: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            name: *const c_char,
            n: c_int,
            keys: *const *const c_char,
            vals: *const *const c_char,
        ) -> *const c_char,
    >,
    /// Saves the optimizer's state. It may be null.
    pub save: Option<unsafe extern "C" fn(state: *mut c_void, path: *const c_char) -> *const c_char>,
    /// Loads the optimizer's state. It may be null.
    pub load: Option<unsafe extern "C" fn(state: *mut c_void, path: *const c_char) -> *const c_char>,
}

// SAFETY: the pointers are only handed back, one call at a time, on a thread that called the store.
unsafe impl Send for KVScopeBackend {}
// SAFETY: as above.
unsafe impl Sync for KVScopeBackend {}

/// One store of a C backend. The table's `context` has become the store's state.
struct Callbacks {
    table: KVScopeBackend,
    rank: c_int,
    workers: c_int,
}

/// What a callback's return value says.
unsafe fn outcome(message: *const c_char) -> Result<()> {
    unsafe { pointer::bytes(message, "message") }
        .map_or(Ok(()), |message| Err(Error::new(String::from_utf8_lossy(message))))
}

fn present<T>(callback: Option<T>, name: &str) -> Result<T> {
    callback.ok_or_else(|| error!("it has no {name} callback"))
}

fn describe(value: &mut Tensor) -> KVScopeTensor {
    let shape = &value.layout.shape;
    KVScopeTensor {
        struct_size: size_of::<KVScopeTensor>(),
        data: value.bytes.as_mut_ptr().cast(),
        elements: shape.elements(),
        bytes: value.bytes.len(),
        dtype: value.layout.dtype.code(),
        ndim: shape.extents().len(),
        shape: shape.extents().as_ptr(),
    }
}

impl Backend for Callbacks {
    fn rank(&self) -> u32 {
        self.rank as u32
    }

    fn workers(&self) -> u32 {
        self.workers.max(0) as u32
    }

    fn broadcast(&mut self, key: &str, value: &mut Tensor) -> Result<()> {
        let (broadcast, key) = (present(self.table.broadcast, "broadcast")?, c_string(key.as_bytes()));
        unsafe { outcome(broadcast(self.table.context, key.as_ptr(), &describe(value))) }
    }

    fn pushpull(&mut self, key: &str, value: &mut Tensor, priority: i32) -> Result<()> {
        let (pushpull, key) = (present(self.table.pushpull, "pushpull")?, c_string(key.as_bytes()));
        unsafe { outcome(pushpull(self.table.context, key.as_ptr(), &describe(value), priority)) }
    }

    fn is_capable(&self, capability: &str) -> bool {
        capability == "optimizer" && self.table.set_optimizer.is_some()
    }

    fn set_optimizer(&mut self, name: &str, settings: &[(String, String)]) -> Result<()> {
        let (set, name) = (present(self.table.set_optimizer, "set_optimizer")?, c_string(name.as_bytes()));
        let texts: Vec<[CString; 2]> =
            settings.iter().map(|(key, value)| [key, value].map(|text| c_string(text.as_bytes()))).collect();
        let (keys, values): (Vec<_>, Vec<_>) =
            texts.iter().map(|[key, value]| (key.as_ptr(), value.as_ptr())).unzip();
        unsafe {
            outcome(set(
                self.table.context,
                name.as_ptr(),
                keys.len() as c_int,
                keys.as_ptr(),
                values.as_ptr(),
            ))
        }
    }

    fn save(&mut self, path: &str) -> Result<()> {
        unsafe {
            outcome(present(self.table.save, "save")?(self.table.context, c_string(path.as_bytes()).as_ptr()))
        }
    }

    fn load(&mut self, path: &str) -> Result<()> {
        unsafe {
            outcome(present(self.table.load, "load")?(self.table.context, c_string(path.as_bytes()).as_ptr()))
        }
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        if let Some(destroy) = self.table.destroy {
            unsafe { destroy(self.table.context) };
        }
    }
}

/// Registers a table, which may be that of an earlier or a later version.
pub(super) unsafe fn register(name: &str, backend: *const KVScopeBackend) -> Result<()> {
    let (size, mut table) =
        (unsafe { slice(backend.cast::<usize>(), 1, "backend") }?[0], KVScopeBackend::default());
    let is_plausible = size >= std::mem::offset_of!(KVScopeBackend, set_optimizer)
        && size.is_multiple_of(size_of::<usize>());
    ensure!(is_plausible, "the backend's struct_size is {size}; set it to sizeof(KVScopeBackend)");
    unsafe {
        pointer::copy(
            backend.cast(),
            (&raw mut table).cast(),
            size.min(size_of::<KVScopeBackend>()),
            "backend",
        )
    }?;
    ensure!(
        table.broadcast.is_some() && table.pushpull.is_some(),
        "a backend needs its broadcast and pushpull callbacks"
    );
    let create = move || -> Result<Box<dyn Backend>> {
        let (mut table, mut rank, mut workers) = (table, 0, 1);
        if let Some(create) = table.create {
            unsafe { outcome(create(table.context, &mut table.context, &mut rank, &mut workers)) }?;
        }
        Ok(Box::new(Callbacks { table, rank, workers }))
    };
    runtime().backends.register(name, Arc::new(create))
}

/// Makes `MXKVStoreCreate` know a store type `name`, in any letter case. The table is copied. The
/// name is letters, digits and underscores, and must be new. See docs/backends.md.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeRegisterBackend(
    name: *const c_char,
    backend: *const KVScopeBackend,
) -> c_int {
    api!(KVScopeRegisterBackend, || unsafe { register(text(name, "name")?, backend) })
}

/// Stores 1 in `*out` if the store has an optional ability, and otherwise 0. One is `optimizer`:
/// whether `KVScopeSetOptimizer` works. Without it, update the weights locally. The other is `elastic`:
/// whether workers may join and leave its job.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeIsCapable(
    handle: KVStoreHandle,
    capability: *const c_char,
    out: *mut c_int,
) -> c_int {
    api!(KVScopeIsCapable, || unsafe {
        pointer::out(out, "out")?
            .set(store(handle)?.is_capable(&text(capability, "capability")?.to_ascii_lowercase()).into())
    })
}
