"""Stores, with the interface of `mx.kv`."""

from ._base import KVStoreBase
from ._store import Differences, KVStore, create

__all__ = ["Differences", "KVStore", "KVStoreBase", "create"]
