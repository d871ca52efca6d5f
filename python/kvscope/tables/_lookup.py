"""Looking up bags of ids, and the backward pass of that."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._arrays import address, as_floats, as_int64, matrix
from ._calls import NO_GRADIENT, BagsFormat, RawLookup, checked_staleness
from ._table import GrowingTable, store_of


class Bags(NamedTuple):
    """The ids that a lookup asks of one table. Each bag's rows are pooled into one."""

    table: GrowingTable
    ids: ArrayLike
    # Where each bag begins in `ids`. Without them each id is a bag.
    offsets: ArrayLike | None = None
    # A factor for each id's row, in a sum.
    weights: ArrayLike | None = None
    pooling: Literal["sum", "mean"] = "sum"
    # An id that is left out of every bag.
    padding_id: int | None = None


class Lookup:
    """Asks for the rows of some tables' bags, without waiting. Only one for `training` creates rows."""

    def __init__(self, bags: Sequence[Bags], *, training: bool = True) -> None:
        store = store_of([each.table for each in bags])
        self._shapes: list[tuple[int, int]] = []
        self._weight_counts: list[int | None] = []
        packed = []
        # The library reads these by address.
        borrowed = []
        for each in bags:
            ids = as_int64(each.ids, "ids")
            offsets = None if each.offsets is None else as_int64(each.offsets, "offsets")
            weights = None if each.weights is None else as_floats(each.weights, ids.shape, "weights")
            count = len(ids if offsets is None else offsets)
            form = BagsFormat(each.table.name, each.pooling, each.padding_id)
            packed.append(form.pack(address(ids), len(ids), address(offsets), count, address(weights)))
            borrowed.append((form, ids, offsets, weights))
            self._shapes.append((count, each.table.width))
            self._weight_counts.append(None if weights is None else len(weights))
        self._lookup = RawLookup(store, packed, training=training)

    def finish(self, max_staleness: int = 0) -> list[NDArray[np.float32]]:
        """Waits, and gives for each table an array with a row for each bag.

        If this worker has made more than `max_staleness` steps since the start, the rows are fetched again.
        """
        outputs = [np.empty(shape, np.float32) for shape in self._shapes]
        self._lookup.finish(list(map(matrix, outputs)), checked_staleness(max_staleness))
        return outputs

    def backward(self, gradients: Sequence[ArrayLike | None]) -> None:
        """Takes each output's gradient, or None, and adds the rows' to what the next `step` sends."""
        arrays = self._checked(gradients)
        self._lookup.backward(_matrices(arrays))

    def weight_gradients(self, gradients: Sequence[ArrayLike | None]) -> list[NDArray[np.float32] | None]:
        """Takes the same, and gives the gradients of the bags' `weights`, or None where there are none."""
        arrays = self._checked(gradients)
        results = [
            None if count is None or array is None else np.empty(count, np.float32)
            for count, array in zip(self._weight_counts, arrays, strict=True)
        ]
        self._lookup.weight_gradients(_matrices(arrays), list(map(address, results)))
        return results

    def _checked(self, gradients: Sequence[ArrayLike | None]) -> list[NDArray[np.float32] | None]:
        if len(gradients) != len(self._shapes):
            raise ValueError(f"expected a list of {len(self._shapes)} gradients, not of {len(gradients)}")
        return [
            None if gradient is None else as_floats(gradient, shape, "a gradient")
            for gradient, shape in zip(gradients, self._shapes, strict=True)
        ]


def _matrices(gradients: Sequence[NDArray[np.float32] | None]) -> list[bytes]:
    return [NO_GRADIENT if gradient is None else matrix(gradient) for gradient in gradients]
