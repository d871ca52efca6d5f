"""Kills a server in the middle of kvbench's timed steps, starts another, and times the recovery."""

import random
import time

from support.cluster import Job
from support.faults import traffic
from support.recovery import view_of

from .runs import Figures, Run, read_figures, total_bytes

# Two are not timed.
STEPS_BEFORE = 6
# Looking more often would take a core from the job.
LOOK_SECONDS = 0.02


def _await_steps(job: Job, run: Run, steps: int) -> None:
    """Returns once the first server has answered about that many."""
    step_bytes = run.workers * total_bytes("resnet50") / run.servers
    while not view_of(job) or traffic(job["server0"])["bytes_out"] < steps * step_bytes:
        _look_later(job)


def _look_later(job: Job) -> None:
    if any(node.status is not None for node in job.nodes.values()):
        raise RuntimeError(f"the job ended too soon\n{job.report()}")
    time.sleep(LOOK_SECONDS)


def measure(job: Job, run: Run) -> Figures:
    """kvbench checks the weights at the end, so an update that was lost or repeated fails the run."""
    _await_steps(job, run, STEPS_BEFORE - 1)
    began = time.monotonic()
    _await_steps(job, run, STEPS_BEFORE)
    time.sleep(random.uniform(0, time.monotonic() - began))

    killed = time.monotonic()
    job.remove("server0")
    job.add(f"server{run.servers}")
    while not ((view := view_of(job)) and view.is_whole):
        _look_later(job)
    rebuilt = time.monotonic()

    figures = read_figures("\n".join(node.output for node in job.wait().nodes.values()))
    return {
        **figures,
        "pause_ms": figures["longest_ms"] - figures["median_ms"],
        "lost_ms": (figures["mean_ms"] - figures["median_ms"]) * run.steps(quick=False),
        "rebuilt_ms": 1000 * (rebuilt - killed),
    }
