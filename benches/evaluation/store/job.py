"""Runs a plan as real processes."""

import functools
import os
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from support.cluster import OURS, STOCK, Cluster

from ..network import Network
from .scenarios import Plan
from .trainer import train

# Puts each node's own PREFIX before its command.
WRAPPER = ["sh", "-c", 'eval "exec $PREFIX" \'"$@"\'', "sh"]


def run(plan: Plan, traces: Path) -> float:
    """Leaves each kvscope node's trace in `traces`, and returns the step by the workers' own clocks."""
    traces.mkdir(parents=True)
    counts = {"server": plan.servers, "worker": plan.workers}
    names = ["scheduler", *(f"{role}{rank}" for role, count in counts.items() for rank in range(count))]
    node_env: dict[str, dict[str, str]] = {name: {"PREFIX": ""} for name in names}
    env = {
        "KVSCOPE_CAPTURE": str(traces),
        "MXNET_KVSTORE_BIGARRAY_BOUND": str(plan.big_array_bound),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with tempfile.TemporaryDirectory() as scratch, Network() as network, Cluster(Path(scratch)) as cluster:
        # Stock nodes are ranked as their addresses descend.
        for name in (names[::-1] if plan.stock else names) if plan.apart else []:
            host = network.add_host(
                mbit=plan.server_mbit if name.startswith("server") else None,
                delay_ms=plan.delay_ms if name == plan.delayed_node else 0.0,
            )
            node_env[name] = {"PREFIX": shlex.join(host.enter), "DMLC_NODE_HOST": host.address}
            if name == "scheduler":
                env["DMLC_PS_ROOT_URI"] = host.address
        if plan.costly_server:
            server = [sys.executable, "-m", "evaluation.store.costly_server", str(plan.update_ms)]
            node_env[plan.costly_server]["PREFIX"] += " " + shlex.join(server)
        job = cluster.run(
            functools.partial(train, plan),
            workers=[STOCK if plan.stock else OURS] * plan.workers,
            servers=plan.servers,
            store=plan.store,
            env=env,
            node_env=node_env,
            wrapper=WRAPPER,
        )
        return float(statistics.mean(job.results))
