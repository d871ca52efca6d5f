"""DLPack capsules, in which Python libraries hand each other the tensors that `_memory` describes."""

import ctypes
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any

import numpy as np

from .._library import ArrayHandle, DLPackHandle, call_out
from ._memory import DLManagedTensor, type_code, wrap_tensor

# A capsule keeps only a pointer to its name, and may outlive this module.
_UNUSED, _USED = _NAMES = b"dltensor", b"used_dltensor"
ctypes.pythonapi.Py_IncRef(py_object(_NAMES))

# Prototypes of our own, because other libraries change those of `ctypes.pythonapi`.
_has_name = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_set_name = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_new = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_get_destructor = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetDestructor", ctypes.pythonapi))

# DLPack prescribes what a capsule's destructor does, so NumPy's serves for any tensor. One written as a
# ctypes callback would lose an exception that was being raised when the capsule was dropped.
_DESTRUCTOR = _get_destructor(np.zeros(1).__dlpack__())


def to_capsule(handle: ArrayHandle, dtype: np.dtype[Any]) -> Any:
    """A capsule that shares a dense array's memory and keeps it alive."""
    address = call_out(c_void_p, "MXNDArrayToDLPack", handle)
    tensor = DLManagedTensor.from_address(address)
    # The C API spells booleans as MXNet does, which other libraries refuse.
    tensor.code, tensor.bits = type_code(dtype), 8 * dtype.itemsize
    return _new(address, _UNUSED, _DESTRUCTOR)


def from_capsule(capsule: object) -> ArrayHandle:
    """A library array over a capsule's tensor. The capsule is used up, unless this fails."""
    if _has_name(capsule, _USED):
        raise ValueError("the DLPack capsule has been used already; each can make only one array")
    if not _has_name(capsule, _UNUSED):
        raise TypeError(f"expected a DLPack capsule or an object with __dlpack__, not {capsule!r}")
    address = _pointer(capsule, _UNUSED)
    owner = DLPackHandle()
    handle = wrap_tensor(DLManagedTensor.from_buffer_copy(DLManagedTensor.from_address(address)), owner)
    _set_name(capsule, _USED)
    owner.value = address
    return handle
