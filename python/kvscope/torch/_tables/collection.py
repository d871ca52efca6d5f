"""Many growing tables in one module, with one request to each server for all of them."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._watch.patching import leave_uncompiled
from ...kv import KVStore
from ...tables import Stats
from ...tables._calls import checked_staleness
from .._recording import watch_if_capturing
from .config import Table
from .growing import Bags, GrowingRows, StartedLookup, as_bags
from .module import TableModule
from .passes import stay_out_of_graph

# Beyond this many, the oldest prefetched batch is dropped.
_MOST_PREFETCHED = 8


class _Prefetched(NamedTuple):
    identity: object
    # What the identity refers to. While these live, no other tensor has their `id`.
    tensors: list[torch.Tensor]
    features: list[str]
    lookup: StartedLookup
    max_staleness: int


class EmbeddingBagCollection(TableModule):
    """Growing tables, by name. Every worker creates it, with the same tables."""

    _rows: GrowingRows

    def __init__(self, store: KVStore, tables: Mapping[str, Table]) -> None:
        if not isinstance(tables, Mapping):
            raise TypeError(f"expected a dict of names and Tables, not a {type(tables).__name__}")
        table_of: dict[str, str] = {}
        for name, config in tables.items():
            if not isinstance(config, Table):
                raise TypeError(f"expected a kvscope.torch.Table for {name!r}, not {config!r}")
            if isinstance(config.features, str):
                raise TypeError(f"the features of {name!r} must be a list of names, not {config.features!r}")
            for feature in [name] if config.features is None else config.features:
                if table_of.setdefault(feature, name) != name:
                    raise ValueError(f"both {table_of[feature]!r} and {name!r} have the feature {feature!r}")
        watch_if_capturing(0)
        super().__init__(GrowingRows(store, tables, {name: f"{name}." for name in tables}))
        self._table_of = table_of
        self._prefetched: deque[_Prefetched] = deque(maxlen=_MOST_PREFETCHED)

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        """Gives for each feature in the batch a tensor of [bags, width], on the device of its ids.

        They come in the order of the tables and their features, whatever the batch's.

        A batch is TorchRec's KeyedJaggedTensor, or a dict that has for each feature `(ids, offsets)`,
        `(ids, offsets, weights)`, or ids alone: one for each bag, or a row of them.
        """
        stay_out_of_graph()
        if ahead := self._take_prefetched(batch):
            features, lookup, max_staleness = ahead.features, ahead.lookup, ahead.max_staleness
        else:
            features, lookup = self._start(batch)
            max_staleness = 0
        pooled = self._rows.finish(lookup, self._gradient, self._output_dtype, max_staleness)
        return dict(zip(features, pooled, strict=True))

    def prefetch(self, batch: Any, max_staleness: int = 1) -> None:
        """Starts to fetch the rows for a later call with the same tensors.

        That call's rows lack at most this worker's last `max_staleness` steps. Older ones are fetched again.
        """
        stay_out_of_graph()
        max_staleness = checked_staleness(max_staleness)
        features, lookup = self._start(batch)
        self._prefetched.append(_Prefetched(*self._identify(batch), features, lookup, max_staleness))

    def stats(self) -> dict[str, Stats]:
        return {name: table.stats() for name, table in self._rows.tables.items()}

    def _start(self, batch: Any) -> tuple[list[str], StartedLookup]:
        bags = self._split_dict(batch) if isinstance(batch, Mapping) else self._split_jagged(batch)
        if not bags:
            raise ValueError(f"the batch has none of the features {list(self._table_of)}")
        return list(bags), self._rows.start(list(bags.values()), training=self._creates_rows())

    def _split_dict(self, batch: Mapping[str, Any]) -> dict[str, Bags]:
        if unknown := batch.keys() - self._table_of.keys():
            raise KeyError(f"no table has the feature {unknown.pop()!r}")
        return {
            feature: as_bags(table, *_parts(batch[feature]))
            for feature, table in self._table_of.items()
            if feature in batch
        }

    def _split_jagged(self, batch: Any) -> dict[str, Bags]:
        """As TorchRec does, this passes over the features that are for other modules."""
        values, lengths, weights = _jagged_tensors(batch)
        if values.dim() != 1 or (weights is not None and weights.shape != values.shape):
            raise ValueError("a KeyedJaggedTensor's values and weights must have one dimension, of one size")
        features = batch.keys()
        places = {feature: at for at, feature in enumerate(features)}
        if absent := [feature for feature in self._table_of if feature not in places]:
            raise KeyError(f"the KeyedJaggedTensor lacks the feature {absent[0]!r}; its keys are {features}")
        lengths = lengths.to("cpu", torch.int64).reshape(len(features), len(lengths) // max(1, len(features)))
        counts = lengths.sum(1).tolist()
        ids = values.cpu().split(counts)
        offsets = (lengths.cumsum(1) - lengths).unbind()
        factors = [None] * len(features) if weights is None else weights.cpu().split(counts)
        bags = {}
        for feature, table in self._table_of.items():
            at = places[feature]
            bags[feature] = Bags(table, ids[at], offsets[at], factors[at], values.device)
        return bags

    def _identify(self, batch: Any) -> tuple[object, list[torch.Tensor]]:
        """A wrapper may copy a batch's dict, so it is known by its tensors, and their changes in place."""
        if isinstance(batch, Mapping):
            parts = [part for each in batch.values() for part in _parts(each)]
        else:
            parts = list(_jagged_tensors(batch))
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        versions = [0 if tensor.is_inference() else tensor._version for tensor in tensors]
        return (self._creates_rows(), list(batch.keys()), list(map(id, parts)), versions), tensors

    def _take_prefetched(self, batch: Any) -> _Prefetched | None:
        if self._prefetched:
            identity, _ = self._identify(batch)
            for at, each in enumerate(self._prefetched):
                if each.identity == identity:
                    del self._prefetched[at]
                    return each
        return None

    def _forget_lookups(self) -> None:
        self._prefetched.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prefetched": deque(maxlen=_MOST_PREFETCHED)}

    def extra_repr(self) -> str:
        return ", ".join(f"{name!r}: {table.width}" for name, table in self._rows.tables.items())


def _parts(feature: Any) -> Any:
    has_parts = isinstance(feature, tuple | list) and feature and isinstance(feature[0], torch.Tensor)
    return feature if has_parts else (feature,)


def _jagged_tensors(batch: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    if not hasattr(batch, "weights_or_none"):
        raise TypeError(f"a batch is a dict or a KeyedJaggedTensor, not {type(batch).__name__}")
    if getattr(batch, "variable_stride_per_key", bool)():
        raise ValueError("every feature of a KeyedJaggedTensor must have the same number of bags")
    return batch.values(), batch.lengths(), batch.weights_or_none()


leave_uncompiled(EmbeddingBagCollection, with_callees=True)
