"""The C calls of a lookup, on raw addresses, so that NumPy and PyTorch both pass their memory in place.

A step may have dozens of tables, and `struct` packs their descriptions much faster than ctypes would.
"""

import operator
import struct
from collections.abc import Sequence
from ctypes import addressof, c_uint64, c_void_p, create_string_buffer

from .._library import LookupHandle, c_array, c_string, call, checked_int, enum_index
from ..kv import KVStore

# KVScopeBags and KVScopeMatrix.
_BAGS = struct.Struct("NPPNPNPPi0P")
_MATRIX = struct.Struct("NPNNN")
_LOOKUP_EVALUATE = 1
# An empty array may lie at the address 0, which the library reads as no array.
_NOTHING = c_uint64()
EMPTY_ADDRESS = addressof(_NOTHING)


def checked_id(value: int, what: str) -> int:
    """The bits of a signed or an unsigned id."""
    value = operator.index(value)
    if not -(1 << 63) <= value < 1 << 64:
        raise OverflowError(f"{what} is {value}, which does not fit in 64 bits")
    return value % (1 << 64)


class BagsFormat:
    """What all bags of one table have in common. It must live until their lookup has started."""

    def __init__(self, table: str, pooling: str, padding_id: int | None) -> None:
        self._pooling = enum_index(pooling, "pooling", "sum", "mean")
        self._name = create_string_buffer(c_string(table))
        self._padding = None if padding_id is None else c_uint64(checked_id(padding_id, "the padding id"))

    def pack(self, ids: int, num_ids: int, offsets: int, num_bags: int, weights: int) -> bytes:
        """Takes the addresses of 64-bit ids, int64 offsets and float32 weights. The last two may be 0."""
        name = addressof(self._name)
        padding = 0 if self._padding is None else addressof(self._padding)
        return _BAGS.pack(_BAGS.size, name, ids, num_ids, offsets, num_bags, weights, padding, self._pooling)


def pack_matrix(address: int, rows: int, width: int, stride: int = 0) -> bytes:
    return _MATRIX.pack(_MATRIX.size, address, rows, width, stride)


NO_GRADIENT = _MATRIX.pack(_MATRIX.size, 0, 0, 0, 0)


class RawLookup:
    """A lookup that has started. Each call takes a packed description for each of its tables."""

    def __init__(self, store: KVStore, bags: Sequence[bytes], *, training: bool) -> None:
        arguments = store._checked_handle(), len(bags), b"".join(bags), 0 if training else _LOOKUP_EVALUATE
        self._handle = LookupHandle.create("KVScopeStartLookup", *arguments)

    def finish(self, outputs: Sequence[bytes], max_staleness: int) -> None:
        call("KVScopeFinishLookup", self._handle, max_staleness, len(outputs), b"".join(outputs))

    def backward(self, gradients: Sequence[bytes]) -> None:
        call("KVScopeLookupBackward", self._handle, len(gradients), b"".join(gradients))

    def weight_gradients(self, gradients: Sequence[bytes], addresses: Sequence[int]) -> None:
        """Writes a table's at its address, unless that is 0."""
        places = c_array(c_void_p, addresses)
        call("KVScopeGetLookupWeightGradients", self._handle, len(gradients), b"".join(gradients), places)


def checked_staleness(steps: int) -> int:
    if checked_int(steps, "max_staleness") < 0:
        raise ValueError(f"max_staleness is {steps}; expected 0 or more steps")
    return operator.index(steps)
