"""Stores, with the interface of `mx.kv`."""

from ._base import KVStoreBase
from ._step import Step
from ._store import Differences, KVStore, create

__all__ = ["Differences", "KVStore", "KVStoreBase", "Step", "create"]
