"""The sections about jobs on several hosts, which lead the output. They work as those of `sections` do."""

from collections.abc import Callable
from dataclasses import replace

from . import layouts, model
from .results import STEP, Results
from .runs import CONTENDERS
from .tables import Cell, table


def hosts(results: Results) -> str:
    """gloo takes turns with kvscope within a job. Open MPI's jobs take turns with those."""
    rows: list[list[Cell]] = []
    for layout in layouts.one_worker_per_host(results.quick):
        turns, mpi = replace(layout, contender="hosts-python"), replace(layout, contender="mpi-tcp")
        times = [results.median(turns, "kvscope_ms"), results.median(turns, "gloo_ms"), results.median(mpi)]
        over_gloo = results.ratio(turns, turns, "gloo_ms", "kvscope_ms")
        over_mpi = results.ratio(mpi, turns, STEP, "kvscope_ms")
        rows.append([layout.workload, str(layout.hosts), *times, over_gloo, over_mpi])
    header = ["ms per step", "hosts", "kvscope", "gloo", "Open MPI"]
    return table([*header, "speed-up over gloo", "speed-up over Open MPI"], rows)


def links(results: Results) -> str:
    """The bytes that cross the first host's link, as its workers grow in number."""
    one, several = layouts.more_workers_per_host(results.quick)
    rows: list[list[Cell]] = []
    for run in (one, several, layouts.without_host_sums(several)):
        traffic = [results.median(run, figure) for figure in ("sent_mb", "received_mb")]
        growth = results.ratio(run, one, "crossed_mb")
        job = [CONTENDERS[run.contender], str(run.workers_per_host)]
        gain = results.ratio(layouts.without_host_sums(run), run) if run == several else ""
        rows.append([*job, *traffic, growth, results.median(run), gain])
    header = [f"{one.workload} on {one.hosts} hosts", "workers per host", "MB sent per step", "MB received"]
    return table([*header, "bytes over one worker's", "ms per step", "speed-up from host sums"], rows)


def spare(results: Results) -> str:
    """Spare servers on narrow links, against an allreduce among the same workers."""
    runs = layouts.with_spare_hosts(results.quick)
    gloo = replace(runs[0], contender="gloo", servers=runs[0].hosts)
    rows: list[list[Cell]] = []
    for run in runs:
        times = [results.median(run), results.median(gloo, "gloo_ms")]
        gain = results.ratio(gloo, run, "gloo_ms", STEP)
        limit = f"{model.speed_up_limit(run.hosts, run.spare_hosts):.2f}x"
        rows.append([f"{run.spare_hosts} spare", results.median(run, "sent_mb"), *times, gain, limit])
    title = f"{gloo.workload} on {gloo.hosts} worker hosts, {gloo.mbit} Mbit/s"
    header = [title, "MB that a worker host sends", "kvscope, ms per step", "gloo, ms per step"]
    return table([*header, "speed-up over gloo", "limit"], rows)


HOST_SECTIONS: dict[str, Callable[[Results], str]] = {"hosts": hosts, "links": links, "spare": spare}
