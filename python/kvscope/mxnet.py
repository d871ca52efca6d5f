"""Importing this makes `gluon.Trainer(kvstore="kvscope")` work in stock MXNet."""

import ctypes
import itertools
from collections.abc import Mapping
from typing import Any

import mxnet
import numpy as np

from .kv import KVStore, create
from .kv._job import is_expected
from .nd._layout import NumpyArray
from .nd._memory import numpy_view

__all__ = ["KVScope"]


def _memory(arrays: Any, wait: str) -> Any:
    """NumPy arrays over the memory of MXNet's, once its engine has finished with them."""
    if isinstance(arrays, list | tuple):
        return [_memory(array, wait) for array in arrays]
    if not isinstance(arrays, mxnet.nd.NDArray):
        raise TypeError(f"expected an MXNet array, not {type(arrays).__name__}")
    if arrays.stype != "default" or not arrays.context.device_type.startswith("cpu"):
        raise TypeError(f"kvscope takes dense arrays on the CPU, not {arrays.stype} ones on {arrays.context}")
    library, address = mxnet.base._LIB, ctypes.c_void_p()
    mxnet.base.check_call(getattr(library, wait)(arrays.handle))
    mxnet.base.check_call(library.MXNDArrayGetData(arrays.handle, ctypes.byref(address)))
    values: NumpyArray = numpy_view(address.value, arrays.shape, np.dtype(arrays.dtype), arrays)
    return values


def _inputs(arrays: Any) -> Any:
    return _memory(arrays, "MXNDArrayWaitToRead")


def _outputs(arrays: Any) -> Any:
    return _memory(arrays, "MXNDArrayWaitToWrite")


@mxnet.kv.KVStoreBase.register
class KVScope(mxnet.kv.KVStoreBase):  # type: ignore[misc]
    """Sums MXNet's arrays in place over a `dist_sync` job, or without a launcher in this process alone."""

    # Each Trainer makes an instance and numbers its keys from 0, but a process joins only one job.
    _shared: KVStore | None = None
    _instances = itertools.count()

    def __init__(self) -> None:
        if KVScope._shared is None:
            KVScope._shared = create("dist_sync" if is_expected() else "local")
        self._store, self._number = KVScope._shared, next(self._instances)

    def _key(self, key: Any) -> Any:
        return [*map(self._key, key)] if isinstance(key, list | tuple) else f"{self._number}.{key}"

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        self._store.broadcast(self._key(key), _inputs(value), _outputs(out), priority)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        if out is None:
            self._store.pushpull(self._key(key), _outputs(value), None, priority)
        else:
            self._store.pushpull(self._key(key), _inputs(value), _outputs(out), priority)

    def set_gradient_compression(self, compression_params: Mapping[str, object]) -> None:
        self._store.set_gradient_compression(compression_params)

    @staticmethod
    def is_capable(capability: str) -> bool:
        """MXNet updates the weights itself, so every optimizer of its own works."""
        return False

    @property
    def type(self) -> str:
        return "kvscope"

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def num_workers(self) -> int:
        return self._store.num_workers


def _create_kvstore(kvstore: Any, *arguments: Any) -> Any:
    """On one device Gluon ignores a name without "dist" in it, and every worker would train alone."""
    is_ours = isinstance(kvstore, str) and kvstore.lower() == "kvscope"
    return _stock_create_kvstore(KVScope() if is_ours else kvstore, *arguments)


_stock_create_kvstore = mxnet.gluon.trainer._create_kvstore
mxnet.gluon.trainer._create_kvstore = _create_kvstore
