//! Row-sparse arrays.

use std::ffi::c_int;

use super::array::create;
use super::guard::api;
use super::handles::{ARRAYS, NDArrayHandle, export};
use super::pointer::{self, slice};
use crate::base::{Result, ensure};
use crate::engine::Array;
use crate::tensor::{DType, Shape, StorageType};

unsafe fn check_kind(storage_type: c_int, num_aux: u32, aux_type: *const c_int) -> Result<StorageType> {
    ensure!(
        storage_type == StorageType::RowSparse as c_int,
        "the storage type is {storage_type}; only 1 (row-sparse) is supported"
    );
    let aux_types = unsafe { slice(aux_type, num_aux, "aux_type") }?;
    ensure!(
        aux_types.is_empty() || aux_types == [DType::I64.code()],
        "a row-sparse array has one aux array, of int64 row ids (type 6)"
    );
    Ok(StorageType::RowSparse)
}

fn check_aux_index(i: i64) -> Result<()> {
    ensure!(i == 0, "there is no aux array {i}; a row-sparse array has only 0, its row ids");
    Ok(())
}

/// A handle for the copy of a part of an array, on the array's device.
fn copy_part(handle: NDArrayHandle, copy: fn(&Array) -> Result<Array>) -> Result<NDArrayHandle> {
    let object = ARRAYS.get(handle)?;
    export(object.device.adopt(copy(object.array()?)?)?, object.device)
}

/// Creates a row-sparse array that holds no rows yet. Fill it with `MXNDArraySyncCopyFromNDArray`.
///
/// `storage_type` must be 1, and the one entry of `aux_type` 6 (int64). `aux_ndims` and `aux_shape`
/// have no effect. The other arguments are those of `MXNDArrayCreateEx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreateSparseEx(
    storage_type: c_int,
    shape: *const u32,
    ndim: u32,
    dev_type: c_int,
    dev_id: c_int,
    delay_alloc: c_int,
    dtype: c_int,
    num_aux: u32,
    aux_type: *mut c_int,
    aux_ndims: *mut u32,
    aux_shape: *const u32,
    out: *mut NDArrayHandle,
) -> c_int {
    let _ = (delay_alloc, aux_ndims, aux_shape);
    api!(MXNDArrayCreateSparseEx, || unsafe {
        create(
            Shape::new(slice(shape, ndim, "shape")?)?,
            check_kind(storage_type, num_aux, aux_type)?,
            [dev_type, dev_id],
            dtype,
            out,
        )
    })
}

/// As `MXNDArrayCreateSparseEx`, with 64-bit extents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreateSparseEx64(
    storage_type: c_int,
    shape: *const i64,
    ndim: c_int,
    dev_type: c_int,
    dev_id: c_int,
    delay_alloc: c_int,
    dtype: c_int,
    num_aux: u32,
    aux_type: *mut c_int,
    aux_ndims: *mut c_int,
    aux_shape: *const i64,
    out: *mut NDArrayHandle,
) -> c_int {
    let _ = (delay_alloc, aux_ndims, aux_shape);
    api!(MXNDArrayCreateSparseEx64, || unsafe {
        create(
            Shape::new(slice(shape, ndim, "shape")?)?,
            check_kind(storage_type, num_aux, aux_type)?,
            [dev_type, dev_id],
            dtype,
            out,
        )
    })
}

/// Waits, and copies the values of `handle_src` into a part of `handle_dst`. With `i` -1 they become
/// its values, which for a row-sparse array are the stored rows. With `i` 0 they become its row
/// ids, which must ascend without repeats by the time that it is used.
#[unsafe(no_mangle)]
pub extern "C" fn MXNDArraySyncCopyFromNDArray(
    handle_dst: NDArrayHandle,
    handle_src: NDArrayHandle,
    i: c_int,
) -> c_int {
    api!(MXNDArraySyncCopyFromNDArray, || {
        let (target, source) = (ARRAYS.get(handle_dst)?, ARRAYS.get(handle_src)?);
        let copy =
            if i < 0 { Array::set_values } else { check_aux_index(i.into()).map(|()| Array::set_row_ids)? };
        copy(target.array()?, source.array()?)
    })
}

/// Waits, and fails unless a row-sparse array's ids ascend, lie inside its shape and match its
/// stored rows. The check is always full.
#[unsafe(no_mangle)]
pub extern "C" fn MXNDArraySyncCheckFormat(handle: NDArrayHandle, full_check: bool) -> c_int {
    let _ = full_check;
    api!(MXNDArraySyncCheckFormat, || ARRAYS.get(handle)?.array()?.read()?.view(|_| Ok(())))
}

/// Stores 0 for a dense array, 1 for a row-sparse one and -1 for a placeholder.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetStorageType(
    handle: NDArrayHandle,
    out_storage_type: *mut c_int,
) -> c_int {
    api!(MXNDArrayGetStorageType, || {
        let storage = ARRAYS.get(handle)?.array.as_ref().map_or(-1, |array| array.layout().storage as c_int);
        unsafe { pointer::out(out_storage_type, "out_storage_type") }?.set(storage)
    })
}

/// Stores the type of a row-sparse array's row ids, 6 (int64), in `*out_type`. `i` must be 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetAuxType(handle: NDArrayHandle, i: u32, out_type: *mut c_int) -> c_int {
    unsafe { MXNDArrayGetAuxType64(handle, i.into(), out_type) }
}

/// As `MXNDArrayGetAuxType`, with a 64-bit `i`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetAuxType64(handle: NDArrayHandle, i: i64, out_type: *mut c_int) -> c_int {
    api!(MXNDArrayGetAuxType, || {
        ensure!(ARRAYS.get(handle)?.array()?.layout().is_sparse(), "a dense array has no row ids");
        check_aux_index(i)?;
        unsafe { pointer::out(out_type, "out_type") }?.set(DType::I64.code())
    })
}

/// Waits, and creates a dense copy of a row-sparse array's row ids. `i` must be 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetAuxNDArray(
    handle: NDArrayHandle,
    i: u32,
    out: *mut NDArrayHandle,
) -> c_int {
    unsafe { MXNDArrayGetAuxNDArray64(handle, i.into(), out) }
}

/// As `MXNDArrayGetAuxNDArray`, with a 64-bit `i`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetAuxNDArray64(
    handle: NDArrayHandle,
    i: i64,
    out: *mut NDArrayHandle,
) -> c_int {
    api!(MXNDArrayGetAuxNDArray, || {
        check_aux_index(i)?;
        unsafe { pointer::out(out, "out") }?.set(copy_part(handle, Array::copy_of_row_ids)?)
    })
}

/// Waits, and creates a dense copy of the values: for a row-sparse array, of the rows it holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetDataNDArray(handle: NDArrayHandle, out: *mut NDArrayHandle) -> c_int {
    api!(MXNDArrayGetDataNDArray, || unsafe { pointer::out(out, "out") }?
        .set(copy_part(handle, Array::copy_of_values)?))
}
