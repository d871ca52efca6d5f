"""The description of one growing table."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import torch

from ...kv import KVStore
from ...optimizer import Optimizer
from ...tables._table import GrowingTable, Init

# The library takes these as they are. None leaves its default.
_SETTINGS = (
    *("seed", "absent", "admit_after", "max_candidates", "expire_after"),
    *("max_rows", "max_bytes", "when_full"),
)


@dataclasses.dataclass(frozen=True)
class Table:
    """A table with a row of `width` floats for any 64-bit id. docs/tables.md explains its limits."""

    width: int
    _: dataclasses.KW_ONLY
    # Without one, the table takes the store's.
    optimizer: Optimizer | None = None
    # A constant, "normal", "uniform", ("normal", mean, std) or ("uniform", low, high).
    init: Init = "normal"
    pooling: Literal["sum", "mean"] = "sum"
    # An id that is left out of every bag.
    padding_idx: int | None = None
    # The names of the inputs that share the table. By default there is one, with the table's name.
    features: Sequence[str] | None = None
    # The type in which the servers keep rows.
    dtype: torch.dtype = torch.float32
    seed: int | None = None
    absent: Literal["initial", "zeros"] | None = None
    admit_after: int | None = None
    max_candidates: int | None = None
    expire_after: int | None = None
    max_rows: int | None = None
    max_bytes: int | None = None
    when_full: Literal["evict", "refuse"] | None = None


def create_table(store: KVStore, name: str, config: Table) -> GrowingTable:
    settings = {setting: getattr(config, setting) for setting in _SETTINGS}
    settings["dtype"] = str(config.dtype).removeprefix("torch.")
    return GrowingTable(store, name, config.width, optimizer=config.optimizer, init=config.init, **settings)
