"""An embedding table that the servers hold and update."""

import zlib

import numpy as np
import torch

from .._library import Error
from ..kv import KVStore
from ..nd import sparse
from ..nd._memory import as_numpy, numpy_dtype
from ._arrays import as_tensor
from ._recording import watch_if_capturing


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
        self._dtype = np.dtype(np.float32) if weight is None else numpy_dtype(weight)
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._steps = 0
        watch_if_capturing(0)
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
        return sparse.row_sparse_array((as_numpy(values.cpu()), as_numpy(ids.cpu())), self._shape)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Pulls the rows that `ids` names. The result has one more dimension, and is on their device."""
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
        unique_ids, inverse = torch.unique(ids.long(), return_inverse=True)
        pulled = self._no_rows()
        self._store.row_sparse_pull(self._name, pulled, row_ids=unique_ids)
        rows = as_tensor(pulled.data).to(ids.device)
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
        watch_if_capturing(self._steps)

    def extra_repr(self) -> str:
        return f"{self._name!r}, {self._shape[0]}, {self._shape[1]}"
