"""Ways to hold up, freeze and watch the nodes of a job."""

import contextlib
import itertools
import json
import os
import resource
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import build, wire
from .cluster import DEADLINE_SECONDS, LOOPBACK, Cluster, Job, Node, environment, wait_until
from .training import SPLIT_EARLY

HEARTBEAT_SECONDS = 2
QUICK_HEARTBEAT = {"KVSCOPE_HEARTBEAT_TIMEOUT": str(HEARTBEAT_SECONDS)}
# Under this wrapper, a node with HELD_BY in its environment starts only once that file exists.
HOLD = ["sh", "-c", 'until [ -e "${HELD_BY:-.}" ]; do sleep 0.02; done; exec "$@"', "sh"]


def ones(size: Any = 4) -> Any:
    return np.ones(size, "f")


def one_round(kv: Any) -> list[float]:
    kv.init(0, ones())
    return list(kv.pushpull(0, ones()))


def train_until_told(kv: Any) -> None:
    """Checks the sum of every round, until there is a file named `enough`."""
    kv.init(0, ones(301))
    for step in itertools.count():
        vote = ones(301) * (step % 1000)
        vote[0] = Path("enough").exists()
        total = kv.pushpull(0, vote)
        assert set(total[1:]) == {step % 1000 * kv.num_workers}
        if total[0]:
            return
        if step == 0:
            Path(f"training{kv.rank}").touch()


def start_training(cluster: Cluster, env: Mapping[str, str] | None = None, **options: Any) -> Job:
    """A job of `train_until_told`, once every worker has had its first round."""
    job = cluster.start(train_until_told, env={**SPLIT_EARLY, **(env or {})}, **options)
    await_files(job, *(f"training{name[6:]}" for name in job.nodes if name.startswith("worker")))
    return job


def finish_training(job: Job) -> None:
    """Ends a job of `train_until_told`, which must have come to no harm."""
    (job.directory / "enough").touch()
    job.wait()


def await_files(job: Job, *names: str) -> None:
    def exist() -> bool:
        return all((job.directory / name).exists() for name in names)

    wait_until(lambda: exist() or any(node.status for node in job.nodes.values()))
    assert exist(), job.report()


def await_output(node: Node, text: str, times: int = 1) -> None:
    wait_until(lambda: node.output.count(text) >= times or node.status is not None)
    assert node.output.count(text) >= times, node.output


def await_exit(job: Job, names: Iterable[str]) -> None:
    nodes = [job[name] for name in names]
    try:
        wait_until(lambda: all(node.status is not None for node in nodes))
    except TimeoutError:
        raise AssertionError(f"the job hung\n{job.report()}") from None


def expect_failure(job: Job, names: Iterable[str], *words: str) -> None:
    """Each of these nodes must fail, and say all the words."""
    names = list(names)
    await_exit(job, names)
    for name in names:
        is_stock = "dmlc::Error" in job[name].output
        assert job[name].status == (-signal.SIGABRT if is_stock else 1), job.report()
        assert all(word in job[name].output for word in words), job.report()


def observe(
    job: Job, *arguments: str, token: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs `kvscope status` or `kvscope profile` on a job."""
    return subprocess.run(
        [str(build.COMMAND), *arguments, "--scheduler", f"{LOOPBACK}:{job['scheduler'].port}"],
        env=environment() | {"KVSCOPE_TOKEN": token, **(env or {})},
        cwd=job.directory,
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )


def node_status(node: Node, host: str = LOOPBACK, fileno: int | None = None) -> dict[str, Any]:
    """What one node tells `kvscope status`. The last two arguments are those of `wire.Link`."""
    inquiry = wire.frame(wire.protobuf({4: 1, 100: wire.protobuf({1: 7})}))
    with wire.Link(node.port, wire.hello() + inquiry, host, fileno) as link:
        link.handshake()
        answer = link.message()[0].decode(errors="replace")
    return dict(json.JSONDecoder().raw_decode(answer, answer.index('{"traffic"'))[0])


def traffic(node: Node, host: str = LOOPBACK) -> dict[str, int]:
    """How many `requests` a node has had or made, and the values' `bytes_in` and `bytes_out`."""
    return dict(node_status(node, host)["traffic"])


def _status_bytes(pid: int, field: str) -> int:
    [line] = (line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if field in line)
    return int(line.split()[1]) << 10


def resident_bytes(pid: int) -> int:
    return _status_bytes(pid, "VmRSS")


@contextlib.contextmanager
def spare_memory(spare: int, pid: int = 0) -> Iterator[None]:
    """Lets a process map only this many more bytes, as `ulimit -v` does."""
    limits = resource.prlimit(pid, resource.RLIMIT_AS)
    resource.prlimit(
        pid, resource.RLIMIT_AS, (_status_bytes(pid or os.getpid(), "VmSize") + spare, limits[1])
    )
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_AS, limits)
