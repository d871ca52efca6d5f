"""Hosts as network namespaces around a router, with links that may be narrow or delayed.

The router is this process's own namespace, which `scripts/evaluate` makes afresh.
"""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
# Large packets keep the relay's own cost small beside the delay.
MTU = 60_000


@dataclass(frozen=True)
class Host:
    address: str
    # Goes before a command that is to run there.
    enter: tuple[str, ...]


def _run(line: str, enter: tuple[str, ...] = ()) -> None:
    subprocess.run([*enter, *line.split()], check=True)


def become_router() -> None:
    """Brings up a namespace that has nothing in it yet, and refuses any other."""
    if subprocess.check_output(["ip", "-oneline", "address"]):
        raise SystemExit("this needs a new network namespace; run scripts/evaluate")
    _run("ip link set lo up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


@contextlib.contextmanager
def narrow_loopback(mbit: float) -> Iterator[None]:
    """Makes all traffic on the router's own loopback share this rate."""
    # The burst must hold a packet of loopback's 64 kB.
    _run(f"tc qdisc add dev lo root tbf rate {mbit:.0f}mbit burst 72kb limit 16mb")
    try:
        yield
    finally:
        _run("tc qdisc delete dev lo root")


def _relay(ends: list[int], seconds: float, stop: threading.Event) -> None:
    """Hands each packet to the other end, `seconds` later. Not every kernel has netem."""
    held: deque[tuple[float, int, bytes]] = deque()
    while not stop.is_set():
        patience = max(0.0, held[0][0] - time.monotonic()) if held else 0.05
        for end in select.select(ends, [], [], patience)[0]:
            held.append((time.monotonic() + seconds, ends[end == ends[0]], os.read(end, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


class Network(contextlib.ExitStack):
    """Its hosts have ascending addresses, and vanish on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._hosts = 0

    def add_host(self, *, mbit: int | None = None, delay_ms: float = 0.0) -> Host:
        """A host whose link has this rate and this delay, in each direction."""
        self._hosts += 1
        subnet, near, far = f"10.0.{100 + self._hosts}", f"near{self._hosts}", f"far{self._hosts}"
        # The namespace lasts until this process's input is closed.
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout
        holder.stdout.readline()
        host = Host(f"{subnet}.2", ("nsenter", f"--net=/proc/{holder.pid}/ns/net"))

        ends = [self._open_tunnel(name) for name in (near, far) if delay_ms]
        if not ends:
            _run(f"ip link add {near} type veth peer name {far}")
            self.callback(_run, f"ip link delete {near}")
        _run(f"ip link set {far} netns {holder.pid}")
        for device, address, enter in ((near, f"{subnet}.1", ()), (far, host.address, host.enter)):
            _run(f"ip address add {address}/24 dev {device}", enter)
            _run(f"ip link set {device} up mtu {MTU}", enter)
            if mbit:
                _run(f"tc qdisc add dev {device} root tbf rate {mbit}mbit burst 64kb limit 16mb", enter)
        _run("ip link set lo up", host.enter)
        _run(f"ip route add default via {subnet}.1", host.enter)
        if ends:
            stop = threading.Event()
            relay = threading.Thread(target=_relay, args=(ends, delay_ms / 1000, stop))
            relay.start()
            self.callback(relay.join)
            self.callback(stop.set)
        return host

    def _open_tunnel(self, name: str) -> int:
        end = os.open("/dev/net/tun", os.O_RDWR)
        self.callback(os.close, end)
        fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
        return end
