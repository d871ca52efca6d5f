"""Turns the keys and arrays of one call into the lists that the library takes."""

import array as packed
import contextlib
import functools
import operator
from collections.abc import Iterable, Sequence
from ctypes import c_char_p, c_int, c_void_p
from typing import Any, NamedTuple, TypeAlias

from .._library import ArrayHandle, Error, c_array, c_string, call, checked_int
from ..nd._layout import Array
from ..nd._memory import as_numpy, is_cuda_tensor, release_unused, wrap_cuda_tensor, wrap_numpy

Keys: TypeAlias = int | str | Sequence[int] | Sequence[str]
_LISTS = (list, tuple)
_address = operator.attrgetter("_handle.value")


class Entries(NamedTuple):
    """Arrays, and the key of each. A call with many keys makes no Python call for each."""

    keys: Sequence[Any]
    arrays: Sequence[Any]
    # Whether they are all the library's own.
    are_ours: bool


def entries(key: Any, value: Any) -> Entries:
    """Pairs each array with its key. A key may have a list of arrays."""
    if not isinstance(key, _LISTS):
        if not isinstance(value, _LISTS):
            return Entries((key,), (value,), isinstance(value, Array))
        if not value:
            raise ValueError(f"the key {key!r} has no array")
        return Entries((key,) * len(value), value, False)
    if not isinstance(value, _LISTS) or len(key) != len(value):
        raise ValueError(f"{len(key)} keys need a list of {len(key)} arrays, or of {len(key)} lists")
    kinds = set(map(type, value))
    if not any(issubclass(kind, _LISTS) for kind in kinds.union(map(type, key))):
        return Entries(tuple(key), tuple(value), all(issubclass(kind, Array) for kind in kinds))
    parts = list(map(entries, key, value))
    keys = tuple(each for part in parts for each in part.keys)
    return Entries(keys, [array for part in parts for array in part.arrays], False)


def key_names(keys: Keys) -> list[str]:
    """One key or several, as the text by which optimizers and checkpoints name them."""
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str | bytes) else [keys]
    for key in listed:
        if not isinstance(key, str) and not hasattr(key, "__index__"):
            raise TypeError(f"a key is an integer or a string, not {key!r}")
    return [str(key) for key in listed]


def keys(listed: Entries) -> tuple[str, tuple[int, Any]]:
    """The suffix of the function that takes these keys, and its count and array of them."""
    given = listed.keys
    # 1.0 is equal to 1, but is no key.
    if len(given) == 1:
        return (_one_key if type(given[0]) in (int, str) else _keys)(given)
    is_plain = len(given) <= _MOST_CACHED_KEYS and set(map(type, given)) <= {int, str}
    return (_many_keys if is_plain else _keys)(given)


def _keys(given: Sequence[Any]) -> tuple[str, tuple[int, Any]]:
    if given and all(isinstance(key, str) for key in given):
        return "Ex", (len(given), c_array(c_char_p, map(c_string, given)))
    try:
        numbers = [operator.index(key) for key in given]
    except TypeError:
        raise TypeError(f"keys must be all integers or all strings, not {list(given)!r}") from None
    return "", (len(given), c_array(c_int, (checked_int(number, "a key") for number in numbers)))


# A trainer lists the same keys in every step.
_MOST_CACHED_KEYS = 1 << 14
_one_key = functools.lru_cache(maxsize=4096)(_keys)
_many_keys = functools.lru_cache(maxsize=64)(_keys)


class ArrayArguments:
    """Wraps the NumPy arrays and torch tensors of one call in handles, without a copy if it can."""

    def __init__(self) -> None:
        self.wrapped: dict[int, ArrayHandle] = {}
        # Outputs that are not contiguous, each with the copy that the library writes.
        self._staged_outputs: list[tuple[Any, Any]] = []

    def handles(self, listed: Entries, *, written: bool) -> Any:
        """The C array of their handles. List the outputs first, since an input may be one of them."""
        keys, arrays, are_ours = listed
        kind = c_void_p * len(arrays)
        if not are_ours:
            return kind(*[self._handle(key, array, written) for key, array in zip(keys, arrays, strict=True)])
        if len(arrays) == 1:
            return kind(arrays[0]._handle)
        return kind.from_buffer(packed.array("L", map(_address, arrays)))

    def _handle(self, key: object, array: Any, written: bool) -> ArrayHandle:
        if isinstance(array, Array):
            return array._handle
        if id(array) in self.wrapped:
            return self.wrapped[id(array)]
        if is_cuda_tensor(array):
            values = array.detach()
            dense = values.contiguous()
            handle = wrap_cuda_tensor(dense)
        else:
            values = as_numpy(array)
            if written and not values.flags.writeable:
                raise ValueError(f"the output for the key {key!r} is read-only")
            dense = values if values.flags.c_contiguous and values.flags.aligned else values.copy()
            handle = wrap_numpy(dense)
        if written and dense is not values:
            self._staged_outputs.append((values, dense))
        self.wrapped[id(array)] = handle
        return handle

    def finish(self) -> None:
        """Waits until the library has finished with every wrapped array, and fills the outputs."""
        try:
            for address in self.wrapped:
                call("MXNDArrayWaitToWrite", self.wrapped[address])
        except Error:
            self.wait_after_error()
            raise
        for values, dense in self._staged_outputs:
            values[...] = dense
        self.wrapped.clear()
        release_unused()

    def wait_after_error(self) -> None:
        """Waits for whatever a call that failed had started."""
        for handle in self.wrapped.values():
            with contextlib.suppress(Error):
                call("MXNDArrayWaitToWrite", handle)
