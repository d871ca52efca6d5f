"""The jobs of an evaluation. A seed decides everything about them.

They come in groups of one healthy job and three planted ones, which differ only in their causes. The healthy
job is the twin of those with one cause. A job with two has for its twin the one with the lesser cause alone.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from .catalog import HELD_OUT, TRAINERS, Trainer
from .causes import CAUSES, PAIRS, Answer, Site
from .plan import Plan, Way

STEPS = 40
# Fewer, to keep torch.profiler's traces small.
PROFILED_STEPS = 32
# What a cause adds, as a share of a healthy step: alone, and as the lesser and the costlier of two.
SIZE = (0.5, 0.9)
LESSER_SIZE = (0.5, 0.6)
COSTLIER_SIZE = (1.4, 1.6)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Scenario:
    # Such as "mlp-1 hook slow data".
    name: str
    plan: Plan
    # One for each cause, the costliest first.
    answers: tuple[Answer, ...] = ()
    # The same job without its costliest cause.
    twin: "Scenario | None" = None


def _deal(rng: random.Random, items: Sequence[Item]) -> Iterator[Item]:
    """The items in one random order after another, so that each comes up about as often."""
    while True:
        yield from rng.sample(items, len(items))


def _healthy_plan(rng: random.Random, trainer: Trainer, way: Way, *, torchrun: bool) -> Plan:
    return Plan(
        seed=rng.getrandbits(32),
        trainer=trainer.name,
        way=way,
        ranks=rng.randint(2, trainer.most_ranks),
        steps=PROFILED_STEPS if way == "profiler" else STEPS,
        computes=trainer.computes,
        torchrun=torchrun,
    )


def _group(
    rng: random.Random, trainer: Trainer, number: int, singles: list[str], pair: tuple[str, str] | None
) -> list[Scenario]:
    """The jobs of one of a trainer's ways, in an order that keeps each close to its twin."""
    way = trainer.ways[number]
    prefix = f"{trainer.name}-{number} {way}"
    plan = _healthy_plan(rng, trainer, way, torchrun=trainer.torchrun and number == 0)
    plan = replace(plan, shared_memory="network" not in (*singles, *(pair or ())))
    healthy = Scenario(f"{prefix} healthy", plan)

    def plant(name: str, cause: str, twin: Scenario, rank: int, sizes: tuple[float, float]) -> Scenario:
        planted, answer = CAUSES[cause](Site(rng, trainer, twin.plan, rank, rng.uniform(*sizes)))
        return Scenario(f"{prefix} {name}", planted, (answer, *twin.answers), twin)

    jobs = [plant(cause, cause, healthy, rng.randrange(plan.ranks), SIZE) for cause in singles]
    if pair:
        costlier, lesser = pair
        costlier_rank, lesser_rank = rng.sample(range(plan.ranks), 2)
        twin = plant(lesser, lesser, healthy, lesser_rank, LESSER_SIZE)
        jobs += [twin, plant(f"{costlier} and {lesser}", costlier, twin, costlier_rank, COSTLIER_SIZE)]
    return [jobs[0], healthy, *jobs[1:]]


def _distinct(causes: Iterator[str], count: int, taken: Sequence[str]) -> list[str]:
    chosen: list[str] = []
    while len(chosen) < count:
        if (cause := next(causes)) not in (*chosen, *taken):
            chosen.append(cause)
    return chosen


def _scenarios_of(trainers: Sequence[Trainer], rng: random.Random) -> list[Scenario]:
    groups = [(trainer, number) for trainer in trainers for number in range(len(trainer.ways))]
    # A loader that works ahead catches up during another delay, which would leave the costlier one in doubt.
    fit_for_pairs = [group for group in groups if not group[0].loader_workers]
    pairs = dict(zip(rng.sample(fit_for_pairs, len(groups) // 2), _deal(rng, PAIRS), strict=False))
    causes, made = _deal(rng, list(CAUSES)), []
    for trainer, number in groups:
        pair = pairs.get((trainer, number))
        singles = _distinct(causes, 1, pair[1:]) if pair else _distinct(causes, 3, ())
        made += _group(rng, trainer, number, singles, pair)
    return made


def scenarios(seed: int, *, held_out: bool) -> list[Scenario]:
    """Half of the groups have a job with two causes. Adding the held-out trainer changes no other job."""
    made = _scenarios_of(TRAINERS, random.Random(seed))
    return made + _scenarios_of([HELD_OUT], random.Random(f"held out {seed}")) if held_out else made
