"""The functions of `nd` that make arrays, or share them with other libraries."""

from typing import Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike

from .._library import call, enum_index
from ._context import Context
from ._dense import NDArray, allocate, copy_of
from ._dlpack import from_capsule
from ._layout import STORAGE_TYPES, NumpyArray, Shape
from ._memory import as_numpy, is_cuda_tensor, is_torch_tensor, release_unused, wrap_cuda_tensor, wrap_numpy
from .sparse import RowSparseNDArray
from .sparse import zeros as sparse_zeros


@overload
def zeros(
    shape: Shape, ctx: Context | None = None, dtype: DTypeLike = None, stype: Literal["default"] | None = None
) -> NDArray: ...
@overload
def zeros(
    shape: Shape, ctx: Context | None = None, dtype: DTypeLike = None, stype: str = ...
) -> NDArray | RowSparseNDArray: ...
def zeros(
    shape: Shape, ctx: Context | None = None, dtype: DTypeLike = None, stype: str | None = None
) -> NDArray | RowSparseNDArray:
    """An array of zeros, by default dense and of float32."""
    if stype is not None and enum_index(stype, "stype", *STORAGE_TYPES):
        return sparse_zeros(stype, shape, ctx, dtype)
    return allocate(shape, dtype, ctx)


# The library's new arrays are always zero.
empty = zeros


def full(shape: Shape, val: float, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    made = zeros(shape, ctx, dtype)
    made[:] = val
    return made


def ones(shape: Shape, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    return full(shape, 1, ctx, dtype)


def array(source_array: Any, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    """A copy. As in MXNet it is of float32, unless `dtype` is given or the source is an NDArray."""
    if dtype is None:
        dtype = source_array.dtype if isinstance(source_array, NDArray) else np.float32
    return copy_of(np.asarray(source_array, dtype), ctx)


def from_numpy(ndarray: NumpyArray) -> NDArray:
    """An array that shares the memory of a NumPy array, so that a store can use it in the background.

    Call the result's `wait_to_read` before reading that memory, and `wait_to_write` before changing it.
    """
    values = as_numpy(ndarray)
    if not values.flags.c_contiguous:
        raise ValueError(f"cannot share an array that is not contiguous: its strides are {values.strides}")
    if not values.flags.writeable:
        raise ValueError("cannot share a read-only array")
    return NDArray(wrap_numpy(values))


def from_dlpack(tensor: Any) -> NDArray:
    """As `from_numpy`, for a DLPack capsule or an object with `__dlpack__`, on the CPU or a GPU."""
    # Their own exports refuse some that can be shared, such as a tensor that requires a gradient.
    if is_cuda_tensor(tensor):
        return NDArray(wrap_cuda_tensor(tensor))
    if isinstance(tensor, np.ndarray) or is_torch_tensor(tensor):
        return from_numpy(tensor)
    return NDArray(from_capsule(tensor.__dlpack__() if hasattr(tensor, "__dlpack__") else tensor))


def to_dlpack_for_read(data: NDArray) -> Any:
    return data.to_dlpack_for_read()


def to_dlpack_for_write(data: NDArray) -> Any:
    return data.to_dlpack_for_write()


def waitall() -> None:
    """Waits for every operation, and raises an error that no other call has."""
    call("MXNDArrayWaitAll")
    release_unused()
