"""A model of a step's time, and its check against measurements. docs/benchmarks.md explains it."""

import math
from dataclasses import dataclass, replace
from typing import Self

from . import layouts
from .results import Ratio, Results
from .runs import BULK, CONTENDERS, MANY_KEYS, TRANSPORTS, Run, tensors, total_bytes
from .tables import Cell, table

# Workers, servers and Mbit/s.
LINKS = ((2, 2, 1000), (2, 2, 2500), (2, 2, 5000), (4, 1, 5000), (4, 2, 5000))


def busiest_link(hosts: int, spare: int) -> float:
    """How many times the keys' bytes it carries each way, if every worker host sums its own workers."""
    if spare >= hosts:
        return 1.0
    return 2 * hosts * (hosts - 1) / (hosts**2 + spare * hosts - 2 * spare)


def speed_up_limit(hosts: int, spare: int) -> float:
    """Over a ring allreduce, whose links carry as much as they would with no spare host."""
    return busiest_link(hosts, 0) / busiest_link(hosts, spare)


def link_load(run: Run) -> float:
    """How many times the keys' bytes the run's busiest link carries each way."""
    if not run.hosts:
        return max(1, run.workers / run.servers)
    copies = run.workers_per_host if run.contender == "hosts-no-sums" else 1
    return copies * busiest_link(run.hosts, run.spare_hosts)


@dataclass(frozen=True)
class Model:
    """What one machine needs for a round trip, and for each request and byte of any worker."""

    trip_ms: float
    request_ms: float
    byte_ms: float

    @classmethod
    def fit(cls, results: Results, contender: str) -> Self:
        """Solves for the constants from three runs: latency, small and bulk."""
        trip, small, bulk = (
            results.median(results.run(contender, name)) for name in ("latency", "small", BULK)
        )
        small, bulk = ((time - trip) / results.workers for time in (small, bulk))
        small_keys, bulk_keys = len(tensors("small")), len(tensors(BULK))
        determinant = small_keys * total_bytes(BULK) - bulk_keys * total_bytes("small")
        request = (small * total_bytes(BULK) - bulk * total_bytes("small")) / determinant
        return cls(trip, request, (bulk * small_keys - small * bulk_keys) / determinant)

    def step_ms(self, run: Run) -> float:
        keys, size = len(tensors(run.workload)), total_bytes(run.workload)
        computing = run.workers * (keys * self.request_ms + size * self.byte_ms)
        sending = size * link_load(run) * 8 / ((run.mbit or math.inf) * 1000)
        return self.trip_ms + max(computing, sending)


def worker_counts(results: Results) -> tuple[int, ...]:
    return (2, 4) if results.quick else (2, 8, 32)


def _points(results: Results, contender: str) -> list[Run]:
    """Runs that the constants were not taken from."""
    fitted = results.run(contender, BULK)
    points = [results.run(contender, name) for name in ("seed", "resnet50", MANY_KEYS)]
    points += [replace(fitted, workers=count) for count in worker_counts(results)]
    points += [replace(fitted, workers=4, servers=count) for count in (1, 4)]
    if contender == "tcp":
        links = LINKS[2:3] if results.quick else LINKS
        points += [Run(contender, BULK, workers, servers, mbit=mbit) for workers, servers, mbit in links]
    return [run for run in points if run != fitted]


def _check_hosts(results: Results) -> str:
    """The links are the limit in these runs, so the constants for TCP serve for every worker."""
    model = Model.fit(results, "tcp")
    rows: list[list[Cell]] = []
    for run in (*layouts.with_spare_hosts(results.quick), *layouts.sharing_narrow_links(results.quick)):
        counts = [str(count) for count in (run.hosts, run.workers_per_host, run.spare_hosts)]
        predicted, measured = model.step_ms(run), results.median(run)
        job = [f"{run.workload}, {CONTENDERS[run.contender]}", *counts]
        rows.append([*job, predicted, measured, Ratio(measured / predicted)])
    header = [f"links of {layouts.NARROW_MBIT} Mbit/s", "worker hosts", "workers per host", "spare hosts"]
    return table([*header, "model, ms", "measured, ms", "measured over model"], rows)


def check(results: Results) -> str:
    constants: list[list[Cell]] = []
    rows: list[list[Cell]] = []
    for contender in TRANSPORTS:
        model = Model.fit(results, contender)
        constants.append(
            [CONTENDERS[contender], model.trip_ms * 1e3, model.request_ms * 1e3, model.byte_ms * 1e6]
        )
        for run in _points(results, contender):
            predicted = model.step_ms(run)
            measured = results.median(run)
            link = (
                f"{run.mbit / 1000:g} Gbit/s" if run.mbit else {"tcp": "loopback", "shm": "memory"}[contender]
            )
            job = [run.workload, str(run.workers), str(run.servers), link]
            rows.append([*job, predicted, measured, Ratio(measured / predicted)])
    header = ["workload", "workers", "servers", "link", "model, ms", "measured, ms", "measured over model"]
    fitted = table(["the model's constants", "µs a trip", "µs a request", "ns a byte"], constants)
    return fitted + table(header, rows) + _check_hosts(results)
