"""Starts jobs through `fork_server`, which spares each of them the seconds that importing PyTorch takes."""

import json
import select
import subprocess
from pathlib import Path
from typing import IO


class ForkedJob:
    """A launcher that leads a process group. It has the members of `subprocess.Popen` that `job` uses."""

    def __init__(self, replies: IO[bytes]) -> None:
        self._replies = replies
        self._status: int | None = None
        self.pid = self._read_number()

    def _read_number(self) -> int:
        if not (line := self._replies.readline()):
            raise SystemExit("the process that forks the PyTorch jobs has ended")
        return int(line)

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            if not select.select([self._replies], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("launcher", timeout or 0)
            self._status = self._read_number()
        return self._status


class ForkClient:
    """Runs one job at a time."""

    def __init__(self, python: Path, env: dict[str, str]) -> None:
        self._server = subprocess.Popen(
            [python, "-m", "evaluation.pytorch.fork_server"],
            env=env,
            # A buffer would hide a reply from `select`.
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def start(self, directory: Path, settings: dict[str, str], log: Path) -> ForkedJob:
        """Launches the plan in the directory, with these variables added to the environment."""
        assert self._server.stdin
        assert self._server.stdout
        request = {"directory": str(directory), "settings": settings, "log": str(log)}
        self._server.stdin.write(f"{json.dumps(request)}\n".encode())
        return ForkedJob(self._server.stdout)

    def close(self) -> None:
        self._server.kill()
        self._server.communicate()
