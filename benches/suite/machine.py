"""The conditions that a job can be run under: hosts, narrow links and busy cores."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from support.hosts import Hosts

# A host's link to the switch.
INTERFACE = "cable"
# The headers take under 1% of frames of this size.
MTU = 9000
ASK_CONGESTION = """
import socket
listener = socket.create_server(("127.0.0.1", 0))
link = socket.create_connection(listener.getsockname())
print(link.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(bytes(1)).decode())
"""


def default_congestion() -> str:
    return Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()


class CubicHost(Hosts):
    """A network namespace whose loopback uses cubic, for programs that do not ask for it."""

    def __init__(self) -> None:
        super().__init__(["host"])
        self.ip("host", "route replace local 127.0.0.1 dev lo table local congctl cubic")
        self.wrapper = self._enter("host")
        used = subprocess.check_output(
            [*self.wrapper, sys.executable, "-c", ASK_CONGESTION], text=True
        ).strip()
        if used != "cubic":
            self.close()
            raise RuntimeError(f"the namespace uses {used}, not cubic")


class NarrowHosts(Hosts):
    """Hosts whose links to the switch carry `mbit` Mbit/s in each direction, or any amount if it is 0."""

    def __init__(self, names: Sequence[str], mbit: int, queue: str = "limit 16mb") -> None:
        super().__init__(names)
        # The bucket holds two milliseconds of traffic, so that a late timer loses nothing.
        bucket = f"root tbf rate {mbit}mbit burst {max(mbit // 4, 128)}kb {queue}"
        for name in names if mbit else ():
            for host, device in ((name, INTERFACE), ("switch", name)):
                self.ip(host, f"link set {device} mtu {MTU}")
                subprocess.run(
                    [*self._enter(host), *f"tc qdisc add dev {device} {bucket}".split()], check=True
                )


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """A busy loop for each core. Like a node it has a session of its own, which the scheduler weighs."""
    command = ["sh", "-c", "while kill -0 $PPID; do :; done"]
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            loop = stack.enter_context(subprocess.Popen(command, start_new_session=True))
            stack.callback(loop.kill)
        yield
