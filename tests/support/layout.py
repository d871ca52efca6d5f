"""Puts a job's nodes on several hosts, as far as the job can tell: each host is a loopback address."""

from collections.abc import Mapping
from typing import Any


def on_hosts(
    *hosts: tuple[int, int], node_env: Mapping[str, Mapping[str, str]] | None = None
) -> dict[str, Any]:
    """The options for `Cluster.start`, given each host's numbers of workers and of servers."""
    nodes = {}
    counts = {"worker": 0, "server": 0}
    for host, numbers in enumerate(hosts):
        for role, number in zip(counts, numbers, strict=True):
            for rank in range(counts[role], counts[role] + number):
                own = (node_env or {}).get(f"{role}{rank}", {})
                place = {"DMLC_NODE_HOST": f"127.0.0.{host + 2}", f"DMLC_{role.upper()}_ID": str(rank)}
                nodes[f"{role}{rank}"] = {**place, **own}
            counts[role] += number
    return {"workers": counts["worker"], "servers": counts["server"], "node_env": nodes}
