"""The gradient of a table that has no parameter. Nothing that PyTorch does to parameters reaches it."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from ..._watch.patching import Function, is_compiling, leave_uncompiled, patch
from .passes import BackwardPass, current_pass, unscaling, watch_passes

_MOST_DROPPED = 20


class GradientHolder(Protocol):
    def gradient_norm(self) -> float: ...

    def scale_gradient(self, factor: float) -> None:
        """A factor of 0 discards it, whatever it holds."""


class GradientWarnings:
    """Each is given once for a module."""

    def __init__(self) -> None:
        self._warnings: set[str] = set()
        self._dropped_passes = 0

    def note_pass(self, running: BackwardPass, *, is_finite: bool) -> None:
        """A `GradScaler` overflows on purpose, so its passes do not count."""
        self._dropped_passes = 0 if is_finite or running.scaler else self._dropped_passes + 1
        if self._dropped_passes == _MOST_DROPPED:
            self.warn_once(f"{_MOST_DROPPED} gradients of a table in a row were not finite, and were dropped")

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, stacklevel=2)


# Those that have a gradient for the next step.
_pending: "weakref.WeakSet[PlainGradient]" = weakref.WeakSet()


class PlainGradient(GradientWarnings):
    """Keeps the backward passes apart until the step, so that one that is not finite is dropped by itself."""

    def __init__(self, holder: GradientHolder, name: str) -> None:
        super().__init__()
        _patch_pytorch()
        self._holder = holder
        self._name = name
        self._passes: dict[BackwardPass, list[tuple[Callable[[], None], torch.Tensor]]] = {}

    @property
    def leaf(self) -> torch.Tensor:
        """What a lookup depends on in autograd's graph."""
        return torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)

    def add(self, addition: Callable[[], None], values: torch.Tensor) -> None:
        """Takes a call that adds `values` to the holder's gradient."""
        _pending.add(self)
        self._passes.setdefault(current_pass(), []).append((addition, values))

    def prepare_step(self, module: torch.nn.Module) -> None:
        """Leaves the holder with the gradient to send. A `GradScaler` may be stepping the `module`."""
        factor = unscaling(module)
        if factor == 1 and any(each.loss_scale() != 1 for each in self._passes):
            self.warn_of("a GradScaler does not unscale")
        passes, self._passes = self._passes, {}
        for each, additions in passes.items():
            is_finite = all(values.isfinite().all() for _, values in additions)
            self.note_pass(each, is_finite=is_finite)
            if is_finite:
                for addition, _ in additions:
                    addition()
        if factor != 1:
            self._holder.scale_gradient(factor)

    def end_step(self) -> None:
        _pending.discard(self)

    def discard(self) -> None:
        _pending.discard(self)
        self._passes.clear()
        self._holder.scale_gradient(0)

    def warn_of(self, habit: str) -> None:
        self.warn_once(f"{habit} the gradient of the table {self._name!r}; create it with as_parameter=True")


def _wrap_clip(clip: Function) -> Function:
    def clip_and_warn(*arguments: object, **options: object) -> object:
        if not is_compiling():
            for gradient in list(_pending):
                gradient.warn_of("clip_grad_norm_ neither counts nor clips")
        return clip(*arguments, **options)

    return clip_and_warn


@functools.cache
def _patch_pytorch() -> None:
    watch_passes()
    # `clip_grad_norm_` calls this, under whatever name a program has imported it.
    patch(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _wrap_clip)


leave_uncompiled(PlainGradient, with_callees=True)
