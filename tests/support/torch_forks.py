"""Runs PyTorch jobs without the seconds that importing PyTorch takes: `torch_jobs.server` forks their ranks.

    def test_sums(forks, tmp_path):
        results = forks.run("collectives:sums", tmp_path, ranks=3)

The function, from a module of `torch_jobs`, runs in each rank with torchrun's variables, and returns JSON.
"""

import contextlib
import json
import os
import signal
import subprocess
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import build
from .cluster import LOOPBACK, environment, reserved_ports, wait_until
from .package import SETTINGS, torch_python

# Only a job that hangs should ever reach this.
DEADLINE_SECONDS = 100


@dataclass
class Process:
    """One that has been forked. It leads a process group."""

    pid: int
    files: Path

    @property
    def status(self) -> int | None:
        path = self.files.with_suffix(".status")
        return int(path.read_text()) if path.exists() else None

    @property
    def output(self) -> str:
        return self.files.with_suffix(".log").read_text()

    def wait(self, status: int = 0) -> Any:
        """Returns what its function did, if that ended."""
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: self.status is not None, DEADLINE_SECONDS)
        assert self.status == status, f"{self.files.name} has the status {self.status}:\n{self.output}"
        path = self.files.with_suffix(".result")
        return json.loads(path.read_text()) if path.exists() else None


def module_path(directory: Path) -> str:
    """The tests' modules, the frameworks, and the package's entry points, as if it were installed."""
    project = tomllib.loads((build.ROOT / "pyproject.toml").read_text())["project"]
    metadata = directory / "kvscope-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: kvscope\nVersion: 0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(
                f"[{group}]", *(f"{name} = {value}" for name, value in entries.items()), sep="\n", file=file
            )
    frameworks = torch_python().parents[1] / "frameworks"
    return os.pathsep.join([SETTINGS["PYTHONPATH"], str(directory), str(frameworks)])


class Forks(contextlib.ExitStack):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.env = {**environment(), **SETTINGS, "GLOO_SOCKET_IFNAME": "lo"}
        self.env["PYTHONPATH"] = module_path(directory)
        command = [str(torch_python()), "-m", "support.torch_jobs.server"]
        pipes: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "text": True,
            "bufsize": 1,
        }
        self._server = self.enter_context(subprocess.Popen(command, env=self.env, **pipes))
        self._count = 0

    def _ask(self, **request: object) -> int:
        assert self._server.stdout
        print(json.dumps(request), file=self._server.stdin)
        return int(self._server.stdout.readline())

    def preload(self, module: str) -> None:
        """Has the server import a module of `torch_jobs`, for all later processes."""
        self._ask(preload=module)

    @contextlib.contextmanager
    def start(
        self, function: str, directory: Path, envs: Sequence[Mapping[str, object]], *arguments: object
    ) -> Iterator[list[Process]]:
        """A process for each set of variables. Whatever is left of them is killed at the end of the block."""
        processes = []
        try:
            for env in envs:
                self._count += 1
                files = directory / f"process{self._count}"
                variables = {name: str(value) for name, value in env.items()}
                pid = self._ask(function=function, arguments=arguments, env=variables, files=str(files))
                processes.append(Process(pid, files))
            yield processes
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def start_ranks(
        self, function: str, directory: Path, *arguments: object, ranks: int = 2, **env: object
    ) -> Iterator[list[Process]]:
        with reserved_ports(1) as (port,):
            job = {"WORLD_SIZE": ranks, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, **env}
            envs = [{**job, "RANK": rank} for rank in range(ranks)]
            with self.start(function, directory, envs, *arguments) as processes:
                yield processes

    def run(
        self, function: str, directory: Path, *arguments: object, ranks: int = 2, **env: object
    ) -> list[Any]:
        """Each rank's result. All must succeed."""
        with self.start_ranks(function, directory, *arguments, ranks=ranks, **env) as processes:
            return finish(processes)

    def torchrun(self, directory: Path, *agents: Sequence[object], **env: object) -> str:
        """Runs a torchrun for each list of arguments, and returns their output. They fork their workers."""
        with reserved_ports(1) as (port,), contextlib.ExitStack() as stack:
            common = ["--master-addr", LOOPBACK, "--master-port", port, "--start-method=fork", "--run-path"]
            processes = []
            for arguments in agents:
                words = map(str, [*common, *arguments])
                processes += stack.enter_context(self.start("server:torchrun", directory, [env], *words))
            finish(processes)
            return "".join(process.output for process in processes)


def finish(processes: Sequence[Process]) -> list[Any]:
    """Their results. One that fails is reported without waiting for the rest."""

    def have_ended() -> bool:
        statuses = [process.status for process in processes]
        return any(statuses) or None not in statuses

    with contextlib.suppress(TimeoutError):
        wait_until(have_ended, DEADLINE_SECONDS)
    outputs = "".join(f"\n{each.files.name}, status {each.status}:\n{each.output}" for each in processes)
    assert all(process.status == 0 for process in processes), outputs
    return [process.wait() for process in processes]
