"""The optimizers that one store uses, so that a change to one reaches exactly its keys."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from ctypes import c_char_p
from typing import Any

from .._library import c_array, c_settings, c_string
from ..optimizer import Optimizer
from ._arguments import Keys


def _listed(keys: Keys) -> list[str]:
    """One key or several, as the library takes them."""
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str | bytes) else [keys]
    for key in listed:
        if not isinstance(key, str) and not hasattr(key, "__index__"):
            raise TypeError(f"a key is an integer or a string, not {key!r}")
    return [str(key) for key in listed]


def _c_keys(keys: list[str]) -> tuple[int, Any]:
    return len(keys), c_array(c_char_p, map(c_string, keys))


class StoreOptimizers:
    """`store_call` gives the store's method that calls the library. It must not keep the store alive."""

    def __init__(self, store_call: Callable[[], Any]) -> None:
        self._store_call = store_call
        self.default: Optimizer | None = None
        self._own: dict[str, Optimizer | None] = {}
        self._pushes: Counter[str] = Counter()
        self._has_schedule = False

    def set(self, optimizer: Optimizer | None, keys: Keys | None) -> None:
        name = c_string(optimizer.name if optimizer else "none")
        settings = c_settings(optimizer.settings if optimizer else {})
        if keys is None:
            self._store_call()("KVScopeSetOptimizer", name, *settings)
            self.default = optimizer
            self._pushes = Counter({key: count for key, count in self._pushes.items() if key in self._own})
        else:
            listed = _listed(keys)
            self._store_call()("KVScopeSetKeyOptimizer", *_c_keys(listed), name, *settings)
            for key in listed:
                self._own[key] = optimizer
                del self._pushes[key]
        if optimizer:
            optimizer._stores.add(self)
            optimizer._updates = 0
            self._has_schedule |= optimizer._has_schedule()

    def reset(self, keys: Keys) -> None:
        listed = _listed(keys)
        self._store_call()("KVScopeSetKeyOptimizer", *_c_keys(listed), b"default", *c_settings({}))
        for key in listed:
            self._own.pop(key, None)
            del self._pushes[key]

    def clear(self) -> None:
        self.default = None
        self._own.clear()

    def of(self, key: str) -> Optimizer | None:
        return self._own.get(key, self.default)

    def update(self, optimizer: Optimizer, changes: Mapping[str, object]) -> None:
        """Changes the settings wherever `optimizer` is still in use."""
        if keys := [key for key, own in self._own.items() if own is optimizer]:
            self._store_call()("KVScopeUpdateKeyOptimizer", *_c_keys(keys), *c_settings(changes))
        if optimizer is self.default:
            self._store_call()("KVScopeUpdateOptimizer", *c_settings(changes))

    def count_pushes(self, keys: Iterable[int | str]) -> None:
        """Tells the optimizers how far their schedules have come, for `Optimizer.learning_rate`."""
        if not self._has_schedule:
            return
        for key in set(map(str, keys)):
            if optimizer := self.of(key):
                self._pushes[key] += 1
                optimizer._updates = max(optimizer._updates, self._pushes[key])
