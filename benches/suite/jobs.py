"""Runs kvbench or hosts_step.py in a job of kvscope's nodes, stock MXNet's, or both."""

import contextlib
import functools
import importlib.util
import mmap
import os
import pickle
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from support import build
from support.cluster import DEADLINE_SECONDS, OURS, STOCK, Cluster, Job, Node

from . import failover, machine, peers
from .deployment import Deployment
from .runs import (
    FAILOVER,
    FEWEST_STEPS,
    PROGRAMS,
    QUICK_SHARE,
    REPLICATED,
    SUMMARY_OFF,
    Figures,
    Run,
    read_figures,
)

# How many captures, and how many steps each has. A long one outlasts several flushes.
CAPTURES = {
    ("short capture", "resnet50", "tcp"): (5, 4),
    ("short capture", "resnet50", "shm"): (8, 4),
    ("short capture", "small", "tcp"): (10, 6),
    ("short capture", "small", "shm"): (10, 6),
    ("long capture", "resnet50", "tcp"): (1, 20),
    ("long capture", "resnet50", "shm"): (1, 60),
    ("long capture", "small", "tcp"): (1, 200),
    ("long capture", "small", "shm"): (1, 200),
}
IDLE_MS = 1000


def library(contender: str) -> Path:
    """The library that the contender's workers load."""
    if contender.startswith(("tcp", "shm", "hosts")):
        return build.LIBRARY
    mxnet = importlib.util.find_spec("mxnet")
    assert mxnet
    assert mxnet.origin
    return Path(mxnet.origin).with_name("libmxnet.so")


@functools.cache
def _optimizer(workload: str) -> str:
    import mxnet  # It takes a second, which most runs can do without.

    optimizer = mxnet.optimizer.Adam() if workload == "adam" else mxnet.optimizer.SGD(learning_rate=1.0)
    return pickle.dumps(optimizer, protocol=0).decode()


def _arguments(run: Run, quick: bool) -> list[str]:
    options, steps = [], run.steps(quick)
    if run.workload in ("adam", "sparse"):
        options += ["-o", _optimizer(run.workload)]
    if run.hosts:
        options += ["-l", machine.INTERFACE]
    if run.variant == "idle":
        options += ["-i", str(IDLE_MS // QUICK_SHARE if quick else IDLE_MS)]
    if run.variant.endswith("capture"):
        captures, steps = CAPTURES[run.variant, run.workload, run.contender]
        if quick:
            captures, steps = min(captures, 2), max(FEWEST_STEPS, steps // QUICK_SHARE)
        options += ["-p", str(captures), *(["-c"] if run.variant == "long capture" else [])]
    return [*options, str(library(run.contender)), run.workload, str(steps)]


def _worker(arguments: list[str], watched: Path) -> Callable[[], None]:
    """Becomes kvbench, once the file `watched` lists the processes whose CPU time it is to count."""
    program = str(PROGRAMS / "kvbench")

    def work() -> None:
        while not watched.exists():
            time.sleep(0.005)
        os.execv(program, [program, *(f"-w{pid}" for pid in watched.read_text().split()), *arguments])

    return work


def _python_worker(command: list[str]) -> Callable[[], None]:
    """Becomes a program that can import the package."""
    library = str(build.LIBRARY)
    return lambda: os.execve(command[0], command, {**os.environ, "KVSCOPE_LIBRARY": library})


def contender_settings(run: Run) -> dict[str, str]:
    if run.contender == "hosts-no-sums":
        return {"KVSCOPE_HOST_SUMS": "0"}
    if run.contender == "tcp-tls":
        return {"KVSCOPE_SHM": "0", "KVSCOPE_TLS": "1", "KVSCOPE_TOKEN": secrets.token_hex(32)}
    if run.contender == "tcp-default":
        return {"KVSCOPE_SHM": "0", "KVSCOPE_TCP_CONGESTION": machine.default_congestion()}
    replicas = {"KVSCOPE_REPLICAS": "2"} if run.variant in (REPLICATED, FAILOVER) else {}
    summary = {"KVSCOPE_SUMMARY": "0"} if run.variant == SUMMARY_OFF else {}
    return replicas | summary | ({"KVSCOPE_SHM": "0"} if run.contender == "tcp" else {})


def _surroundings(run: Run, stack: contextlib.ExitStack) -> dict[str, Any]:
    """Sets up what the job runs in, and returns the options that put it there."""
    if run.variant == "crowded":
        stack.enter_context(machine.busy_cores())
    if run.contender == "stock-cubic":
        return {"wrapper": stack.enter_context(machine.CubicHost()).wrapper}
    if run.hosts:
        return stack.enter_context(Deployment(run)).options
    if run.mbit:
        servers, workers = (
            (f"server{n}" for n in range(run.servers)),
            (f"worker{n}" for n in range(run.workers)),
        )
        return stack.enter_context(machine.NarrowHosts(["scheduler", *servers, *workers], run.mbit)).options
    return {}


def _memory_kib(node: Node) -> Counter[str]:
    """The sizes in a node's status, or none once it has exited."""
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{node.process.pid}/status").read_text().splitlines()
        return Counter({line.split(":")[0]: int(line.split()[1]) for line in lines if line.endswith(" kB")})
    return Counter()


def _peak_mib(job: Job, servers: list[Node], period: float) -> float:
    """Follows the job until a node exits. Returns the most that a server held, without shared memory."""
    own, shared, high_water = 0, 0, 0
    deadline = job.started + DEADLINE_SECONDS
    while all(node.status is None for node in job.nodes.values()) and time.monotonic() < deadline:
        for kib in map(_memory_kib, servers):
            own = max(own, kib["RssAnon"] + kib["RssFile"])
            shared, high_water = max(shared, kib["RssShmem"]), max(high_water, kib["VmHWM"])
        time.sleep(period)
    # The kernel's mark misses no peak, but it includes what is shared.
    return (own if shared else high_water) / 1024


def _check_traces(job: Job, run: Run) -> None:
    """A profiler that recorded nothing, or dropped events, would look cheap."""
    traces = list(job.directory.glob("*.json"))
    if len(traces) != run.workers + run.servers:
        raise RuntimeError(f"not every node wrote a trace: {[trace.name for trace in traces]}")
    for trace in traces:
        with trace.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            if text.find(b'"round":') < 0 or b'"dropped":0,' not in text[-(1 << 16) :]:
                raise RuntimeError(f"{trace.name} has no requests, or dropped some")


def run_job(run: Run, quick: bool, settings: Mapping[str, str]) -> Figures:
    kind = STOCK if run.contender.startswith("stock") else OURS
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = _surroundings(run, stack)
        if run.contender == "hosts-python":
            work = _python_worker(peers.hosts_step_command(run, run.steps(quick)))
        else:
            work = _worker(_arguments(run, quick), directory / "watched")
        job = stack.enter_context(Cluster(directory)).start(
            work,
            store=None,
            workers=run.workers,
            servers=[kind] * run.servers,
            scheduler=kind,
            env={**settings, **contender_settings(run)},
            **options,
        )
        servers = [job[f"server{rank}"] for rank in range(run.servers)]
        # The CPU time of a server that is killed cannot be read.
        watched = {"idle": list(job.nodes.values()), FAILOVER: []}.get(run.variant, servers)
        (directory / "draft").write_text(" ".join(str(node.process.pid) for node in watched))
        (directory / "draft").rename(directory / "watched")

        if run.variant == FAILOVER:
            return failover.measure(job, run)

        # Sampling often would disturb a run that is timed.
        peak = _peak_mib(job, servers, 0.002 if run.variant == "memory" else 0.05)
        job.wait()
        if run.variant.endswith("capture"):
            _check_traces(job, run)
        return {**read_figures("\n".join(node.output for node in job.nodes.values())), "server_mib": peak}
