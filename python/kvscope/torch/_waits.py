"""Tells the worker's summary when the training thread waits for other ranks inside PyTorch, and of updates.

The library does not see those waits, and would take them for the worker's own time. `_recording` does the
same for captures, in more detail and only while one runs.
"""

import ctypes
import functools
import os
import sys
import threading
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._library import PATH
from .._watch.patching import Function, is_compiling, patch, patch_backward, patch_waits, uncompiled

# These calls never wait, so they keep the interpreter's lock.
_library = ctypes.PyDLL(PATH, ctypes.RTLD_LOCAL)
_mark_blocked = _library.KVScopeMarkBlocked
# Only this thread's time is the step's. Others wait in callbacks, while it computes.
_training_thread = threading.main_thread().ident


@functools.cache
def count_waits() -> None:
    """Wraps the functions of PyTorch in which a rank waits, unless the worker keeps no summary."""
    if _keeps_summary():
        patch_waits(counted)
        patch_backward(_count_final_callbacks)


@functools.cache
def count_updates() -> None:
    """Has updates end the steps. The backend's sums share keys, so its pushes alone would show too many."""
    if _keeps_summary():
        register_optimizer_step_post_hook(_mark_update)
        patch(torch.amp.GradScaler, "update", _mark_skipped_update)


def _keeps_summary() -> bool:
    return os.environ.get("KVSCOPE_SUMMARY", "").lower() not in ("0", "false")


def _mark_skipped_update(update: Function) -> Function:
    """After an overflow no optimizer runs. Otherwise this mark is a second one, which ends no step."""

    def marked_update(*arguments: object, **options: object) -> Any:
        _mark_update()
        return update(*arguments, **options)

    return marked_update


@uncompiled
def _mark_update(*_: object) -> None:
    if not is_compiling():
        _library.KVScopeMarkUpdate()


def counted(wait: Function) -> Function:
    """Has the time that the training thread spends in `wait` count as blocked."""

    @uncompiled
    def counted_wait(*arguments: object, **options: object) -> Any:
        if is_compiling() or threading.get_ident() != _training_thread:
            return wait(*arguments, **options)
        try:
            _mark_blocked(1)
            return wait(*arguments, **options)
        finally:
            _mark_blocked(0)

    return counted_wait


def _count_final_callbacks(backward: Function) -> Function:
    """DistributedDataParallel waits for its gradients in a callback after the pass. Ours comes before it."""

    def counted_backward(tensors: Any = None, *arguments: object, **options: object) -> Any:
        global _training_thread
        first = None if is_compiling() else _first_node(tensors)
        if first is None:
            return backward(tensors, *arguments, **options)
        _training_thread = threading.get_ident()
        marks: list[int] = []
        hook = first.register_prehook(functools.partial(_queue_block, marks))
        try:
            return backward(tensors, *arguments, **options)
        finally:
            for _ in marks:
                _mark_blocked(0)
            hook.remove()

    return counted_backward


@uncompiled
def _queue_block(marks: list[int], _gradients: object) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_block, marks))


@uncompiled
def _block(marks: list[int]) -> None:
    marks.append(_mark_blocked(1))


@uncompiled
def _first_node(tensors: Any) -> Any:
    """Where a backward pass begins. None for a pass inside another, and for one that is to be compiled."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    if torch._C._current_graph_task_id() != -1 or getattr(compiler, "compiled_autograd_enabled", False):
        return None
    root = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
    return getattr(root, "grad_fn", None)
