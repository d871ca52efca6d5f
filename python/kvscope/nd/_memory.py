"""Shares memory without a copy: the library's with NumPy, and NumPy's or PyTorch's with the library."""

import contextlib
import ctypes
import sys
from collections import deque
from ctypes import byref, c_bool, c_int, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from .._library import ArrayHandle, c_array, call
from ._context import CPU, GPU, gpus_in_use
from ._layout import BFLOAT16, NumpyArray, dtype_code


class _ArrayInterface:
    """Memory at an address, which lasts as long as its owner."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> None:
        self.owner = owner
        layout = {"shape": shape, "typestr": dtype.str, "descr": dtype.descr}
        self.__array_interface__ = {"version": 3, "data": (address, False), **layout}


def numpy_view(
    address: int | None, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object
) -> NumpyArray:
    """A NumPy array over contiguous memory. It keeps `owner` alive."""
    return np.asarray(_ArrayInterface(address, shape, dtype, owner)) if address else np.empty(shape, dtype)


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_cuda_tensor(value: Any) -> bool:
    return is_torch_tensor(value) and bool(value.is_cuda)


def numpy_dtype(tensor: Any) -> np.dtype[Any]:
    """The element type of a torch tensor on any device."""
    return as_numpy(sys.modules["torch"].empty(0, dtype=tensor.dtype, device="cpu")).dtype


def as_numpy(array: Any) -> NumpyArray:
    """The memory of a NumPy array or a torch tensor."""
    if isinstance(array, np.ndarray):
        return array
    if not is_torch_tensor(array):
        raise TypeError(f"expected a kvscope or NumPy array or a torch tensor, not {_type_name(array)}")
    torch = sys.modules["torch"]
    if array.device.type != "cpu" or array.layout != torch.strided:
        raise TypeError(f"expected a dense tensor on the CPU, not a {array.layout} one on {array.device}")
    if array.dtype == torch.bfloat16:
        return np.asarray(array.detach().view(torch.int16).numpy()).view(BFLOAT16)
    return np.asarray(array.detach().numpy())


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


_Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class DLManagedTensor(ctypes.Structure):
    """DLPack's struct, with the structs inside it written out."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("context", c_void_p),
        ("deleter", _Deleter),
    )


# DLPack's codes for NumPy's kinds. The only record type that passes `dtype_code` is bfloat16.
_KINDS = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}
_wrapped: dict[int, tuple[DLManagedTensor, object]] = {}
# The library may call a deleter on its own thread with a lock held, where no destructor may run. So ours
# only queues the tensor for `release_unused`. It is never freed, since arrays can outlive this module.
_released: deque[int] = deque()
_deleter = _Deleter(_released.append)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_deleter))


def type_code(dtype: np.dtype[Any]) -> int:
    """DLPack's code for an element type that the library supports."""
    dtype_code(dtype)
    return _KINDS[dtype.kind]


def wrap_numpy(values: NumpyArray) -> ArrayHandle:
    """A library array over contiguous values, which stay alive for as long as it uses them."""
    return _wrap(values, values.ctypes.data, (CPU, 0), values.dtype)


def wrap_cuda_tensor(tensor: Any) -> ArrayHandle:
    """The same for a torch tensor on a GPU."""
    if tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"expected a dense tensor, not a {tensor.layout} one")
    if not tensor.is_contiguous():
        raise ValueError(f"cannot share a tensor that is not contiguous: its strides are {tensor.stride()}")
    # A view of its own keeps the memory, even if the tensor is given other data.
    return _wrap(tensor.detach(), tensor.data_ptr(), (GPU, tensor.device.index), numpy_dtype(tensor))


def _wrap(owner: Any, address: int, device: tuple[int, int], dtype: np.dtype[Any]) -> ArrayHandle:
    element = type_code(dtype), 8 * dtype.itemsize, 1
    return wrap_tensor(
        DLManagedTensor(address, *device, owner.ndim, *element, c_array(c_int64, owner.shape)), owner
    )


def wrap_tensor(tensor: DLManagedTensor, owner: object) -> ArrayHandle:
    """A library array over a tensor, whose deleter it replaces. It keeps `owner` alive instead."""
    release_unused()
    tensor.deleter = _deleter
    handle = ArrayHandle()
    _wrapped[ctypes.addressof(tensor)] = tensor, owner
    try:
        call("MXNDArrayFromDLPackEx", byref(tensor), c_bool(False), byref(handle))
    finally:
        if not handle.value:
            del _wrapped[ctypes.addressof(tensor)]
    if tensor.device_type == GPU:
        gpus_in_use.add(tensor.device_id)
    return handle


def release_unused() -> None:
    """Drops the references to memory that the library has finished with."""
    # Another thread may take the last one first.
    with contextlib.suppress(IndexError):
        while _released:
            _wrapped.pop(_released.popleft(), None)
