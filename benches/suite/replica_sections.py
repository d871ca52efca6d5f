"""The sections about what replicas cost, and what a lost server does. They work as those of `sections` do."""

import math

from .results import STEP, Results
from .runs import CONTENDERS, FAILOVER, REPLICATED, TRANSPORTS, UNREPLICATED
from .tables import Cell, table


def _cost(results: Results, title: str, workload: str, figure: str) -> str:
    rows: list[list[Cell]] = []
    for contender in TRANSPORTS:
        one, two = (results.run(contender, workload, variant) for variant in (UNREPLICATED, REPLICATED))
        times = [results.median(run, figure) for run in (one, two)]
        rows.append([CONTENDERS[contender], *times, results.ratio(two, one, figure)])
    return table([f"{title}, ms per step", "no replicas", "2 replicas", "with over without"], rows)


def keys(results: Results) -> str:
    return _cost(results, "resnet50 with Adam", "adam", STEP)


def tables(results: Results) -> str:
    return _cost(results, "26 tables", "tables", "kvscope_ms")


def failover(results: Results) -> str:
    """The pause is the longest step less the median one. A new server starts as the old one is killed."""
    rows: list[list[Cell]] = []
    for contender in TRANSPORTS:
        run = results.run(contender, "adam", FAILOVER)
        step, pause, lost, rebuilt = (
            results.median(run, f) for f in (STEP, "pause_ms", "lost_ms", "rebuilt_ms")
        )
        worst = max(results.values(run, "pause_ms"), default=math.nan)
        rows.append([CONTENDERS[contender], step, pause, worst, lost, rebuilt])
    header = ["a server killed under resnet50 with Adam, ms", "step", "pause", "pause in the worst run"]
    return table([*header, "lost in all steps", "until the copies are rebuilt"], rows)
