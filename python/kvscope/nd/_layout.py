"""Shapes and element types, as the library and NumPy each write them."""

import abc
import operator
from collections.abc import Sequence
from ctypes import POINTER, byref, c_int, c_int64
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .._library import ArrayHandle, c_array, call, call_out, checked_int, enum_index
from ._context import GPU, PINNED, Context, c_context, gpus_in_use

NumpyArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = int | Sequence[int]

# NumPy has no bfloat16. MXNet spells it so too.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
_NAMES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]
DTYPES: dict[int, np.dtype[Any]] = {**dict(enumerate(map(np.dtype, _NAMES))), 12: BFLOAT16}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_code(dtype: DTypeLike) -> int:
    """The library's number for an element type. None means float32, as in MXNet."""
    dtype = np.dtype("float32" if dtype is None else dtype)
    if dtype not in _CODES:
        raise TypeError(f"unsupported dtype {dtype}; expected one of {', '.join(_NAMES)}")
    return _CODES[dtype]


def c_shape(shape: Shape) -> tuple[Any, int]:
    """A shape as a C array and its length."""
    listed = shape if isinstance(shape, Sequence) else [operator.index(shape)]
    return c_array(c_int64, (checked_int(extent, "an extent", 64) for extent in listed)), len(listed)


def create(ctx: object, function: str, before: tuple[Any, ...], after: tuple[Any, ...]) -> ArrayHandle:
    """Calls a function that makes an array, with the context among its arguments."""
    kind, number = c_context(ctx)
    handle = ArrayHandle.create(function, *before, kind, number, *after)
    if kind == GPU:
        gpus_in_use.add(number)
    return handle


# In the order of the library's numbers for them.
STORAGE_TYPES = ("default", "row_sparse")


class Array(abc.ABC):
    """What dense and row-sparse arrays share. There is one subclass for each storage type."""

    stype: ClassVar[str]
    _classes: ClassVar[dict[str, type["Array"]]] = {}

    def __init__(self, handle: ArrayHandle) -> None:
        if not isinstance(handle, ArrayHandle):
            raise TypeError("make an array with kvscope.nd.array, zeros or ones")
        self._handle = handle
        self._is_on_gpu = bool(gpus_in_use) and self.context.device_typeid == GPU

    def __init_subclass__(cls) -> None:
        Array._classes.setdefault(cls.stype, cls)

    @staticmethod
    def _class_for(stype: str) -> type["Array"]:
        enum_index(stype, "stype", *STORAGE_TYPES)
        return Array._classes[stype]

    @staticmethod
    def _from_handle(handle: ArrayHandle) -> "Array":
        return Array._classes[STORAGE_TYPES[call_out(c_int, "MXNDArrayGetStorageType", handle)]](handle)

    @classmethod
    @abc.abstractmethod
    def _from_dense(cls, values: NumpyArray, ctx: Context) -> "Array":
        """An array with a copy of the values."""

    @abc.abstractmethod
    def asnumpy(self) -> NumpyArray:
        """A dense copy of the values."""

    @abc.abstractmethod
    def _copy_to(self, ctx: Context) -> Self: ...

    def tostype(self, stype: str) -> Any:
        """A copy with the storage type `default` or `row_sparse`. The latter leaves out rows of zeros."""
        if stype == self.stype:
            return self.copy()
        return self._class_for(stype)._from_dense(self.asnumpy(), self.context)

    def as_in_context(self, context: Context) -> Any:
        """The array itself if it is there already, and otherwise a copy."""
        return self if context == self.context else self._copy_to(context)

    def copy(self) -> Self:
        return self._copy_to(self.context)

    @property
    def shape(self) -> tuple[int, ...]:
        count, listed = c_int(), POINTER(c_int64)()
        call("MXNDArrayGetShapeEx64", self._handle, byref(count), byref(listed))
        return tuple(listed[: count.value])

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[call_out(c_int, "MXNDArrayGetDType", self._handle)]

    @property
    def context(self) -> Context:
        kind, number = c_int(), c_int()
        call("MXNDArrayGetContext", self._handle, byref(kind), byref(number))
        return Context(kind.value, number.value) if kind.value in (GPU, PINNED) else Context()

    ctx = context

    def wait_to_read(self) -> None:
        """Waits for the operations that write the array, and raises the error of one that failed."""
        call("MXNDArrayWaitToRead", self._handle)

    def wait_to_write(self) -> None:
        """Waits for those that read it too."""
        call("MXNDArrayWaitToWrite", self._handle)
