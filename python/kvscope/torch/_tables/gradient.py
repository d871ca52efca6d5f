"""Shows PyTorch a table's gradient, which lies outside it until the next step.

A module has one parameter, the *proxy*. After a backward pass its `grad` is the norm of the table's
gradient. Whatever then scales or clears that, such as `zero_grad`, `clip_grad_norm_` or a `GradScaler`, is
done to the table's gradient too. DistributedDataParallel averages the proxy's like any other, so all ranks
clip and skip alike. That is no scaling, so changes count only from the end of the outermost backward pass.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..._watch.patching import Function, is_compiling, leave_uncompiled, patch, uncompiled
from .optimizer_state import mark_as_proxy


def stay_out_of_graph() -> None:
    """Has `torch.compile` end its graph before the calling function, which then runs as it is."""
    if is_compiling():
        torch._dynamo.graph_break()


class GradientHolder(Protocol):
    def gradient_norm(self) -> float: ...

    def scale_gradient(self, factor: float) -> None:
        """A factor of 0 discards it, whatever it holds."""


# Those that have a gradient for the next step.
_pending: "weakref.WeakSet[PendingGradient]" = weakref.WeakSet()


class PendingGradient:
    """Keeps the gradient that `holder` has gathered in line with the proxy's."""

    def __init__(self, holder: GradientHolder, proxy: torch.nn.Parameter) -> None:
        _patch_pytorch()
        self._holder = holder
        # The value of the proxy's `grad` that stands for the holder's gradient as it is.
        self._reference = 0.0
        # Whether an optimizer has stepped since the last backward pass, and whether one that has the proxy.
        self._has_seen_step = False
        self._is_final = False
        # The lookups' gradients that are still to be added, by backward pass.
        self._additions: dict[int, list[Callable[[], None]]] = {}
        self.bind(proxy)

    def bind(self, proxy: torch.nn.Parameter) -> None:
        self.proxy = proxy
        mark_as_proxy(proxy)
        is_trained = proxy.requires_grad
        # The collector does not see through a tensor to its hooks, so a cycle would keep the store open.
        hook = functools.partial(_accumulate, weakref.ref(self))
        proxy.requires_grad_().register_post_accumulate_grad_hook(hook)
        proxy.requires_grad_(is_trained)

    def add(self, addition: Callable[[], None]) -> torch.Tensor:
        """Takes a call that adds to the holder's gradient, and gives the gradient to return for the proxy.

        The call is made only if this pass accumulates gradients, which `torch.autograd.grad` does not.
        """
        task = torch._C._current_graph_task_id()
        if task not in self._additions:
            self._additions[task] = []
            forget = functools.partial(self._additions.pop, task, None)
            torch.autograd.Variable._execution_engine.queue_callback(forget)
        self._additions[task].append(addition)
        return torch.zeros_like(self.proxy)

    def accumulate(self) -> None:
        """Runs before DistributedDataParallel reads the proxy's gradient."""
        _pending.add(self)
        self._has_seen_step = self._is_final = False
        for addition in self._additions.pop(torch._C._current_graph_task_id(), ()):
            addition()
        norm = torch.tensor(self._holder.gradient_norm(), dtype=torch.float32, device="cpu")
        self.proxy.grad.detach().fill_(norm)
        self._reference = norm.item()

    def begin_backward(self) -> None:
        if not self._is_final:
            self._follow_proxy()

    def end_backward(self) -> None:
        if self.proxy.grad is not None:
            self._reference = self.proxy.grad.item()

    def note_optimizer_step(self, optimizer: Any, has_proxy: bool) -> None:
        """A parameter's gradient would be spent now, so a `zero_grad` before the table's step is harmless."""
        if self._is_final:
            return
        self._has_seen_step = True
        self._is_final = has_proxy
        self._follow_proxy(_unscaling(optimizer) if has_proxy else 1)

    def prepare_step(self, module: torch.nn.Module) -> None:
        """Leaves the holder with the gradient to send. A `GradScaler` may be stepping the `module`."""
        self._additions.clear()
        if self in _pending and not self._is_final:
            is_cleared = self._has_seen_step and (self.proxy.grad is None or not self.proxy.grad.item())
            if not is_cleared:
                self._follow_proxy(_unscaling(module))

    def end_step(self) -> None:
        _pending.discard(self)
        self.proxy.grad = None

    def discard(self) -> None:
        _pending.discard(self)
        self._holder.scale_gradient(0)

    def _follow_proxy(self, factor: float = 1) -> None:
        """Scales the holder's gradient as the proxy's has been, and by `factor`."""
        now = math.nan if self.proxy.grad is None else self.proxy.grad.item()
        if self._reference:
            factor *= now / self._reference
        if not (factor and math.isfinite(factor) and math.isfinite(now)):
            self.discard()
        elif factor != 1:
            self._holder.scale_gradient(factor)
        self._reference = now


def _accumulate(reference: "weakref.ref[PendingGradient]", proxy: torch.Tensor) -> None:
    gradient = reference()
    if gradient and gradient.proxy is proxy:
        gradient.accumulate()


def _unscaling(optimizer: Any) -> float:
    """The factor that a `GradScaler` leaves to an optimizer that unscales for itself: 0 after an overflow."""
    settings = vars(optimizer)
    if settings.get("found_inf"):
        return 0
    scale = settings.get("grad_scale")
    return 1 if scale is None else 1 / float(scale)


def _parameter_ids(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _on_optimizer_step(optimizer: Any, *_: object) -> None:
    stay_out_of_graph()
    if _pending:
        parameters = _parameter_ids(optimizer)
        for gradient in list(_pending):
            gradient.note_optimizer_step(optimizer, id(gradient.proxy) in parameters)


def _wrap_backward(backward: Function) -> Function:
    def backward_with_tables(*arguments: object, **options: object) -> Any:
        # Activation checkpoints run a backward pass inside another.
        if is_compiling() or torch._C._current_graph_task_id() != -1:
            return backward(*arguments, **options)
        for gradient in list(_pending):
            gradient.begin_backward()
        try:
            return backward(*arguments, **options)
        finally:
            for gradient in list(_pending):
                gradient.end_backward()

    return backward_with_tables


def _wrap_scaler_step(step: Function) -> Function:
    def step_or_skip(scaler: Any, optimizer: Any, state: Any, *arguments: object, **options: object) -> Any:
        # An overflow in any of an optimizer's gradients skips all of them.
        if _pending and any(state["found_inf_per_device"].values()):
            parameters = _parameter_ids(optimizer)
            for gradient in [each for each in _pending if id(each.proxy) in parameters]:
                gradient.discard()
        return step(scaler, optimizer, state, *arguments, **options)

    return step_or_skip


@functools.cache
def _patch_pytorch() -> None:
    patch(torch.autograd, "backward", _wrap_backward)
    patch(torch.amp.GradScaler, "_maybe_opt_step", _wrap_scaler_step)
    # Before the update, which may write to gradients, and after it, for a backward pass in a closure.
    register_optimizer_step_pre_hook(_on_optimizer_step)
    register_optimizer_step_post_hook(_on_optimizer_step)


leave_uncompiled(PendingGradient, with_callees=True)
uncompiled(_accumulate, with_callees=True)
uncompiled(_on_optimizer_step, with_callees=True)
