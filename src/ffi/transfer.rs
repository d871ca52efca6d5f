//! Initialising, pushing and pulling. Each function has a twin, ending in `Ex`, for string keys.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use smallvec::SmallVec;

use super::guard::api;
use super::handles::{ARRAYS, ArrayObject, KVStoreHandle, NDArrayHandle, store};
use super::pointer::{slice, text};
use crate::base::limits::ensure_memory;
use crate::base::{Context, Result};
use crate::engine::Array;
use crate::protocol::Key;
use crate::store::{AnyDevice, TransferList};

/// Most calls list no more keys than this, and allocate nothing for them.
const FEW: usize = 2;
type Few<T> = SmallVec<[T; FEW]>;

/// A key as C passes it.
trait RawKey: Copy {
    unsafe fn read<'a>(self) -> Result<Key<'a>>;
}

impl RawKey for c_int {
    unsafe fn read<'a>(self) -> Result<Key<'a>> {
        Ok(Key::Number(self))
    }
}

impl RawKey for *const c_char {
    unsafe fn read<'a>(self) -> Result<Key<'a>> {
        unsafe { text(self, "keys[i]") }.map(Key::Name)
    }
}

/// Parallel lists of keys and arrays.
struct Listed<'a>(Few<(Key<'a>, Arc<ArrayObject>)>);

impl<'a> Listed<'a> {
    /// `what` names the argument that lists the arrays.
    unsafe fn read<K: RawKey>(
        len: u32,
        keys: *const K,
        arrays: *const NDArrayHandle,
        what: &str,
    ) -> Result<Self> {
        let pairs = unsafe { slice(keys, len, "keys")?.iter().zip(slice(arrays, len, what)?) }.enumerate();
        if pairs.len() > FEW {
            // Each key is listed again as its call is checked and grouped.
            ensure_memory(pairs.len() * 512)?;
        }
        let mut listed = Few::with_capacity(pairs.len());
        for (at, (key, &array)) in pairs {
            listed.push((unsafe { key.read() }?, ARRAYS.get(array).context(|| format!("{what}[{at}]"))?));
        }
        Ok(Self(listed))
    }

    fn entries(&self) -> Result<Few<(Key<'a>, &Array)>> {
        let mut entries = Few::with_capacity(self.0.len());
        for (key, object) in &self.0 {
            entries.push((*key, object.array()?));
        }
        Ok(entries)
    }
}

fn init(handle: KVStoreHandle, values: Listed) -> Result<()> {
    AnyDevice(store(handle)?.transfers("initialise keys")?).init(&values.entries()?)
}

fn push(handle: KVStoreHandle, values: Listed, priority: c_int) -> Result<()> {
    AnyDevice(store(handle)?.transfers("push or pull")?)
        .transfer(&TransferList::new(&values.entries()?, &[]), priority)
}

fn pull(handle: KVStoreHandle, outputs: Listed, priority: c_int, ignore_sparse: bool) -> Result<()> {
    let mut outputs = outputs.entries()?;
    outputs.retain(|(_, output)| !(ignore_sparse && output.layout().is_sparse()));
    AnyDevice(store(handle)?.transfers("push or pull")?).transfer(&TransferList::new(&[], &outputs), priority)
}

fn pull_rows(handle: KVStoreHandle, outputs: Listed, ids: Listed, priority: c_int) -> Result<()> {
    AnyDevice(store(handle)?.transfers("push or pull")?)
        .transfer(&TransferList::rows(&outputs.entries()?, &ids.entries()?), priority)
}

/// Most exchanges are in place, and pass the same lists twice.
unsafe fn push_pull<K: RawKey>(
    handle: KVStoreHandle,
    values @ (len, keys, arrays): (u32, *const K, *const NDArrayHandle),
    outputs: (u32, *const K, *const NDArrayHandle),
    priority: c_int,
) -> Result<()> {
    let exchange =
        |list: &TransferList| AnyDevice(store(handle)?.transfers("push or pull")?).transfer(list, priority);
    let listed = unsafe { Listed::read(len, keys, arrays, "vals") }?;
    if values == outputs {
        return exchange(&TransferList::in_place(&listed.entries()?));
    }
    let outputs = unsafe { Listed::read(outputs.0, outputs.1, outputs.2, "outs") }?;
    exchange(&TransferList::exchange(&listed.entries()?, &outputs.entries()?)?)
}

fn broadcast(handle: KVStoreHandle, values: Listed, outputs: Listed, priority: c_int) -> Result<()> {
    AnyDevice(store(handle)?.transfers("initialise keys")?).broadcast(
        &values.entries()?,
        &outputs.entries()?,
        priority,
    )
}

/// Gives `num` new keys their first values, and with them their shapes and types. A store has
/// integer keys or string keys, never both. In a distributed job every worker must call it, the
/// values are rank 0's, and it returns once all workers have called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreInit(
    handle: KVStoreHandle,
    num: u32,
    keys: *const c_int,
    vals: *mut NDArrayHandle,
) -> c_int {
    api!(MXKVStoreInit, || unsafe { init(handle, Listed::read(num, keys, vals, "vals")?) })
}

/// As `MXKVStoreInit`, with string keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreInitEx(
    handle: KVStoreHandle,
    num: u32,
    keys: *mut *const c_char,
    vals: *mut NDArrayHandle,
) -> c_int {
    api!(MXKVStoreInitEx, || unsafe { init(handle, Listed::read(num, keys, vals, "vals")?) })
}

/// Starts to push `num` values. Those with the same key are summed. A synchronous store updates a
/// key when every worker has pushed it; with no optimizer or updater, their sum replaces it.
///
/// A distributed store returns at once, and reads the arrays later. Operations on one key or one
/// array happen in the order of their calls; among the rest, a higher `priority` goes first. If
/// the push then fails, the key's next pull reports that, or else `MXNDArrayWaitAll`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePush(
    handle: KVStoreHandle,
    num: u32,
    keys: *const c_int,
    vals: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStorePush, || unsafe { push(handle, Listed::read(num, keys, vals, "vals")?, priority) })
}

/// As `MXKVStorePush`, with string keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePushEx(
    handle: KVStoreHandle,
    num: u32,
    keys: *mut *const c_char,
    vals: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStorePushEx, || unsafe { push(handle, Listed::read(num, keys, vals, "vals")?, priority) })
}

/// Starts to pull `num` keys into the arrays in `vals`. Row-sparse arrays are skipped. If the pull
/// fails later, the array's next wait or copy reports that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePull(
    handle: KVStoreHandle,
    num: u32,
    keys: *const c_int,
    vals: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStorePull, || unsafe { pull(handle, Listed::read(num, keys, vals, "vals")?, priority, true) })
}

/// As `MXKVStorePull`, with string keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePullEx(
    handle: KVStoreHandle,
    num: u32,
    keys: *mut *const c_char,
    vals: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStorePullEx, || unsafe { pull(handle, Listed::read(num, keys, vals, "vals")?, priority, true) })
}

/// As `MXKVStorePull`. If `ignore_sparse` is false, a row-sparse array gets every row that is not
/// all zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePullWithSparse(
    handle: KVStoreHandle,
    num: u32,
    keys: *const c_int,
    vals: *mut NDArrayHandle,
    priority: c_int,
    ignore_sparse: bool,
) -> c_int {
    api!(MXKVStorePullWithSparse, || unsafe {
        pull(handle, Listed::read(num, keys, vals, "vals")?, priority, ignore_sparse)
    })
}

/// As `MXKVStorePullWithSparse`, with string keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePullWithSparseEx(
    handle: KVStoreHandle,
    num: u32,
    keys: *mut *const c_char,
    vals: *mut NDArrayHandle,
    priority: c_int,
    ignore_sparse: bool,
) -> c_int {
    api!(MXKVStorePullWithSparseEx, || unsafe {
        pull(handle, Listed::read(num, keys, vals, "vals")?, priority, ignore_sparse)
    })
}

/// Starts to pull some rows of row-sparse keys into the row-sparse arrays in `vals`. Each array in
/// `row_ids` lists the rows for one of them, in any order and with any repeats.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePullRowSparse(
    handle: KVStoreHandle,
    num: u32,
    keys: *const c_int,
    vals: *mut NDArrayHandle,
    row_ids: *const NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStorePullRowSparse, || unsafe {
        pull_rows(
            handle,
            Listed::read(num, keys, vals, "vals")?,
            Listed::read(num, keys, row_ids, "row_ids")?,
            priority,
        )
    })
}

/// As `MXKVStorePullRowSparse`, with string keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePullRowSparseEx(
    handle: KVStoreHandle,
    num: u32,
    keys: *mut *const c_char,
    vals: *mut NDArrayHandle,
    row_ids: *const NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStorePullRowSparseEx, || unsafe {
        pull_rows(
            handle,
            Listed::read(num, keys, vals, "vals")?,
            Listed::read(num, keys, row_ids, "row_ids")?,
            priority,
        )
    })
}

/// Starts to push `vals` and then to pull the updated values into `outs`, in one round trip. The
/// two lists must name the same keys. An output may be its own input; any other input is only read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePushPull(
    handle: KVStoreHandle,
    vnum: u32,
    vkeys: *const c_int,
    onum: u32,
    okeys: *const c_int,
    vals: *mut NDArrayHandle,
    outs: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStorePushPull, || unsafe {
        push_pull(handle, (vnum, vkeys, vals), (onum, okeys, outs), priority)
    })
}

/// As `MXKVStorePushPull`, with string keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStorePushPullEx(
    handle: KVStoreHandle,
    vnum: u32,
    vkeys: *mut *const c_char,
    onum: u32,
    okeys: *mut *const c_char,
    vals: *mut NDArrayHandle,
    outs: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStorePushPullEx, || unsafe {
        push_pull(handle, (vnum, vkeys, vals), (onum, okeys, outs), priority)
    })
}

/// Initialises the keys with `vals`, as `MXKVStoreInit` does, and starts to pull them into `outs`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreBroadcast(
    handle: KVStoreHandle,
    vnum: u32,
    vkeys: *const c_int,
    onum: u32,
    okeys: *const c_int,
    vals: *mut NDArrayHandle,
    outs: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStoreBroadcast, || unsafe {
        broadcast(
            handle,
            Listed::read(vnum, vkeys, vals, "vals")?,
            Listed::read(onum, okeys, outs, "outs")?,
            priority,
        )
    })
}

/// As `MXKVStoreBroadcast`, with string keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXKVStoreBroadcastEx(
    handle: KVStoreHandle,
    vnum: u32,
    vkeys: *mut *const c_char,
    onum: u32,
    okeys: *mut *const c_char,
    vals: *mut NDArrayHandle,
    outs: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    api!(MXKVStoreBroadcastEx, || unsafe {
        broadcast(
            handle,
            Listed::read(vnum, vkeys, vals, "vals")?,
            Listed::read(onum, okeys, outs, "outs")?,
            priority,
        )
    })
}

/// Another name for `MXKVStorePushPull`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeAllreduce(
    handle: KVStoreHandle,
    vnum: u32,
    vkeys: *const c_int,
    onum: u32,
    okeys: *const c_int,
    vals: *mut NDArrayHandle,
    outs: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    unsafe { MXKVStorePushPull(handle, vnum, vkeys, onum, okeys, vals, outs, priority) }
}

/// Another name for `MXKVStorePushPullEx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeAllreduceEx(
    handle: KVStoreHandle,
    vnum: u32,
    vkeys: *mut *const c_char,
    onum: u32,
    okeys: *mut *const c_char,
    vals: *mut NDArrayHandle,
    outs: *mut NDArrayHandle,
    priority: c_int,
) -> c_int {
    unsafe { MXKVStorePushPullEx(handle, vnum, vkeys, onum, okeys, vals, outs, priority) }
}
