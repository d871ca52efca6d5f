"""Stock MXNet's store behind the interface of `api.Store`, so that one test runs on either.

Only workers import this, because loading MXNet takes a second or more.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from .arrays import Dense, Key, Rows

SCHEDULES = {
    "factor": mx.lr_scheduler.FactorScheduler,
    "multifactor": mx.lr_scheduler.MultiFactorScheduler,
    "poly": mx.lr_scheduler.PolyScheduler,
    "cosine": mx.lr_scheduler.CosineScheduler,
}


def optimizer(name: str, settings: Mapping[str, Any]) -> Any:
    """MXNet's optimizer for the arguments of KVScopeSetOptimizer. Multipliers take integer keys."""
    groups: dict[str, dict[str, Any]] = {"": {}, "lr_scheduler": {}, "lr_mult": {}, "wd_mult": {}}
    for setting, value in settings.items():
        group, _, part = setting.rpartition(".")
        groups[group][part] = value
    own = groups[""]
    if schedule := own.get("lr_scheduler"):
        groups["lr_scheduler"].setdefault("base_lr", own.get("learning_rate"))
        own["lr_scheduler"] = SCHEDULES[schedule](**groups["lr_scheduler"])
    made = mx.optimizer.create(name, **own)
    made.set_lr_mult({int(key): factor for key, factor in groups["lr_mult"].items()})
    made.set_wd_mult({int(key): factor for key, factor in groups["wd_mult"].items()})
    return made


def dense(value: Dense) -> Any:
    """What `mx.nd.array` does, without the indexing that takes most of its time."""
    array = mx.nd.empty(value.shape, dtype=value.dtype)
    array._sync_copyfrom(value)
    return array


def ndarray(value: Dense | Rows) -> Any:
    if not isinstance(value, Rows):
        return dense(value)
    if len(value.ids) == 0:
        return mx.nd.sparse.zeros("row_sparse", value.shape, dtype=value.dtype)
    parts = (dense(value.values), dense(np.array(value.ids, "int64")))
    return mx.nd.sparse.row_sparse_array(parts, shape=value.shape, dtype=value.dtype)


class Store:
    """`mxnet` is the unmodified store."""

    def __init__(self, store_type: str) -> None:
        self.mxnet = mx.kv.create(store_type)
        self.rank: int = self.mxnet.rank
        self.num_workers: int = self.mxnet.num_workers
        self._layouts: dict[Key, dict[str, Any]] = {}

    def close(self) -> None:
        self.wait()
        del self.mxnet

    def barrier(self) -> None:
        self.mxnet._barrier()

    def wait(self) -> None:
        mx.nd.waitall()

    def init(self, key: Key, value: Dense | Rows) -> None:
        self.mxnet.init(key, ndarray(value))
        self._layouts[key] = {"shape": value.shape, "dtype": value.dtype}

    def push(self, key: Key, value: Dense | Rows) -> None:
        self.mxnet.push(key, ndarray(value))

    def pull(self, key: Key) -> Dense:
        out = mx.nd.zeros(**self._layouts[key])
        self.mxnet.pull(key, out)
        return np.asarray(out.asnumpy())

    def pull_rows(self, key: Key, ids: Sequence[int]) -> Dense:
        out = mx.nd.sparse.zeros("row_sparse", **self._layouts[key])
        self.mxnet.row_sparse_pull(key, out, row_ids=dense(np.array(ids, "int64")))
        return np.asarray(out.data.asnumpy())

    def pushpull(self, key: Key, value: Dense) -> Dense:
        array = ndarray(value)
        self.mxnet.pushpull(key, array)
        return np.asarray(array.asnumpy())

    def set_optimizer(self, name: str, settings: Mapping[str, Any]) -> None:
        self.mxnet.set_optimizer(optimizer(name, settings))

    def compress(self, threshold: float) -> None:
        self.mxnet.set_gradient_compression({"type": "2bit", "threshold": threshold})

    def send_command(self, head: int, body: str) -> None:
        self.mxnet._send_command_to_servers(head, body)

    def configure_server_profiler(self, **settings: Any) -> None:
        mx.profiler.set_config(profile_process="server", **settings)

    def run_server_profiler(self, running: bool) -> None:
        mx.profiler.set_state("run" if running else "stop", profile_process="server")
