"""Row-sparse arrays: tables that hold only some of their rows."""

from ctypes import c_bool, c_int, c_int64
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from .._library import ArrayHandle, c_array, call, enum_index
from ._context import Context
from ._dense import NDArray
from ._layout import STORAGE_TYPES, Array, NumpyArray, Shape, c_shape, create, dtype_code
from ._memory import release_unused, wrap_numpy

__all__ = ["RowSparseNDArray", "row_sparse_array", "zeros"]

_ROW_SPARSE = STORAGE_TYPES.index("row_sparse")
_DATA, _INDICES = -1, 0


class RowSparseNDArray(Array):
    """An array whose rows are zero, except for those in `indices`."""

    stype = "row_sparse"

    @classmethod
    def _from_dense(cls, values: NumpyArray, ctx: Context) -> "RowSparseNDArray":
        ids = np.flatnonzero(values.astype(bool).any(axis=tuple(range(1, values.ndim))))
        return row_sparse_array((np.atleast_1d(values)[ids], ids), values.shape, ctx)

    def _copy_to(self, ctx: Context) -> Self:
        return type(self)(row_sparse_array((self.data, self.indices), self.shape, ctx)._handle)

    @property
    def indices(self) -> NDArray:
        """A copy of the ids of the rows that it holds."""
        return NDArray(ArrayHandle.create("MXNDArrayGetAuxNDArray", self._handle, _INDICES))

    @property
    def data(self) -> NDArray:
        """A copy of those rows."""
        return NDArray(ArrayHandle.create("MXNDArrayGetDataNDArray", self._handle))

    def asnumpy(self) -> NumpyArray:
        """A dense copy."""
        dense = np.zeros(self.shape, self.dtype)
        dense[self.indices._read()] = self.data._read()
        return dense


def zeros(stype: str, shape: Shape, ctx: Context | None = None, dtype: DTypeLike = None) -> RowSparseNDArray:
    """An array with no rows. `stype` must be `row_sparse`."""
    enum_index(stype, "stype", RowSparseNDArray.stype)
    ids = 1, c_array(c_int, [dtype_code(np.int64)]), c_array(c_int, [1]), c_array(c_int64, [0])
    before, after = (_ROW_SPARSE, *c_shape(shape)), (0, dtype_code(dtype), *ids)
    return RowSparseNDArray(create(ctx, "MXNDArrayCreateSparseEx64", before, after))


def row_sparse_array(
    arg1: tuple[Any, Any], shape: Shape, ctx: Context | None = None, dtype: DTypeLike = None
) -> RowSparseNDArray:
    """An array with a copy of `(data, indices)`: some rows, and their ids in ascending order."""
    if not isinstance(arg1, tuple) or len(arg1) != 2:
        raise TypeError("expected the tuple (data, indices)")
    data, indices = arg1
    made = zeros(RowSparseNDArray.stype, shape, ctx, getattr(data, "dtype", None) if dtype is None else dtype)
    for part, values in ((_DATA, np.asarray(data, made.dtype)), (_INDICES, np.asarray(indices, np.int64))):
        call("MXNDArraySyncCopyFromNDArray", made._handle, wrap_numpy(np.ascontiguousarray(values)), part)
    release_unused()
    call("MXNDArraySyncCheckFormat", made._handle, c_bool(True))
    return made
