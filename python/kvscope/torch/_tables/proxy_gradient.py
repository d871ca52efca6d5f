"""Shows PyTorch a table's gradient, which lies outside it until the next step.

A module has one parameter, the *proxy*. After a backward pass its `grad` is the norm of the table's
gradient. Whatever then scales or clears that, such as `zero_grad`, `clip_grad_norm_` or a `GradScaler`, is
done to the table's gradient too. DistributedDataParallel averages the proxy's like any other, so all ranks
clip and skip alike. That is no scaling, so changes count only from the end of the outermost backward pass.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..._library import Error
from ..._watch.patching import Function, leave_uncompiled, patch, uncompiled
from .passes import BackwardPass, current_pass, observers, stay_out_of_graph, unscaling, watch_passes
from .plain_gradient import GradientHolder, GradientWarnings

# Those that have a gradient for the next step. They are the only observers of passes.
_pending = cast("weakref.WeakSet[ProxyGradient]", observers)

_REPLACED = (
    "the module's proxy was replaced, so zero_grad, clipping and unscaling no longer reach its tables; "
    "with fully_shard, list the proxy in ignored_params"
)
_STILL_SCALED = (
    "the tables' gradient still has a GradScaler's scale; call scaler.step(optimizer) first if that "
    "optimizer has the module's proxy, or else scaler.step(tables) in place of tables.step()"
)
_MOST_UNSENT = 100
_UNSENT = (
    f"an optimizer has made {_MOST_UNSENT} steps and the tables none; they learn only in their own step()"
)
_CLEARED = "zero_grad discarded the tables' gradient before their step; to train them, call their step first"
_ENLARGED = (
    "the proxy's grad was enlarged, and the tables' gradient with it; if you average gradients by hand, "
    "leave the proxy out, since the servers average the tables'"
)


class ProxyGradient(GradientWarnings):
    """Keeps the gradient that `holder` has gathered in line with the proxy's."""

    def __init__(self, holder: GradientHolder, proxy: torch.nn.Parameter) -> None:
        super().__init__()
        _patch_pytorch()
        self._holder = holder
        self.last_pass = BackwardPass()
        # The factor by which a `GradScaler` has yet to divide the holder's gradient.
        self.loss_scale = 1.0
        # The value of the proxy's `grad` that stands for the holder's gradient as it is.
        self._reference = 0.0
        # Whether an optimizer has stepped since the last backward pass, and whether one that has the proxy.
        self._has_seen_step = False
        self._is_accepted = False
        # The optimizers' steps over a gradient of the table's, since its own last step.
        self._unsent_steps = 0
        # The lookups' gradients that are still to be added, by autograd's task.
        self._additions: dict[int, list[Callable[[], None]]] = {}
        self.bind(proxy)

    def bind(self, proxy: torch.nn.Parameter) -> None:
        self.leaf = proxy
        is_trained = proxy.requires_grad
        proxy.requires_grad_()
        if hooks := proxy._post_accumulate_grad_hooks:
            # `swap_tensors` leaves a parameter its hooks, but autograd calls them only once they are set.
            proxy._post_accumulate_grad_hooks = hooks
        else:
            # The collector does not see through a tensor to its hooks, so a cycle would keep the store open.
            proxy.register_post_accumulate_grad_hook(functools.partial(_accumulate, weakref.ref(self)))
        proxy.requires_grad_(is_trained)

    def add(self, addition: Callable[[], None], _: object = None) -> torch.Tensor:
        """Takes a call that adds to the holder's gradient, and gives the gradient to return for the proxy.

        The call is made only if this pass accumulates gradients, which `torch.autograd.grad` does not.
        """
        task = torch._C._current_graph_task_id()
        if task not in self._additions:
            self._additions[task] = []
            forget = functools.partial(self._additions.pop, task, None)
            torch.autograd.Variable._execution_engine.queue_callback(forget)
        self._additions[task].append(addition)
        return torch.zeros_like(self.leaf)

    def accumulate(self) -> None:
        """Runs before DistributedDataParallel reads the proxy's gradient."""
        running = current_pass()
        if running is not self.last_pass:
            self._enter(running)
        _pending.add(self)
        for addition in self._additions.pop(torch._C._current_graph_task_id(), ()):
            addition()
        # An earlier pass's overflow stays in sight, as it does in any parameter's gradient.
        if math.isfinite(self._shown()):
            norm = torch.tensor(self._holder.gradient_norm(), dtype=torch.float32, device="cpu")
            self.leaf.grad.detach().fill_(norm)
        self._reference = self._shown()
        self.note_pass(running, is_finite=math.isfinite(self._reference))

    def _enter(self, running: BackwardPass) -> None:
        self.follow_proxy()
        scale = running.loss_scale()
        if scale != 1:
            # What earlier steps of the scaler left will be unscaled with this pass's gradient.
            if self in _pending and (self._is_accepted or self.loss_scale not in (1, scale)):
                self._holder.scale_gradient(scale / self.loss_scale)
            self.loss_scale = scale
        self.last_pass = running
        self._has_seen_step = self._is_accepted = False

    def begin_backward(self) -> None:
        self.follow_proxy()

    def end_backward(self) -> None:
        if self.leaf.grad is not None:
            self._reference = self._shown()

    def note_optimizer_step(self, has_proxy: bool) -> None:
        """A parameter's gradient would be spent now, so a `zero_grad` before the table's step is harmless."""
        self._unsent_steps += not self._has_seen_step
        if self._unsent_steps == _MOST_UNSENT:
            self.warn_once(_UNSENT)
        self._has_seen_step = True
        self._is_accepted |= has_proxy

    def prepare_step(self, module: torch.nn.Module) -> None:
        """Leaves the holder with the gradient to send. A `GradScaler` may be stepping the `module`."""
        if module.proxy is not self.leaf:
            raise Error(_REPLACED)
        self._additions.clear()
        if self not in _pending:
            return
        if self._shown() or not self._has_seen_step:
            if not self._shown() and 0 < self._reference < math.inf:
                self.warn_once(_CLEARED)
            self.follow_proxy(unscaling(module))
        elif not self._is_accepted:
            self._scale(unscaling(module))
        if self.loss_scale != 1:
            raise Error(_STILL_SCALED)

    def end_step(self) -> None:
        _pending.discard(self)
        self._unsent_steps = 0
        self.leaf.grad = None
        # Optimizers move it, and a penalty on all parameters would see that.
        self.leaf.data.zero_()

    def discard(self) -> None:
        _pending.discard(self)
        self.loss_scale = 1
        self._holder.scale_gradient(0)

    def follow_proxy(self, factor: float = 1) -> None:
        """Scales the holder's gradient as the proxy's has been, and by `factor`."""
        if self._is_accepted or self not in _pending:
            return
        now = self._shown()
        if self.leaf.grad is None or not math.isfinite(now):
            factor = 0
        elif self._reference:
            factor *= now / self._reference
        if 1.001 < factor < math.inf and torch.distributed.is_initialized():
            self.warn_once(_ENLARGED)
        self._reference = now
        self._scale(factor)

    def _scale(self, factor: float) -> None:
        if not (factor and math.isfinite(factor)):
            self.discard()
        elif factor != 1:
            self._holder.scale_gradient(factor)
            if math.isclose(factor * self.loss_scale, 1, rel_tol=1e-5):
                self.loss_scale = 1

    def _shown(self) -> float:
        return 0 if self.leaf.grad is None else float(self.leaf.grad.item())


def _accumulate(reference: "weakref.ref[ProxyGradient]", proxy: torch.Tensor) -> None:
    gradient = reference()
    if gradient and gradient.leaf is proxy:
        gradient.accumulate()


def _concerned(optimizer: Any) -> dict[ProxyGradient, bool]:
    """The pending gradients that an optimizer has or that this thread made, and whether it has each."""
    if not _pending:
        return {}
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    thread = threading.get_ident()
    pending = {each: id(each.leaf) in own for each in list(_pending)}
    return {each: is_own for each, is_own in pending.items() if is_own or each.last_pass.thread == thread}


def _before_step(optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Reads the proxies just before the update, which may write to gradients."""
    stay_out_of_graph()
    if options.get("closure"):
        return arguments, {**options, "closure": _then_follow(options["closure"], optimizer)}
    if len(arguments) > 1 and callable(arguments[1]):
        return (arguments[0], _then_follow(arguments[1], optimizer), *arguments[2:]), options
    for gradient, has_proxy in _concerned(optimizer).items():
        gradient.follow_proxy(unscaling(optimizer) if has_proxy else 1)
        gradient.note_optimizer_step(has_proxy)
    return None


def _then_follow(closure: Function, optimizer: Any) -> Function:
    def run_and_follow(*arguments: object, **options: object) -> Any:
        loss = closure(*arguments, **options)
        stay_out_of_graph()
        for gradient in _concerned(optimizer):
            gradient.follow_proxy()
        return loss

    return run_and_follow


def _after_step(optimizer: Any, *_: object) -> None:
    """A closure may run many times, and only the gradient that it leaves last is accepted."""
    stay_out_of_graph()
    for gradient, has_proxy in _concerned(optimizer).items():
        gradient.note_optimizer_step(has_proxy)


def _wrap_unscale(unscale: Function) -> Function:
    def unscale_and_note(scaler: Any, optimizer: Any, *arguments: object, **options: object) -> Any:
        stay_out_of_graph()
        found_inf = unscale(scaler, optimizer, *arguments, **options)
        for gradient, has_proxy in _concerned(optimizer).items():
            if has_proxy:
                gradient.loss_scale = 1
                # An overflow in any of an optimizer's gradients skips all of them.
                if any(found_inf.values()):
                    gradient.discard()
        return found_inf

    return unscale_and_note


@functools.cache
def _patch_pytorch() -> None:
    watch_passes()
    patch(torch.amp.GradScaler, "_unscale_grads_", _wrap_unscale)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


leave_uncompiled(ProxyGradient, with_callees=True)
for _function in (_accumulate, _concerned, _before_step, _after_step):
    uncompiled(_function, with_callees=True)
