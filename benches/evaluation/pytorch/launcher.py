"""Starts a job's ranks as torchrun would, but imports PyTorch once and forks.

Its argument is the job's folder.
"""

import os
import signal
import socket
import sys
from pathlib import Path

import torch.distributed

from . import worker

LOOPBACK = "127.0.0.1"


def _torchrun_variables(rank: int, ranks: int, port: int) -> dict[str, str]:
    variables = {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], ranks),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in variables.items()}


def _wait_for(children: set[int]) -> int:
    """Returns 0 once all have succeeded. The first that fails ends the others."""
    while children:
        child, status = os.wait()
        children.discard(child)
        if status:
            for other in children:
                os.kill(other, signal.SIGKILL)
            return 1
    return 0


def main(directory: Path) -> None:
    """Returns in each rank, so that it ends as an interpreter normally does, with its exit handlers."""
    plan, train = worker.load(directory)
    listener = socket.create_server((LOOPBACK, 0))
    port, children = listener.getsockname()[1], set()
    for rank in range(plan.ranks):
        if child := os.fork():
            children.add(child)
            continue
        listener.close()
        os.environ.update(_torchrun_variables(rank, plan.ranks, port))
        worker.run(plan, train, directory)
        return
    # The ranks meet here. It has a thread, so it starts after the forks.
    _store = torch.distributed.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    # Tearing down PyTorch once more would add half a second to every job.
    os._exit(_wait_for(children))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
