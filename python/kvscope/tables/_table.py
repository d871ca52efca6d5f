"""A growing table, and the calls that take several at once."""

import math
import os
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_size_t, c_uint64, sizeof
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._dry_run import check_table_settings
from .._library import c_settings, c_string, c_strings, checked_int
from ..kv import KVStore
from ..kv._optimizers import check_optimizer_type
from ..optimizer import Optimizer
from ._arrays import address, as_floats, as_int64, matrix, pointer
from ._calls import BagsFormat, RawLookup

Init: TypeAlias = float | str | tuple[str, float, float]
_INIT_PARAMETERS = {"normal": ("init.mean", "init.std"), "uniform": ("init.low", "init.high")}


class Stats(NamedTuple):
    """A table's numbers, for all servers together."""

    rows: int
    # The memory of the rows, their optimizer's state and their index.
    bytes: int
    steps: int
    created: int
    evicted: int
    expired: int
    # The ids that are being counted towards `admit_after`.
    candidates: int


class GrowingTable:
    """A row of `width` floats for any 64-bit id. Every worker creates it, with the same arguments.

    `init` is a constant, `"normal"`, `"uniform"`, `("normal", mean, std)` or `("uniform", low, high)`.
    The `settings` are those of docs/tables.md, such as `seed`, `dtype`, `admit_after` and `max_rows`.
    Without an `optimizer` the table takes the store's.
    """

    def __init__(
        self,
        store: KVStore,
        name: str,
        width: int,
        *,
        optimizer: Optimizer | None = None,
        init: Init = "normal",
        **settings: object,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a table's name is a string, not {name!r}")
        check_optimizer(name, optimizer)
        self.store = store
        self.name = name
        self.width = checked_int(width, "the width")
        if self.width < 1:
            raise ValueError(f"the width is {width}; expected at least 1")
        given = {key: value for key, value in settings.items() if value is not None}
        given.update(_init_settings(init))
        store._call("KVScopeCreateTable", c_string(name), self.width, *c_settings(given))
        store._optimizers.add_table(name, optimizer)

    def stats(self) -> Stats:
        # KVScopeTableStats: its size, and then the numbers.
        fields = (c_uint64 * (1 + len(Stats._fields)))()
        fields[0] = sizeof(fields)
        self.store._call("KVScopeGetTableStats", c_string(self.name), fields)
        return Stats(*fields[1:])

    def ids(self) -> NDArray[np.int64]:
        """The ids that have rows, in ascending order."""
        count = c_size_t(self.stats().rows)
        while True:
            ids = np.empty(count.value, np.int64)
            room = pointer(ids), c_size_t(len(ids))
            self.store._call("KVScopeGetTableIds", c_string(self.name), *room, byref(count))
            # Other workers may have added rows since they were counted.
            if count.value <= len(ids):
                return ids[: count.value]

    def rows(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Reads rows as a lookup for evaluation does."""
        listed = as_int64(ids, "ids")
        rows = np.empty((len(listed), self.width), np.float32)
        bags = BagsFormat(self.name, "sum", None)
        lookup = RawLookup(self.store, [bags.pack(address(listed), len(listed), 0, 0, 0)], training=False)
        lookup.finish([matrix(rows)], 0)
        return rows

    def set_rows(self, ids: ArrayLike, values: ArrayLike) -> None:
        """Sets rows, with fresh optimizer state. One worker calls it, or all do between the same steps."""
        listed = as_int64(ids, "ids")
        rows = as_floats(values, (len(listed), self.width), "values")
        self.store._call("KVScopeSetTableRows", c_string(self.name), pointer(listed), matrix(rows))

    def remove_rows(self, ids: ArrayLike) -> None:
        listed = as_int64(ids, "ids")
        name = c_string(self.name)
        self.store._call("KVScopeRemoveTableRows", name, pointer(listed), c_size_t(len(listed)))

    def __repr__(self) -> str:
        return f"<GrowingTable {self.name!r} of width {self.width}>"


def check_optimizer(table: str, optimizer: Optimizer | None) -> None:
    """Comes before a table is created, since nothing removes one."""
    check_optimizer_type(optimizer)
    if optimizer:
        check_table_settings(table, optimizer.name, optimizer.settings)


def _init_settings(init: Init) -> dict[str, object]:
    if init in ("zeros", "ones"):
        raise ValueError(f"init is {init!r}; for a constant, write init={float(init == 'ones')}")
    if isinstance(init, str):
        return {"init": init}
    if not isinstance(init, tuple):
        return {"init": "constant", "init.value": float(init)}
    if len(init) != 3 or init[0] not in _INIT_PARAMETERS:
        raise ValueError(f"init is {init!r}; expected ('normal', mean, std) or ('uniform', low, high)")
    return {"init": init[0], **dict(zip(_INIT_PARAMETERS[init[0]], init[1:], strict=True))}


def store_of(tables: Sequence[GrowingTable]) -> KVStore:
    if not tables:
        raise ValueError("expected at least one table")
    if any(table.store is not tables[0].store for table in tables):
        raise ValueError("the tables of one call must be in one store")
    return tables[0].store


class TableList:
    """Tables of one store, with their names ready for the library."""

    def __init__(self, tables: Sequence[GrowingTable]) -> None:
        self.store = store_of(tables)
        self.names = [table.name for table in tables]
        self._c_names = c_strings(self.names)

    def _call(self, function: str, *arguments: Any) -> None:
        self.store._call(function, *self._c_names, *arguments)

    def step(self) -> None:
        self.store._optimizers.check_tables(self.names)
        self._call("KVScopeStepTables")
        self.store._optimizers.count_pushes(self.names)

    def join(self) -> None:
        self._call("KVScopeJoinTables")

    def gradient_norm(self) -> float:
        norms = (c_double * len(self.names))()
        self._call("KVScopeGetTableGradientNorms", norms)
        return math.hypot(*norms)

    def scale_gradient(self, factor: float) -> None:
        self._call("KVScopeScaleTableGradients", c_float(factor))

    def export(self, path: str | os.PathLike[str]) -> None:
        self.store._call("KVScopeExportTables", c_string(path), *self._c_names)


def step(tables: Sequence[GrowingTable]) -> None:
    """Sends the gradients of the backward passes since the last step, which the servers average.

    In a synchronous store every worker steps every table, even with no gradients.
    """
    TableList(tables).step()


def join(tables: Sequence[GrowingTable]) -> None:
    """Says that this worker has run out of data. The others' steps go on until they have said so too."""
    TableList(tables).join()


def export(tables: Sequence[GrowingTable], path: str | os.PathLike[str]) -> None:
    """Writes a plain safetensors file with `NAME.ids` and `NAME.weight` for each. One worker calls it."""
    TableList(tables).export(path)
