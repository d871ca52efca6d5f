"""Starts a job's scheduler and servers beside the workers that torchrun or the like has started."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from .._library import PATH, Error, c_settings, call
from ._meeting import Meeting, host_identity

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# How long an earlier job's scheduler may take to give up a port that the user has chosen.
_PORT_SECONDS = 3
# How long a worker that leaves before the others waits for its nodes, whose traces are whole once they end.
_RELEASE_SECONDS = 2
_DEFAULT_GRACE_SECONDS = "30"


def is_torchrun() -> bool:
    return all(map(os.environ.get, _VARIABLES)) and not os.environ.get("DMLC_ROLE")


def meet_by_environment() -> Meeting:
    try:
        import torch.distributed
    except ImportError as error:
        raise Error(f"{', '.join(_VARIABLES)} are set, but joining that job needs PyTorch: {error}") from None
    store, rank, workers = next(torch.distributed.rendezvous("env://"))
    return Meeting(store, rank, workers, store.timeout)


def _number(name: str, text: str, least: int, most: int = 65535) -> int:
    if not (text.isascii() and text.isdecimal() and least <= int(text) <= most):
        raise Error(f"{name} is {text!r}; expected a whole number from {least} to {most}")
    return int(text)


def _grace_seconds() -> float:
    text = os.environ.get("KVSCOPE_GRACE_PERIOD") or _DEFAULT_GRACE_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1e7:
            return float(text)
    raise Error(f"KVSCOPE_GRACE_PERIOD is {text!r}; expected seconds, from 0 to 10000000")


class Nodes:
    """Rank 0 starts the scheduler, and the first worker on each host starts that host's servers."""

    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting
        self._processes: list[subprocess.Popen[bytes]] = []
        self._reservation = contextlib.ExitStack()
        self._is_elastic = False

    def start(self) -> None:
        """Starts the nodes that belong to this worker, and gives the library the job's settings."""
        rank = self._meeting.rank
        own = host_identity(), os.environ.get("KVSCOPE_SERVERS_PER_HOST") or "1"
        job, servers = self._meeting.decide("nodes", own, self._plan)
        self._is_elastic = "KVSCOPE_MIN_WORKERS" in job
        for role in ["scheduler"] * (rank == 0) + ["server"] * servers.get(str(rank), 0):
            command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_node.py"))]
            command += [PATH, str(os.getpid()), job["KVSCOPE_GRACE_PERIOD"]]
            # Nobody needs them after the last store, because the next one starts its own.
            settings = {**os.environ, **job, "DMLC_ROLE": role, "KVSCOPE_LINGER": "0"}
            self._processes.append(subprocess.Popen(command, env=settings, stdin=subprocess.PIPE, bufsize=0))
        call("MXInitPSEnv", *c_settings({**job, "DMLC_ROLE": "worker", "DMLC_WORKER_ID": rank}))

    def _plan(self, workers: list[Any]) -> tuple[dict[str, str], dict[int, int]]:
        """The job's settings, and how many servers each host's first rank starts."""
        first_ranks = {host: rank for rank, (host, _) in reversed(list(enumerate(workers)))}
        servers = {
            rank: _number(f"KVSCOPE_SERVERS_PER_HOST on rank {rank}", workers[rank][1], 0)
            for rank in first_ranks.values()
        }
        if not any(servers.values()):
            raise Error("KVSCOPE_SERVERS_PER_HOST is 0 on every host, but a job needs a server")
        own_name = "127.0.0.1" if len(first_ranks) == 1 else socket.gethostname()
        chosen_port = os.environ.get("DMLC_PS_ROOT_PORT")
        port = self._reserve_port(_number("DMLC_PS_ROOT_PORT", chosen_port, 1) if chosen_port else 0)
        job = {
            "DMLC_PS_ROOT_URI": os.environ.get("DMLC_PS_ROOT_URI")
            or self._meeting.master_address()
            or own_name,
            "DMLC_PS_ROOT_PORT": str(port),
            "DMLC_NUM_WORKER": str(len(workers)),
            "DMLC_NUM_SERVER": str(sum(servers.values())),
            "KVSCOPE_GRACE_PERIOD": str(_grace_seconds()),
        }
        for name, most in [
            ("KVSCOPE_REPLICAS", sum(servers.values())),
            ("KVSCOPE_MIN_WORKERS", len(workers)),
        ]:
            if text := os.environ.get(name):
                job[name] = str(_number(name, text, 1, most))
        return job, servers

    def _reserve_port(self, port: int) -> int:
        """A port that the system gives to nobody else, but that the scheduler can still listen at."""
        holder = self._reservation.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port != 0)
        deadline = time.monotonic() + _PORT_SECONDS
        while not holder.getsockname()[1]:
            try:
                holder.bind(("", port))
            except OSError as error:
                if time.monotonic() > deadline:
                    cause = f"the scheduler cannot have the port {port}: {error}"
                    raise Error(f"{cause}; change DMLC_PS_ROOT_PORT") from None
                time.sleep(0.05)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])

    def joined(self) -> None:
        self._reservation.close()

    def stop(self, *, has_failed: bool, timeout: float = 10) -> None:
        """Waits for the nodes, which end with their job, and kills any that does not."""
        self._reservation.close()
        if self._is_elastic and not has_failed:
            # The other workers may train on without this one.
            self.release()
            return
        for process in self._processes:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(timeout)
            finally:
                process.kill()
                process.communicate()

    def release(self) -> None:
        """Lets the nodes outlive this worker. They end when the others have left too, or one is lost."""
        for process in self._processes:
            assert process.stdin
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(b"\n")
        deadline = time.monotonic() + _RELEASE_SECONDS
        for process in self._processes:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                # No thread can start once the interpreter is ending, and then nothing needs to be reaped.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=process.wait, daemon=True).start()
