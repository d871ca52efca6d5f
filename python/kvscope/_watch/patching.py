"""Puts our functions into PyTorch so that `torch.compile` and TorchScript see no difference."""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any, Callable, TypeVar

import torch

from .watcher import Watcher

Function = Callable[..., Any]
_Function = TypeVar("_Function", bound=Function)
is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


def uncompiled(function: _Function, with_callees: bool = False) -> _Function:
    """Tells `torch.compile` to leave a function alone when it meets it running."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "skip_code"):
            frames.skip_code(function.__code__)
        else:
            actions = frames._FrameAction
            strategy = frames._FrameExecStrategy(
                actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT
            )
            frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def leave_uncompiled(owner: type, with_callees: bool = False) -> None:
    """The same for every method of a class."""
    for member in vars(owner).values():
        if isinstance(member, types.FunctionType):
            uncompiled(member, with_callees)


def patch(owner: object, name: str, wrap: Callable[[Function], Function]) -> None:
    """Replaces a function with `wrap` of it, if this release of PyTorch has it."""
    original = getattr(owner, name, None)
    if original is not None:
        setattr(owner, name, functools.wraps(original)(uncompiled(wrap(original))))


def patch_backward(wrap: Callable[[Function], Function]) -> None:
    """Wraps what `backward` calls. A program may have imported that itself, and TorchScript knows it."""
    inner = "_engine_run_backward"
    patch(torch.autograd, inner if hasattr(torch.autograd, inner) else "backward", wrap)


def patch_waits(wrap: Callable[[Function], Function]) -> None:
    """Wraps the functions in which a rank waits for a collective."""
    patch(torch.distributed.Work, "wait", wrap)
    patch(torch._C.Future, "wait", wrap)
    # DistributedDataParallel waits in this for its buffers.
    patch(torch.distributed, "_broadcast_coalesced", wrap)


leave_uncompiled(Watcher)
