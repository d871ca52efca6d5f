"""The counterparts of `torch.nn.Embedding` and `torch.nn.EmbeddingBag`: one table, fixed or growing."""

from typing import Any, Literal

import torch
from torch.nn import functional

from ..._library import Error, enum_index
from ..._watch.patching import leave_uncompiled
from ...kv import KVStore
from ...optimizer import Optimizer
from ...tables import Stats
from .._recording import watch_if_capturing
from .config import Table
from .fixed import FixedRows
from .growing import Bags, GrowingRows, as_bags
from .module import TableModule
from .passes import stay_out_of_graph


class _OneTable(TableModule):
    def __init__(
        self,
        store: KVStore,
        name: str,
        num_embeddings: int | None,
        embedding_dim: int,
        weight: torch.Tensor | None,
        pooling: Literal["sum", "mean"],
        *,
        as_parameter: bool = True,
        padding_idx: int | None = None,
        optimizer: Optimizer | None = None,
        **settings: Any,
    ) -> None:
        watch_if_capturing(0)
        rows: FixedRows | GrowingRows
        if num_embeddings is not None:
            if settings:
                raise TypeError(f"only a table with num_embeddings=None takes {', '.join(settings)}")
            rows = FixedRows(store, name, (num_embeddings, embedding_dim), padding_idx, optimizer, weight)
            padding_idx = rows.padding_idx
        elif not as_parameter:
            raise ValueError("as_parameter=False is only for a table of a fixed size")
        elif weight is None:
            config = Table(
                embedding_dim, optimizer=optimizer, pooling=pooling, padding_idx=padding_idx, **settings
            )
            rows = GrowingRows(store, {name: config}, {name: ""})
        else:
            raise ValueError("a growing table takes no weight; give it rows with load_state_dict")
        super().__init__(rows, None if weight is None else weight.device, as_parameter)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self._name = name

    def stats(self) -> Stats:
        """The numbers of a growing table."""
        if isinstance(self._rows, FixedRows):
            raise Error(f"the table {self._name!r} has a fixed size, and so no statistics")
        return self._rows.tables[self._name].stats()

    def _pool_growing(self, rows: GrowingRows, bags: Bags) -> torch.Tensor:
        lookup = rows.start([bags], training=self._creates_rows())
        return rows.finish(lookup, self._gradient, self._output_dtype)[0]

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self._name!r}, {self.num_embeddings}, {self.embedding_dim}{padding}"


class Embedding(_OneTable):
    """A lookup table that the servers hold and update. Only the rows that a step uses travel.

    Every worker creates it. With `num_embeddings=None` it grows: it has a row for any 64-bit id, and takes
    the `settings` of a `Table`. Otherwise it starts as rank 0's `weight`, or else as standard normal float32
    values, and takes only `padding_idx` and `optimizer`. With no optimizer of its own it has the store's.

    With `as_parameter`, PyTorch's `zero_grad`, clipping, `GradScaler` and `state_dict` reach the table. That
    is the default, except for a table of a fixed size with no `settings`.
    """

    def __init__(
        self,
        store: KVStore,
        name: str,
        num_embeddings: int | None,
        embedding_dim: int,
        weight: torch.Tensor | None = None,
        *,
        as_parameter: bool | None = None,
        **settings: Any,
    ) -> None:
        settings["as_parameter"] = (
            num_embeddings is None or bool(settings) if as_parameter is None else as_parameter
        )
        super().__init__(store, name, num_embeddings, embedding_dim, weight, "sum", **settings)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Fetches the rows that `ids` names. The result has one more dimension, and is on their device."""
        stay_out_of_graph()
        if isinstance(self._rows, FixedRows):
            rows, places = self._rows.look_up(ids, self._gradient)
            return functional.embedding(places, rows).to(self._output_dtype)
        rows = self._pool_growing(self._rows, as_bags(self._name, ids.flatten()))
        return rows.view(*ids.shape, self.embedding_dim)


class EmbeddingBag(_OneTable):
    """An `Embedding` that gives the sum or the mean of each bag's rows."""

    def __init__(
        self,
        store: KVStore,
        name: str,
        num_embeddings: int | None,
        embedding_dim: int,
        weight: torch.Tensor | None = None,
        *,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        **settings: Any,
    ) -> None:
        enum_index(mode, "mode", "sum", "mean")
        super().__init__(store, name, num_embeddings, embedding_dim, weight, mode, **settings)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Takes ids in one dimension with the offsets at which bags begin, or in two, a bag in each row."""
        stay_out_of_graph()
        bags = as_bags(self._name, input, offsets, per_sample_weights)
        if bags.offsets is None:
            raise ValueError("ids in one dimension need offsets")
        if offsets is not None and self.include_last_offset:
            if not len(offsets) or offsets[-1] != len(input):
                raise ValueError(f"with include_last_offset, offsets must end with {len(input)}")
            bags = bags._replace(offsets=offsets[:-1])
        if isinstance(self._rows, FixedRows):
            return self._pool_fixed(self._rows, bags)
        return self._pool_growing(self._rows, bags)

    def _pool_fixed(self, table: FixedRows, bags: Bags) -> torch.Tensor:
        assert bags.offsets is not None
        offsets = bags.offsets.to(bags.device, torch.int64)
        # PyTorch trusts offsets, and would read past the ids.
        ends = functional.pad(offsets, (0, 1), value=len(bags.ids))
        if ends[0] != 0 or (ends.diff() < 0).any():
            raise ValueError(f"offsets must start at 0, never fall, and not pass the {len(bags.ids)} ids")
        rows, places = table.look_up(bags.ids, self._gradient)
        padded = [] if self.padding_idx is None else places[bags.ids == self.padding_idx][:1].tolist()
        pooled = functional.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=None if bags.weights is None else bags.weights.to(rows.dtype),
            padding_idx=padded[0] if padded else None,
        )
        return pooled.to(self._output_dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


leave_uncompiled(Embedding, with_callees=True)
leave_uncompiled(EmbeddingBag, with_callees=True)
