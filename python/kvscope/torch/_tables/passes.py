"""Tells a table's gradient which backward pass is running, and how a `GradScaler` has scaled its loss."""

import dataclasses
import functools
import threading
import weakref
from typing import Any, Protocol

import torch

from ..._watch.patching import Function, is_compiling, patch, patch_backward, uncompiled

# Autograd hands what is stashed under this key to its device threads and to nested passes.
_KEY = "kvscope.backward_pass"


@dataclasses.dataclass(eq=False)
class BackwardPass:
    """One call of `backward`, with the passes that activation checkpoints run inside it."""

    thread: int = dataclasses.field(default_factory=threading.get_ident)
    scaler: Any = None

    def loss_scale(self) -> float:
        return 1 if self.scaler is None else float(self.scaler.get_scale())


class Observer(Protocol):
    last_pass: BackwardPass

    def begin_backward(self) -> None: ...

    def end_backward(self) -> None: ...


# Each is told of the passes of the thread that ran its `last_pass`.
observers: "weakref.WeakSet[Observer]" = weakref.WeakSet()


def current_pass() -> BackwardPass:
    running = torch._C._get_obj_in_tls(_KEY) if torch._C._is_key_in_tls(_KEY) else None
    return running or BackwardPass()


def is_recomputing() -> bool:
    """Whether an activation checkpoint is repeating a forward pass that already ran with gradients."""
    if torch._C._current_graph_task_id() == -1:
        return False
    top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    hooks = top_hooks and top_hooks(True)
    return bool(hooks and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook."))


def stay_out_of_graph() -> None:
    """Has `torch.compile` end its graph before the calling function, which then runs as it is."""
    if is_compiling():
        torch._dynamo.graph_break()


def unscaling(optimizer: Any) -> float:
    """The factor that a `GradScaler` leaves to an optimizer that unscales for itself: 0 after an overflow."""
    settings = vars(optimizer)
    if settings.get("found_inf"):
        return 0
    scale = settings.get("grad_scale")
    return 1 if scale is None else 1 / float(scale)


def _observers_of(thread: int) -> list[Observer]:
    return [each for each in list(observers) if each.last_pass.thread == thread]


def _unstash() -> None:
    if hasattr(torch._C, "_remove_obj_from_tls"):
        torch._C._remove_obj_from_tls(_KEY)
    else:
        torch._C._stash_obj_in_tls(_KEY, None)


def _wrap_backward(backward: Function) -> Function:
    def backward_with_tables(*arguments: object, **options: object) -> Any:
        if is_compiling() or torch._C._current_graph_task_id() != -1:
            return backward(*arguments, **options)
        running = BackwardPass()
        for observer in _observers_of(running.thread):
            observer.begin_backward()
        torch._C._stash_obj_in_tls(_KEY, running)
        try:
            return backward(*arguments, **options)
        finally:
            _unstash()
            for observer in _observers_of(running.thread):
                observer.end_backward()

    return backward_with_tables


def _note_scaler(scaler: Any, _: object) -> None:
    current_pass().scaler = scaler


def _wrap_scale(scale: Function) -> Function:
    def scale_and_mark(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not is_compiling() and scaler.is_enabled():
            for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
                if node := getattr(loss, "grad_fn", None):
                    node.register_prehook(functools.partial(_note_scaler, scaler))
        return scaled

    return scale_and_mark


@functools.cache
def watch_passes() -> None:
    patch_backward(_wrap_backward)
    patch(torch.amp.GradScaler, "scale", _wrap_scale)


uncompiled(_observers_of, with_callees=True)
uncompiled(_unstash, with_callees=True)
