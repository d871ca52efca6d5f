"""The values that go into and come out of a store."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Key = int | str
Dense = np.ndarray[Any, np.dtype[Any]]


@dataclass
class Rows:
    """A row-sparse value: `values[i]` is row `ids[i]` of a table of this shape."""

    shape: tuple[int, ...]
    ids: Any
    values: Dense

    @staticmethod
    def of(table: Dense) -> "Rows":
        """Every row of a table."""
        return Rows(table.shape, range(len(table)), table)

    @property
    def dtype(self) -> Any:
        return self.values.dtype
