"""Dense arrays. The library holds the memory and orders the waits; NumPy does the arithmetic."""

import math
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._library import ArrayHandle, call_out
from ._dlpack import to_capsule
from ._layout import CPU, Array, NumpyArray, Shape, c_shape, dtype_code
from ._memory import numpy_view


class Context:
    """The CPU, which is the only device."""

    def __repr__(self) -> str:
        return "cpu(0)"


_CPU = Context()


def cpu(device_id: int = 0) -> Context:
    """What MXNet's scripts pass as `ctx`."""
    return _CPU


def check_context(ctx: object) -> None:
    if ctx is not None and ctx is not _CPU:
        raise TypeError(f"ctx is {ctx!r}; expected kvscope.cpu() or None")


def allocate(shape: Shape, dtype: DTypeLike) -> "NDArray":
    """An array of zeros."""
    return NDArray(ArrayHandle.create("MXNDArrayCreateEx64", *c_shape(shape), CPU, 0, 0, dtype_code(dtype)))


def copy_of(values: NumpyArray) -> "NDArray":
    copy = allocate(values.shape, values.dtype)
    copy[...] = values
    return copy


def _operand(value: Any) -> Any:
    if isinstance(value, NDArray):
        return value._read()
    return value.asnumpy() if isinstance(value, Array) else value


def _operator(function: np.ufunc, *, reflected: bool = False) -> Callable[["NDArray", Any], "NDArray"]:
    def apply(self: "NDArray", other: Any) -> "NDArray":
        operands = [self._read(), _operand(other)]
        result = allocate(np.broadcast_shapes(*map(np.shape, operands)), self.dtype)
        function(*operands[:: -1 if reflected else 1], out=result._write(), casting="unsafe")
        return result

    return apply


def _in_place(function: np.ufunc) -> Callable[["NDArray", Any], "NDArray"]:
    def apply(self: "NDArray", other: Any) -> "NDArray":
        values = self._write()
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
    def _from_dense(cls, values: NumpyArray) -> "NDArray":
        return copy_of(values)

    def _memory(self) -> NumpyArray:
        return numpy_view(
            call_out(c_void_p, "MXNDArrayGetData", self._handle), self.shape, self.dtype, self._handle
        )

    def _read(self) -> NumpyArray:
        self.wait_to_read()
        return self._memory()

    def _write(self) -> NumpyArray:
        self.wait_to_write()
        return self._memory()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def asnumpy(self) -> NumpyArray:
        """A copy of the values."""
        return self._read().copy()

    def asscalar(self) -> Any:
        """The only element."""
        return self._read().item()

    def copy(self) -> "NDArray":
        return copy_of(self._read())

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
        if stream is not None or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                f"an NDArray is on the CPU, but stream is {stream} and dl_device is {dl_device}"
            )
        return (self.copy() if copy else self).to_dlpack_for_write()

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> NumpyArray:
        if copy is False:
            raise ValueError("NumPy can only copy an NDArray; to share memory, start from nd.from_numpy")
        return np.array(self._read(), dtype)

    def __reduce__(self) -> tuple[Callable[[NumpyArray], "NDArray"], tuple[NumpyArray]]:
        return copy_of, (self.asnumpy(),)

    def __len__(self) -> int:
        return len(self._memory())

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
        self._write()[... if isinstance(index, slice) and index == slice(None) else index] = _operand(value)

    def __repr__(self) -> str:
        return f"{self._read()}\n<NDArray {'x'.join(map(str, self.shape))} {self.dtype}>"

    def __neg__(self) -> "NDArray":
        return copy_of(np.asarray(-self._read()))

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
