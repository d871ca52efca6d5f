"""Descriptions of optimizers, for `KVStore.set_optimizer`. The library checks and runs them."""

import weakref
from collections.abc import Mapping
from ctypes import c_void_p
from typing import Protocol

from ._library import c_settings, c_string, call, call_out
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


class _Store(Protocol):
    """What an optimizer needs of the stores that use it."""

    def _update_optimizer(self, changes: Mapping[str, object]) -> None: ...


class Optimizer:
    """An optimizer's name and settings. A change also reaches the stores that are using it."""

    # Assigning to a setting would have no effect, so it is an error.
    __slots__ = ("_name", "_settings", "_stores")

    def __init__(self, name: str, /, **settings: object) -> None:
        self._name = name
        self._settings: dict[str, object] = {}
        self._stores: weakref.WeakSet[_Store] = weakref.WeakSet()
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

    def set_learning_rate(self, lr: float) -> None:
        """Changes the rate, and ends any schedule."""
        self._change({"learning_rate": lr}, replacing="lr_scheduler")

    def set_lr_mult(self, args_lr_mult: Mapping[int, float] | Mapping[str, float]) -> None:
        """Multiplies the rate of some keys."""
        self._change({f"lr_mult.{key}": factor for key, factor in args_lr_mult.items()})

    def set_wd_mult(self, args_wd_mult: Mapping[int, float] | Mapping[str, float]) -> None:
        """Multiplies the weight decay of some keys."""
        self._change({f"wd_mult.{key}": factor for key, factor in args_wd_mult.items()})

    def _change(self, changes: Mapping[str, object], replacing: str | None = None) -> None:
        kept = {key: value for key, value in self._settings.items() if key.partition(".")[0] != replacing}
        settings: dict[str, object] = {**kept, **changes}
        trial = c_void_p(call_out(c_void_p, "MXKVStoreCreate", b"local"))
        try:
            call("KVScopeSetOptimizer", trial, c_string(self._name), *c_settings(settings))
        finally:
            call("MXKVStoreFree", trial)
        for store in self._stores:
            store._update_optimizer(changes)
        self._settings = settings

    def __repr__(self) -> str:
        return f"<Optimizer {self.name} {self.settings}>"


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
