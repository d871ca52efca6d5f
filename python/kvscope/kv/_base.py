"""The interface that every store has."""

import os
from typing import Any, TypeVar

from ..optimizer import Optimizer
from ._backend import METHODS, register_backend

_Class = TypeVar("_Class", bound="type[KVStoreBase]")


class KVStoreBase:
    """A store. To write one, define `broadcast` and `pushpull`, and `register` the class."""

    OPTIMIZER = "optimizer"

    @staticmethod
    def register(klass: _Class) -> _Class:
        """Makes a store type of a class, under the class's name in any letter case.

        The library makes an instance for each store. It checks and sums the caller's arrays, and
        calls the instance with one key, as text, and one NDArray that is both `value` and `out`.
        """
        if not (isinstance(klass, type) and issubclass(klass, KVStoreBase)):
            raise TypeError(f"expected a subclass of KVStoreBase, not {klass!r}")
        methods = {name for name in METHODS if getattr(klass, name) is not getattr(KVStoreBase, name)}
        register_backend(klass, methods)
        return klass

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """Gives a new key rank 0's `value`, and copies that to `out`."""
        raise NotImplementedError

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """Sets `out`, or else `value`, to the workers' sum or, under an optimizer, to the new weights."""
        raise NotImplementedError

    def allreduce(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """Another name for `pushpull`."""
        self.pushpull(key, value, out, priority)

    def is_capable(self, capability: str) -> bool:
        """Whether the store has an optional ability. The only one is `OPTIMIZER`."""
        return (
            capability.lower() == self.OPTIMIZER and type(self).set_optimizer is not KVStoreBase.set_optimizer
        )

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Makes the store update its values, and discards any earlier optimizer's state."""
        raise NotImplementedError

    def save_optimizer_states(self, fname: str | os.PathLike[str], dump_optimizer: bool = False) -> None:
        raise NotImplementedError

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Ends the store."""

    @property
    def type(self) -> str:
        return self.__class__.__name__.lower()

    @property
    def rank(self) -> int:
        return 0

    @property
    def num_workers(self) -> int:
        return 1
