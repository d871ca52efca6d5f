"""Presents a Python function to a local store as its updater."""

import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p
from typing import Any, TypeAlias

from .._library import ArrayHandle
from ..nd._layout import Array
from ._callbacks import c_callback, has_failed

UpdateFunction: TypeAlias = Callable[[Any, Any, Any], object]

# Weak, so that a function which refers to its store does not keep the store alive.
_updaters: "weakref.WeakValueDictionary[int, Updater]" = weakref.WeakValueDictionary()


class Updater:
    """A store's update function. The store keeps this object for as long as it lives."""

    def __init__(self, function: UpdateFunction) -> None:
        self.function = function
        _updaters[id(self)] = self

    def c_arguments(self) -> tuple[Any, Any, c_void_p]:
        """What MXKVStoreSetUpdaterEx takes after the store."""
        return _FOR_INTEGER_KEYS, _FOR_STRING_KEYS, c_void_p(id(self))


def _update(key: int | bytes, pushed: ArrayHandle, stored: ArrayHandle, context: int) -> None:
    # An updater cannot report a failure, so the library goes on to the call's other keys.
    if not has_failed():
        name = key.decode() if isinstance(key, bytes) else key
        _updaters[context].function(name, Array._from_handle(pushed), Array._from_handle(stored))


_FOR_INTEGER_KEYS = c_callback(_update, None, c_int, ArrayHandle, ArrayHandle, c_void_p)
_FOR_STRING_KEYS = c_callback(_update, None, c_char_p, ArrayHandle, ArrayHandle, c_void_p)
