//! Growing tables: making them, stepping them, and reading and writing their rows.

use std::ffi::{c_char, c_int};

use super::guard::api;
use super::handles::{KVStoreHandle, store, tables};
use super::lookup::KVScopeMatrix;
use super::pointer::{self, optional_texts, settings, slice, slice_mut, text, texts, versioned};
use crate::base::ensure;

/// What `KVScopeGetTableStats` tells of a table. Each number is for all servers together.
#[repr(C)]
pub struct KVScopeTableStats {
    /// Set this to `sizeof(KVScopeTableStats)` before the call.
    pub struct_size: usize,
    /// The rows that it holds.
    pub rows: u64,
    /// The memory of those rows, their optimizer's state, their index and the candidates.
    pub bytes: u64,
    /// Its steps so far, with those before a loaded checkpoint.
    pub steps: u64,
    /// The rows that this job has created.
    pub created: u64,
    /// The rows that it has dropped to make room.
    pub evicted: u64,
    /// The rows that it has dropped after `expire_after` steps without use.
    pub expired: u64,
    /// The ids that are being counted towards `admit_after`.
    pub candidates: u64,
}

/// Creates a table with a row of `width` floats for any 64-bit id. It starts empty, and a row is made at its id's first
/// use in training. Every worker makes the same call; none waits for the others. No key may have the same name.
///
/// docs/tables.md explains the `n` settings: `init` (`normal`, `uniform` or `constant`) with `init.mean` and `init.std`,
/// `init.low` and `init.high`, or `init.value`; `seed`; `dtype` (`float32`, `float16` or `bfloat16`); `absent`
/// (`initial` or `zeros`); `admit_after` and `max_candidates`; `expire_after`; `max_rows`, `max_bytes` and `when_full`
/// (`evict` or `refuse`).
///
/// Give the table an optimizer by naming it in `KVScopeSetKeyOptimizer`; the store's does not apply. The job must
/// have no stock MXNet nodes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeCreateTable(
    handle: KVStoreHandle,
    name: *const c_char,
    width: u32,
    n: c_int,
    keys: *const *const c_char,
    vals: *const *const c_char,
) -> c_int {
    api!(KVScopeCreateTable, || unsafe {
        let name = text(name, "name")?;
        ensure!(!store(handle)?.has_key(name), "cannot create the table {name:?}: a key has that name");
        tables(handle)?.create(name, width, &settings(n, keys, vals)?)
    })
}

/// Sends the gradients that `KVScopeLookupBackward` has gathered for `num` tables, and forgets them. The servers
/// apply their average over the workers to the rows that they touch.
///
/// In a synchronous store every worker steps every table, with or without gradients, and its later lookups see the
/// result. The call waits only for these tables' previous step, and keeps the gradients if it fails. If the step fails later, the next call that waits for one of
/// them says so, and does nothing else. Some servers may have applied it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeStepTables(
    handle: KVStoreHandle,
    num: u32,
    names: *const *const c_char,
) -> c_int {
    api!(KVScopeStepTables, || tables(handle)?.step(&unsafe { texts(num, names, "names") }?))
}

/// Says that this worker has run out of data. The others' steps of these tables go on without it, and still divide by
/// the number of all workers, until each has made this call too. It returns at once. This worker's next use of one
/// of the tables waits for that moment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeJoinTables(
    handle: KVStoreHandle,
    num: u32,
    names: *const *const c_char,
) -> c_int {
    api!(KVScopeJoinTables, || tables(handle)?.join(&unsafe { texts(num, names, "names") }?))
}

/// Stores in `out[i]` the Euclidean norm of the gradient that this worker has gathered for table `i` since its last
/// step, or 0 if there is none. It is not finite if any element is not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetTableGradientNorms(
    handle: KVStoreHandle,
    num: u32,
    names: *const *const c_char,
    out: *mut f64,
) -> c_int {
    api!(KVScopeGetTableGradientNorms, || {
        let norms = tables(handle)?.gradient_norms(&unsafe { texts(num, names, "names") }?)?;
        unsafe { slice_mut(out, num, "out") }.map(|out| out.copy_from_slice(&norms))
    })
}

/// Multiplies the gradients that this worker has gathered for `num` tables by a finite `factor`, as clipping and loss
/// scaling need. A factor of 0 discards them, whatever they hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeScaleTableGradients(
    handle: KVStoreHandle,
    num: u32,
    names: *const *const c_char,
    factor: f32,
) -> c_int {
    api!(KVScopeScaleTableGradients, || {
        tables(handle)?.scale_gradients(&unsafe { texts(num, names, "names") }?, factor)
    })
}

/// Waits for this worker's steps of a table, and fills in `*out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetTableStats(
    handle: KVStoreHandle,
    name: *const c_char,
    out: *mut KVScopeTableStats,
) -> c_int {
    api!(KVScopeGetTableStats, || {
        let struct_size = unsafe { versioned(out.cast_const(), 1, "out") }?[0].struct_size;
        let stats = tables(handle)?.stats(unsafe { text(name, "name") }?)?;
        unsafe { pointer::out(out, "out") }?.set(KVScopeTableStats {
            struct_size,
            rows: stats.rows,
            bytes: stats.bytes,
            steps: stats.steps,
            created: stats.created,
            evicted: stats.evicted,
            expired: stats.expired,
            candidates: stats.candidates,
        })
    })
}

/// Waits for this worker's steps of a table, and stores in `*count` how many ids have rows. The first `capacity` of
/// them go to `ids`, ascending as signed integers. A lookup for evaluation reads their rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetTableIds(
    handle: KVStoreHandle,
    name: *const c_char,
    ids: *mut u64,
    capacity: usize,
    count: *mut usize,
) -> c_int {
    api!(KVScopeGetTableIds, || {
        let (room, count) = unsafe { (slice_mut(ids, capacity, "ids")?, pointer::out(count, "count")?) };
        let held = tables(handle)?.ids(unsafe { text(name, "name") }?)?;
        room.iter_mut().zip(&held).for_each(|(place, &id)| *place = id);
        count.set(held.len())
    })
}

/// Waits for this worker's steps of a table, and sets the rows of `values->rows` ids, with fresh optimizer state.
/// Missing rows are made without admission, and count against a cap as any do. One worker makes the call, or all make the same between two steps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeSetTableRows(
    handle: KVStoreHandle,
    name: *const c_char,
    ids: *const u64,
    values: *const KVScopeMatrix,
) -> c_int {
    api!(KVScopeSetTableRows, || unsafe {
        let values = versioned(values, 1, "values")?[0].read("values")?;
        tables(handle)?.set_rows(text(name, "name")?, slice(ids, values.rows(), "ids")?, values)
    })
}

/// Waits for this worker's steps of a table, and drops the rows of those of `num` ids that have one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeRemoveTableRows(
    handle: KVStoreHandle,
    name: *const c_char,
    ids: *const u64,
    num: usize,
) -> c_int {
    api!(KVScopeRemoveTableRows, || unsafe {
        tables(handle)?.remove_rows(text(name, "name")?, slice(ids, num, "ids")?)
    })
}

/// Writes `num` tables, or all if `names` is null, to a plain safetensors file on this machine. Each has the tensors
/// `NAME.ids`, in ascending int64, and `NAME.weight`, with their rows in the table's type. The file replaces any
/// earlier one only once it is whole. One worker makes the call, and needs 8 bytes of memory for each row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeExportTables(
    handle: KVStoreHandle,
    path: *const c_char,
    num: u32,
    names: *const *const c_char,
) -> c_int {
    api!(KVScopeExportTables, || unsafe {
        let names = optional_texts(num, names, "names")?;
        crate::store::export(&*tables(handle)?, text(path, "path")?.as_ref(), names.as_deref())
    })
}
