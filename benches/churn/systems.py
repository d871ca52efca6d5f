"""Starts the same job under each system, with whatever replaces its lost nodes."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from support import build
from support.cluster import LOOPBACK, environment
from support.package import SETTINGS, torch_python

TRAINER = Path(__file__).with_name("trainer.py")
# The benchmark has a network namespace of its own, so every port is free.
LIGHTHOUSE = f"{LOOPBACK}:29510"
SERVERS = 2


class Job(contextlib.ExitStack):
    """On exit it kills all its processes. It can go on with one worker fewer, if its system allows that."""

    def __init__(self, directory: Path, workers: int, sleep: float, losses: int) -> None:
        super().__init__()
        self.directory = directory
        self._workers = workers
        self._sleep = sleep
        self._losses = losses
        self._children: list[subprocess.Popen[bytes]] = []
        self.callback(self._kill_all)

    def start(self) -> None:
        raise NotImplementedError

    def nodes(self) -> list[tuple[str, int]]:
        """The role and the process id of each node that the system can lose."""
        raise NotImplementedError

    def kill(self, process: int) -> None:
        os.kill(process, signal.SIGKILL)

    def has_ended(self) -> bool:
        return any(child.poll() is not None for child in self._children)

    def _spawn(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        settings = {**environment(), **SETTINGS, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        # A replacement would otherwise compile the package again.
        settings.pop("PYTHONDONTWRITEBYTECODE", None)
        with (self.directory / "output.log").open("ab") as log:
            words = list(map(str, command))
            self._children.append(
                subprocess.Popen(
                    words, cwd=self.directory, env=settings, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            )

    def _kill_all(self) -> None:
        for child in self._children:
            if child.poll() is None:
                # Or it would replace the nodes that are killed next.
                child.send_signal(signal.SIGSTOP)
                for process in _descendants(child.pid):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process, signal.SIGKILL)
                child.kill()
                child.wait()


class Kvscope(Job):
    def start(self) -> None:
        launch = [build.COMMAND, "launch", "-n", self._workers, "-s", SERVERS, "--replicas", 2]
        launch += ["--min-workers", self._workers - 1, "--replace", self._losses]
        self._spawn([*launch, "--", torch_python(), TRAINER, "kvscope", self._sleep])

    def nodes(self) -> list[tuple[str, int]]:
        roles = [(_variable(process, "DMLC_ROLE"), process) for process in _children(self._children[0].pid)]
        return [(role, process) for role, process in roles if role]


class Torchrun(Job):
    """Its agent restarts all the workers when one is lost. Nothing would restart the agent."""

    def start(self) -> None:
        torchrun = [torch_python(), "-m", "torch.distributed.run", "--master-addr", LOOPBACK]
        torchrun += ["--nproc-per-node", self._workers, "--max-restarts", self._losses]
        self._spawn([*torchrun, "--monitor-interval", 0.01, TRAINER, "torchrun", self._sleep])

    def nodes(self) -> list[tuple[str, int]]:
        return [("worker", process) for process in _children(self._children[0].pid)]


class Torchft(Job):
    """Its lighthouse is never killed. A worker is replaced at once, with no launcher's delay."""

    def start(self) -> None:
        folder = torch_python().parents[1] / "torchft"
        self._env = {"PYTHONPATH": str(folder), "TORCHFT_LIGHTHOUSE": f"http://{LIGHTHOUSE}"}
        self._env["MIN_REPLICAS"] = str(self._workers - 1)
        self._ranks: dict[int, int] = {}
        lighthouse = [torch_python(), folder / "bin/torchft_lighthouse", "--bind", LIGHTHOUSE]
        # By default it waits 5 s for a dead worker's heartbeat, which comes every 100 ms.
        lighthouse += ["--min_replicas", self._workers - 1, "--heartbeat_timeout_ms", 500]
        self._spawn([*lighthouse, "--join_timeout_ms", 100, "--quorum_tick_ms", 10], self._env)
        for rank in range(self._workers):
            self._start_worker(rank)

    def _start_worker(self, rank: int) -> None:
        env = {**self._env, "REPLICA_GROUP_ID": str(rank)}
        self._spawn([torch_python(), TRAINER, "torchft", self._sleep], env)
        self._ranks[self._children[-1].pid] = rank

    def nodes(self) -> list[tuple[str, int]]:
        return [("worker", process) for process in self._ranks]

    def kill(self, process: int) -> None:
        [child] = [child for child in self._children if child.pid == process]
        child.kill()
        child.wait()
        self._children.remove(child)
        self._start_worker(self._ranks.pop(process))


SYSTEMS = {"kvscope": Kvscope, "torchrun": Torchrun, "torchft": Torchft}


def _children(parent: int) -> list[int]:
    found: list[int] = []
    for path in Path(f"/proc/{parent}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_text().split())
    return sorted(found)


def _descendants(parent: int) -> list[int]:
    return [process for child in _children(parent) for process in (child, *_descendants(child))]


def _variable(process: int, name: str) -> str | None:
    try:
        entries = Path(f"/proc/{process}/environ").read_text().split("\0")
    except OSError:
        # It has ended, though its parent may not have reaped it.
        return None
    return dict(entry.partition("=")[::2] for entry in entries).get(name)
