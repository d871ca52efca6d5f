//! Sharing arrays with other libraries through DLPack, without a copy.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::device::{CPU, Device, GPU, PINNED};
use super::guard::api;
use super::handles::{ARRAYS, NDArrayHandle, export};
use super::pointer::{self, slice};
use super::process::runtime;
use crate::base::{Result, ensure, error};
use crate::engine::{Array, Memory, run_deleters};
use crate::tensor::{DType, Layout, Shape};

/// A pointer to DLPack's `DLManagedTensor`.
pub type DLManagedTensorHandle = *mut c_void;

/// DLPack's `DLManagedTensor`, with the structs inside it written out.
#[derive(Clone, Copy)]
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: c_int,
    device_id: c_int,
    ndim: c_int,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Tensor)>,
}

/// A tensor that we made. A pointer to the tensor is one to the whole.
#[repr(C)]
struct Exported {
    tensor: Tensor,
    extents: Vec<i64>,
    array: Array,
}

/// Someone else's tensor, which is given back when this is dropped.
struct Borrowed {
    /// Until the call that takes it has succeeded, it stays the caller's to delete.
    is_taken: Arc<AtomicBool>,
    original: Option<NonNull<Tensor>>,
    copy: Tensor,
}

// SAFETY: DLPack lets any thread call the deleter, and nothing else uses the pointers.
unsafe impl Send for Borrowed {}
// SAFETY: a shared reference allows nothing.
unsafe impl Sync for Borrowed {}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if let Some(deleter) = self.copy.deleter.filter(|_| self.is_taken.load(Relaxed)) {
            // SAFETY: the tensor was handed to us, and this is the only call.
            unsafe { deleter(self.original.map_or(&raw mut self.copy, NonNull::as_ptr)) };
        }
    }
}

fn type_code(dtype: DType) -> (u8, u8) {
    let code = match dtype {
        DType::I8 | DType::I32 | DType::I64 => 0,
        DType::U8 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        // MXNet's spelling, from before DLPack had a code for booleans.
        DType::Bool => return (1, 1),
    };
    (code, 8 * dtype.size() as u8)
}

unsafe extern "C" fn release(tensor: *mut Tensor) {
    // SAFETY: `MXNDArrayToDLPack` made this box, and DLPack calls a deleter once.
    drop(unsafe { Box::from_raw(tensor.cast::<Exported>()) });
    run_deleters();
}

/// The layout and the memory of a tensor whose pointers are valid.
unsafe fn describe(tensor: &Tensor) -> Result<(Layout, NonNull<[u8]>)> {
    let &Tensor { device_type, code, bits, lanes, .. } = tensor;
    ensure!(
        matches!(device_type, CPU | GPU | PINNED),
        "the tensor is on device type {device_type}; expected 1 (CPU), 2 (CUDA) or 3 (pinned)"
    );
    let spelling = if (code, bits) == (6, 8) { type_code(DType::Bool) } else { (code, bits) };
    let dtype = DType::ALL.into_iter().find(|&dtype| type_code(dtype) == spelling && lanes == 1);
    let dtype =
        dtype.ok_or_else(|| error!("unsupported DLPack type: code {code}, {bits} bits, {lanes} lanes"))?;
    let layout =
        Layout::dense(Shape::new(unsafe { slice(tensor.shape, tensor.ndim, "the tensor's shape") }?)?, dtype);
    if layout.bytes() == 0 {
        return Ok((layout, NonNull::slice_from_raw_parts(NonNull::<u64>::dangling().cast(), 0)));
    }
    if !tensor.strides.is_null() {
        let (strides, mut expected) =
            (unsafe { slice(tensor.strides, tensor.ndim, "the tensor's strides") }?, 1);
        for (&stride, &extent) in strides.iter().zip(layout.shape.extents()).rev() {
            ensure!(
                extent == 1 || stride == expected,
                "the tensor is not contiguous: its strides are {strides:?}"
            );
            expected *= extent as i64;
        }
    }
    let start = NonNull::new(tensor.data)
        .and_then(|data| NonNull::new(data.as_ptr().wrapping_add(tensor.byte_offset as usize)));
    let start = start.ok_or_else(|| error!("the tensor's data is a null pointer"))?;
    ensure!(start.addr().get().is_multiple_of(dtype.size()), "the tensor's data is not aligned for {dtype}");
    let memory = NonNull::slice_from_raw_parts(start, layout.bytes());
    Ok((layout, memory))
}

/// Creates a `DLManagedTensor` that shares a dense array's memory and keeps it alive until its
/// deleter is called. Wait for the array before touching the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayToDLPack(
    handle: NDArrayHandle,
    out_dlpack: *mut DLManagedTensorHandle,
) -> c_int {
    api!(MXNDArrayToDLPack, || {
        let (out, object) = (unsafe { pointer::out(out_dlpack, "out_dlpack") }?, ARRAYS.get(handle)?);
        let (array, layout) = (object.array()?.clone(), object.array()?.layout());
        ensure!(!layout.is_sparse(), "DLPack cannot describe a row-sparse array");
        let extents: Vec<i64> = layout.shape.extents().iter().map(|&extent| extent as i64).collect();
        let (code, bits) = type_code(layout.dtype);
        let tensor = Tensor {
            data: array.expose(),
            device_type: if array.is_on_gpu() { GPU } else { CPU },
            device_id: object.device.1,
            ndim: extents.len() as c_int,
            code,
            bits,
            lanes: 1,
            shape: extents.as_ptr(),
            strides: std::ptr::null(),
            byte_offset: 0,
            context: std::ptr::null_mut(),
            deleter: Some(release),
        };
        out.set(Box::into_raw(Box::new(Exported { tensor, extents, array })).cast())
    })
}

/// As `MXNDArrayFromDLPackEx` with `transient_handle` false.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayFromDLPack(
    dlpack: DLManagedTensorHandle,
    out_handle: *mut NDArrayHandle,
) -> c_int {
    unsafe { MXNDArrayFromDLPackEx(dlpack, false, out_handle) }
}

/// Creates an array over the memory of a contiguous CPU or CUDA tensor. On success the array owns the
/// tensor, and calls its deleter, from any thread, when the memory is no longer used. With
/// `transient_handle` the struct itself may go once this returns, and the deleter gets a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayFromDLPackEx(
    dlpack: DLManagedTensorHandle,
    transient_handle: bool,
    out_handle: *mut NDArrayHandle,
) -> c_int {
    api!(MXNDArrayFromDLPack, || {
        let (out, copy) = unsafe {
            (pointer::out(out_handle, "out_handle")?, slice(dlpack.cast::<Tensor>(), 1, "dlpack")?[0])
        };
        let (layout, memory) = unsafe { describe(&copy) }?;
        let device = Device(if copy.device_type == GPU { GPU } else { CPU }, copy.device_id);
        let (engine, copier) = (&runtime().engine, device.copier()?);
        let is_taken = Arc::new(AtomicBool::new(false));
        let original = NonNull::new(dlpack.cast()).filter(|_| !transient_handle);
        let owner = Borrowed { is_taken: is_taken.clone(), original, copy };
        let array = match copier {
            Some(copier) => {
                Array::over_gpu(engine, copier, memory.addr().get() as u64, layout, Box::new(owner))
            }
            // SAFETY: DLPack keeps the memory valid until the deleter is called.
            None => Array::over(engine, unsafe { Memory::borrowed(memory, Box::new(owner)) }, layout)?,
        };
        let handle = export(array, device)?;
        is_taken.store(true, Relaxed);
        out.set(handle)
    })
}

/// Calls a `DLManagedTensor`'s deleter, if it has one. A null tensor is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCallDLPackDeleter(dlpack: DLManagedTensorHandle) -> c_int {
    api!(MXNDArrayCallDLPackDeleter, || {
        if let Some(original) = NonNull::new(dlpack.cast::<Tensor>()) {
            drop(Borrowed {
                is_taken: Arc::new(true.into()),
                original: Some(original),
                copy: unsafe { slice(original.as_ptr(), 1, "dlpack") }?[0],
            });
        }
        Ok(())
    })
}
