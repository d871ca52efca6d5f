"""The usual deployment: hosts on one switch, each with a server and its workers, and spare servers."""

from typing import Any

from .machine import INTERFACE, NarrowHosts
from .runs import Run

# A narrow link drops a packet that would have to wait longer than this.
QUEUE = "latency 50ms"
GLOO_PORT = 29500


class Deployment(NarrowHosts):
    """The hosts of a run. Every connection between them uses cubic, whatever the program."""

    def __init__(self, run: Run) -> None:
        # The first host also runs the scheduler, which `Hosts` finds by that name.
        self._server_hosts = ["scheduler", *(f"host{n}" for n in range(1, run.servers))]
        self.worker_hosts = [self._server_hosts[rank // run.workers_per_host] for rank in range(run.workers)]
        super().__init__(self._server_hosts, run.mbit, QUEUE)
        for name, address in self.addresses.items():
            network = f"{address.rpartition('.')[0]}.0/24"
            self.ip(name, f"route replace {network} dev {INTERFACE} congctl cubic")

    def wrapper(self, host: str) -> list[str]:
        """What goes before a command to run it on a host."""
        return self._enter(host)

    def network_namespace(self, host: str) -> str:
        return f"/proc/{self._holders[host]}/ns/net"

    def gloo_settings(self, rank: int) -> dict[str, str]:
        """What `torch.distributed` needs in a worker's environment."""
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(self.worker_hosts)),
            "MASTER_ADDR": self.addresses[self.worker_hosts[0]],
            "MASTER_PORT": str(GLOO_PORT),
            "GLOO_SOCKET_IFNAME": INTERFACE,
        }

    @property
    def options(self) -> dict[str, Any]:
        """What `Cluster.start` needs to run each node on its host."""
        options = super().options
        on_host = options["node_env"]
        nodes = {"scheduler": on_host["scheduler"]}
        for rank, host in enumerate(self._server_hosts):
            nodes[f"server{rank}"] = on_host[host]
        for rank, host in enumerate(self.worker_hosts):
            nodes[f"worker{rank}"] = {
                **on_host[host],
                **self.gloo_settings(rank),
                "DMLC_WORKER_ID": str(rank),
            }
        return {**options, "node_env": nodes}
