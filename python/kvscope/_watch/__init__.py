"""Records what a PyTorch process does: its steps, phases, collectives, waits and garbage collections.

`kvscope.torch.watch` uses it, and `kvscope record` copies it into interpreters that lack kvscope. So it
imports nothing from the package around it, and suits older Pythons than that does.
"""

from __future__ import annotations

import torch

from . import collectives, phases
from .gpu_clock import GpuClock
from .watcher import Sink, Watcher


def current() -> Watcher | None:
    """The process's watcher. It is kept on `torch`, because two copies of this package may be loaded."""
    return getattr(torch, "_kvscope_watcher", None)


def destination() -> Sink | None:
    """The sink that was installed last."""
    sink = getattr(current(), "sink", None)
    return sink.sink if isinstance(sink, GpuClock) else sink


def install(sink: Sink, first_step: int = 0) -> None:
    """Sends events to `sink` from now on. PyTorch is patched the first time, and stays so."""
    # A build with no CUDA is spared the extra call for each span.
    if torch.backends.cuda.is_built():
        sink = GpuClock(sink)
    watcher = current()
    if watcher:
        watcher.redirect(sink)
        return
    watcher = torch._kvscope_watcher = Watcher(sink, first_step)
    phases.watch(watcher)
    if torch.distributed.is_available():
        collectives.watch(watcher)
