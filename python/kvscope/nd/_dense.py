"""Dense arrays. The library holds the memory and orders the waits; NumPy does the arithmetic.

For an array on a GPU, NumPy works on a copy.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from ctypes import c_int64, c_size_t, c_void_p
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from .._library import ArrayHandle, call, call_out
from ._context import CPU, GPU, Context, follow_torch_streams
from ._dlpack import to_capsule
from ._layout import Array, NumpyArray, Shape, c_shape, create, dtype_code
from ._memory import numpy_view


def allocate(shape: Shape, dtype: DTypeLike, ctx: Context | None = None) -> "NDArray":
    """An array of zeros."""
    return NDArray(create(ctx, "MXNDArrayCreateEx64", c_shape(shape), (0, dtype_code(dtype))))


def copy_of(values: NumpyArray, ctx: Context | None = None) -> "NDArray":
    copy = allocate(values.shape, values.dtype, ctx)
    with copy._changing(needs_old=False) as new:
        new[...] = values
    return copy


def _operand(value: Any) -> Any:
    if isinstance(value, NDArray):
        return value._read()
    return value.asnumpy() if isinstance(value, Array) else value


def _operator(function: np.ufunc, *, reflected: bool = False) -> Callable[["NDArray", Any], "NDArray"]:
    def apply(self: "NDArray", other: Any) -> "NDArray":
        operands = [self._read(), _operand(other)]
        result = allocate(np.broadcast_shapes(*map(np.shape, operands)), self.dtype, self.context)
        with result._changing(needs_old=False) as values:
            function(*operands[:: -1 if reflected else 1], out=values, casting="unsafe")
        return result

    return apply


def _in_place(function: np.ufunc) -> Callable[["NDArray", Any], "NDArray"]:
    def apply(self: "NDArray", other: Any) -> "NDArray":
        with self._changing() as values:
            function(values, _operand(other), out=values, casting="unsafe")
        return self

    return apply


class NDArray(Array):
    """A dense array. Using its values waits for the store operations that were given it.

    The result of arithmetic has the array's own type, as in MXNet.
    """

    stype = "default"
    # Makes NumPy leave `np.float32(2) * array` to this class.
    __array_priority__ = 1000.0

    @classmethod
    def _from_dense(cls, values: NumpyArray, ctx: Context) -> "NDArray":
        return copy_of(values, ctx)

    def _memory(self) -> NumpyArray:
        if self._is_on_gpu:
            raise TypeError(f"the CPU cannot reach the memory of an array on {self.context}")
        return numpy_view(
            call_out(c_void_p, "MXNDArrayGetData", self._handle), self.shape, self.dtype, self._handle
        )

    def _read(self) -> NumpyArray:
        if self._is_on_gpu:
            values = np.empty(self.shape, self.dtype)
            self._copy_values("MXNDArraySyncCopyToCPU", values)
            return values
        self.wait_to_read()
        return self._memory()

    def _write(self) -> NumpyArray:
        self.wait_to_write()
        return self._memory()

    @contextlib.contextmanager
    def _changing(self, *, needs_old: bool = True) -> Iterator[NumpyArray]:
        """The values, to change. Without `needs_old`, every one must be set."""
        if not self._is_on_gpu:
            yield self._write()
            return
        values = self._read() if needs_old else np.empty(self.shape, self.dtype)
        yield values
        self._copy_values("MXNDArraySyncCopyFromCPU", values)

    def _copy_values(self, function: str, values: NumpyArray) -> None:
        follow_torch_streams()
        call(function, self._handle, c_void_p(values.ctypes.data), c_size_t(values.size))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def asnumpy(self) -> NumpyArray:
        """A copy of the values."""
        return self._read().copy()

    def asscalar(self) -> Any:
        """The only element."""
        return self._read().item()

    def _copy_to(self, ctx: Context) -> Self:
        return type(self)(copy_of(self._read(), ctx)._handle)

    def to_dlpack_for_read(self) -> Any:
        """Waits for the operations that write the array, and gives a DLPack capsule over its memory."""
        self.wait_to_read()
        return to_capsule(self._handle, self.dtype)

    def to_dlpack_for_write(self) -> Any:
        """As `to_dlpack_for_read`, but it also waits for the operations that read the array."""
        self.wait_to_write()
        return to_capsule(self._handle, self.dtype)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # The library's own work has ended when this returns, so the caller's stream need not wait for it.
        if (stream is not None and not self._is_on_gpu) or dl_device not in (None, self.__dlpack_device__()):
            where = self.context if self._is_on_gpu else "the CPU"
            raise BufferError(
                f"the NDArray is on {where}, but stream is {stream} and dl_device is {dl_device}"
            )
        return (self.copy() if copy else self).to_dlpack_for_write()

    def __dlpack_device__(self) -> tuple[int, int]:
        return (GPU, self.context.device_id) if self._is_on_gpu else (CPU, 0)

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> NumpyArray:
        if copy is False:
            raise ValueError("NumPy can only copy an NDArray; to share memory, start from nd.from_numpy")
        return np.array(self._read(), dtype)

    def __reduce__(self) -> tuple[Callable[..., "NDArray"], tuple[NumpyArray, Context]]:
        return copy_of, (self.asnumpy(), self.context)

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __bool__(self) -> bool:
        return bool(self._read())

    def __getitem__(self, rows: int | slice) -> "NDArray":
        """A view of one row, or of a run of rows."""
        chosen = range(len(self))[rows]
        if isinstance(chosen, int):
            return self._view("MXNDArrayAt64", chosen)
        if chosen.step != 1:
            raise ValueError(f"a view of an NDArray cannot have the step {chosen.step}; use asnumpy()")
        return self._view("MXNDArraySlice64", chosen.start, chosen.start + len(chosen))

    def _view(self, function: str, *rows: int) -> "NDArray":
        return NDArray(ArrayHandle.create(function, self._handle, *map(c_int64, rows)))

    def __setitem__(self, index: Any, value: Any) -> None:
        with self._changing() as values:
            values[... if isinstance(index, slice) and index == slice(None) else index] = _operand(value)

    def __repr__(self) -> str:
        where = f" @{self.context}" if self._is_on_gpu else ""
        return f"{self._read()}\n<NDArray {'x'.join(map(str, self.shape))} {self.dtype}{where}>"

    def __neg__(self) -> "NDArray":
        return copy_of(np.asarray(-self._read()), self.context)

    def __hash__(self) -> int:
        return id(self)

    __eq__: Any = _operator(np.equal)
    __ne__: Any = _operator(np.not_equal)
    __add__ = __radd__ = _operator(np.add)
    __mul__ = __rmul__ = _operator(np.multiply)
    __sub__ = _operator(np.subtract)
    __rsub__ = _operator(np.subtract, reflected=True)
    __truediv__ = _operator(np.true_divide)
    __rtruediv__ = _operator(np.true_divide, reflected=True)
    __iadd__ = _in_place(np.add)
    __isub__ = _in_place(np.subtract)
    __imul__ = _in_place(np.multiply)
    __itruediv__ = _in_place(np.true_divide)
