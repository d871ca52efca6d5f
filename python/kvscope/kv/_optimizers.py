"""The optimizers that one store uses, so that a change to one reaches exactly its keys."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._library import Error, c_settings, c_string, c_strings
from ..optimizer import Optimizer
from ._arguments import Keys, key_names


def check_optimizer_type(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"expected an optimizer from kvscope.optimizer, not {optimizer!r}")


class StoreOptimizers:
    """`store_call` gives the store's method that calls the library. It must not keep the store alive."""

    def __init__(self, store_call: Callable[[], Any]) -> None:
        self._store_call = store_call
        self.default: Optimizer | None = None
        self._own: dict[str, Optimizer | None] = {}
        self._tables: list[str] = []
        # Why tables cannot have the store's optimizer.
        self._refusal: str | None = None
        self._pushes: Counter[str] = Counter()
        # For each optimizer, the steps that the job had made when this worker joined it.
        self._missed_steps: Counter[Optimizer] = Counter()
        self._has_schedule = False

    def set(self, optimizer: Optimizer | None, keys: Keys | None) -> None:
        name = c_string(optimizer.name if optimizer else "none")
        settings = c_settings(optimizer.settings if optimizer else {})
        if keys is None:
            self._store_call()("KVScopeSetOptimizer", name, *settings)
            self.default = optimizer
            self._pushes = Counter({key: count for key, count in self._pushes.items() if key in self._own})
            self._give_default(self._tables)
        else:
            listed = key_names(keys)
            self._store_call()("KVScopeSetKeyOptimizer", *c_strings(listed), name, *settings)
            for key in listed:
                self._own[key] = optimizer
                del self._pushes[key]
        if optimizer:
            optimizer._stores.add(self)
            optimizer._updates = 0
            del self._missed_steps[optimizer]
            self._has_schedule |= optimizer._has_schedule()

    def reset(self, keys: Keys) -> None:
        listed = key_names(keys)
        self._store_call()("KVScopeSetKeyOptimizer", *c_strings(listed), b"default", *c_settings({}))
        for key in listed:
            self._own.pop(key, None)
            del self._pushes[key]
        self._give_default([key for key in listed if key in self._tables])

    def add_table(self, name: str, optimizer: Optimizer | None) -> None:
        """The library applies the store's optimizer to no table, so one that has none is given a copy."""
        self._tables.append(name)
        if optimizer:
            self.set(optimizer, name)
        elif self.default:
            self._give_default([name])

    def _give_default(self, tables: Iterable[str]) -> None:
        names = [name for name in tables if name not in self._own]
        if not names:
            return
        function = "KVScopeSetKeyOptimizer", *c_strings(names)
        if self.default:
            try:
                self._store_call()(*function, c_string(self.default.name), *c_settings(self.default.settings))
                self._refusal = None
                return
            except Error as error:
                # It may be meant for the keys alone, with the tables' own still to come.
                if error.kind != "refused":
                    raise
                self._refusal = str(error)
        self._store_call()(*function, b"none", *c_settings({}))

    def check_tables(self, names: Iterable[str]) -> None:
        """Raises an error if one of them counts on the store's optimizer, which tables cannot have."""
        if self.default and self._refusal:
            for name in names:
                if name not in self._own:
                    raise Error(f"the table {name!r} needs an optimizer of its own: {self._refusal}")

    def clear(self) -> None:
        self.default = None
        self._own.clear()
        self._tables.clear()
        self._missed_steps.clear()

    def of(self, key: str) -> Optimizer | None:
        return self._own.get(key, self.default)

    def update(self, optimizer: Optimizer, changes: Mapping[str, object]) -> None:
        """Changes the settings wherever `optimizer` is still in use."""
        keys = [key for key, own in self._own.items() if own is optimizer]
        if optimizer is self.default and not self._refusal:
            keys += [name for name in self._tables if name not in self._own]
        if keys:
            self._store_call()("KVScopeUpdateKeyOptimizer", *c_strings(keys), *c_settings(changes))
        if optimizer is self.default:
            self._store_call()("KVScopeUpdateOptimizer", *c_settings(changes))

    def count_missed_steps(self, steps: int) -> None:
        """Brings a newcomer's schedules to where they are after one push in each of the job's steps."""
        for optimizer in filter(None, [self.default, *self._own.values()]):
            self._missed_steps[optimizer] = optimizer._updates = steps

    def count_pushes(self, keys: Iterable[int | str]) -> None:
        """Tells the optimizers how far their schedules have come, for `Optimizer.learning_rate`."""
        if not self._has_schedule:
            return
        for key in set(map(str, keys)):
            if optimizer := self.of(key):
                self._pushes[key] += 1
                updates = self._missed_steps[optimizer] + self._pushes[key]
                optimizer._updates = max(optimizer._updates, updates)
