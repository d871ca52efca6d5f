"""The ways to make a dense array."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._library import call
from ._dense import Context, NDArray, allocate, check_context, copy_of
from ._layout import NumpyArray, Shape
from ._memory import as_numpy, release_unused, wrap_numpy


def zeros(shape: Shape, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    """An array of zeros, by default of float32."""
    check_context(ctx)
    return allocate(shape, dtype)


def full(shape: Shape, val: float, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    made = zeros(shape, ctx, dtype)
    made[:] = val
    return made


def ones(shape: Shape, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    return full(shape, 1, ctx, dtype)


def array(source_array: Any, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    """A copy. As in MXNet it is of float32, unless `dtype` is given or the source is an NDArray."""
    check_context(ctx)
    if dtype is None:
        dtype = source_array.dtype if isinstance(source_array, NDArray) else np.float32
    return copy_of(np.asarray(source_array, dtype))


def from_numpy(ndarray: NumpyArray) -> NDArray:
    """An array that shares the memory of a NumPy array, so that a store can use it in the background.

    Call the result's `wait_to_read` before reading that memory, and `wait_to_write` before changing it.
    """
    return from_dlpack(ndarray)


def from_dlpack(tensor: Any) -> NDArray:
    """As `from_numpy`, for a torch tensor on the CPU."""
    values = as_numpy(tensor)
    if not values.flags.c_contiguous:
        raise ValueError(f"cannot share an array that is not contiguous: its strides are {values.strides}")
    if not values.flags.writeable:
        raise ValueError("cannot share a read-only array")
    return NDArray(wrap_numpy(values))


def waitall() -> None:
    """Waits for every operation, and raises an error that no other call has."""
    call("MXNDArrayWaitAll")
    release_unused()
