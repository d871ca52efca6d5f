"""Records, merges and reports a million events and then ten million, and prints time and peak memory.

`spans` are a thread's that does nothing else, beside a short job. `requests` are those of a job with
1000 small keys. The larger runs need 5 GB in the temporary directory. Last it reports on a simulated
PyTorch job of 256 workers and 1,000 steps.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from support import build
from support.cluster import Cluster
from support.synthetic_ranks import Job, Ranks

PROGRAMS = build.RELEASE.parent / "cmake" / "benches"
# A step is 2000 requests. Each makes about ten events, at its two ends together.
EVENTS_PER_STEP = 20_000
LIMIT_MIB = 256
LARGE_JOB_LIMIT_MIB = 1024


@dataclass
class Cost:
    seconds: float
    mib: float


def wait_for(processes: list[subprocess.Popen[bytes]], started: float) -> Cost:
    """The memory is that of the largest process. It is never below this one's size before the exec."""
    peak = 0
    for process in processes:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, peak = os.waitstatus_to_exitcode(status), max(peak, usage.ru_maxrss)
        if process.returncode:
            raise SystemExit(f"{process.args!r} failed with status {process.returncode}")
    return Cost(time.monotonic() - started, peak / 1024)


def run(*command: object) -> Cost:
    started = time.monotonic()
    return wait_for([subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)], started)


def record_job(steps: int, traces: Path) -> Cost:
    command = [str(part) for part in (PROGRAMS / "kvbench", build.LIBRARY, "small", steps)]
    with Cluster(traces.parent) as cluster:
        job = cluster.start(
            lambda: os.execv(command[0], command), store=None, env={"KVSCOPE_CAPTURE": str(traces)}
        )
        return wait_for([node.process for node in job.nodes.values()], job.started)


def count_events(trace: Path) -> int:
    """Fails if the recorder dropped any."""
    events, line = 0, b""
    with trace.open("rb") as lines:
        for line in lines:
            events += line.startswith(b'{"ph":')
    if b'"dropped":0,' not in line:
        raise SystemExit(f"{trace.name} dropped events: {line[:300]!r}")
    return events


def measure(kind: str, events: int) -> tuple[int, list[Cost]]:
    """How many events there really were, and the cost of each stage."""
    with tempfile.TemporaryDirectory() as scratch:
        traces, timeline = Path(scratch, "traces"), Path(scratch, "timeline.json")
        recorded = record_job(events // EVENTS_PER_STEP if kind == "requests" else 1, traces)
        if kind == "spans":
            recorded = run(PROGRAMS / "spanbench", build.LIBRARY, "run", events, traces / "spans.json")
        counted = sum(count_events(trace) for trace in traces.iterdir())
        merged = run(build.COMMAND, "merge", traces, "-o", timeline)
        return counted, [recorded, merged, run(build.COMMAND, "report", timeline)]


def report_on_a_large_job(steps: int) -> Cost:
    job = Job(workers=256, steps=steps, extra={"data": lambda rank, _: 20.0 * (rank == 77)})
    with tempfile.TemporaryDirectory() as scratch:
        traces = Path(scratch, "traces")
        # The simulation's memory must not count as the report's.
        simulation = multiprocessing.get_context("fork").Process(target=lambda: Ranks(job).write(traces))
        simulation.start()
        simulation.join()
        if simulation.exitcode:
            raise SystemExit(f"the simulation failed with status {simulation.exitcode}")
        return run(build.COMMAND, "report", traces)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/scale", description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000, help="the size of the smaller run")
    events = max(parser.parse_args().events, EVENTS_PER_STEP)
    print("| Kind | Events | Record | Merge | Report |\n|---|---|---|---|---|")
    peak = 0.0
    for kind in ("spans", "requests"):
        runs = [measure(kind, size) for size in (events, 10 * events)]
        for counted, costs in runs:
            cells = " | ".join(f"{cost.seconds:.2f} s, {cost.mib:.0f} MiB" for cost in costs)
            print(f"| {kind} | {counted:,} | {cells} |")
            peak = max(peak, *(cost.mib for cost in costs))
        (few, small), (many, large) = runs
        ratios = " | ".join(f"{b.seconds / a.seconds:.1f}x" for a, b in zip(small, large, strict=True))
        print(f"| | {many / few:.1f}x | {ratios} |", flush=True)
    steps = min(max(events // 1000, 3), 1000)
    report = report_on_a_large_job(steps)
    print(f"\nA report on 256 workers and {steps:,} steps: {report.seconds:.2f} s, {report.mib:.0f} MiB")
    if report.mib >= LARGE_JOB_LIMIT_MIB:
        sys.exit(f"that is over the limit of {LARGE_JOB_LIMIT_MIB} MiB")
    if peak >= LIMIT_MIB:
        sys.exit(f"a process reached {peak:.0f} MiB; the limit is {LIMIT_MIB}")


if __name__ == "__main__":
    main()
