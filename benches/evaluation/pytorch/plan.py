"""What one job is to do. `scenarios` draws a plan, and the job's processes read it from a file."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self

# How a job is traced: under `kvscope record`, through our DDP hook or table, or by torch.profiler.
Way = Literal["record", "hook", "table", "profiler"]
# Where a worker can lose time. `last gradient` is in the backward pass, when all but the first layer is done.
Place = Literal["data", "forward", "backward", "last gradient", "optimizer", "checkpoint", "collection"]

PLAN_FILE = "plan.json"
TRACES_FOLDER = "traces"


def step_file(rank: int) -> str:
    """The name of the file in which a worker leaves its mean step, in milliseconds."""
    return f"worker{rank}.step_ms"


@dataclass(frozen=True)
class Delay:
    """Each of these ranks loses `ms` at this place, in each of these steps."""

    place: Place
    ms: float
    ranks: list[int]
    steps: list[int]


@dataclass(frozen=True)
class Plan:
    """A job. With the defaults nothing is wrong with it."""

    seed: int
    trainer: str
    way: Way
    ranks: int
    steps: int
    # Whether time is lost in computing, rather than in sleep.
    computes: bool
    # Whether the real torchrun starts the ranks, rather than `launcher`. Only under `record`.
    torchrun: bool
    # Whether the store may use shared memory, which a narrow network would not slow.
    shared_memory: bool = True

    delays: tuple[Delay, ...] = ()
    # In each step one rank has this share more work than the mean, and the others have that much less.
    imbalance: float = 0.0
    network_mbit: float | None = None

    @property
    def uses_store(self) -> bool:
        return self.way in ("hook", "table")

    @property
    def timed_steps(self) -> range:
        """All but the first. torch.profiler waits for one step, and warms up in another."""
        return range(2 if self.way == "profiler" else 1, self.steps)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        members = json.loads(text)
        members["delays"] = tuple(Delay(**delay) for delay in members["delays"])
        return cls(**members)
