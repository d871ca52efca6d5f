"""What `scenarios` must know about each of the `trainers`, without importing PyTorch."""

from dataclasses import dataclass

from .plan import Way


@dataclass(frozen=True)
class Trainer:
    # Its module in `trainers`.
    name: str
    # One healthy job for each, with planted ones around it.
    ways: tuple[Way, ...]
    # A trainer that really computes needs a core for each rank.
    most_ranks: int
    # Roughly its healthy step, and the gradients that a rank exchanges in one. Causes are sized by these.
    step_ms: float
    gradient_mb: float
    # Whether even its planted delays are real work.
    computes: bool = False
    loader_workers: int = 0
    # Whether the jobs of its first way run under the real torchrun.
    torchrun: bool = False


TRAINERS = (
    Trainer("mlp", ("record", "hook", "table", "profiler"), most_ranks=4, step_ms=40, gradient_mb=0.26),
    Trainer(
        "transformer",
        ("record", "record", "hook", "profiler"),
        most_ranks=2,
        step_ms=52,
        gradient_mb=0.49,
        torchrun=True,
    ),
    Trainer(
        "convnet", ("record", "hook", "profiler"), most_ranks=2, step_ms=50, gradient_mb=0.25, computes=True
    ),
    Trainer(
        "recommender",
        ("table", "table", "table", "record"),
        most_ranks=3,
        step_ms=42,
        gradient_mb=0.28,
        loader_workers=2,
    ),
    Trainer("gan", ("record", "hook", "profiler"), most_ranks=3, step_ms=48, gradient_mb=0.33),
    Trainer("manual", ("record", "profiler"), most_ranks=4, step_ms=42, gradient_mb=0.26),
)
HELD_OUT = Trainer(
    "held_out", ("record", "hook", "table", "profiler"), most_ranks=3, step_ms=48, gradient_mb=0.26
)
