"""PyTorch on kvscope: a DistributedDataParallel hook, an embedding table on the servers, and recording."""

import os
import zlib

import numpy as np
import torch
import torch.distributed

from . import _watch
from ._capture_sink import CaptureSink
from ._library import Error
from ._watch.trace_file import TraceFile
from .kv import KVStore
from .nd import NDArray, sparse, zeros
from .nd._layout import BFLOAT16
from .nd._memory import as_numpy

__all__ = ["Embedding", "HookState", "allreduce_hook", "watch"]

_CAPTURES = CaptureSink()


def watch(directory: str | os.PathLike[str] | None = None) -> None:
    """Records this process's steps, phases, collectives and garbage collections, for `kvscope report`.

    With a `directory`, each worker writes a trace there. Without one, they go into whichever captures of
    kvscope's profiler run. Under `kvscope record`, or after a call with a directory, it does nothing.
    """
    watcher = _watch.current()
    if watcher is None or isinstance(watcher.sink, CaptureSink):
        _watch.install(_CAPTURES if directory is None else TraceFile(os.fspath(directory)))


def _watch_if_capturing(step: int) -> None:
    """A job that nobody profiles is left unpatched."""
    if _watch.current() is None and _CAPTURES.now():
        _watch.install(_CAPTURES, step)


def _tensor(array: NDArray) -> torch.Tensor:
    """Waits for an array, and gives a tensor over its memory."""
    values = array._write()
    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


class _Bucket:
    """A key for one of DistributedDataParallel's buckets, and the library's array for it."""

    def __init__(self, store: KVStore, key: str, gradients: torch.Tensor) -> None:
        self.key, self.array = key, zeros(gradients.shape, dtype=as_numpy(gradients).dtype)
        store.broadcast(key, self.array, self.array)
        self.tensor = _tensor(self.array)


class HookState:
    """What `allreduce_hook` keeps for one model. Models that share a store need different names."""

    def __init__(self, store: KVStore, name: str = "bucket") -> None:
        self._store, self._name, self._scale = store, name, 1 / store.num_workers
        self._buckets: dict[int, _Bucket] = {}
        self._key_count = 0
        self._in_flight: list[tuple[_Bucket, torch.futures.Future[torch.Tensor]]] = []
        self._steps = 0
        _watch_if_capturing(0)

    def _bucket(self, index: int, gradients: torch.Tensor) -> _Bucket:
        if self._store._optimizers.default:
            raise Error(
                "allreduce_hook needs plain sums, but its store has an optimizer; set that for some keys only"
            )
        if gradients.is_sparse:
            raise TypeError("allreduce_hook cannot take sparse gradients; use kvscope.torch.Embedding")
        bucket = self._buckets.get(index)
        # The model regroups its buckets after the first step, and a key cannot change its shape.
        if not bucket or (bucket.tensor.shape, bucket.tensor.dtype) != (gradients.shape, gradients.dtype):
            bucket = self._buckets[index] = _Bucket(self._store, f"{self._name}{self._key_count}", gradients)
            self._key_count += 1
        return bucket


def allreduce_hook(
    state: HookState, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients over the workers: `model.register_comm_hook(HookState(store), allreduce_hook)`."""
    index, gradients = bucket.index(), bucket.buffer()
    if index == 0:
        state._in_flight.clear()
    target = state._bucket(index, gradients)
    # A backward pass that failed may have left a transfer running.
    target.array.wait_to_write()
    # The division doubles as the copy into the library's memory, and the result is used from there.
    torch.mul(gradients, state._scale, out=target.tensor)
    state._store.pushpull(target.key, target.array, priority=-index)
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    state._in_flight.append((target, future))
    # Buckets come in order, and nothing looks at a future before the last. So no thread is needed.
    if bucket.is_last():
        for sent, result in state._in_flight:
            sent.array.wait_to_read()
            result.set_result(sent.tensor)
        _watch_if_capturing(state._steps)
        state._steps += 1
    return future


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """A lookup table that the servers hold and update. Only the rows that a step uses travel.

    Every worker creates it, and gives the store or the table's key an optimizer. The table starts as
    rank 0's `weight`, or else as standard normal float32 values.
    """

    def __init__(
        self,
        store: KVStore,
        name: str,
        num_embeddings: int,
        embedding_dim: int,
        weight: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self._store, self._name, self._shape = store, name, (num_embeddings, embedding_dim)
        if weight is not None and tuple(weight.shape) != self._shape:
            raise ValueError(f"weight has the shape {tuple(weight.shape)}; expected {self._shape}")
        self._dtype = np.dtype(np.float32) if weight is None else as_numpy(weight).dtype
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._steps = 0
        _watch_if_capturing(0)
        if store.rank != 0:
            store.init(name, self._no_rows())
            return
        if weight is None:
            # A generator of its own leaves the global one as it is on the other ranks.
            generator = torch.Generator().manual_seed(torch.initial_seed() ^ zlib.crc32(name.encode()))
            weight = torch.randn(self._shape, generator=generator, dtype=torch.float32)
        store.init(name, self._rows(torch.arange(num_embeddings), weight))

    def _no_rows(self) -> sparse.RowSparseNDArray:
        return sparse.zeros("row_sparse", self._shape, dtype=self._dtype)

    def _rows(self, ids: torch.Tensor, values: torch.Tensor) -> sparse.RowSparseNDArray:
        return sparse.row_sparse_array((as_numpy(values), as_numpy(ids)), self._shape)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Pulls the rows that `ids` names. The result has one more dimension than `ids`."""
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
        unique_ids, inverse = torch.unique(ids.long(), return_inverse=True)
        pulled = self._no_rows()
        self._store.row_sparse_pull(self._name, pulled, row_ids=unique_ids)
        rows = _tensor(pulled.data)
        if torch.is_grad_enabled():
            gradients = self._gradients
            rows.requires_grad_().register_hook(lambda gradient: gradients.append((unique_ids, gradient)))
        return torch.nn.functional.embedding(inverse, rows)

    def step(self) -> None:
        """Pushes the gradients of the backward passes since the last step, divided by the worker count.

        In a synchronous store every worker must call it, even one that has no gradients.
        """
        if not self._store._optimizers.of(self._name):
            raise Error(f"gradients would replace the table {self._name!r}; call set_optimizer on its store")
        pushed = self._no_rows()
        if self._gradients:
            ids, gradients = map(torch.cat, zip(*self._gradients, strict=True))
            unique_ids, inverse = torch.unique(ids, return_inverse=True)
            total = gradients.new_zeros(len(unique_ids), self._shape[1])
            pushed = self._rows(
                unique_ids, total.index_add_(0, inverse, gradients, alpha=1 / self._store.num_workers)
            )
        self._store.push(self._name, pushed)
        self._gradients.clear()
        self._steps += 1
        _watch_if_capturing(self._steps)

    def extra_repr(self) -> str:
        return f"{self._name!r}, {self._shape[0]}, {self._shape[1]}"
