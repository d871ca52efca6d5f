"""Carries out a plan's causes in one rank, and the sleeps that stand for a trainer's work."""

import functools
import gc
import io
import random
import time
from collections.abc import Callable
from typing import Any

import torch

from .plan import Place, Plan

# Work that is a sleep varies by this share.
JITTER = 0.05
# Real work is counted out, not timed. Each of these takes a core about a millisecond.
MATRIX_SIDE = 320
OBJECTS_PER_MS = 10_000


class _OnBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: torch.Tensor, action: Callable[[], None]) -> torch.Tensor:
        context.action = action
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        context.action()
        return gradient, None


def _loads(plan: Plan, rank: int) -> list[float]:
    """The ranks take turns, in random orders, to have the most work."""
    rng, heaviest = random.Random(plan.seed), list[int]()
    while len(heaviest) < plan.steps:
        heaviest += rng.sample(range(plan.ranks), plan.ranks)
    return [1 + (plan.imbalance if one == rank else -plan.imbalance / (plan.ranks - 1)) for one in heaviest]


def _large_heap(ms: float) -> list[list[int]]:
    """Objects that take about this long to collect."""
    gc.disable()
    heap: list[list[int]] = [[] for _ in range(round(ms * OBJECTS_PER_MS))]
    gc.enable()
    # Once they are old, Python starts no collection of them by itself.
    gc.collect()
    return heap


class Faults:
    """A trainer that passes a place several times in a step gives the `share` of the delay for each."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self.step = 0
        self._delays = [delay for delay in plan.delays if rank in delay.ranks]
        self._loads = _loads(plan, rank)
        self._rng = random.Random(plan.seed + rank + 1)
        self._matrix = torch.ones(MATRIX_SIDE, MATRIX_SIDE) if plan.computes else None
        self._heaps = [_large_heap(delay.ms) for delay in self._delays if delay.place == "collection"]

    def _planted_ms(self, place: Place, step: int) -> float:
        return sum(delay.ms for delay in self._delays if delay.place == place and step in delay.steps)

    def _lose(self, ms: float) -> None:
        if self._matrix is not None:
            for _ in range(round(ms)):
                torch.mm(self._matrix, self._matrix)
        elif ms:
            time.sleep(ms / 1000)

    def _delay(self, place: Place, share: float = 1.0) -> None:
        self._lose(share * self._planted_ms(place, self.step))

    def load(self, step: int) -> float:
        """This rank's work in a step, as a multiple of the mean."""
        return self._loads[step]

    def work(self, ms: float) -> None:
        """Sleeps in place of work that grows with the load."""
        time.sleep(ms * self.load(self.step) * self._rng.uniform(1 - JITTER, 1 + JITTER) / 1000)

    def work_in_backward(self, x: torch.Tensor, ms: float) -> torch.Tensor:
        """Returns `x`, whose gradient then takes that work."""
        return _OnBackward.apply(x, functools.partial(self.work, ms))

    def in_data(self, step: int, share: float = 1.0) -> None:
        """A dataset says which step it loads for, because it may be ahead, in another process."""
        self._lose(share * self._planted_ms("data", step))

    def in_forward(self, share: float = 1.0) -> None:
        self._delay("forward", share)

    def in_backward(self, x: torch.Tensor, share: float = 1.0) -> torch.Tensor:
        """Takes and returns the output of a layer in the middle."""
        return _OnBackward.apply(x, functools.partial(self._delay, "backward", share))

    def before_last_gradient(self, x: torch.Tensor, share: float = 1.0) -> torch.Tensor:
        """Takes and returns the output of the first layer."""
        return _OnBackward.apply(x, functools.partial(self._delay, "last gradient", share))

    def in_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Called once. The delay is then part of each `optimizer.step()`."""
        optimizer.register_step_pre_hook(lambda *_: self._delay("optimizer"))

    def pause(self, model: torch.nn.Module) -> None:
        if ms := self._planted_ms("checkpoint", self.step):
            torch.save(model.state_dict(), io.BytesIO())
            self._lose(ms)
        if self._planted_ms("collection", self.step):
            gc.collect()
