"""Runs kvbench under `kvscope launch`, with or without `--profile`."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from support import build
from support.cluster import DEADLINE_SECONDS, environment

from .runs import PROFILED_LAUNCH, PROGRAMS, Figures, Run, read_figures

# A timeline ends with a description of each node.
TAIL_BYTES = 1 << 16


def _check_timeline(timeline: Path, run: Run) -> None:
    """A capture that missed a node, or dropped events, would look cheap."""
    with timeline.open("rb") as file:
        file.seek(-min(TAIL_BYTES, timeline.stat().st_size), os.SEEK_END)
        dropped = [int(count) for count in re.findall(rb'"dropped":(\d+)', file.read())]
    if len(dropped) <= run.workers + run.servers or any(dropped):
        raise RuntimeError(f"the timeline lacks a node, or one dropped events: {dropped}")


def run_launcher(run: Run, steps: int, settings: Mapping[str, str]) -> Figures:
    """Beside kvbench's figures, `finish_ms` is the time from the last of them to the launcher's exit."""
    profiled = run.variant == PROFILED_LAUNCH
    options = [f"--env={name}={value}" for name, value in settings.items()]
    options += ["--profile", "."] if profiled else []
    launcher = [build.COMMAND, "launch", "-n", run.workers, "-s", run.servers, *options]
    worker = [PROGRAMS / "kvbench", build.LIBRARY, run.workload, steps]
    command = [
        str(word) for word in ("timeout", "--kill-after=40", DEADLINE_SECONDS, *launcher, "--", *worker)
    ]

    output, reported = "", time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        with subprocess.Popen(
            command,
            cwd=directory,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            assert process.stdout
            for line in process.stdout:
                output += line.removeprefix("[worker0] ")
                if line.startswith("[worker0] figure "):
                    reported = time.monotonic()
        figures = {"finish_ms": 1e3 * (time.monotonic() - reported)}
        if process.returncode:
            raise RuntimeError(f"the launcher's status is {process.returncode}:\n{output[-2000:]}")
        if profiled:
            timeline = Path(directory, "timeline.json")
            _check_timeline(timeline, run)
            figures["timeline_mb"] = timeline.stat().st_size / 1e6
    return {**read_figures(output), **figures}
