"""Checks that all ranks sum tensors of one size. Pieces share keys, so a mistake would mix sums up."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from .._library import Error
from ..kv import KVStore
from ..nd import from_numpy


class SizeCheck:
    """A sum of one number, which goes ahead of a collective's own."""

    def __init__(self, kind: str, tensors: Sequence[torch.Tensor], suffix: str) -> None:
        self.key = f"sizes{suffix}"
        self._what = f"{kind} of " + " and ".join(
            f"{each.numel()} elements of {each.dtype}" for each in tensors
        )
        self._own = zlib.crc32(self._what.encode())
        self._total = np.array([self._own], np.int64)
        self.array = from_numpy(self._total)

    def verify(self, store: KVStore) -> None:
        """Waits for the sum."""
        self.array.wait_to_read()
        if self._total[0] != self._own * store.num_workers:
            raise Error(f"the ranks' collectives differ; rank {store.rank} has called {self._what}")
