"""Makes one run, with whichever program that takes."""

import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch_step
from support import build, package
from support.cluster import DEADLINE_SECONDS, environment

from . import jobs, launcher, peers
from .deployment import Deployment
from .peers import MPI_TRANSPORTS
from .runs import FAILOVER, LAUNCH, PROFILED_LAUNCH, PROGRAMS, REPLICATED, Figures, Run, read_figures, tensors

FLOOR_CHUNK_KIB = 256
TORCH_TURNS = 6
TORCH_SECONDS = 1200


def _program(*command: object) -> Figures:
    arguments = [str(part) for part in command]
    settings = {**environment(), "GLOO_SOCKET_IFNAME": "lo"}
    return read_figures(subprocess.check_output(arguments, text=True, env=settings, timeout=DEADLINE_SECONDS))


def _floor(run: Run, steps: int) -> Figures:
    """The faster of whole shares and chunks."""
    floats = sum(tensors(run.workload))
    chunks = (0, FLOOR_CHUNK_KIB) if 4 * floats > 1024 * FLOOR_CHUNK_KIB * run.servers else (0,)
    tried = [_program(PROGRAMS / "tcp_floor", floats, steps, run.workers, run.servers, kib) for kib in chunks]
    return min(tried, key=lambda figures: figures["median_ms"])


def _peer_on_hosts(run: Run, steps: int) -> Figures:
    with Deployment(run) as hosts, tempfile.TemporaryDirectory() as directory:
        if run.contender == "gloo":
            return peers.run_ranks_on_hosts(peers.hosts_step_command(run, steps), hosts, Path(directory))
        return _program(*peers.mpi_command_on_hosts(run, steps, hosts, Path(directory)))


def _spans(run: Run, spans: int) -> Figures:
    with tempfile.TemporaryDirectory() as directory:
        running, stopped = (
            _program(
                PROGRAMS / "spanbench", jobs.library(run.contender), state, spans, Path(directory, "a.json")
            )
            for state in ("run", "stop")
        )
    return {**running, "stopped_ns": stopped["ns_per_span"]}


def _torch(run: Run, quick: bool) -> Figures:
    models, turns = (["small"], 1) if quick else (None, TORCH_TURNS)
    if not run.hosts:
        return torch_step.measure(models, turns, run.workers)
    command = [str(package.torch_python()), *torch_step.arguments(models, turns)]
    with Deployment(run) as hosts, tempfile.TemporaryDirectory() as directory:
        return peers.run_ranks_on_hosts(command, hosts, Path(directory), TORCH_SECONDS)


def _torchrec_folder() -> Path:
    return package.torch_python().parents[1] / "torchrec"


def _tables(run: Run, quick: bool, settings: Mapping[str, str]) -> Figures:
    """The ranks start the scheduler and the servers."""
    variables = {
        "PYTHONPATH": os.pathsep.join([package.SETTINGS["PYTHONPATH"], str(_torchrec_folder())]),
        "KVSCOPE_SERVERS_PER_HOST": str(run.servers),
        **settings,
        **jobs.contender_settings(run),
    }
    options = ["--steps=2", "--turns=1"] if quick else []
    options += ["--alone"] if run.variant else []
    arguments = ["--nproc-per-node", run.workers, build.ROOT / "benches" / "table_step.py", *options]
    with tempfile.TemporaryDirectory() as directory:
        done = package.torchrun(arguments, Path(directory), seconds=TORCH_SECONDS, env=variables)
    return read_figures(done.stdout)


def unavailable(run: Run) -> str | None:
    """What this run needs and lacks, if anything."""
    if run.contender in MPI_TRANSPORTS and not (PROGRAMS / "mpi_bench").exists():
        return "Open MPI, which CMake did not find"
    if run.contender in ("gloo", "hosts-python") or run.workload in ("torch", "tables"):
        try:
            package.torch_python()
        except AssertionError:
            return "PyTorch, which is not installed"
    if run.variant in (REPLICATED, FAILOVER) and run.servers < 2:
        return "replicas, which need two servers"
    if run.workload == "tables" and not (_torchrec_folder() / "torchrec").exists():
        return "TorchRec, which is not installed"
    return None


def measure(run: Run, quick: bool, settings: Mapping[str, str]) -> Figures:
    """`settings` are for the nodes of a job."""
    if run.workload == "torch":
        return _torch(run, quick)
    if run.workload == "tables":
        return _tables(run, quick, settings)
    steps = run.steps(quick)
    if run.workload == "spans":
        return _spans(run, steps)
    if run.contender == "floor":
        return _floor(run, steps)
    if run.variant in (LAUNCH, PROFILED_LAUNCH):
        return launcher.run_launcher(run, steps, {**settings, **jobs.contender_settings(run)})
    if run.hosts and run.contender in ("mpi-tcp", "gloo"):
        return _peer_on_hosts(run, steps)
    if run.contender in MPI_TRANSPORTS:
        return _program(*peers.mpi_command(run, steps))
    if run.contender == "gloo":
        return _program(*peers.gloo_command(run, steps))
    if run.contender == "pass":
        return _program(PROGRAMS / "memory_pass", sum(tensors(run.workload)), steps, run.servers)
    return jobs.run_job(run, quick, settings)
