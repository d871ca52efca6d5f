"""A module's growing tables: their lookup as one node of autograd's graph, and their rows as tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._library import Error
from ..._watch.patching import uncompiled
from ...kv import KVStore
from ...tables._calls import NO_GRADIENT, BagsFormat, RawLookup, pack_matrix
from ...tables._table import GrowingTable, TableList, check_optimizer
from .config import Table, create_table
from .join import register_growing
from .memory import address, materialized
from .plain_gradient import PlainGradient
from .proxy_gradient import ProxyGradient
from .rank_zero import on_rank_zero

_ID_TYPES = torch.int64, torch.int32, torch.uint64


class Bags(NamedTuple):
    """The ids that a forward pass asks of one table."""

    table: str
    ids: torch.Tensor
    # Without them each id is a bag.
    offsets: torch.Tensor | None
    weights: torch.Tensor | None
    # Where the result goes.
    device: torch.device


def as_bags(table: str, ids: torch.Tensor, offsets: Any = None, weights: Any = None) -> Bags:
    """Takes ids in one dimension, with or without offsets, or in two, with a bag in each row."""
    if not isinstance(ids, torch.Tensor):
        raise TypeError(f"the ids for {table!r} must be a tensor, not {type(ids).__name__}")
    if weights is not None and weights.shape != ids.shape:
        shapes = tuple(weights.shape), tuple(ids.shape)
        raise ValueError(f"the weights for {table!r} have the shape {shapes[0]}, but the ids {shapes[1]}")
    if ids.dim() == 2 and offsets is None:
        offsets = torch.arange(len(ids), device="cpu") * ids.shape[1]
        return Bags(table, ids.flatten(), offsets, None if weights is None else weights.flatten(), ids.device)
    if ids.dim() != 1 or (offsets is not None and offsets.dim() != 1):
        raise ValueError(f"expected ids and offsets in one dimension for {table!r}, or ids alone in two")
    return Bags(table, ids, offsets, weights, ids.device)


def _host_int64(values: torch.Tensor, what: str) -> torch.Tensor:
    values = materialized(values)
    if values.dtype == torch.int64 and values.is_cpu:
        return values.contiguous()
    if values.dtype not in _ID_TYPES:
        raise TypeError(f"{what} must be int32, int64 or uint64, not {values.dtype}")
    return (values.cpu().long() if values.dtype == torch.int32 else values.cpu()).contiguous()


class StartedLookup(NamedTuple):
    raw: RawLookup
    bags: Sequence[Bags]
    shapes: Sequence[tuple[int, int]]


class GrowingRows(TableList):
    """`prefixes` gives the start of each table's names in a `state_dict`."""

    def __init__(self, store: KVStore, configs: Mapping[str, Table], prefixes: Mapping[str, str]) -> None:
        self.configs = dict(configs)
        self._prefixes = prefixes
        self._formats = {
            name: BagsFormat(name, config.pooling, config.padding_idx) for name, config in configs.items()
        }
        # Each table checks its own, but by then the ones before it would exist.
        for name, config in list(configs.items())[1:]:
            check_optimizer(name, config.optimizer)
        self.tables = {name: create_table(store, name, config) for name, config in configs.items()}
        super().__init__(list(self.tables.values()))
        register_growing(store, self.names)

    def start(self, bags: Sequence[Bags], *, training: bool) -> StartedLookup:
        packed, shapes = [], []
        # The library reads these by address.
        borrowed = []
        for table, ids, offsets, weights, _ in bags:
            ids = _host_int64(ids, "ids")
            length = count = ids.numel()
            if offsets is not None:
                offsets = _host_int64(offsets, "offsets")
                count = offsets.numel()
            if weights is not None:
                weights = materialized(weights).detach().to("cpu", torch.float32).contiguous()
            form = self._formats[table]
            packed.append(form.pack(address(ids), length, address(offsets), count, address(weights)))
            borrowed.append((ids, offsets, weights))
            shapes.append((count, self.tables[table].width))
        return StartedLookup(RawLookup(self.store, packed, training=training), bags, shapes)

    def finish(
        self,
        lookup: StartedLookup,
        gradient: PlainGradient | ProxyGradient,
        dtype: torch.dtype,
        max_staleness: int = 0,
    ) -> Sequence[torch.Tensor]:
        weights = [bags.weights for bags in lookup.bags if bags.weights is not None]
        pooled = _Pool.apply(lookup, max_staleness, dtype, gradient, gradient.leaf, *weights)
        return list(pooled)

    def state_names(self) -> list[str]:
        return [prefix + part for prefix in self._prefixes.values() for part in ("ids", "weight")]

    def state_bytes(self) -> int:
        return sum(table.stats().rows * (8 + 4 * table.width) for table in self.tables.values())

    def read_state(self) -> dict[str, torch.Tensor]:
        state = {}
        for name, table in self.tables.items():
            ids = table.ids()
            state[self._prefixes[name] + "ids"] = torch.from_numpy(ids)
            state[self._prefixes[name] + "weight"] = torch.from_numpy(table.rows(ids))
        return state

    def write_state(self, state: Mapping[str, torch.Tensor]) -> list[str]:
        """Replaces the rows of the tables that `state` has, and gives the names that it lacks."""
        missing, replacements = [], []
        for name, table in self.tables.items():
            prefix = self._prefixes[name]
            if prefix + "weight" not in state:
                missing += [prefix + part for part in ("ids", "weight") if prefix + part not in state]
                continue
            weight = state[prefix + "weight"].detach().to("cpu", torch.float32)
            # The state of PyTorch's own tables has a row for each id from 0.
            ids = state.get(prefix + "ids", torch.arange(len(weight), device="cpu"))
            if weight.shape != (*ids.shape, table.width) or ids.dim() != 1:
                shapes = f"ids of the shape {tuple(ids.shape)} and a weight of {tuple(weight.shape)}"
                raise ValueError(f"{shapes} do not fit the table {name!r} of width {table.width}")
            most = self.configs[name].max_rows
            if most and len(ids) > most:
                raise ValueError(f"{len(ids)} rows do not fit the table {name!r}, whose max_rows is {most}")
            replacements.append((table, _host_int64(ids, "ids").view(torch.int64), weight))

        def replace_all() -> None:
            for each in replacements:
                _replace_rows(*each)

        if replacements:
            on_rank_zero(self.store, replace_all)
        return missing

    def rebuilding(self) -> tuple[Any, ...]:
        """The kind and the arguments, after the store, that make such rows again."""
        optimizer_of = self.store._optimizers.of
        configs = {
            name: dataclasses.replace(config, optimizer=optimizer_of(name))
            for name, config in self.configs.items()
        }
        return "growing", configs, self._prefixes


def _replace_rows(table: GrowingTable, ids: torch.Tensor, weight: torch.Tensor) -> None:
    held = torch.from_numpy(table.ids())
    # Rows that a checkpoint has just restored keep their optimizer's state.
    if held.equal(ids) and torch.from_numpy(table.rows(held.numpy())).equal(weight):
        return
    table.remove_rows(held[~torch.isin(held, ids)].numpy())
    table.set_rows(ids.numpy(), weight.numpy())
    kept, given = table.stats().rows, len(ids.unique())
    if kept < given:
        raise Error(f"the cap of the table {table.name!r} left it only {kept} of the {given} rows")


class _Pool(torch.autograd.Function):  # type: ignore[misc]
    """Finishes a lookup. The proxy and the bags' weights are what its outputs depend on."""

    @staticmethod
    def forward(
        context: Any,
        lookup: StartedLookup,
        max_staleness: int,
        dtype: torch.dtype,
        gradient: PlainGradient | ProxyGradient,
        *_: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        outputs = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in lookup.shapes]
        places = zip(outputs, lookup.shapes, strict=True)
        lookup.raw.finish([pack_matrix(address(output), *shape) for output, shape in places], max_staleness)
        context.lookup = lookup
        context.gradient = gradient
        context.set_materialize_grads(False)
        return tuple(output.to(bags.device, dtype) for output, bags in zip(outputs, lookup.bags, strict=True))

    @staticmethod
    def backward(context: Any, *of_outputs: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if context.lookup is None:
            raise RuntimeError("a second backward pass through a lookup needs retain_graph=True in the first")
        gradients = _HostGradients(context.lookup, of_outputs)
        # A loss that is kept, as for a running total, keeps this node.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            context.lookup = None
        needs_proxy, *needs_weights = context.needs_input_grad[4:]
        of_proxy = context.gradient.add(gradients.add_to_rows) if needs_proxy else None
        return None, None, None, None, of_proxy, *gradients.of_weights(needs_weights)


uncompiled(_Pool.backward, with_callees=True)


class _HostGradients:
    """The gradients of a lookup's outputs, where the library can read them."""

    def __init__(self, lookup: StartedLookup, gradients: Sequence[torch.Tensor | None]) -> None:
        self._lookup = lookup
        self._tensors: list[torch.Tensor | None] = []
        self._packed = []
        for gradient, (rows, width) in zip(gradients, lookup.shapes, strict=True):
            if gradient is None:
                self._tensors.append(None)
                self._packed.append(NO_GRADIENT)
                continue
            gradient = materialized(gradient)
            if gradient.dtype != torch.float32 or not gradient.is_cpu or gradient.is_sparse:
                gradient = gradient.detach().to_dense().to("cpu", torch.float32)
            # Columns of a wider array, as `torch.cat` leaves, are read in place.
            stride, step = gradient.stride()
            if step != 1 or stride < width:
                gradient = gradient.contiguous()
                stride = width
            self._tensors.append(gradient)
            self._packed.append(pack_matrix(address(gradient), rows, width, stride))

    def add_to_rows(self) -> None:
        self._lookup.raw.backward(self._packed)

    def of_weights(self, needed: Sequence[bool]) -> list[torch.Tensor | None]:
        """One for each table that has weights."""
        if not any(needed):
            return [None] * len(needed)
        weights = {at: bags.weights for at, bags in enumerate(self._lookup.bags) if bags.weights is not None}
        results = {
            at: torch.empty(weights[at].shape, dtype=torch.float32, device="cpu")
            for at, is_needed in zip(weights, needed, strict=True)
            if is_needed and self._tensors[at] is not None
        }
        addresses = [address(results.get(at)) for at in range(len(self._packed))]
        self._lookup.raw.weight_gradients(self._packed, addresses)
        return [results[at].to(weights[at]) if at in results else None for at in weights]
