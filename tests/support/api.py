"""kvscope's C API through ctypes. `call` reaches any function; the classes cover arrays and stores."""

import copy
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from . import build
from .arrays import Dense, Key, Rows

# numpy has no bfloat16, so its bits travel as uint16.
BFLOAT16 = "uint16"
DTYPES = {
    **dict(enumerate(["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"])),
    12: BFLOAT16,
}
DTYPE_CODES = {name: code for code, name in DTYPES.items()}
CPU, ROW_SPARSE = 1, 1


class Error(Exception):
    """A call failed. The text is MXGetLastError's."""


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(build.LIBRARY))
    loaded.MXGetLastError.restype = c_char_p
    return loaded


def call(function: str, *arguments: Any) -> None:
    """Calls a function of the C API. A str is passed as UTF-8."""
    if library()[function](*(a.encode() if isinstance(a, str) else a for a in arguments)) != 0:
        raise Error(library().MXGetLastError().decode())


def fetch(kind: Any, function: str, *arguments: Any) -> Any:
    """Calls a function whose last argument receives a value of the ctypes type `kind`."""
    out = kind()
    call(function, *arguments, byref(out))
    return out


def vector(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def texts(items: Sequence[Any]) -> tuple[int, Any]:
    """The count and the array of a list of strings."""
    return len(items), vector(c_char_p, [str(item).encode() for item in items])


def pairs(settings: Mapping[str, Any]) -> tuple[int, Any, Any]:
    """The count, keys and values that functions with settings take."""
    keys, values = ([str(item).encode() for item in items] for items in (settings, settings.values()))
    return len(settings), vector(c_char_p, keys), vector(c_char_p, values)


class Array:
    """An NDArrayHandle. A new one holds zeros, or no rows."""

    def __init__(self, shape: Sequence[int], dtype: Any = "float32", *, sparse: bool = False) -> None:
        self.handle = None
        self.shape, self.dtype, self.sparse = tuple(shape), np.dtype(dtype), sparse
        layout = (vector(c_int64, shape), len(shape), CPU, 0, 0, DTYPE_CODES[self.dtype.name])
        if sparse:
            ids = (1, vector(c_int, [DTYPE_CODES["int64"]]), vector(c_int, [1]), vector(c_int64, [0]))
            self.handle = fetch(c_void_p, "MXNDArrayCreateSparseEx64", ROW_SPARSE, *layout, *ids)
        else:
            self.handle = fetch(c_void_p, "MXNDArrayCreateEx64", *layout)

    def __del__(self) -> None:
        library().MXNDArrayFree(self.handle)

    @staticmethod
    def of(value: "Value") -> "Array":
        """An array with a copy of `value`."""
        if isinstance(value, Array):
            return value
        array = Array(value.shape, value.dtype, sparse=isinstance(value, Rows))
        if isinstance(value, Rows):
            for part, values in ((-1, value.values), (0, np.array(value.ids, "int64"))):
                source = Array.of(values)
                call("MXNDArraySyncCopyFromNDArray", array.handle, source.handle, part)
        else:
            value = np.ascontiguousarray(value)
            call("MXNDArraySyncCopyFromCPU", array.handle, c_void_p(value.ctypes.data), c_size_t(value.size))
        return array

    def slice(self, begin: int, end: int) -> "Array":
        """A view of some rows."""
        part = copy.copy(self)
        part.handle = fetch(c_void_p, "MXNDArraySlice", self.handle, begin, end)
        part.shape = (end - begin, *self.shape[1:])
        return part

    def numpy(self) -> Dense:
        """Waits, and copies the elements; of a row-sparse array, those of the rows it holds."""
        if not self.sparse:
            return _read(self.handle, self.dtype)
        rows = fetch(c_void_p, "MXNDArrayGetDataNDArray", self.handle)
        values = _read(rows, self.dtype)
        call("MXNDArrayFree", rows)
        return values

    def view(self) -> Dense:
        """Waits, and gives a dense array's own memory, which lasts as long as the array."""
        call("MXNDArrayWaitToWrite", self.handle)
        address = fetch(c_void_p, "MXNDArrayGetData", self.handle).value
        memory = (ctypes.c_char * (int(np.prod(self.shape)) * self.dtype.itemsize)).from_address(address)
        return np.ctypeslib.as_array(memory).view(self.dtype).reshape(self.shape)


def _read(handle: Any, dtype: Any) -> Dense:
    count, extents = c_int(), ctypes.POINTER(c_int64)()
    call("MXNDArrayGetShapeEx64", handle, byref(count), byref(extents))
    values = np.empty(extents[: count.value], dtype)
    call("MXNDArraySyncCopyToCPU", handle, c_void_p(values.ctypes.data), c_size_t(values.size))
    return values


Value = Dense | Rows | Array


class Step(NamedTuple):
    number: int
    workers: int
    place: int
    newcomers: int
    is_newcomer: bool


class _StepStruct(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *zip(Step._fields, (c_uint64, c_uint32, c_uint32, c_uint32, c_int), strict=True),
    )


class Store:
    """A KVStoreHandle. `push` and the `…_into` calls return at once; the other transfers wait."""

    def __init__(self, store_type: str) -> None:
        self.handle = fetch(c_void_p, "MXKVStoreCreate", store_type)
        self.rank: int = fetch(c_int, "MXKVStoreGetRank", self.handle).value
        self.num_workers: int = fetch(c_int, "MXKVStoreGetGroupSize", self.handle).value
        self._layouts: dict[Key, tuple[tuple[int, ...], Any]] = {}

    def call(self, function: str, *arguments: Any) -> None:
        """Calls a function whose first argument is the store."""
        call(function, self.handle, *arguments)

    def close(self) -> None:
        handle, self.handle = self.handle, None
        call("MXKVStoreFree", handle)

    def barrier(self) -> None:
        self.call("MXKVStoreBarrier")

    def wait(self) -> None:
        call("MXNDArrayWaitAll")

    def init(self, key: Key, value: Value) -> None:
        self._transfer("MXKVStoreInit", key, [value])
        self._layouts[key] = value.shape, value.dtype

    def push(self, key: Key, value: Value, priority: int = 0) -> None:
        self._transfer("MXKVStorePush", key, [value], priority)

    def pull_into(self, key: Key, out: Array) -> None:
        self._transfer("MXKVStorePull", key, [out], 0)

    def pull(self, key: Key) -> Dense:
        out = Array(*self._layouts[key])
        self.pull_into(key, out)
        return out.numpy()

    def pull_rows(self, key: Key, ids: Sequence[int]) -> Dense:
        out = Array(*self._layouts[key], sparse=True)
        self._transfer("MXKVStorePullRowSparse", key, [out, np.array(ids, "int64")], 0)
        return out.numpy()

    def pushpull(self, key: Key, value: Value) -> Dense:
        out = Array(value.shape, value.dtype)
        self.pushpull_into(key, value, out)
        return out.numpy()

    def pushpull_into(self, key: Key, value: Value, out: Array) -> None:
        self._transfer("MXKVStorePushPull", key, [value, out], 0, key_lists=2)

    def _transfer(self, function: str, key: Key, values: list[Value], *rest: int, key_lists: int = 1) -> None:
        keys = vector(c_char_p, [key.encode()]) if isinstance(key, str) else vector(c_int, [key])
        arrays = [Array.of(value) for value in values]
        handles = [vector(c_void_p, [array.handle]) for array in arrays]
        self.call(function + "Ex" * isinstance(key, str), *[1, keys] * key_lists, *handles, *rest)

    def set_optimizer(self, name: str, settings: Mapping[str, Any]) -> None:
        self.call("KVScopeSetOptimizer", name, *pairs(settings))

    def set_key_optimizer(self, keys: Sequence[Key], name: str | None, settings: Mapping[str, Any]) -> None:
        self.call("KVScopeSetKeyOptimizer", *texts(keys), name, *pairs(settings))

    def update_key_optimizer(self, keys: Sequence[Key], settings: Mapping[str, Any]) -> None:
        self.call("KVScopeUpdateKeyOptimizer", *texts(keys), *pairs(settings))

    def update_optimizer(self, settings: Mapping[str, Any]) -> None:
        self.call("KVScopeUpdateOptimizer", *pairs(settings))

    def next_step(self) -> Step:
        step = _StepStruct(ctypes.sizeof(_StepStruct))
        self.call("KVScopeNextStep", byref(step))
        return Step(step.number, step.workers, step.place, step.newcomers, bool(step.is_newcomer))

    def members(self) -> list[int]:
        ranks = (c_uint32 * self.num_workers)()
        count = fetch(c_size_t, "KVScopeGetMembers", self.handle, ranks, c_size_t(len(ranks)))
        return list(ranks[: count.value])

    def contributors(self, key: Key) -> int:
        return int(fetch(c_uint32, "KVScopeGetContributors", self.handle, str(key)).value)

    def average(self, keys: Sequence[Key] | None = None) -> None:
        self.call("KVScopeAverageKeys", *((0, None) if keys is None else texts(keys)))

    def is_late(self) -> bool:
        return bool(fetch(c_int, "KVScopeIsLate", self.handle).value)

    def compress(self, threshold: float) -> None:
        self.call("MXKVStoreSetGradientCompression", *pairs({"type": "2bit", "threshold": threshold}))

    def send_command(self, head: int, body: str) -> None:
        self.call("MXKVStoreSendCommmandToServers", head, body)

    def configure_server_profiler(self, **settings: Any) -> None:
        self.call("MXKVStoreSetServerProfilerConfig", *pairs(settings))

    def run_server_profiler(self, running: bool) -> None:
        self.call("MXKVStoreSetServerProfilerState", int(running))


def refusal(action: Callable[..., Any], *arguments: Any, **options: Any) -> str:
    """The message with which `action` fails. It must fail."""
    try:
        action(*arguments, **options)
    except Error as error:
        return str(error)
    raise AssertionError(f"{action} succeeded")
