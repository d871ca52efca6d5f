"""Simulates a PyTorch job and writes its traces, so that a report can be checked against exact costs.

Times are in milliseconds. Each worker launches a bucket after each quarter of its backward pass, and waits
for all of them at its end. Buckets cross the network one at a time.
"""

import json
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .synthetic import BOOT_UNIX_US, FIRST_MS

BUCKETS, BUCKET_BYTES = 4, 1_000_000
PHASES = {"data": 1.0, "forward": 12.0, "backward": 24.0, "optimizer": 3.0}

# Given a rank and a step, how much longer a phase takes.
Extra = Callable[[int, int], float]


@dataclass(frozen=True)
class Job:
    seed: int = 0
    workers: int = 4
    steps: int = 40
    # Each phase varies by this share from step to step.
    jitter: float = 0.02
    bucket_ms: float = 1.0
    # By phase. `gc` and `other` lie between the data and the forward pass.
    extra: Mapping[str, Extra] = field(default_factory=dict)
    # The name of a span of the program's own around a phase.
    spans: Mapping[str, str] = field(default_factory=dict)
    # Whether the forward pass begins with a broadcast that everybody waits for.
    broadcasts: bool = False
    # For a rank: its host, how far that host's clock is ahead, and how many parts per million it gains.
    hosts: Mapping[int, tuple[str, float, float]] = field(default_factory=dict)


class Ranks:
    def __init__(self, job: Job) -> None:
        self._job, self._random = job, random.Random(job.seed)
        self._ranks = range(job.workers)
        self._spans: list[list[tuple[str, str, int, float, float]]] = [[] for _ in self._ranks]
        self._now = [FIRST_MS] * job.workers
        for step in range(1, job.steps + 1):
            self._step(step)
        self.step_ms = (sum(self._now) / job.workers - FIRST_MS) / job.steps

    def write(self, directory: Path, ranks: range | None = None) -> Path:
        """Writes the traces that `kvscope record` would."""
        directory.mkdir(parents=True)
        for rank in ranks or self._ranks:
            host, ahead_ms, ppm = self._job.hosts.get(rank, ("host", 0.0, 0.0))
            clock = [{"monotonic_us": 0, "unix_us": BOOT_UNIX_US + round(1000 * ahead_ms)}]
            description: dict[str, Any] = {
                "version": 1,
                "node": f"worker{rank}",
                "role": "worker",
                "rank": rank,
            }
            description |= {"workers": self._job.workers, "host": host, "clock": clock}
            scale, size = (
                1000 * (1 + ppm / 1e6),
                {"kvscope.collective": f',"args":{{"bytes":{BUCKET_BYTES}}}'},
            )
            events = ",\n".join(
                f'{{"ph":"X","cat":"{category}","name":{name},"pid":{100 + rank},"tid":{track},'
                f'"ts":{scale * start:.3f},"dur":{scale * (end - start):.3f}{size.get(category, "")}}}'
                for category, name, track, start, end in self._spans[rank]
            )
            text = f'{{"kvscope":{json.dumps(description)},"traceEvents":[\n{events}\n]}}\n'
            (directory / f"worker{rank}.json").write_text(text)
        return directory

    def _length(self, phase: str, rank: int, step: int) -> float:
        usual = PHASES.get(phase, 0.0) * self._random.gauss(1, self._job.jitter)
        return usual + (self._job.extra[phase](rank, step) if phase in self._job.extra else 0.0)

    def _work(self, phase: str, step: int) -> None:
        for rank, start in enumerate(self._now):
            end = self._now[rank] = start + self._length(phase, rank, step)
            if end > start and phase != "other":
                category = "kvscope.gc" if phase == "gc" else "kvscope.phase"
                self._spans[rank].append((category, f'"{phase}"', 2, start, end))
            if end > start and phase in self._job.spans:
                self._spans[rank].append(
                    ("record_function", json.dumps(self._job.spans[phase]), 3, start, end)
                )

    def _exchange(self, name: str, lane: int, link_free: float) -> float:
        end = max(*self._now, link_free) + self._job.bucket_ms
        for rank, launch in enumerate(self._now):
            self._spans[rank].append(("kvscope.collective", f'"{name}"', 4 + lane, launch, end))
        return end

    def _wait(self, end: float) -> None:
        for rank, start in enumerate(self._now):
            self._spans[rank].append(("kvscope.blocked", '"collective"', 3, start, end))
        self._now = [end] * self._job.workers

    def _step(self, step: int) -> None:
        starts = list(self._now)
        for phase in ("data", "gc", "other"):
            self._work(phase, step)
        if self._job.broadcasts:
            self._wait(self._exchange("broadcast", 0, 0.0))
        self._work("forward", step)
        began, end = list(self._now), 0.0
        lengths = [self._length("backward", rank, step) for rank in self._ranks]
        for bucket in range(BUCKETS):
            self._now = [now + length / BUCKETS for now, length in zip(self._now, lengths, strict=True)]
            end = self._exchange("all_reduce", bucket, end)
        self._wait(end)
        self._work("optimizer", step)
        for rank in self._ranks:
            self._spans[rank].append(("kvscope.phase", '"backward"', 2, began[rank], end))
            self._spans[rank].append(
                ("kvscope.optimizer_step", f'"step {step}"', 1, starts[rank], self._now[rank])
            )
