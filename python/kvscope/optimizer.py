"""Descriptions of optimizers, for `KVStore.set_optimizer`. The library checks and runs them."""

import weakref
from collections.abc import Mapping
from typing import Protocol

from ._dry_run import check_settings, scheduled_rate
from .lr_scheduler import LRScheduler

__all__ = [
    "DCASGD",
    "FTML",
    "LAMB",
    "LARS",
    "LBSGD",
    "NAG",
    "SGD",
    "SGLD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Nadam",
    "Optimizer",
    "RMSProp",
    "Signum",
    "Test",
    "create",
]


# The optimizers whose default rate is not 0.01.
_DEFAULT_RATES = {
    **dict.fromkeys(["adam", "adamw", "uncorrectedadam", "nadam", "rmsprop", "lamb"], 0.001),
    "adamax": 0.002,
    "ftrl": 0.1,
}


class _Store(Protocol):
    """What an optimizer needs of the stores that use it."""

    def update(self, optimizer: "Optimizer", changes: Mapping[str, object]) -> None: ...


class Optimizer:
    """An optimizer's name and settings. A change also reaches the stores that are using it."""

    # Assigning to a setting would have no effect, so it is an error.
    __slots__ = ("_name", "_settings", "_stores", "_updates")

    def __init__(self, name: str, /, **settings: object) -> None:
        self._name = name
        self._settings: dict[str, object] = {}
        self._stores: weakref.WeakSet[_Store] = weakref.WeakSet()
        # The most pushes that this process has made to one key since the optimizer was set.
        self._updates = 0
        if isinstance(schedule := settings.get("lr_scheduler"), LRScheduler):
            rate = settings.get("learning_rate")
            settings.update(schedule._settings)
            if rate is not None and rate != settings["learning_rate"]:
                raise ValueError(f"learning_rate is {rate}, but base_lr is {settings['learning_rate']}")
        self._change({key: value for key, value in settings.items() if value is not None})

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise TypeError(f"{cls.__name__} cannot extend an optimizer, because stores run no Python")

    @property
    def name(self) -> str:
        return self._name.lower()

    @property
    def settings(self) -> dict[str, str]:
        """The settings that were given, as the library reads them."""
        return {key: str(value) for key, value in self._settings.items()}

    @property
    def learning_rate(self) -> float:
        """The rate before multipliers. Under a schedule, it is that of this process's latest push."""
        settings = self.settings
        rate = float(settings.get("learning_rate", _DEFAULT_RATES.get(self.name, 0.01)))
        if not self._has_schedule():
            return rate
        schedule = {key: value for key, value in settings.items() if _group(key) == "lr_scheduler"}
        num_update = float(settings.get("begin_num_update", 0)) + self._updates
        return scheduled_rate({**schedule, "learning_rate": rate}, num_update)

    def _has_schedule(self) -> bool:
        return "lr_scheduler" in self._settings

    def set_learning_rate(self, lr: float) -> None:
        """Changes the rate, and ends any schedule."""
        self._change({"learning_rate": lr}, replacing="lr_scheduler")

    def set_lr_mult(self, args_lr_mult: Mapping[int, float] | Mapping[str, float]) -> None:
        """Multiplies the rate of some keys, in place of any earlier multipliers."""
        self._set_multipliers("lr_mult", args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Mapping[int, float] | Mapping[str, float]) -> None:
        """Multiplies the weight decay of some keys, in place of any earlier multipliers."""
        self._set_multipliers("wd_mult", args_wd_mult)

    def _set_multipliers(self, group: str, factors: Mapping[int, float] | Mapping[str, float]) -> None:
        self._change({f"{group}.{key}": factor for key, factor in factors.items()}, replacing=group)

    def _change(self, changes: Mapping[str, object], replacing: str | None = None) -> None:
        """Applies `changes`, after removing the group of settings that `replacing` names."""
        kept = {key: value for key, value in self._settings.items() if _group(key) != replacing}
        settings: dict[str, object] = {**kept, **changes}
        check_settings(self._name, settings)
        for store in self._stores:
            store.update(self, {replacing: None, **changes} if replacing else changes)
        self._settings = settings

    def __getstate__(self) -> tuple[str, dict[str, object]]:
        """A copy has the settings, and no store uses it."""
        return self._name, self._settings

    def __setstate__(self, state: tuple[str, dict[str, object]]) -> None:
        Optimizer.__init__(self, state[0], **state[1])

    def __repr__(self) -> str:
        return f"<Optimizer {self.name} {self.settings}>"


def _group(setting: str) -> str:
    """`lr_mult` for `lr_mult.bias`, and so on."""
    return setting.partition(".")[0]


def create(name: str, **settings: object) -> Optimizer:
    """The optimizer `name`, in any letter case."""
    return Optimizer(name, **settings)


class _BuiltinOptimizer(Optimizer):
    __slots__ = ()

    def __init__(self, **settings: object) -> None:
        super().__init__(type(self).__name__, **settings)


class SGD(_BuiltinOptimizer):
    __slots__ = ()


class NAG(_BuiltinOptimizer):
    __slots__ = ()


class Signum(_BuiltinOptimizer):
    __slots__ = ()


class SGLD(_BuiltinOptimizer):
    __slots__ = ()


class DCASGD(_BuiltinOptimizer):
    __slots__ = ()


class Adam(_BuiltinOptimizer):
    __slots__ = ()


class AdamW(_BuiltinOptimizer):
    __slots__ = ()


class Adamax(_BuiltinOptimizer):
    __slots__ = ()


class Nadam(_BuiltinOptimizer):
    __slots__ = ()


class FTML(_BuiltinOptimizer):
    __slots__ = ()


class AdaGrad(_BuiltinOptimizer):
    __slots__ = ()


class AdaDelta(_BuiltinOptimizer):
    __slots__ = ()


class RMSProp(_BuiltinOptimizer):
    __slots__ = ()


class Ftrl(_BuiltinOptimizer):
    __slots__ = ()


class LARS(_BuiltinOptimizer):
    __slots__ = ()


class LAMB(_BuiltinOptimizer):
    __slots__ = ()


class LBSGD(_BuiltinOptimizer):
    __slots__ = ()


class Test(_BuiltinOptimizer):
    __slots__ = ()
