"""The causes that can be planted in a job, each with the finding that it should get."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from .catalog import Trainer
from .plan import Delay, Place, Plan

# The backward pass may hide this share of a step of the transfer.
HIDDEN_TRANSFER = 0.3
# torch.profiler makes a step up to this many times as long.
PROFILER_SLOWDOWN = 1.25


@dataclass(frozen=True)
class Answer:
    """The members that a finding must have. A phase or a step of None is not checked."""

    kind: str
    node: str | None = None
    phase: str | None = None
    from_step: int | None = None


@dataclass(frozen=True)
class Site:
    """Where a cause is to go, and how large it is to be."""

    rng: random.Random
    trainer: Trainer
    plan: Plan
    # The rank at fault, if the cause has one.
    rank: int
    # What it adds to the mean step, as a share of a healthy step.
    size: float

    @property
    def node(self) -> str:
        return f"worker{self.rank}"

    @property
    def step_ms(self) -> float:
        """Roughly the healthy step."""
        return self.trainer.step_ms * (PROFILER_SLOWDOWN if self.plan.way == "profiler" else 1)

    def delayed(self, place: Place, steps: Iterable[int], *, everyone: bool = False) -> Plan:
        """The plan with the whole cost spread over these steps."""
        steps, timed = sorted(steps), self.plan.timed_steps
        ms = self.size * self.step_ms * len(timed) / sum(step in timed for step in steps)
        if place == "data" and self.trainer.loader_workers:
            # They load side by side, and during the step.
            ms = (ms + self.step_ms) * self.trainer.loader_workers
        ranks = list(range(self.plan.ranks)) if everyone else [self.rank]
        return replace(self.plan, delays=(*self.plan.delays, Delay(place, ms, ranks, steps)))

    def any_phase(self) -> Place:
        """A phase in which a delay shows in the very step that has it, so not a loader that works ahead."""
        phases: list[Place] = ["forward", "backward", "optimizer"]
        return self.rng.choice(phases if self.trainer.loader_workers else [*phases, "data"])


Cause = Callable[[Site], tuple[Plan, Answer]]


def _slow_in(place: Place) -> Cause:
    def plant(site: Site) -> tuple[Plan, Answer]:
        phase = "backward" if place == "last gradient" else place
        return site.delayed(place, range(site.plan.steps)), Answer("slow_worker", site.node, phase)

    return plant


def _slow_later(site: Site) -> tuple[Plan, Answer]:
    steps, phase = site.plan.steps, site.any_phase()
    first = site.rng.randint(steps * 3 // 10, steps * 6 // 10)
    return site.delayed(phase, range(first, steps)), Answer("slow_worker", site.node, phase, first)


def _slow_at_times(site: Site) -> tuple[Plan, Answer]:
    period = site.rng.choice([4, 5])
    steps = range(site.rng.randrange(period), site.plan.steps, period)
    return site.delayed(site.any_phase(), steps), Answer("slow_worker", site.node)


def _pauses_for(place: Place, counts: list[int]) -> Cause:
    def plant(site: Site) -> tuple[Plan, Answer]:
        # A pause follows its step, so one after the last would be no part of the training.
        steps, count = site.plan.timed_steps[2:-2], site.rng.choice(counts)
        period = len(steps) // count
        paused = steps[site.rng.randrange(period) :: period][:count]
        return site.delayed(place, paused), Answer("pauses", site.node)

    return plant


def _imbalance(site: Site) -> tuple[Plan, Answer]:
    # Not all of a step grows with the batch, and the other ranks must keep some work.
    share = min(1.4 * site.size, 0.8 * (site.plan.ranks - 1))
    return replace(site.plan, imbalance=share), Answer("imbalance")


def _slow_input(site: Site) -> tuple[Plan, Answer]:
    return site.delayed("data", range(site.plan.steps), everyone=True), Answer("input_bound")


def _narrow_network(site: Site) -> tuple[Plan, Answer]:
    # The hook sends the gradients to a server and back. A ring sends one rank's less.
    copies = 2 * (site.plan.ranks if site.plan.way == "hook" else site.plan.ranks - 1)
    seconds = (site.size + HIDDEN_TRANSFER) * site.step_ms / 1000
    mbit = 8 * copies * site.trainer.gradient_mb / seconds
    return replace(site.plan, network_mbit=mbit), Answer("network_bound")


CAUSES: dict[str, Cause] = {
    "slow data": _slow_in("data"),
    "slow forward": _slow_in("forward"),
    "slow backward": _slow_in("backward"),
    "slow last gradient": _slow_in("last gradient"),
    "slow optimizer": _slow_in("optimizer"),
    "slow later": _slow_later,
    "slow at times": _slow_at_times,
    "checkpoints": _pauses_for("checkpoint", [1, 2, 3]),
    "collections": _pauses_for("collection", [3]),
    "imbalance": _imbalance,
    "input": _slow_input,
    "network": _narrow_network,
}

# Causes that share a job, the costlier first.
PAIRS = (
    ("slow forward", "slow data"),
    ("slow backward", "input"),
    ("slow data", "collections"),
    ("slow optimizer", "imbalance"),
    ("slow later", "network"),
    ("checkpoints", "slow forward"),
    ("checkpoints", "imbalance"),
    ("input", "slow backward"),
    ("input", "checkpoints"),
    ("network", "slow optimizer"),
)
