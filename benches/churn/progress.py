"""What a job has achieved between two moments, by the log that its workers share."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Record(NamedTuple):
    """One worker's part in one step."""

    time: float
    step: int
    rank: int
    # Of the worker's weights after the step.
    checksum: int


class Speed(NamedTuple):
    """Both are per second. A batch is one worker's samples in one step."""

    steps: float
    batches: float


def read(path: Path) -> list[Record]:
    # What follows the last newline may be half written.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return sorted(Record(float(time), *map(int, rest)) for time, *rest in map(str.split, lines))


def _first_ends(records: Sequence[Record]) -> dict[int, float]:
    """When each step first ended. Repeating one after a restart is no progress."""
    return {record.step: record.time for record in reversed(records)}


def speed(records: Sequence[Record], start: float, end: float) -> Speed:
    steps = {step for step, time in _first_ends(records).items() if start < time <= end}
    batches = {(record.step, record.rank) for record in records if record.step in steps}
    return Speed(len(steps) / (end - start), len(batches) / (end - start))


def steady_speed(records: Sequence[Record], start: float, end: float) -> Speed:
    """Over whole steps only, since a part of one would be a large error in a short time."""
    times = [time for time in _first_ends(records).values() if start < time <= end]
    return speed(records, min(times), max(times))


def longest_step(records: Sequence[Record], start: float, end: float) -> float:
    """The most seconds without progress, from the last step before `start`."""
    times = sorted(_first_ends(records).values())
    edges = [max(time for time in times if time <= start), *(time for time in times if start < time < end)]
    return max(later - earlier for earlier, later in zip(edges, [*edges[1:], end], strict=True))


def disagreements(records: Sequence[Record]) -> list[int]:
    """The steps after which workers had different weights. Of a repeated step, the last run counts."""
    latest = {(record.step, record.rank): record.checksum for record in records}
    checksums = defaultdict(set)
    for (step, _), checksum in latest.items():
        checksums[step].add(checksum)
    return sorted(step for step, seen in checksums.items() if len(seen) > 1)
