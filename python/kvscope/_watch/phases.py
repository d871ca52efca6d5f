"""Finds the phases of a step, the program's own spans, and garbage collections.

PyTorch already puts a `record_function` around a data loader's fetch, DistributedDataParallel's forward
pass and an optimizer's update. So modules need no hooks, which would slow every layer and be pickled.
"""

from __future__ import annotations

import contextlib
import gc
import time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .patching import Function, is_compiling, patch, uncompiled
from .watcher import ANNOTATION, BUSY_LOADER, GC, Watcher

# By the part of a `record_function`'s name before any `#`. A program may also use a phase's own name.
_PHASES = {
    "enumerate(DataLoader)": "data",
    "DistributedDataParallel.forward": "forward",
    "Optimizer.step": "optimizer",
    **{phase: phase for phase in ("data", "forward", "optimizer")},
}
# The youngest objects are collected many times in a step, and that is worth no span.
_LEAST_GC_SECONDS = 2e-4


def watch(watcher: Watcher) -> None:
    _watch_annotations(watcher)
    _watch_loaders(watcher)
    _watch_backward(watcher)
    _watch_collections(watcher)

    @uncompiled
    def after_update(optimizer: object, *_: object) -> None:
        if not is_compiling():
            watcher.note_update(id(optimizer))

    register_optimizer_step_post_hook(after_update)


def _watch_annotations(watcher: Watcher) -> None:
    def wrap_enter(enter: Function) -> Function:
        def timed_enter(self: Any) -> Any:
            self._kvscope_start = watcher.sink.now()
            if self.name.partition("#")[0] in _PHASES and watcher.is_training_thread():
                watcher.begin_phase(self._kvscope_start)
            return enter(self)

        return timed_enter

    def wrap_exit(leave: Function) -> Function:
        def timed_exit(self: Any, *exception: object) -> Any:
            outcome = leave(self, *exception)
            start, name = getattr(self, "_kvscope_start", 0), self.name
            kind = name.partition("#")[0]
            if kind in _PHASES and watcher.is_training_thread():
                watcher.end_phase(_PHASES[kind], start)
            elif kind != "ProfilerStep":
                watcher.record(ANNOTATION, name, start)
            return outcome

        return timed_exit

    patch(torch.autograd.profiler.record_function, "__enter__", wrap_enter)
    patch(torch.autograd.profiler.record_function, "__exit__", wrap_exit)


def _watch_loaders(watcher: Watcher) -> None:
    """A loader prefetches while its worker is blocked. So one that is as slow as the others' may never be
    waited for, and only shows in having no process to spare."""

    def wrap(fetch: Function) -> Function:
        def noted_fetch(loader: Any) -> Any:
            start = 0
            with contextlib.suppress(Exception):
                if loader._tasks_outstanding - loader._data_queue.qsize() >= loader._num_workers:
                    start = watcher.sink.now()
            batch = fetch(loader)
            watcher.record(BUSY_LOADER, "every loader process is busy", start)
            return batch

        return noted_fetch

    patch(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "_next_data", wrap)


def _watch_backward(watcher: Watcher) -> None:
    def wrap(backward: Function) -> Function:
        def timed_backward(*arguments: object, **options: object) -> Any:
            # Activation checkpoints run a backward pass inside another.
            if is_compiling() or watcher.is_in_backward:
                return backward(*arguments, **options)
            start = watcher.begin_backward()
            try:
                return backward(*arguments, **options)
            finally:
                watcher.end_backward(start)

        return timed_backward

    patch(torch.autograd, "backward", wrap)


def _watch_collections(watcher: Watcher) -> None:
    start, began = 0, 0.0

    @uncompiled
    def on_collection(moment: str, details: dict[str, int]) -> None:
        nonlocal start, began
        if moment == "start":
            start, began = watcher.sink.now(), time.perf_counter()
        elif time.perf_counter() - began >= _LEAST_GC_SECONDS:
            watcher.record(GC, f"garbage collection, generation {details['generation']}", start)

    gc.callbacks.append(on_collection)
