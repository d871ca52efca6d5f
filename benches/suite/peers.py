"""The commands that run the allreduce peers, Open MPI and gloo, on one host or on several."""

import contextlib
import subprocess
from collections.abc import Mapping
from pathlib import Path

from support import build, package
from support.cluster import DEADLINE_SECONDS, environment, wait_until

from .deployment import Deployment
from .machine import INTERFACE
from .runs import PROGRAMS, Figures, Run, read_figures, tensors

MPI_TRANSPORTS = {"mpi-shm": "self,vader", "mpi-tcp": "self,tcp"}

# mpirun calls this as it would ssh. Open MPI tells hosts apart by name, so each gets its own.
MPI_AGENT = """#!/bin/sh
host=$1
shift
exec nsenter --net="$(dirname "$0")/$host" unshare --uts sh -c "hostname host${host##*.}; $*"
"""


def _mpirun(run: Run, interface: str, choices: Mapping[str, str]) -> list[str]:
    choices = {
        "pml": "ob1",
        "btl": MPI_TRANSPORTS[run.contender],
        "btl_tcp_if_include": interface,
        "oob_tcp_if_include": interface,
        **choices,
    }
    options = [word for choice in choices.items() for word in ("--mca", *choice)]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(run.workers), *options]


def mpi_command(run: Run, steps: int) -> list[object]:
    return [*_mpirun(run, "lo", {}), PROGRAMS / "mpi_bench", run.workload, steps]


def mpi_command_on_hosts(run: Run, steps: int, hosts: Deployment, directory: Path) -> list[object]:
    """`directory` is for the files that the command needs."""
    agent = directory / "agent"
    agent.write_text(MPI_AGENT)
    agent.chmod(0o755)
    for name, address in hosts.addresses.items():
        (directory / address).symlink_to(hosts.network_namespace(name))
    choices = {
        "plm_rsh_agent": str(agent),
        "orte_tmpdir_base": str(directory),
        # Each host believes that it has the cores to itself. Its rank would take the first, and spin on it.
        "hwloc_base_binding_policy": "none",
        "mpi_yield_when_idle": "1",
        # Linux may schedule each session as a group, and a rank yields only within its own.
        "orte_leave_session_attached": "1",
    }
    places = ",".join(hosts.addresses[name] for name in hosts.worker_hosts)
    launcher = [*hosts.wrapper(hosts.worker_hosts[0]), *_mpirun(run, INTERFACE, choices), "--host", places]
    return [*launcher, PROGRAMS / "mpi_bench", run.workload, steps]


def gloo_command(run: Run, steps: int) -> list[object]:
    script = build.ROOT / "benches" / "gloo_bench.py"
    return [package.torch_python(), script, run.workers, steps, *tensors(run.workload)]


def hosts_step_command(run: Run, steps: int) -> list[str]:
    """One rank's. Key by key, gloo takes seconds for a step of `small`."""
    script = build.ROOT / "benches" / "hosts_step.py"
    options = ["--flat"] if run.workload == "small" else []
    return [str(word) for word in (package.torch_python(), script, *options, steps, *tensors(run.workload))]


def run_ranks_on_hosts(
    program: list[str], hosts: Deployment, directory: Path, seconds: float = DEADLINE_SECONDS
) -> Figures:
    """Runs a PyTorch program with no launcher. `directory` is for the ranks' output."""
    log = directory / "output"
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("ab"))
        ranks = []
        for rank, host in enumerate(hosts.worker_hosts):
            command = [*hosts.wrapper(host), *program]
            settings = {**environment(), **package.SETTINGS, **hosts.gloo_settings(rank)}
            ranks.append(
                stack.enter_context(subprocess.Popen(command, env=settings, stdout=output, stderr=output))
            )
            stack.callback(ranks[-1].kill)

        def over() -> bool:
            statuses = [process.poll() for process in ranks]
            return None not in statuses or any(statuses)

        wait_until(over, seconds)
        if any(process.returncode for process in ranks):
            raise RuntimeError(f"a rank failed:\n{log.read_text()[-2000:]}")
    return read_figures(log.read_text())
