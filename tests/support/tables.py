"""Growing tables through the C API."""

import ctypes
import json
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import api

EXTREME_IDS = [0, 1, 2**63 - 1, 2**63, 2**64 - 1]
STATS = ["rows", "bytes", "steps", "created", "evicted", "expired", "candidates"]


def _struct(*fields: tuple[str, Any]) -> Any:
    kind: Any = type("Struct", (ctypes.Structure,), {"_fields_": [("struct_size", c_size_t), *fields]})
    return kind


BagsStruct = _struct(
    ("table", c_char_p),
    ("ids", c_void_p),
    ("num_ids", c_size_t),
    ("offsets", c_void_p),
    ("num_bags", c_size_t),
    ("weights", c_void_p),
    ("padding_id", c_void_p),
    ("pooling", c_int),
)
MatrixStruct = _struct(("data", c_void_p), ("rows", c_size_t), ("width", c_size_t), ("stride", c_size_t))
StatsStruct = _struct(*((name, c_uint64) for name in STATS))


def _address(array: Any) -> int | None:
    return None if array is None else int(array.ctypes.data)


def _array(values: Any, dtype: str) -> Any:
    return None if values is None else np.ascontiguousarray(values, dtype)


def matrices(arrays: Sequence[Any]) -> Any:
    def describe(array: Any) -> Any:
        shape = (0, 0, 0) if array is None else (*array.shape, array.strides[0] // 4)
        return MatrixStruct(ctypes.sizeof(MatrixStruct), _address(array), *shape)

    return api.vector(MatrixStruct, [describe(array) for array in arrays])


class Bags(NamedTuple):
    table: "Table"
    ids: Any
    offsets: Any = None
    weights: Any = None
    padding: int | None = None
    mean: bool = False


class Lookup:
    def __init__(self, *bags: Bags, evaluate: bool = False) -> None:
        self.handle, self.bags = None, bags
        kept, structs = [], []
        for each in bags:
            ids, offsets = _array(each.ids, "uint64"), _array(each.offsets, "int64")
            weights, padding = _array(each.weights, "float32"), _array(each.padding, "uint64")
            kept += [ids, offsets, weights, padding]
            counts = _address(ids), len(ids), _address(offsets), 0 if offsets is None else len(offsets)
            rest = _address(weights), _address(padding), each.mean
            structs.append(BagsStruct(ctypes.sizeof(BagsStruct), each.table.name.encode(), *counts, *rest))
        arguments = len(bags), api.vector(BagsStruct, structs), int(evaluate)
        self.handle = api.fetch(c_void_p, "KVScopeStartLookup", bags[0].table.kv.handle, *arguments)

    def __del__(self) -> None:
        api.library().KVScopeFreeLookup(self.handle)

    def finish(self, max_staleness: int = 0, outputs: Any = None) -> Any:
        counts = [len(each.ids if each.offsets is None else each.offsets) for each in self.bags]
        shapes = [(count, each.table.width) for count, each in zip(counts, self.bags, strict=True)]
        outputs = outputs or [np.full(shape, np.nan, "f") for shape in shapes]
        api.call("KVScopeFinishLookup", self.handle, max_staleness, len(outputs), matrices(outputs))
        return outputs

    def backward(self, *gradients: Any) -> list[Any]:
        """Gives the gradients of the weights."""
        found = [None if each.weights is None else np.empty(len(each.ids), "f") for each in self.bags]
        places = api.vector(c_void_p, [_address(each) for each in found[: len(gradients)]])
        api.call("KVScopeGetLookupWeightGradients", self.handle, len(gradients), matrices(gradients), places)
        api.call("KVScopeLookupBackward", self.handle, len(gradients), matrices(gradients))
        return found


class Table:
    def __init__(
        self, kv: api.Store, name: str, width: int, optimizer: Any = None, **settings: object
    ) -> None:
        """A setting such as `init_std` stands for `init.std`."""
        self.kv, self.name, self.width = kv, name, width
        given = {key.replace("init_", "init."): value for key, value in settings.items()}
        kv.call("KVScopeCreateTable", name, width, *api.pairs(given))
        if optimizer:
            kv.set_key_optimizer([name], *optimizer)

    def read(self, ids: Any) -> Any:
        return Lookup(Bags(self, ids), evaluate=True).finish()[0]

    def use(self, ids: Any, gradient: Any = None) -> Any:
        """A lookup for training, and its backward pass if there is a gradient."""
        lookup = Lookup(Bags(self, ids))
        (rows,) = lookup.finish()
        if gradient is not None:
            lookup.backward(np.broadcast_to(np.float32(gradient), rows.shape).copy())
        return rows

    def train(self, ids: Any, gradient: Any = 1) -> Any:
        rows = self.use(ids, gradient)
        step(self)
        return rows

    def stats(self) -> dict[str, int]:
        stats = StatsStruct(ctypes.sizeof(StatsStruct))
        self.kv.call("KVScopeGetTableStats", self.name, byref(stats))
        return {name: getattr(stats, name) for name in STATS}

    def ids(self) -> list[int]:
        ids, count = np.empty(self.stats()["rows"] + 1024, "uint64"), c_size_t()
        self.kv.call(
            "KVScopeGetTableIds", self.name, c_void_p(_address(ids)), c_size_t(len(ids)), byref(count)
        )
        return [int(each) for each in ids[: count.value]]

    def contents(self) -> tuple[list[int], bytes]:
        ids = self.ids()
        return ids, self.read(ids).tobytes()

    def set_rows(self, ids: Any, values: Any) -> None:
        ids, values = _array(ids, "uint64"), _array(values, "f")
        self.kv.call("KVScopeSetTableRows", self.name, c_void_p(_address(ids)), matrices([values]))

    def remove(self, ids: Any) -> None:
        ids = _array(ids, "uint64")
        self.kv.call("KVScopeRemoveTableRows", self.name, c_void_p(_address(ids)), c_size_t(len(ids)))

    def gradient_norm(self) -> float:
        norm = api.fetch(
            ctypes.c_double, "KVScopeGetTableGradientNorms", self.kv.handle, *api.texts([self.name])
        )
        return float(norm.value)

    def scale_gradient(self, factor: float) -> None:
        self.kv.call("KVScopeScaleTableGradients", *api.texts([self.name]), c_float(factor))


def step(*tables: Table, function: str = "KVScopeStepTables") -> None:
    tables[0].kv.call(function, *api.texts([table.name for table in tables]))


def join(*tables: Table) -> None:
    step(*tables, function="KVScopeJoinTables")


def _names(names: Sequence[str] | None) -> tuple[int, Any]:
    return (0, None) if names is None else api.texts(names)


def save(kv: api.Store, path: Path, *, delta: bool = False, names: Sequence[str] | None = None) -> None:
    kv.call("KVScopeSaveCheckpointEx", str(path), *_names(names), int(delta))


def load(
    kv: api.Store, path: Path, *, partial: bool = False, names: Sequence[str] | None = None
) -> Mapping[str, list[str]]:
    found = api.fetch(c_char_p, "KVScopeLoadCheckpointEx", kv.handle, str(path), *_names(names), int(partial))
    differences: Mapping[str, list[str]] = json.loads(found.value)
    return differences


def export(kv: api.Store, path: Path) -> None:
    kv.call("KVScopeExportTables", str(path), 0, None)
