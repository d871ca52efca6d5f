"""What can be measured, and for how many steps."""

import functools
import math
import subprocess
from dataclasses import dataclass

from support import build

PROGRAMS = build.RELEASE.parent / "cmake" / "benches"

Figures = dict[str, float]

# By the names that --only takes.
CONTENDERS = {
    "hosts": "kvscope",
    "hosts-no-sums": "kvscope, no host sums",
    "hosts-python": "kvscope's Python package, in turn with gloo",
    "tcp": "kvscope, TCP",
    "shm": "kvscope, one host",
    "tcp-tls": "kvscope, TLS",
    "tcp-default": "kvscope, default congestion control",
    "stock": "stock",
    "stock-cubic": "stock, cubic",
    "mixed": "stock workers, our servers",
    "floor": "TCP floor",
    "mpi-tcp": "Open MPI, TCP",
    "mpi-shm": "Open MPI, one host",
    "gloo": "gloo",
    "pass": "one pass over memory",
}
TRANSPORTS = ("tcp", "shm")

# Two workers' arrays already exceed the usual cache, and those of 32 workers still fit in memory.
BULK = "8x1048576"
MANY_KEYS = "10000x256"

# Timed steps with two workers: for most contenders, and for those with stock workers or gloo.
STEPS = {
    "seed": (60, 40),
    "resnet50": (10, 6),
    "small": (90, 8),
    "latency": (4000, 1500),
    "adam": (10, 5),
    "sparse": (60, 40),
    BULK: (24, 8),
    MANY_KEYS: (20, 3),
    "spans": (1_000_000, 1_000_000),
}
# Timed steps on several hosts: with two workers or in turn with gloo, and otherwise.
HOST_STEPS = {"resnet50": (10, 5), "small": (60, 30)}
# Timed steps under `kvscope launch`: over TCP, and over shared memory. They outlast the second after which
# a capture is first written, but not by much, because each step of `small` adds 5 MB to the timeline.
LAUNCH_STEPS = {"resnet50": (20, 100), "small": (200, 200)}
LAUNCH, PROFILED_LAUNCH = "launch", "launch --profile"
# A job as it is by default, and one with KVSCOPE_SUMMARY=0. They differ little, so take many short turns.
SUMMARY_ON, SUMMARY_OFF = "summaries", "no summaries"
SUMMARY_STEPS = {"resnet50": (5, 15), "small": (100, 150)}
# A job without KVSCOPE_REPLICAS, one with two copies of each shard, and such a job that loses a server.
UNREPLICATED, REPLICATED, FAILOVER = "no replicas", "replicas", "failover"
# They outlast the rebuilding of the lost copies.
FAILOVER_STEPS = 40
SLOW = ("stock", "stock-cubic", "mixed", "gloo")
FEWEST_STEPS = 3
# --quick does one part in this many.
QUICK_SHARE = 10


@dataclass(frozen=True)
class Run:
    """One measurement."""

    contender: str
    workload: str
    workers: int
    servers: int
    # Empty for plain timing, or else memory, idle, crowded, short capture, long capture, a launch,
    # one of the two about summaries, or one of the three about replicas.
    variant: str = ""
    # If not 0, every host's link has this speed. Without `hosts`, each node then has a host of its own.
    mbit: int = 0
    # If not 0, the workers are spread over this many hosts, each with a server. Any further servers are
    # alone on spare hosts.
    hosts: int = 0

    @property
    def spare_hosts(self) -> int:
        return self.servers - self.hosts

    @property
    def workers_per_host(self) -> int:
        return self.workers // self.hosts

    @property
    def group(self) -> str:
        """The runs of a group are compared with each other, so they are interleaved."""
        if self.hosts:
            return f"{self.workload} on {self.hosts} hosts{' with narrow links' if self.mbit else ''}"
        if self.variant in (UNREPLICATED, REPLICATED):
            return f"{self.workload} with replicas"
        if self.variant in (SUMMARY_ON, SUMMARY_OFF):
            return f"{self.contender} {self.workload} with summaries"
        if self.variant == PROFILED_LAUNCH:
            return LAUNCH
        return self.variant or {"adam": "resnet50", MANY_KEYS: "small"}.get(self.workload, self.workload)

    @property
    def most_repeats(self) -> float:
        """The runs that have a limit hardly vary, or take their own turns."""
        if self.mbit:
            return 2 if self.hosts else 1
        return 1 if self.variant == "idle" or self.workload == "torch" else math.inf

    def steps(self, quick: bool) -> int:
        if self.mbit or self.variant in ("memory", "idle"):
            return FEWEST_STEPS
        if self.variant == FAILOVER:
            return FAILOVER_STEPS
        if self.hosts:
            fewer = self.workers > 2 and self.contender != "hosts-python"
            return FEWEST_STEPS if quick else HOST_STEPS[self.workload][fewer]
        if self.variant in (LAUNCH, PROFILED_LAUNCH):
            return FEWEST_STEPS if quick else LAUNCH_STEPS[self.workload][self.contender == "shm"]
        if self.variant in (SUMMARY_ON, SUMMARY_OFF):
            return FEWEST_STEPS if quick else SUMMARY_STEPS[self.workload][self.contender == "shm"]
        usual = STEPS[self.workload][self.contender in SLOW]
        if self.variant == "crowded":
            usual //= 2
        return max(FEWEST_STEPS, usual * 2 // max(2, self.workers) // (QUICK_SHARE if quick else 1))

    def __str__(self) -> str:
        hosts = f"workers on {self.hosts} hosts" if self.hosts else ""
        details = [self.variant, hosts, f"{self.mbit} Mbit/s" if self.mbit else ""]
        job = f"{self.contender} {self.workload} -n {self.workers} -s {self.servers}"
        return ", ".join([job, *filter(None, details)])


@functools.cache
def tensors(workload: str) -> list[int]:
    """How many floats each key of a dense workload has."""
    return [int(line) for line in subprocess.check_output([PROGRAMS / "list_tensors", workload]).split()]


def total_bytes(workload: str) -> int:
    return 4 * sum(tensors(workload))


def read_figures(output: str) -> Figures:
    """The figures that a benchmark program printed, among whatever else it did."""
    lines = [line.split() for line in output.splitlines() if line.startswith("figure ")]
    if not lines:
        raise RuntimeError(f"no figures in this output:\n{output[-2000:]}")
    return {name: float(value) for _, name, value in lines}
