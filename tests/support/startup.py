"""Makes the tests' Python nodes start sooner. Most of them do less work than their imports.

Nothing is left out: what is put off here is done by its own code, when it is first used.
"""

import contextlib
import functools
import gc
import importlib
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


class _Declaration:
    """Any mark, fixture or parameter of pytest's. They mean nothing in a node."""

    def __getattr__(self, name: str) -> "_Declaration":
        return self

    def __call__(self, *arguments: Any, **options: Any) -> "_Declaration":
        return self


def _defer_imports(*names: str) -> None:
    """Importing one of these modules gives a stand-in, which imports the real one when it lacks something."""
    stand_ins = {name: ModuleType(name) for name in names}

    def real(name: str, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        for other, stand_in in stand_ins.items():
            if sys.modules.get(other) is stand_in:
                sys.modules.pop(other, None)
        return getattr(importlib.import_module(name), attribute)

    for name, stand_in in stand_ins.items():
        vars(stand_in)["__getattr__"] = functools.partial(real, name)
    sys.modules.update(stand_ins)


def defer_pytest() -> None:
    """A test's function brings its module, which imports pytest, and assertions that need it if they fail."""
    _defer_imports("pytest", "_pytest.assertion.rewrite")
    vars(sys.modules["pytest"]).update(dict.fromkeys(("fixture", "mark", "param"), _Declaration()))


def _when_called(make: Callable[..., Any], handle: object, name: str, function_name: str) -> Any:
    made = functools.cache(lambda: make(handle, name, function_name))

    def operator(*arguments: Any, **options: Any) -> Any:
        return made()(*arguments, **options)

    operator.__name__, operator.__doc__ = function_name, ""
    return operator


def _register_lazily(register: Callable[..., None], *arguments: Any, **options: Any) -> None:
    if "make_op_func" not in options:
        arguments, options["make_op_func"] = arguments[:-1], arguments[-1]
    register(
        *arguments, **options | {"make_op_func": functools.partial(_when_called, options["make_op_func"])}
    )


class _BaseLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name in ("_init_op_module", "_init_np_op_module"):
            setattr(module, name, functools.partial(_register_lazily, getattr(module, name)))


class _BaseFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "mxnet.base" else None
        if spec and spec.origin:
            spec.loader = _BaseLoader(name, spec.origin)
        return spec


def hasten_mxnet() -> None:
    """`import mxnet` spends most of its time writing and compiling a Python function for each operator.

    After this, it does so for an operator when that is first called. The store's code has no part in it.
    """
    sys.meta_path.insert(0, _BaseFinder())
    # This only downloads models and data.
    _defer_imports("requests")
    # MXNet compares two versions with distutils, for which setuptools would load all of itself.
    if shim := sys.modules.get("_distutils_hack"):
        shim.remove_shim()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What imports make lasts as long as the process, so the collector need not search it, now or later."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
