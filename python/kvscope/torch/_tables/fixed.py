"""A table of a fixed size, which is a row-sparse key. Its gradient waits here for the next step."""

import functools
import os
import tempfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._library import Error
from ...kv import KVStore
from ...kv._optimizers import check_optimizer_type
from ...nd import sparse
from ...nd._memory import as_numpy, numpy_dtype
from ...optimizer import Optimizer
from .._arrays import as_tensor
from .join import register_fixed
from .plain_gradient import PlainGradient
from .proxy_gradient import ProxyGradient
from .rank_zero import on_rank_zero


class FixedRows:
    """It starts as rank 0's `weight`, or else as standard normal float32 values."""

    def __init__(
        self,
        store: KVStore,
        name: str,
        shape: tuple[int, int],
        padding_idx: int | None,
        optimizer: Optimizer | None,
        weight: torch.Tensor | None,
    ) -> None:
        if weight is not None and tuple(weight.shape) != shape:
            raise ValueError(f"weight has the shape {tuple(weight.shape)}; expected {shape}")
        if padding_idx is not None and not -shape[0] <= padding_idx < shape[0]:
            raise ValueError(f"padding_idx is {padding_idx}, but the table has {shape[0]} rows")
        check_optimizer_type(optimizer)
        self.store = store
        self.names = [name]
        self.dtype = torch.float32 if weight is None else weight.dtype
        self.padding_idx = None if padding_idx is None else padding_idx % shape[0]
        self._name = name
        self._shape = shape
        dtype = np.dtype(np.float32) if weight is None else numpy_dtype(weight)
        self._no_rows = functools.partial(sparse.zeros, "row_sparse", shape, dtype=dtype)
        # Pairs of ascending ids and their rows' gradients.
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        # In an elastic job, any worker may be the first by the time that its values are needed.
        if (store.is_elastic or store.rank == 0) and not store.is_late:
            store.init(name, self._all_rows(self._random_weight() if weight is None else weight))
        else:
            store.init(name, self._no_rows())
        if store.is_elastic:
            store.average(name)
        if optimizer:
            store.set_optimizer(optimizer, keys=name)
        self._push = register_fixed(store, name, self._no_rows)

    def _random_weight(self) -> torch.Tensor:
        # A generator of its own leaves the global one as it is on the other ranks.
        generator = torch.Generator().manual_seed(torch.initial_seed() ^ zlib.crc32(self._name.encode()))
        weight = torch.randn(self._shape, generator=generator, dtype=torch.float32)
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0
        return weight

    def _rows(self, ids: torch.Tensor, values: torch.Tensor) -> sparse.RowSparseNDArray:
        return sparse.row_sparse_array((as_numpy(values.cpu()), as_numpy(ids.cpu())), self._shape)

    def _all_rows(self, weight: torch.Tensor) -> sparse.RowSparseNDArray:
        return self._rows(torch.arange(self._shape[0]), weight)

    def pull(self, unique_ids: torch.Tensor) -> torch.Tensor:
        pulled = self._no_rows()
        self.store.row_sparse_pull(self._name, pulled, row_ids=unique_ids)
        return as_tensor(pulled.data).to(unique_ids.device)

    def look_up(
        self, ids: torch.Tensor, gradient: PlainGradient | ProxyGradient
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows that `ids` names, each once, and each id's place among them."""
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
        unique_ids, places = torch.unique(ids.long(), return_inverse=True)
        return _Pull.apply(self, unique_ids, gradient, gradient.leaf), places

    def add_gradient(self, unique_ids: torch.Tensor, gradient: torch.Tensor) -> None:
        if self.padding_idx is not None:
            is_trained = unique_ids != self.padding_idx
            unique_ids, gradient = unique_ids[is_trained], gradient[is_trained]
        self._gradients.append((unique_ids, gradient))

    def _total_gradient(self) -> tuple[torch.Tensor, torch.Tensor]:
        if len(self._gradients) > 1:
            ids, gradients = map(torch.cat, zip(*self._gradients, strict=True))
            unique_ids, places = torch.unique(ids, return_inverse=True)
            total = gradients.new_zeros(len(unique_ids), self._shape[1]).index_add_(0, places, gradients)
            self._gradients = [(unique_ids, total)]
        return self._gradients[0]

    def gradient_norm(self) -> float:
        if not self._gradients:
            return 0
        precise = torch.promote_types(self.dtype, torch.float32)
        return float(torch.linalg.vector_norm(self._total_gradient()[1], dtype=precise))

    def scale_gradient(self, factor: float) -> None:
        self._gradients = [(ids, gradient * factor) for ids, gradient in self._gradients if factor]

    def step(self) -> None:
        if not self.store._optimizers.of(self._name):
            raise Error(f"gradients would replace the table {self._name!r}; call set_optimizer on its store")
        if self._gradients:
            ids, total = self._total_gradient()
            # A round of an asynchronous store has one push, so its average is no smaller.
            is_averaged = self.store._is_averaged(self._name) and "async" not in self.store._type
            pushed = self._rows(ids, total if is_averaged else total / self.store.num_workers)
        else:
            pushed = self._no_rows()
        if self._push(pushed):
            self._gradients.clear()

    def export(self, path: str | os.PathLike[str]) -> None:
        raise Error(f"only growing tables are exported; `save` writes {self._name!r} to a safetensors file")

    def state_names(self) -> list[str]:
        return ["weight"]

    def state_bytes(self) -> int:
        return int(self._shape[0] * self._shape[1] * self.dtype.itemsize)

    def read_state(self) -> dict[str, torch.Tensor]:
        return {"weight": self.pull(torch.arange(self._shape[0], device="cpu"))}

    def write_state(self, state: Mapping[str, torch.Tensor]) -> list[str]:
        """Replaces the rows if `state` has them, and gives the names that it lacks."""
        if "weight" not in state:
            return ["weight"]
        weight = state["weight"].detach().to("cpu", self.dtype)
        if weight.shape != self._shape:
            shapes = f"has the shape {self._shape}, not {tuple(weight.shape)}"
            raise ValueError(f"the table {self._name!r} {shapes}")
        on_rank_zero(self.store, lambda: self._replace(weight))
        return []

    def _replace(self, weight: torch.Tensor) -> None:
        """Only a checkpoint sets a key's value behind its optimizer's back."""
        # Rows that a checkpoint has just restored keep their optimizer's state.
        if self.read_state()["weight"].equal(weight):
            return
        with tempfile.TemporaryDirectory() as directory, KVStore("local") as source:
            path = os.path.join(directory, "weight.safetensors")
            source.init(self._name, self._all_rows(weight))
            source.save(path)
            self.store.load(path, self.names)

    def rebuilding(self) -> tuple[Any, ...]:
        """The kind and the arguments, after the store, that make such rows again."""
        optimizer = self.store._optimizers.of(self._name)
        weight = torch.zeros((), dtype=self.dtype).expand(self._shape)
        return "fixed", self._name, self._shape, self.padding_idx, optimizer, weight


class _Pull(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        rows: FixedRows,
        unique_ids: torch.Tensor,
        gradient: PlainGradient | ProxyGradient,
        _: torch.Tensor,
    ) -> torch.Tensor:
        context.add_to_rows = functools.partial(rows.add_gradient, unique_ids)
        context.gradient = gradient
        return rows.pull(unique_ids)

    @staticmethod
    def backward(context: Any, of_rows: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        addition = functools.partial(context.add_to_rows, of_rows.detach())
        return None, None, None, context.gradient.add(addition, of_rows.detach())
