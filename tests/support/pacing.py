"""Lets a test act at chosen steps of a job, however fast or slow the machine is.

Workers call `reach` at the top of each step. The test lets them go as far as some step, and strikes then.
"""

import os
import random
import time
from pathlib import Path

from .cluster import Job, wait_until
from .faults import await_files


def reach(step: int) -> None:
    """Says that a worker has come to this step, and waits until it may make it."""
    Path(f"reached{step}").touch()
    wait_until(lambda: os.path.exists(f"allowed{step}") or os.path.exists("unpaced"))


class Pace:
    """The test's side."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.step = 0
        # Each run strikes at other moments. Pytest shows the seed if it fails.
        seed = random.randrange(1 << 32)
        print(f"the moments have the seed {seed}")
        self._random = random.Random(seed)

    def advance(self, steps: int = 1) -> float:
        """Lets the workers make some steps, until one has ended them. Returns the seconds that took."""
        await_files(self._job, f"reached{self.step}")
        began = time.monotonic()
        self._allow(steps)
        await_files(self._job, f"reached{self.step}")
        return time.monotonic() - began

    def enter_step(self) -> None:
        """Times one step, and returns at a random moment of the next."""
        seconds = self.advance()
        self._allow(1)
        time.sleep(self._random.uniform(0, seconds))

    def finish(self) -> Job:
        """Lets the job run to its end, which every node that has not been removed must reach."""
        (self._job.directory / "unpaced").touch()
        return self._job.wait()

    def _allow(self, steps: int) -> None:
        for step in range(self.step, self.step + steps):
            (self._job.directory / f"allowed{step}").touch()
        self.step += steps
