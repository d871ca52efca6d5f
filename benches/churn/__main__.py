"""Kills a random node of a job at intervals, and gives the part of its unbroken speed that the job keeps.

Each system runs in turn: first unbroken, and then with kills. kvscope may lose its scheduler, a server or a
worker, and each has its turn before any has a second. torchrun and torchft lose only workers.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from support.cluster import wait_until

from . import progress
from .systems import SYSTEMS, Job

# What a step takes beside its sleep, roughly.
_WORK_SECONDS = 0.004
_WARM_UP_STEPS = 10


def enter_namespaces() -> None:
    """torchft and PyTorch's store listen on every interface, so the jobs get a network with only loopback.

    With a process namespace too, no node outlives this program.
    """
    if os.getpid() != 1:
        unshare = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
        os.execvp("unshare", [*unshare, sys.executable, "-m", __package__, *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")


def check_running(job: Job) -> None:
    if job.has_ended():
        output = (job.directory / "output.log").read_text(errors="replace")
        sys.exit(f"{output[-4000:]}\nthe job of {job.directory.name} has ended")


def sleep_until(moment: float, job: Job) -> None:
    time.sleep(max(0, moment - time.monotonic()))
    check_running(job)


def measure(job: Job, options: argparse.Namespace) -> dict[str, Any]:
    log, dice = job.directory / "steps.log", random.Random(options.seed)

    def is_warm() -> bool:
        check_running(job)
        time.sleep(0.2)
        ranks = [record.rank for record in progress.read(log)]
        return all(ranks.count(rank) >= _WARM_UP_STEPS for rank in range(options.workers))

    job.start()
    wait_until(is_warm)
    start = time.monotonic()
    first_kill = start + options.unbroken
    kills: list[tuple[str, float]] = []
    roles: list[str] = []
    for number in range(options.kills):
        # At any point of a step.
        sleep_until(first_kill + number * options.every + dice.uniform(0, options.step), job)
        nodes = [node for node in job.nodes() if node[0] == "worker" or not options.only_workers]
        roles = roles or dice.sample(sorted(role for role, _ in nodes), len(nodes))
        victim = roles.pop()
        kills.append((victim, time.monotonic()))
        job.kill(dice.choice([process for role, process in nodes if role == victim]))
    end = first_kill + options.kills * options.every
    sleep_until(end, job)

    records = progress.read(log)
    unbroken = progress.steady_speed(records, start, first_kill)
    broken = progress.speed(records, first_kill, end)
    ends = [moment for _, moment in kills[1:]] + [end]
    return {
        "unbroken_step_ms": 1000 / unbroken.steps,
        "steps_kept": broken.steps / unbroken.steps,
        "samples_kept": broken.batches / unbroken.batches,
        "kills": [
            {"role": role, "longest_step_ms": 1000 * progress.longest_step(records, moment, until)}
            for (role, moment), until in zip(kills, ends, strict=True)
        ],
        "steps_with_unequal_weights": progress.disagreements(records),
    }


def table_row(system: str, result: dict[str, Any]) -> str:
    kills = ", ".join(f"{kill['role']} {kill['longest_step_ms']:.0f}" for kill in result["kills"])
    kept = f"{result['steps_kept']:.1%} | {result['samples_kept']:.1%}"
    return f"| {system} | {result['unbroken_step_ms']:.1f} | {kept} | {kills} |"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/churn", description=__doc__)
    parser.add_argument("--only", default=",".join(SYSTEMS), help="some of %(default)s")
    parser.add_argument("--workers", type=int, default=3, help="at least 2 (%(default)s)")
    parser.add_argument("--step", type=float, default=0.1, help="seconds in a step, roughly (%(default)s)")
    parser.add_argument("--unbroken", type=float, default=10, help="seconds before any kill (%(default)s)")
    parser.add_argument("--every", type=float, default=15, help="seconds between kills (%(default)s)")
    parser.add_argument("--kills", type=int, default=6, help="for each system (%(default)s)")
    parser.add_argument("--only-workers", action="store_true", help="spare kvscope's scheduler and servers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="write the results there too")
    parser.add_argument("--keep", type=Path, help="a new directory for the jobs' logs")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - SYSTEMS.keys():
        parser.error(f"there is no system {unknown.pop()!r}")
    if options.workers < 2 or options.kills < 1:
        parser.error("a job needs at least two workers and one kill")
    if not 0 < 5 * options.step <= min(options.unbroken, options.every):
        parser.error("--unbroken and --every must each be at least five steps")
    return options


def main() -> None:
    options = parse_options()
    enter_namespaces()
    print(
        "| system | unbroken ms per step | steps/s kept | samples/s kept | longest step after each kill, ms |"
    )
    print("| --- | --- | --- | --- | --- |", flush=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for system in options.only.split(","):
            directory = Path(options.keep or scratch, system)
            directory.mkdir(parents=True)
            sleep = max(0, options.step - _WORK_SECONDS)
            with SYSTEMS[system](directory, options.workers, sleep, options.kills) as job:
                results[system] = measure(job, options)
            print(table_row(system, results[system]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    for system, result in results.items():
        if steps := result["steps_with_unequal_weights"]:
            sys.exit(
                f"under {system}, workers had different weights after {len(steps)} steps, from {steps[0]}"
            )


if __name__ == "__main__":
    main()
