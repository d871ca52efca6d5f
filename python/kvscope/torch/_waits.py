"""Tells the worker's summary when the training thread waits for other ranks inside PyTorch.

The library does not see those waits, and would take them for the worker's own time. `_recording` does the
same for captures, in more detail and only while one runs.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._library import PATH
from .._watch.patching import Function, is_compiling, patch, uncompiled

# The call never waits, so it keeps the interpreter's lock.
_mark_blocked = ctypes.PyDLL(PATH, ctypes.RTLD_LOCAL).KVScopeMarkBlocked
# Only this thread's time is the step's. Others wait in callbacks, while it computes.
_training_thread = threading.main_thread().ident


@functools.cache
def count_waits() -> None:
    """Wraps the functions of PyTorch in which a rank waits, unless the worker keeps no summary."""
    if os.environ.get("KVSCOPE_SUMMARY", "").lower() in ("0", "false"):
        return
    patch(dist.Work, "wait", counted)
    patch(torch._C.Future, "wait", counted)
    # DistributedDataParallel waits in this for its buffers.
    patch(dist, "_broadcast_coalesced", counted)
    patch_backward(_count_final_callbacks)


def patch_backward(wrap: Callable[[Function], Function]) -> None:
    """Wraps what `backward` calls. A program may have imported that itself, and TorchScript knows it."""
    inner = "_engine_run_backward"
    patch(torch.autograd, inner if hasattr(torch.autograd, inner) else "backward", wrap)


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
        block = uncompiled(lambda: marks.append(_mark_blocked(1)))
        queue = torch.autograd.Variable._execution_engine.queue_callback
        hook = first.register_prehook(uncompiled(lambda _: queue(block)))
        try:
            return backward(tensors, *arguments, **options)
        finally:
            for _ in marks:
                _mark_blocked(0)
            hook.remove()

    return counted_backward


@uncompiled
def _first_node(tensors: Any) -> Any:
    """Where a backward pass begins. None for a pass inside another, and for one that is to be compiled."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    if torch._C._current_graph_task_id() != -1 or getattr(compiler, "compiled_autograd_enabled", False):
        return None
    root = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
    return getattr(root, "grad_fn", None)
