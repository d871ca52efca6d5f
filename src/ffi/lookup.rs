//! Looking up bags of ids in growing tables, and the backward pass of that.

use std::ffi::{c_char, c_int, c_void};

use super::guard::api;
use super::handles::{KVStoreHandle, Objects, tables};
use super::pointer::{self, slice, slice_mut, text, versioned};
use super::slots::Kind;
use crate::base::{Exclusive, Result, bail, ensure, error};
use crate::store::Lookup;
use crate::table::{Bags, Matrix, Pooling};

/// A lookup in some tables. Free it with `KVScopeFreeLookup`.
pub type KVScopeLookupHandle = *mut c_void;

/// A bag's result is the sum of its rows.
pub const KVSCOPE_POOL_SUM: c_int = 0;
/// A bag's result is the mean of its rows.
pub const KVSCOPE_POOL_MEAN: c_int = 1;
/// The flag of a lookup for evaluation. It creates no row, and counts as no use of one.
pub const KVSCOPE_LOOKUP_EVALUATE: c_int = 1;

static LOOKUPS: Objects<Exclusive<Lookup>> = Objects::new(Kind::Lookup);

/// The bags of ids that a lookup asks of one table. All pointers are to host memory.
#[repr(C)]
pub struct KVScopeBags {
    /// `sizeof(KVScopeBags)`.
    pub struct_size: usize,
    /// The table's name.
    pub table: *const c_char,
    /// The ids of all bags, one bag after another.
    pub ids: *const u64,
    /// How many ids there are.
    pub num_ids: usize,
    /// Where each bag begins in `ids`. The first is 0, and none is less than the one before. If this is null, each id
    /// is a bag.
    pub offsets: *const i64,
    /// How many offsets there are.
    pub num_bags: usize,
    /// A factor for each id's row, or null. It needs `KVSCOPE_POOL_SUM`.
    pub weights: *const f32,
    /// Null, or an id that is left out of every bag. It gets no row.
    pub padding_id: *const u64,
    /// One of `KVSCOPE_POOL_...`. An empty bag gives zeros.
    pub pooling: c_int,
}

/// Rows of floats in host memory.
#[repr(C)]
pub struct KVScopeMatrix {
    /// `sizeof(KVScopeMatrix)`.
    pub struct_size: usize,
    /// The first row.
    pub data: *mut f32,
    /// How many rows there are.
    pub rows: usize,
    /// How many floats each has.
    pub width: usize,
    /// How many floats lie from the start of one row to the next, or 0 for `width`.
    pub stride: usize,
}

impl KVScopeBags {
    unsafe fn read<'a>(&self) -> Result<(&'a str, Bags<'a>)> {
        let pooling = match self.pooling {
            KVSCOPE_POOL_SUM => Pooling::Sum,
            KVSCOPE_POOL_MEAN => Pooling::Mean,
            other => bail!("unknown pooling {other}; expected KVSCOPE_POOL_SUM or KVSCOPE_POOL_MEAN"),
        };
        let bags = unsafe {
            Bags {
                ids: slice(self.ids, self.num_ids, "ids")?,
                offsets: optional(self.offsets, self.num_bags, "offsets")?,
                weights: optional(self.weights, self.num_ids, "weights")?,
                padding: optional(self.padding_id, 1, "padding_id")?.map(|id| id[0]),
                pooling,
            }
        };
        Ok((unsafe { text(self.table, "table") }?, bags))
    }
}

impl KVScopeMatrix {
    /// The stride, and the number of floats from the first to the last.
    fn extent(&self, what: &str) -> Result<(usize, usize)> {
        let Self { rows, width, .. } = *self;
        let stride = if self.stride == 0 { width } else { self.stride };
        ensure!(stride >= width, "the stride of {what} is {stride}, which is less than its width of {width}");
        let len = rows.checked_sub(1).map_or(Some(0), |last| last.checked_mul(stride)?.checked_add(width));
        Ok((stride, len.ok_or_else(|| error!("{what} has {rows} rows of {stride} floats"))?))
    }

    pub(super) unsafe fn read<'a>(&self, what: &str) -> Result<Matrix<&'a [f32]>> {
        let (stride, len) = self.extent(what)?;
        Ok(Matrix::new(unsafe { slice(self.data, len, what) }?, self.rows, self.width, stride))
    }

    unsafe fn write<'a>(&self, what: &str) -> Result<Matrix<&'a mut [f32]>> {
        let (stride, len) = self.extent(what)?;
        Ok(Matrix::new(unsafe { slice_mut(self.data, len, what) }?, self.rows, self.width, stride))
    }
}

unsafe fn optional<'a, T>(pointer: *const T, len: usize, what: &str) -> Result<Option<&'a [T]>> {
    (!pointer.is_null()).then(|| unsafe { slice(pointer, len, what) }).transpose()
}

unsafe fn read_gradients<'a>(
    num: u32,
    gradients: *const KVScopeMatrix,
) -> Result<Vec<Option<Matrix<&'a [f32]>>>> {
    let read = |matrix: &KVScopeMatrix| {
        (!matrix.data.is_null()).then(|| unsafe { matrix.read("gradients[i]") }).transpose()
    };
    unsafe { versioned(gradients, num, "gradients") }?.iter().map(read).collect()
}

fn with_lookup(handle: KVScopeLookupHandle, work: impl FnOnce(&mut Lookup) -> Result<()>) -> Result<()> {
    let outcome = LOOKUPS.get(handle)?.with(work);
    outcome.unwrap_or_else(|| bail!("a signal handler cannot use a lookup that its thread is waiting for"))
}

/// Asks for the rows of `num` tables' bags, in one request for each server, and returns without waiting. A table may
/// come more than once. The bags are copied. If any is malformed, nothing is sent.
///
/// `flags` is 0 or `KVSCOPE_LOOKUP_EVALUATE`. The rows show every step that this worker has made so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeStartLookup(
    handle: KVStoreHandle,
    num: u32,
    bags: *const KVScopeBags,
    flags: c_int,
    out: *mut KVScopeLookupHandle,
) -> c_int {
    api!(KVScopeStartLookup, || {
        ensure!(flags & !KVSCOPE_LOOKUP_EVALUATE == 0, "unknown flags {flags}");
        let (bags, out) = unsafe { (versioned(bags, num, "bags")?, pointer::out(out, "out")?) };
        let bags = bags.iter().map(|bags| unsafe { bags.read() }).collect::<Result<Vec<_>>>()?;
        let lookup = Lookup::start(tables(handle)?, &bags, flags == 0)?;
        out.set(LOOKUPS.insert(Exclusive::new(lookup))?)
    })
}

/// Waits for a lookup's rows, and writes each bag's result to a row of `outputs[i]`, for each of its `num` tables.
/// Outputs may be columns of one array. A lookup is finished once.
///
/// To prefetch, start the next batch's lookup before this batch's step. If this worker has stepped one of the
/// tables more than `max_staleness` times since the start, the rows are fetched again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeFinishLookup(
    lookup: KVScopeLookupHandle,
    max_staleness: u32,
    num: u32,
    outputs: *const KVScopeMatrix,
) -> c_int {
    api!(KVScopeFinishLookup, || with_lookup(lookup, |lookup| {
        let outputs = unsafe { versioned(outputs, num, "outputs") }?;
        // Outputs may interleave, so only one is borrowed at a time.
        lookup.finish(max_staleness, outputs.len(), |at| unsafe { outputs[at].write("outputs[i]") })
    }))
}

/// Takes the gradients of a finished lookup's `num` outputs, and adds those of their rows to what the next
/// `KVScopeStepTables` sends. An output whose gradient has a null `data` has none. If any gradient has the wrong shape,
/// none is added.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeLookupBackward(
    lookup: KVScopeLookupHandle,
    num: u32,
    gradients: *const KVScopeMatrix,
) -> c_int {
    api!(KVScopeLookupBackward, || with_lookup(lookup, |lookup| lookup
        .backward(&unsafe { read_gradients(num, gradients) }?)))
}

/// Takes the same gradients as `KVScopeLookupBackward`, and gives those of the bags' `weights`. For each table,
/// `weight_gradients[i]` is null or has room for one for each id. The rows' gradients stay as they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn KVScopeGetLookupWeightGradients(
    lookup: KVScopeLookupHandle,
    num: u32,
    gradients: *const KVScopeMatrix,
    weight_gradients: *const *mut f32,
) -> c_int {
    api!(KVScopeGetLookupWeightGradients, || with_lookup(lookup, |lookup| unsafe {
        let places = slice(weight_gradients, num, "weight_gradients")?;
        let wanted: Vec<bool> = places.iter().map(|place| !place.is_null()).collect();
        let found = lookup.weight_gradients(&read_gradients(num, gradients)?, &wanted)?;
        places.iter().zip(found).try_for_each(|(&place, values)| {
            slice_mut(place, values.len(), "weight_gradients[i]").map(|room| room.copy_from_slice(&values))
        })
    }))
}

/// Frees a lookup, finished or not. A null handle is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn KVScopeFreeLookup(lookup: KVScopeLookupHandle) -> c_int {
    api!(KVScopeFreeLookup, || LOOKUPS.remove(lookup).map(drop))
}
