//! Dense arrays: creating, copying, waiting, describing and viewing.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};

use bytemuck::{Pod, cast_slice_mut};

use super::device::{Device, GPU};
use super::guard::api;
use super::handles::{ARRAYS, ArrayObject, NDArrayHandle, derive, export};
use super::pointer::{self, slice};
use super::process::runtime;
use crate::base::{Result, ensure, error};
use crate::engine::Array;
use crate::tensor::{DType, Layout, Shape, StorageType};

/// An array of zeros. `out` must be null or valid.
pub(super) unsafe fn create(
    shape: Shape,
    storage: StorageType,
    device: [c_int; 2],
    dtype: c_int,
    out: *mut NDArrayHandle,
) -> Result<()> {
    let (out, device) = (unsafe { pointer::out(out, "out") }?, Device::new(device[0], device[1])?);
    let layout = Layout { shape, dtype: DType::from_code(dtype)?, storage };
    out.set(export(device.zeros(layout)?, device)?)
}

/// Creates a float32 array, as `MXNDArrayCreateEx` does with `dtype` 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreate(
    shape: *const u32,
    ndim: u32,
    dev_type: c_int,
    dev_id: c_int,
    delay_alloc: c_int,
    out: *mut NDArrayHandle,
) -> c_int {
    unsafe { MXNDArrayCreateEx(shape, ndim, dev_type, dev_id, delay_alloc, DType::F32.code(), out) }
}

/// Creates a dense array of zeros with the `ndim` extents in `shape`.
///
/// `dev_type` is 1 (CPU), 2 (the CUDA GPU `dev_id`), 3 (page-locked, if there is such a GPU) or 5
/// (shared, which is the same as 1). `dtype` is
/// 0 float32, 1 float64, 2 float16, 3 uint8, 4 int32, 5 int8, 6 int64, 7 bool or 12 bfloat16.
/// `delay_alloc` has no effect, because a large array takes memory only as it is filled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreateEx(
    shape: *const u32,
    ndim: u32,
    dev_type: c_int,
    dev_id: c_int,
    delay_alloc: c_int,
    dtype: c_int,
    out: *mut NDArrayHandle,
) -> c_int {
    let _ = delay_alloc;
    api!(MXNDArrayCreateEx, || unsafe {
        create(Shape::new(slice(shape, ndim, "shape")?)?, StorageType::Dense, [dev_type, dev_id], dtype, out)
    })
}

/// As `MXNDArrayCreateEx`, with 64-bit extents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreateEx64(
    shape: *const i64,
    ndim: c_int,
    dev_type: c_int,
    dev_id: c_int,
    delay_alloc: c_int,
    dtype: c_int,
    out: *mut NDArrayHandle,
) -> c_int {
    let _ = delay_alloc;
    api!(MXNDArrayCreateEx64, || unsafe {
        create(Shape::new(slice(shape, ndim, "shape")?)?, StorageType::Dense, [dev_type, dev_id], dtype, out)
    })
}

/// Creates a placeholder with no shape, type or values. It can only be described and freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreateNone(out: *mut NDArrayHandle) -> c_int {
    api!(MXNDArrayCreateNone, || unsafe { pointer::out(out, "out") }?
        .set(ARRAYS.insert(ArrayObject::default())?))
}

/// Frees a handle. The memory lasts until its views and unfinished operations are done with it.
/// A null handle is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayFree(handle: NDArrayHandle) -> c_int {
    api!(MXNDArrayFree, || ARRAYS.remove(handle).map(drop))
}

/// Checks that a copy of `size` elements suits the array, and returns its size in bytes.
fn copied_bytes(array: &Array, size: usize) -> Result<usize> {
    let layout = array.layout();
    ensure!(
        !layout.is_sparse(),
        "a row-sparse array is copied by its parts; see MXNDArraySyncCopyFromNDArray and MXNDArrayGetDataNDArray"
    );
    ensure!(
        size == layout.shape.elements(),
        "the size is {size}, but the shape {} has {} elements",
        layout.shape,
        layout.shape.elements()
    );
    Ok(layout.bytes())
}

/// Waits for the operations that read or write the array, and fills it from `data`. `size` counts
/// elements, and must be the array's own count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArraySyncCopyFromCPU(
    handle: NDArrayHandle,
    data: *const c_void,
    size: usize,
) -> c_int {
    api!(MXNDArraySyncCopyFromCPU, || {
        let object = ARRAYS.get(handle)?;
        let (array, len) = (object.array()?, copied_bytes(object.array()?, size)?);
        if array.is_on_gpu() {
            return array.copy_from(unsafe { slice(data.cast(), len, "data") }?);
        }
        let _access = array.write()?;
        unsafe { pointer::copy(data.cast(), array.memory().as_ptr().cast(), len, "data") }
    })
}

/// Waits for the operations that write the array, and copies it to `data`. `size` counts elements,
/// and must be the array's own count. Fails if one of those operations did.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArraySyncCopyToCPU(
    handle: NDArrayHandle,
    data: *mut c_void,
    size: usize,
) -> c_int {
    api!(MXNDArraySyncCopyToCPU, || {
        let object = ARRAYS.get(handle)?;
        let (array, len) = (object.array()?, copied_bytes(object.array()?, size)?);
        if array.is_on_gpu() {
            return array.copy_to(unsafe { pointer::slice_mut(data.cast::<u8>(), len, "data") }?);
        }
        let _access = array.read()?;
        unsafe { pointer::copy(array.memory().as_ptr().cast(), data.cast(), len, "data") }
    })
}

/// Waits for the operations that write the array. Fails if one of them did.
#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayWaitToRead(handle: NDArrayHandle) -> c_int {
    api!(MXNDArrayWaitToRead, || ARRAYS
        .get(handle)?
        .array
        .iter()
        .try_for_each(|array| array.read().map(drop)))
}

/// Waits for the operations that read or write the array. Fails if one that writes it did.
#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayWaitToWrite(handle: NDArrayHandle) -> c_int {
    api!(MXNDArrayWaitToWrite, || ARRAYS
        .get(handle)?
        .array
        .iter()
        .try_for_each(|array| array.write().map(drop)))
}

/// Waits for every operation issued so far. Fails if one did and no other call has reported that.
#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayWaitAll() -> c_int {
    api!(MXNDArrayWaitAll, || runtime().engine.wait_all())
}

/// Writes an array's extents as `T`s that last until this thread next asks for a shape.
unsafe fn get_shape<N: TryFrom<usize>, T: TryFrom<usize> + Pod>(
    handle: NDArrayHandle,
    out_dim: *mut N,
    out_pdata: *mut *const T,
) -> Result<()> {
    thread_local! {
        static EXTENTS: RefCell<Vec<u64>> = RefCell::default();
    }
    let (out_dim, out_pdata) =
        unsafe { (pointer::out(out_dim, "out_dim")?, pointer::out(out_pdata, "out_pdata")?) };
    let object = ARRAYS.get(handle)?;
    let extents = object.array.as_ref().map_or(&[][..], |array| array.layout().shape.extents());
    let too_large = || error!("the shape {extents:?} does not fit 32 bits; use MXNDArrayGetShapeEx64");
    EXTENTS.with_borrow_mut(|words| {
        words.resize(extents.len(), 0);
        let kept: &mut [T] = cast_slice_mut(words);
        for (slot, &extent) in kept.iter_mut().zip(extents) {
            *slot = extent.try_into().map_err(|_| too_large())?;
        }
        out_dim.set(extents.len().try_into().map_err(|_| too_large())?)?;
        out_pdata.set(kept.as_ptr())
    })
}

/// As `MXNDArrayGetShapeEx`, with unsigned numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetShape(
    handle: NDArrayHandle,
    out_dim: *mut u32,
    out_pdata: *mut *const u32,
) -> c_int {
    api!(MXNDArrayGetShape, || unsafe { get_shape(handle, out_dim, out_pdata) })
}

/// Stores the number of dimensions in `*out_dim` and the address of the extents in `*out_pdata`.
/// They stay valid until this thread next asks for a shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetShapeEx(
    handle: NDArrayHandle,
    out_dim: *mut c_int,
    out_pdata: *mut *const c_int,
) -> c_int {
    api!(MXNDArrayGetShapeEx, || unsafe { get_shape(handle, out_dim, out_pdata) })
}

/// As `MXNDArrayGetShapeEx`, with 64-bit extents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetShapeEx64(
    handle: NDArrayHandle,
    out_dim: *mut c_int,
    out_pdata: *mut *const i64,
) -> c_int {
    api!(MXNDArrayGetShapeEx64, || unsafe { get_shape(handle, out_dim, out_pdata) })
}

/// Stores the address of the array's elements in `*out_pdata`. Call `MXNDArrayWaitToRead` or
/// `MXNDArrayWaitToWrite` before touching them. A dense array's elements never move. For a
/// row-sparse array this waits, and gives its stored rows, to read until it is next written.
/// On a GPU the address is the GPU's, and a row-sparse array has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetData(handle: NDArrayHandle, out_pdata: *mut *mut c_void) -> c_int {
    api!(MXNDArrayGetData, || {
        let (out, object) = (unsafe { pointer::out(out_pdata, "out_pdata") }?, ARRAYS.get(handle)?);
        out.set(match &object.array {
            None => std::ptr::null_mut(),
            Some(array) if array.layout().is_sparse() => {
                ensure!(
                    object.device.0 != GPU,
                    "a row-sparse array's rows have no address on the GPU; use MXNDArrayGetDataNDArray"
                );
                array.read()?.rows().values.as_ptr().cast_mut().cast()
            }
            Some(array) => array.expose().cast(),
        })
    })
}

/// Stores the element type, numbered as for `MXNDArrayCreateEx`, in `*out_dtype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetDType(handle: NDArrayHandle, out_dtype: *mut c_int) -> c_int {
    api!(MXNDArrayGetDType, || {
        let dtype = ARRAYS.get(handle)?.array.as_ref().map_or(-1, |array| array.layout().dtype.code());
        unsafe { pointer::out(out_dtype, "out_dtype") }?.set(dtype)
    })
}

/// Stores the device type and id that the array was created with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetContext(
    handle: NDArrayHandle,
    out_dev_type: *mut c_int,
    out_dev_id: *mut c_int,
) -> c_int {
    api!(MXNDArrayGetContext, || {
        let Device(dev_type, dev_id) = ARRAYS.get(handle)?.device;
        let out_dev_type = unsafe { pointer::out(out_dev_type, "out_dev_type") }?;
        unsafe { pointer::out(out_dev_id, "out_dev_id") }?.set(dev_id)?;
        out_dev_type.set(dev_type)
    })
}

fn row(index: i64) -> Result<usize> {
    index.try_into().map_err(|_| error!("the row {index} is negative"))
}

/// Creates a view of the rows from `slice_begin` up to, but not including, `slice_end`. A view
/// shares its array's memory, and its place in the order of operations.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArraySlice(
    handle: NDArrayHandle,
    slice_begin: u32,
    slice_end: u32,
    out: *mut NDArrayHandle,
) -> c_int {
    unsafe { MXNDArraySlice64(handle, slice_begin.into(), slice_end.into(), out) }
}

/// As `MXNDArraySlice`, with 64-bit rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArraySlice64(
    handle: NDArrayHandle,
    slice_begin: i64,
    slice_end: i64,
    out: *mut NDArrayHandle,
) -> c_int {
    api!(MXNDArraySlice, || unsafe { pointer::out(out, "out") }?
        .set(derive(handle, |array| array.slice(row(slice_begin)?, row(slice_end)?))?))
}

/// Creates a view of row `idx`, without the first dimension. A vector's row has the shape (1).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayAt(handle: NDArrayHandle, idx: u32, out: *mut NDArrayHandle) -> c_int {
    unsafe { MXNDArrayAt64(handle, idx.into(), out) }
}

/// As `MXNDArrayAt`, with a 64-bit row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayAt64(handle: NDArrayHandle, idx: i64, out: *mut NDArrayHandle) -> c_int {
    api!(MXNDArrayAt, || unsafe { pointer::out(out, "out") }?
        .set(derive(handle, |array| array.at(row(idx)?))?))
}

fn reshape(handle: NDArrayHandle, codes: &[i64], reverse: bool) -> Result<NDArrayHandle> {
    derive(handle, |array| array.reshape(array.layout().shape.reshaped(codes, reverse)?))
}

/// Creates a view with the `ndim` extents in `dims`. An extent of 0 copies the array's own, and one
/// extent may be -1 for whatever is left. The view may have fewer elements than the array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayReshape(
    handle: NDArrayHandle,
    ndim: c_int,
    dims: *mut c_int,
    out: *mut NDArrayHandle,
) -> c_int {
    api!(MXNDArrayReshape, || unsafe {
        let codes: Vec<i64> = slice(dims, ndim, "dims")?.iter().map(|&code| code.into()).collect();
        pointer::out(out, "out")?.set(reshape(handle, &codes, false)?)
    })
}

/// As `MXNDArrayReshape`, with 64-bit extents. Also, -2 copies all remaining extents, -3 merges the
/// next two, and -4 splits the next into the two that follow. `reverse` matches from the right.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayReshape64(
    handle: NDArrayHandle,
    ndim: c_int,
    dims: *mut i64,
    reverse: bool,
    out: *mut NDArrayHandle,
) -> c_int {
    api!(MXNDArrayReshape64, || unsafe {
        pointer::out(out, "out")?.set(reshape(handle, slice(dims, ndim, "dims")?, reverse)?)
    })
}
