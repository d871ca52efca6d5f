"""Presents a Python class to the library as a table of callbacks."""

import ctypes
import inspect
import itertools
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from .._library import c_string, call, checked_int
from ..nd._dense import NDArray, copy_of
from ..nd._layout import DTYPES, NumpyArray
from ..nd._memory import numpy_view
from ..optimizer import Optimizer
from ._callbacks import c_callback

# The callback that each method makes.
METHODS = {
    "broadcast": "broadcast",
    "pushpull": "pushpull",
    "set_optimizer": "set_optimizer",
    "save_optimizer_states": "save",
    "load_optimizer_states": "load",
}


class _Tensor(ctypes.Structure):
    """KVScopeTensor."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("data", c_void_p),
        ("elements", c_size_t),
        ("bytes", c_size_t),
        ("dtype", c_int),
        ("ndim", c_size_t),
        ("shape", POINTER(c_size_t)),
    )

    def values(self) -> NumpyArray:
        return numpy_view(self.data, tuple(self.shape[: self.ndim]), DTYPES[self.dtype], None)


# The classes and their instances, by the numbers that the library knows as contexts and states.
_objects: dict[int, Any] = {}
_numbers = itertools.count(1)
_names: set[str] = set()


def _register_object(value: object) -> int:
    number = next(_numbers)
    _objects[number] = value
    return number


def _create(context: int, state: Any, rank: Any, workers: Any) -> None:
    backend = _objects[context]()
    rank[0], workers[0] = checked_int(backend.rank, "rank"), checked_int(backend.num_workers, "num_workers")
    state[0] = _register_object(backend)


def _destroy(state: int) -> None:
    _objects.pop(state).close()


def _exchange(method: Callable[..., object], key: bytes, tensor: Any, priority: int) -> None:
    # The library's memory lasts only for this call, and a backend may well keep what it is given.
    values = tensor.contents.values()
    array: NDArray = copy_of(values)
    method(key.decode(), array, array, priority)
    values[...] = array._read()


def _broadcast(state: int, key: bytes, tensor: Any) -> None:
    _exchange(_objects[state].broadcast, key, tensor, 0)


def _pushpull(state: int, key: bytes, tensor: Any, priority: int) -> None:
    _exchange(_objects[state].pushpull, key, tensor, priority)


def _set_optimizer(state: int, name: bytes, count: int, keys: Any, values: Any) -> None:
    settings = {keys[at].decode(): values[at].decode() for at in range(count)}
    _objects[state].set_optimizer(Optimizer(name.decode(), **settings))


def _save(state: int, path: bytes) -> None:
    _objects[state].save_optimizer_states(os.fsdecode(path))


def _load(state: int, path: bytes) -> None:
    _objects[state].load_optimizer_states(os.fsdecode(path))


def _callback(function: Callable[..., None], *parameters: Any) -> Any:
    return c_callback(function, c_void_p, c_void_p, *parameters)


_CALLBACKS = {
    "create": _callback(_create, POINTER(c_void_p), POINTER(c_int), POINTER(c_int)),
    "destroy": _callback(_destroy),
    "broadcast": _callback(_broadcast, c_char_p, POINTER(_Tensor)),
    "pushpull": _callback(_pushpull, c_char_p, POINTER(_Tensor), c_int),
    "set_optimizer": _callback(_set_optimizer, c_char_p, c_int, POINTER(c_char_p), POINTER(c_char_p)),
    "save": _callback(_save, c_char_p),
    "load": _callback(_load, c_char_p),
}


class _Table(ctypes.Structure):
    """KVScopeBackend."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("context", c_void_p),
        *((name, type(callback)) for name, callback in _CALLBACKS.items()),
    )


def register_backend(klass: Any, methods: set[str]) -> None:
    """Registers a class that defines these of the `METHODS`."""
    # Classes written for MXNet often define every method, and deny the ability in a static one.
    is_static = isinstance(inspect.getattr_static(klass, "is_capable"), staticmethod | classmethod)
    if is_static and not klass.is_capable("optimizer"):
        methods = methods - {"set_optimizer"}
    callbacks = {name: _CALLBACKS[name] for name in ("create", "destroy", *map(METHODS.__getitem__, methods))}
    table = _Table(ctypes.sizeof(_Table), _register_object(klass), **callbacks)
    call("KVScopeRegisterBackend", c_string(klass.__name__), ctypes.byref(table))
    _names.add(klass.__name__.lower())


def is_python_backend(store_type: str) -> bool:
    return store_type in _names
