"""`kvscope record` puts this on the module path as `sitecustomize`, with its package as `_kvscope_watch`.

Python then runs it at startup. It does nothing until the program has imported PyTorch.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


def _watch(directory: str) -> None:
    try:
        sink = importlib.import_module("_kvscope_watch.trace_file").TraceFile(directory)
        importlib.import_module("_kvscope_watch").install(sink)
    except Exception as error:
        print(f"kvscope: cannot fully record this release of PyTorch: {error!r}", file=sys.stderr)


class _AfterTorch:
    """A finder that leaves `torch` to the others, and has their loader call us when it is done."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_watch(module: Any) -> None:
                load(module)
                if module.__name__ == "torch":
                    _watch(self._directory)

            spec.loader.exec_module = load_and_watch
        return spec


def _run_hidden_sitecustomize() -> None:
    """Runs the module of the same name that the interpreter would have run without ours."""
    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in later if path != here])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("KVSCOPE_RECORD_DIR"):
        sys.meta_path.insert(0, _AfterTorch(os.environ["KVSCOPE_RECORD_DIR"]))
    _run_hidden_sitecustomize()
