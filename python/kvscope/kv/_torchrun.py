"""Starts a job's scheduler and servers beside the workers that torchrun has started."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from .._library import PATH, Error, c_settings, call

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def is_torchrun() -> bool:
    return all(map(os.environ.get, _VARIABLES)) and not os.environ.get("DMLC_ROLE")


class Nodes:
    """Rank 0 starts the scheduler, and the first worker on each host starts a server."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._reservation = contextlib.ExitStack()

    def start(self) -> None:
        """Starts the nodes that belong to this worker, and gives the library the job's settings."""
        try:
            import torch.distributed
        except ImportError as error:
            found = ", ".join(_VARIABLES)
            raise Error(f"{found} are set, but joining that job needs PyTorch: {error}") from None

        # The store that PyTorch's own processes meet at.
        tcp_store, rank, workers = next(torch.distributed.rendezvous("env://"))
        port_key = f"kvscope/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/port"
        if rank == 0:
            tcp_store.set(port_key, str(self._reserve_port()))
            self._reservation.callback(tcp_store.delete_key, port_key)
        self._tcp_store: Any = tcp_store
        # Launchers that imitate torchrun may not say how many hosts there are. They get one server.
        hosts = os.environ.get("GROUP_WORLD_SIZE")
        is_first_on_host = int(os.environ["LOCAL_RANK"]) == 0 if hosts else rank == 0
        job = {
            "DMLC_PS_ROOT_URI": os.environ["MASTER_ADDR"],
            "DMLC_PS_ROOT_PORT": tcp_store.get(port_key).decode(),
            "DMLC_NUM_WORKER": str(workers),
            "DMLC_NUM_SERVER": hosts or "1",
        }
        for role in ["scheduler"] * (rank == 0) + ["server"] * is_first_on_host:
            command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_node.py"))]
            command += [PATH, str(os.getpid())]
            # Nobody needs them after the last store, because the next one starts its own.
            settings = {**os.environ, **job, "DMLC_ROLE": role, "KVSCOPE_LINGER": "0"}
            self._processes.append(subprocess.Popen(command, env=settings, stdin=subprocess.DEVNULL))
        call("MXInitPSEnv", *c_settings({**job, "DMLC_ROLE": "worker", "DMLC_WORKER_ID": rank}))

    def _reserve_port(self) -> int:
        """A port that the system gives to nobody else, but that the scheduler can still listen at."""
        holder = self._reservation.enter_context(socket.socket())
        holder.bind(("", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])

    def joined(self) -> None:
        """Deletes the port's key, which every worker has read, so that no later job finds it."""
        self._reservation.close()

    def stop(self, timeout: float = 10) -> None:
        """Waits for the nodes, which end with their job, and kills any that does not."""
        with contextlib.suppress(RuntimeError):
            self._reservation.close()
        for process in self._processes:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(timeout)
            finally:
                process.kill()
                process.wait()
