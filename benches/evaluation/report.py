"""The report under test, as both suites read it."""

import json
import subprocess
from pathlib import Path
from typing import Any

from support import build

Finding = dict[str, Any]
Report = dict[str, Any]

# The share of planted jobs whose top finding must be right.
LEAST_RIGHT = 0.95


class NoReport(Exception):
    """A job failed, or the report refused its traces. That counts as a wrong answer."""


def read(traces: Path) -> Report:
    done = subprocess.run([build.COMMAND, "report", "--json", traces], capture_output=True, text=True)
    if done.returncode:
        raise NoReport(" ".join(done.stderr.split()) or f"the report ended with status {done.returncode}")
    report: Report = json.loads(done.stdout)
    if not report["steps"]:
        raise NoReport(f"the report found no step in {traces}")
    return report
