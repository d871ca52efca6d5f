"""The sections of the output. Each makes tables from results, and so also says which runs it needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch_step

from . import model, replica_sections
from .results import Ratio, Results
from .runs import (
    BULK,
    CONTENDERS,
    LAUNCH,
    MANY_KEYS,
    PROFILED_LAUNCH,
    SUMMARY_OFF,
    SUMMARY_ON,
    TRANSPORTS,
    Run,
    total_bytes,
)
from .tables import Cell, number, table

DENSE = ("seed", "resnet50", "small", "latency")
WORKLOADS = (*DENSE, "adam", "sparse")
STORES = ("tcp", "shm", "stock")
PEERS = ("floor", "mpi-tcp", "mpi-shm", "gloo")
MIB = 1 << 20


def steps(results: Results, workloads: Sequence[str]) -> str:
    """The main table, and its ratios."""

    def time(contender: str, workload: str) -> Cell:
        return (
            results.median(results.run(contender, workload))
            if contender in STORES or workload in DENSE
            else ""
        )

    def ratio(above: str, below: str, workload: str) -> Cell:
        if below not in STORES and workload not in DENSE:
            return ""
        return results.ratio(results.run(above, workload), results.run(below, workload))

    ratios = {
        "TCP: speed-up over stock": ("stock", "tcp"),
        "one host: speed-up over stock": ("stock", "shm"),
        "TCP: time over the floor's": ("tcp", "floor"),
        "one host: time over Open MPI's": ("shm", "mpi-shm"),
    }
    times = [[CONTENDERS[name], *(time(name, w) for w in workloads)] for name in (*STORES, *PEERS)]
    compared = [[title, *(ratio(*pair, w) for w in workloads)] for title, pair in ratios.items()]
    return table(["ms a step", *workloads], times) + table(["ratio", *workloads], compared)


def allreduce(results: Results) -> str:
    """The main table has the fastest of these. Only the first two keep the keys apart, as a store does."""
    rows: list[list[Cell]] = []
    for workload in ("resnet50", "small"):
        for contender in ("mpi-tcp", "mpi-shm", "gloo"):
            run = results.run(contender, workload)
            times = [results.median(run, way) for way in ("per_key_ms", "in_flight_ms", "flat_ms")]
            rows.append([f"{workload}, {CONTENDERS[contender]}", *times])
    return table(["allreduce, ms a step", "key by key", "all keys in flight", "one flat buffer"], rows)


def sockets(results: Results) -> str:
    """How much of the gain over TCP is the choice of congestion control."""
    rows: list[list[Cell]] = []
    for workload in ("seed", "resnet50"):
        stock, cubic, default, ours = (
            results.run(c, workload) for c in ("stock", "stock-cubic", "tcp-default", "tcp")
        )
        times = [results.median(run) for run in (stock, cubic, default, ours)]
        rows.append([workload, *times, results.ratio(stock, default), results.ratio(cubic, ours)])
    header = ["ms a step", "stock, default", "stock, cubic", "kvscope, default", "kvscope, cubic"]
    return table([*header, "speed-up, both default", "speed-up, both cubic"], rows)


def tls(results: Results) -> str:
    """What encryption costs, with every link on TCP."""
    rows: list[list[Cell]] = []
    for workload in ("resnet50", "small", "latency"):
        plain, encrypted = (results.run(contender, workload) for contender in ("tcp", "tcp-tls"))
        times = [results.median(run) for run in (plain, encrypted)]
        rows.append([workload, *times, results.ratio(encrypted, plain)])
    return table(["ms per step", "plain TCP", "TLS", "TLS over plain TCP"], rows)


def mixed(results: Results) -> str:
    rows: list[list[Cell]] = []
    for workload in ("resnet50", "small"):
        stock, ours = results.run("stock", workload), results.run("mixed", workload)
        rows.append([workload, results.median(stock), results.median(ours), results.ratio(stock, ours)])
    return table(["stock workers, ms a step", "on stock servers", "on kvscope's", "speed-up"], rows)


def optimizer(results: Results) -> str:
    one_pass = results.median(results.run("pass", "resnet50"))
    rows: list[list[Cell]] = []
    for contender in TRANSPORTS:
        plain, adam = (results.median(results.run(contender, workload)) for workload in ("resnet50", "adam"))
        added = adam - plain
        rows.append([CONTENDERS[contender], plain, adam, added, one_pass, Ratio(added / one_pass)])
    return table(
        ["resnet50, ms a step", "summing", "with Adam", "added", "one pass", "added over one pass"], rows
    )


def profiling(results: Results) -> str:
    """A short capture is written when it stops. A long one pays for its flushes, so it takes means."""
    tables = []
    for variant, statistic in (("short capture", "median"), ("long capture", "mean")):
        on, off = f"on_{statistic}_ms", f"off_{statistic}_ms"
        rows: list[list[Cell]] = []
        for workload in ("resnet50", "small"):
            for contender in TRANSPORTS:
                run = results.run(contender, workload, variant)
                captured = results.median(run, "steps")
                cost: list[Cell] = [
                    results.median(run, off),
                    results.median(run, on),
                    results.ratio(run, run, on, off),
                ]
                writing = [100 * results.median(run, "written_early"), results.median(run, "stop_ms")]
                rows.append([f"{workload}, {CONTENDERS[contender]}", f"{captured:.0f}", *cost, *writing])
        header = [variant, "steps", f"off, {statistic} ms", f"on, {statistic} ms", "on over off"]
        tables.append(table([*header, "% written before the stop", "ms to stop"], rows))
    return "".join(tables) + _launched_capture(results)


def _launched_capture(results: Results) -> str:
    """Whole jobs under the launcher, with and without --profile."""
    jobs = [(contender, workload) for workload in ("resnet50", "small") for contender in TRANSPORTS]
    rows: list[list[Cell]] = []
    for contender, workload in jobs[-1:] if results.quick else jobs:
        off, on = (results.run(contender, workload, variant) for variant in (LAUNCH, PROFILED_LAUNCH))
        means = [results.median(run, "mean_ms") for run in (off, on)]
        merge = [results.median(on, figure) for figure in ("finish_ms", "timeline_mb")]
        job = [f"{workload}, {CONTENDERS[contender]}", str(on.steps(results.quick))]
        rows.append([*job, *means, results.ratio(on, off, "mean_ms"), *merge])
    header = ["long capture by `launch --profile`", "steps", "off, mean ms", "on, mean ms", "on over off"]
    return table([*header, "ms to merge and report", "MB of timeline"], rows)


def summaries(results: Results) -> str:
    """Whole jobs, in turn with and without the summaries that every node keeps."""
    rows: list[list[Cell]] = []
    for workload in ("resnet50", "small"):
        for contender in TRANSPORTS:
            off, on = (results.run(contender, workload, variant) for variant in (SUMMARY_OFF, SUMMARY_ON))
            times = [results.median(run) for run in (off, on)]
            rows.append([f"{workload}, {CONTENDERS[contender]}", *times, results.ratio(on, off)])
    return table(["summaries, ms per step", "off", "on", "on over off"], rows)


def memory(results: Results) -> str:
    share = total_bytes("resnet50") / results.servers / MIB
    runs = [replace(results.run(c, "resnet50", "memory"), workers=n) for c in TRANSPORTS for n in (2, 8)]
    rows: list[list[Cell]] = []
    for run in (*runs, results.run("stock", "resnet50")):
        peak = results.median(run, "server_mib")
        rows.append([CONTENDERS[run.contender], str(run.workers), peak, Ratio(peak / share)])
    return table(
        ["a server on resnet50", "workers", "own peak, MiB", f"over its share of {number(share)} MiB"], rows
    )


def scaling(results: Results) -> str:
    counts = model.worker_counts(results)
    rows: list[list[Cell]] = []
    for contender in TRANSPORTS:
        runs = [replace(results.run(contender, BULK), workers=count) for count in counts]
        costs = [results.median(run, "cpu_ms") / (run.workers * total_bytes(BULK) / 1e9) for run in runs]
        rows.append([CONTENDERS[contender], *costs, Ratio(costs[-1] / costs[0])])
    return table(
        ["servers' CPU ms per GB received", *(f"{count} workers" for count in counts), "growth"], rows
    )


def keys(results: Results) -> str:
    rows: list[list[Cell]] = []
    for contender in TRANSPORTS:
        few, many = results.run(contender, "small"), results.run(contender, MANY_KEYS)
        rows.append(
            [CONTENDERS[contender], results.median(few), results.median(many), results.ratio(many, few)]
        )
    return table(["ms a step", "1,000 keys", "10,000 keys", "growth"], rows)


def idle(results: Results) -> str:
    rows: list[list[Cell]] = [
        [CONTENDERS[name], 1000 * results.median(results.run(name, "latency", "idle"), "idle_cores")]
        for name in TRANSPORTS
    ]
    return table(["an idle job", "CPU ms a second, all nodes together"], rows)


def crowded(results: Results) -> str:
    """Means as well as medians, because a few lost time slices hardly move a median."""
    rows: list[list[Cell]] = []
    for workload in ("latency", "small"):
        stock = results.run("stock", workload, "crowded")
        for contender in STORES:
            run = results.run(contender, workload, "crowded")
            times = [results.median(run), results.median(run, "mean_ms")]
            gain: Cell = results.ratio(stock, run, "mean_ms") if run != stock else ""
            quiet = results.median(results.run(contender, workload), "mean_ms")
            rows.append([f"{workload}, {CONTENDERS[contender]}", quiet, *times, gain])
    header = ["ms a step", "quiet, mean", "every core busy, median", "every core busy, mean"]
    return table([*header, "speed-up over stock, busy"], rows)


def spans(results: Results) -> str:
    ours, stock = Run("shm", "spans", 1, 0), Run("stock", "spans", 1, 0)
    titles = {
        "ns_per_span": "ns a span, median",
        "mean_ns_per_span": "ns a span, mean",
        "stopped_ns": "ns a span, stopped",
        "finish_ms": "ms to stop and dump",
    }
    rows: list[list[Cell]] = [
        [
            title,
            results.median(ours, figure),
            results.median(stock, figure),
            results.ratio(stock, ours, figure),
        ]
        for figure, title in titles.items()
    ]
    return table([f"{ours.steps(results.quick):,} spans", "kvscope", "stock", "speed-up"], rows)


def torch(results: Results) -> str:
    places = {"1": results.run("shm", "torch"), "2": Run("hosts-python", "torch", 2, 2, hosts=2)}
    rows: list[list[Cell]] = []
    for hosts, run in places.items():
        for name in torch_step.MODELS:
            times = [f"{name}_{way}_ms" for way in torch_step.WAYS]
            figures = [results.median(run, figure) for figure in (f"{name}_megabytes", *times)]
            gains = [results.ratio(run, run, f"{name}_gloo_ms", time) for time in times[:2]]
            rows.append([name, hosts, *figures, *gains])
    header = ["a PyTorch step", "hosts", "MB of gradients", "backend, ms", "hook, ms", "gloo, ms"]
    return table([*header, "backend's speed-up", "hook's speed-up"], rows)


def embedding_tables(results: Results) -> str:
    rows: list[list[Cell]] = []
    for contender in TRANSPORTS:
        run = results.run(contender, "tables")
        times = [results.median(run, figure) for figure in ("kvscope_ms", "torchrec_ms")]
        rows.append([CONTENDERS[contender], *times, results.ratio(run, run, "torchrec_ms", "kvscope_ms")])
    return table(["26 tables, ms per step", "kvscope", "TorchRec", "speed-up over TorchRec"], rows)


# These follow the main table, whose columns are chosen by the names in WORKLOADS.
SECTIONS: dict[str, Callable[[Results], str]] = {
    "allreduce": allreduce,
    "sockets": sockets,
    "tls": tls,
    "mixed": mixed,
    "optimizer": optimizer,
    "keys": keys,
    "profiling": profiling,
    "summaries": summaries,
    "memory": memory,
    "scaling": scaling,
    "idle": idle,
    "crowded": crowded,
    "spans": spans,
    "torch": torch,
    "tables": embedding_tables,
    "replicas": replica_sections.keys,
    "table-replicas": replica_sections.tables,
    "failover": replica_sections.failover,
    "model": model.check,
}
