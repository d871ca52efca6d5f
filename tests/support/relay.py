"""Puts a test on the path between a worker and its scheduler."""

import contextlib
import select
import socket
import threading
from collections.abc import Iterator, Mapping

from . import wire
from .cluster import DEADLINE_SECONDS, LOOPBACK, Cluster, Job
from .faults import HOLD, await_output, train_until_told


@contextlib.contextmanager
def train_through_relay(
    cluster: Cluster, env: Mapping[str, str]
) -> Iterator[tuple[Job, socket.socket, socket.socket]]:
    """Gives a job of one worker and one server, and the sockets to its worker and to its scheduler."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        listener.settimeout(DEADLINE_SECONDS)
        detour = {"DMLC_PS_ROOT_PORT": str(listener.getsockname()[1]), "HELD_BY": "listening"}
        job = cluster.start(
            train_until_told,
            workers=1,
            servers=1,
            env={**env, "KVSCOPE_LOG": "info"},
            node_env={"worker": detour},
            wrapper=HOLD,
        )
        await_output(job["scheduler"], "listens at")
        (job.directory / "listening").touch()
        with listener.accept()[0] as near, wire.Link(job["scheduler"].port) as far:
            yield job, near, far


def carry(near: socket.socket, far: socket.socket, alter: threading.Event | None = None) -> None:
    """Passes bytes both ways until one end closes. Once `alter` is set, it flips bits from `far`."""
    with contextlib.suppress(OSError, ValueError):
        while True:
            for end in select.select([near, far], [], [])[0]:
                if not (piece := bytearray(end.recv(1 << 16))):
                    return
                piece[-1] ^= end is far and alter is not None and alter.is_set()
                (near if end is far else far).sendall(piece)
