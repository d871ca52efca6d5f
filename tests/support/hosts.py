"""Network namespaces that stand for hosts on one switch, with cables that can be pulled."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ENTER = ["nsenter", "--user", "--net", "--preserve-credentials"]
# No host has this hardware address.
NOWHERE = "02:00:00:00:00:00"
SOCKET_MAKER = """
import socket
channel = socket.socket(fileno=0)
while channel.recv(1):
    with socket.socket() as made:
        socket.send_fds(channel, [b"."], [made.fileno()])
"""


def with_names(hosts: Path) -> list[str]:
    """A wrapper for commands that are to know only the names in this file. It starts empty."""
    order = hosts.with_name("nsswitch.conf")
    hosts.write_text("")
    order.write_text("hosts: files\n")
    binds = 'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2 && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", binds, "sh", str(hosts), str(order)]


class Hosts(contextlib.ExitStack):
    """A host for each of these nodes. Its first interface, `spare`, is down, and `cable` is in use."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.addresses = dict[str, str]()
        self._holders = {"switch": self._hold(["unshare", "--map-root-user", "--net"])}
        self.ip("switch", "link add hub up type bridge")
        for name in names:
            self.add(name)

    def add(self, name: str) -> None:
        """Plugs in one more host, at the next address."""
        address = self.addresses[name] = f"10.77.0.{len(self.addresses) + 1}"
        self._holders[name] = self._hold([*self._enter("switch"), "unshare", "--net"])
        self.ip(name, "link add spare type bridge")
        peer = f"peer name cable netns {self._holders[name]}"
        self.ip("switch", f"link add {name} up master hub type veth {peer}")
        self.ip(name, "link set lo up", f"address add {address}/24 dev cable", "link set cable up")

    def _hold(self, wrapper: list[str]) -> int:
        command = [*wrapper, "sh", "-c", "echo ready && exec cat"]
        holder = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout
        assert holder.stdout.readline() == b"ready\n"
        return holder.pid

    def _enter(self, name: str) -> list[str]:
        return [*ENTER, f"--target={self._holders[name]}"]

    @property
    def on_switch(self) -> list[str]:
        """What goes before a command that is to run on the switch."""
        return self._enter("switch")

    def ip(self, name: str, *commands: str) -> None:
        """Runs commands of `ip` on a host."""
        batch = "".join(f"{command}\n" for command in commands)
        subprocess.run([*self._enter(name), "ip", "-batch", "-"], input=batch, text=True, check=True)

    def cut_off(self, name: str) -> None:
        """Has the switch drop a host's packets. The host still sees a carrier."""
        self.ip("switch", f"link set {name} nomaster")

    def swallow(self, name: str) -> None:
        """Has a host answer for its address, but never accept or refuse a connection."""
        self.ip(name, "rule add ipproto tcp blackhole")

    def separate(self, *names: str) -> None:
        """Has the switch drop only the packets between these hosts."""
        self.ip("switch", *(f"link set {name} type bridge_slave isolated on" for name in names))

    def drop_one_way(self, source: str, targets: Sequence[str]) -> None:
        """Loses the packets that one host sends to these, without its knowing. Theirs still reach it."""
        entries = (f"{self.addresses[name]} lladdr {NOWHERE} dev cable nud permanent" for name in targets)
        self.ip(source, *(f"neighbour replace {entry}" for entry in entries))

    def deliver_again(self, source: str, targets: Sequence[str]) -> None:
        """Undoes `drop_one_way`."""
        self.ip(source, *(f"neighbour delete {self.addresses[name]} dev cable" for name in targets))

    def socket_maker(self, name: str) -> Callable[[], int]:
        """A function that gives this process the descriptor of a new TCP socket on a host."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*self._enter(name), sys.executable, "-IS", "-c", SOCKET_MAKER]
            self.enter_context(subprocess.Popen(command, stdin=theirs.fileno()))
        self.enter_context(ours)

        def make() -> int:
            ours.sendall(b".")
            return socket.recv_fds(ours, 1, 1)[1][0]

        return make

    def settings(self, name: str) -> dict[str, str]:
        """What puts a node on a host, under the wrapper in `options`."""
        root = self.addresses["scheduler"]
        return {"HOLDER": str(self._holders[name]), "DMLC_PS_ROOT_URI": root, "DMLC_NODE_HOST": ""}

    @property
    def options(self) -> dict[str, Any]:
        """What `Cluster.start` needs to run each node on its host."""
        return {
            "wrapper": ["sh", "-c", f'exec {" ".join(ENTER)} --target="$HOLDER" "$@"', "sh"],
            "node_env": {name: self.settings(name) for name in self.addresses},
        }
