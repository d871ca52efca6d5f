"""Importing this makes `kvstore="kvscope"` work in the Trainer, Module and FeedForward of stock MXNet."""

import ctypes
import itertools
from collections.abc import Mapping
from typing import Any, NoReturn

import mxnet
import numpy as np

from .kv import KVStore, create
from .kv._job import is_expected
from .nd._layout import NumpyArray
from .nd._memory import numpy_view

__all__ = ["KVScope"]

_ADVICE = "use kvstore='dist_sync', which also works with kvscope's servers"


def _memory(arrays: Any, wait: str) -> Any:
    """NumPy arrays over the memory of MXNet's, once its engine has finished with them."""
    if isinstance(arrays, list | tuple):
        return [_memory(array, wait) for array in arrays]
    if not isinstance(arrays, mxnet.nd.NDArray):
        raise TypeError(f"expected an MXNet array, not {type(arrays).__name__}")
    if arrays.stype != "default" or not arrays.context.device_type.startswith("cpu"):
        found = f"{arrays.stype} ones on {arrays.context}"
        raise TypeError(f"kvscope takes dense arrays on the CPU, not {found}; {_ADVICE}")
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

    # Each Trainer or Module makes an instance with keys of its own, all in one store.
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

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"the store 'kvscope' has no separate init, push or pull; {_ADVICE}")

    # Sparse gradients and SVRGModule need these.
    init = push = pull = row_sparse_pull = _refuse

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


class _ModuleStore(KVScope):
    """The store as Module and FeedForward need it. They average over the workers only if its type says so."""

    @property
    def type(self) -> str:
        return "kvscope_dist_sync"


def _replace_create_kvstore(module: Any, store_class: type[KVScope]) -> None:
    """On one device MXNet ignores a name without "dist" in it, and every worker would train alone."""
    stock = module._create_kvstore

    def create_kvstore(kvstore: Any, *arguments: Any, **options: Any) -> Any:
        is_our_name = isinstance(kvstore, str) and kvstore.lower() == "kvscope"
        if is_our_name or (type(kvstore) is KVScope and store_class is not KVScope):
            kvstore = store_class()
        return stock(kvstore, *arguments, **options)

    module._create_kvstore = create_kvstore


def _replace_initialize_kvstore(module: Any) -> None:
    """When the workers update the weights, MXNet leaves each with its own first ones. Give all rank 0's."""
    stock = module._initialize_kvstore

    def initialize_kvstore(
        kvstore: Any, param_arrays: Any, arg_params: Any, param_names: Any, update_on_kvstore: bool
    ) -> None:
        if not isinstance(kvstore, _ModuleStore):
            stock(kvstore, param_arrays, arg_params, param_names, update_on_kvstore)
            return
        for name, on_devices in zip(param_names, param_arrays, strict=True):
            kvstore.broadcast(name, arg_params[name], [arg_params[name], *on_devices])

    module._initialize_kvstore = initialize_kvstore


# Each of these has its own reference to the functions.
_replace_create_kvstore(mxnet.gluon.trainer, KVScope)
for _module in (mxnet.model, mxnet.module.module):
    _replace_create_kvstore(_module, _ModuleStore)
    _replace_initialize_kvstore(_module)
