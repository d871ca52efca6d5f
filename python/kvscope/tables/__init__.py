"""Growing tables with NumPy arrays: a row for any 64-bit id, held and updated by the servers.

`kvscope.torch` builds its modules on `_table` and `_calls`.
"""

from ._lookup import Bags, Lookup
from ._table import GrowingTable, Stats, export, join, step

__all__ = ["Bags", "GrowingTable", "Lookup", "Stats", "export", "join", "step"]
