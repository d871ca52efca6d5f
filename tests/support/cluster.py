"""Runs jobs of real processes on loopback, with any mix of kvscope and stock MXNet nodes.

    def test_sum(cluster):
        def work(kv):
            kv.init(0, np.zeros(4, "f"))
            kv.push(0, np.ones(4, "f"))
            return kv.pull(0)

        job = cluster.run(work, workers=[OURS, STOCK], servers=2)
        assert job.results[0].tolist() == [2, 2, 2, 2]

The function runs in each worker's process. It may use the variables around it, and return anything
that can be pickled. It is given an `api.Store` on our workers and a `stock.Store` on MXNet's.
"""

import contextlib
import os
import pickle
import signal
import socket
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import cloudpickle

from . import build

OURS = "kvscope"
STOCK = "stock"
LOOPBACK = "127.0.0.1"
# Only a job that hangs should ever reach this.
DEADLINE_SECONDS = 120.0

SERVE = {OURS: [str(build.COMMAND), "serve"], STOCK: [sys.executable, "-c", "import mxnet"]}
STOCK_SERVER = "from support import startup; startup.hasten_mxnet(); import mxnet"
# MXNet's server never initialises its flag for multi-precision. With these, malloc gives it zeros.
ZEROED_HEAP = {"MALLOC_PERTURB_": "255", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
# MXNet's scheduler is all in its library, which loads in a tenth of the time that its package takes.
STOCK_SCHEDULER = """
import ctypes, importlib.util, sys
library = ctypes.CDLL(importlib.util.find_spec("mxnet").submodule_search_locations[0] + "/libmxnet.so")
library.MXGetLastError.restype, store = ctypes.c_char_p, ctypes.c_void_p()
if library.MXKVStoreCreate(b"dist", ctypes.byref(store)) or library.MXKVStoreRunServer(store, None, None):
    sys.exit(library.MXGetLastError().decode())
library.MXKVStoreFree(store)
"""


def environment() -> dict[str, str]:
    """This process's environment, without any setting that would change how a node behaves.

    KVSCOPE_SHM stays, so that every test can be run on either transport.
    """
    settings = ("DMLC_", "PS_", "MXNET_", "KVSCOPE_")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(settings)},
        "KVSCOPE_SHM": os.environ.get("KVSCOPE_SHM", ""),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": str(build.ROOT / "tests"),
    }


def wait_until(condition: Callable[[], object], seconds: float = DEADLINE_SECONDS) -> None:
    """Returns once `condition` holds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds:.0f} seconds")
        time.sleep(0.005)


@contextlib.contextmanager
def reserved_ports(count: int) -> Iterator[list[int]]:
    """Ascending ports that the system gives to nobody else, but that a node can still listen at."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.bind((LOOPBACK, 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield sorted(holder.getsockname()[1] for holder in holders)


@dataclass
class Node:
    """One process of a job."""

    name: str
    port: int
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def status(self) -> int | None:
        """The exit status, minus the signal that ended it, or None while it runs."""
        return self.process.poll()

    @property
    def output(self) -> str:
        """Its standard output and error so far."""
        return self.log.read_text(errors="replace")

    @property
    def result(self) -> Any:
        """What a worker's function returned."""
        return pickle.loads(self.log.with_suffix(".result").read_bytes())

    def kill(self) -> None:
        # Until the process is reaped, its group's number cannot pass to a stranger.
        if self.status is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@dataclass
class Job:
    """A job's nodes, by the names `scheduler`, `server0`, `worker0` and so on."""

    directory: Path
    # Starts a node, given its name, its kind, and settings of its own.
    launch: Callable[[str, str, Mapping[str, str]], Node]
    nodes: dict[str, Node] = field(default_factory=dict)
    # The nodes that the job is to do without.
    removed: list[Node] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)

    def __getitem__(self, name: str) -> Node:
        return self.nodes[name]

    def add(self, name: str, env: Mapping[str, str] | None = None, kind: str = OURS) -> Node:
        """Starts one more node. Its name begins with its role, but the job chooses its rank."""
        assert name not in self.nodes
        self.nodes[name] = self.launch(name, kind, env or {})
        return self[name]

    def remove(self, name: str) -> Node:
        """Kills a node, unless it has exited, and no longer expects it to succeed."""
        node = self.nodes.pop(name)
        node.kill()
        self.removed.append(node)
        return node

    @property
    def results(self) -> list[Any]:
        """What the workers' functions returned, by rank."""
        return [node.result for name, node in self.nodes.items() if name.startswith("worker")]

    def wait(self, *, check: bool = True, seconds: float = DEADLINE_SECONDS) -> Self:
        """Waits for every node to exit. With `check`, all must succeed. `seconds` count from the start."""

        def over() -> bool:
            statuses = [node.status for node in self.nodes.values()]
            return None not in statuses or (check and any(statuses))

        try:
            wait_until(over, self.started + seconds - time.monotonic())
        except TimeoutError:
            raise AssertionError(f"the job hung\n{self.report()}") from None
        if check and any(node.status for node in self.nodes.values()):
            raise AssertionError(f"a node failed\n{self.report()}")
        return self

    def report(self) -> str:
        """Each node's status and last output."""
        nodes = [*self.removed, *self.nodes.values()]
        return "\n".join(f"--- {node.name}: status {node.status}\n{node.output[-3000:]}" for node in nodes)


class Cluster(contextlib.ExitStack):
    """Starts jobs, each in a directory of its own. On exit it kills what is left of them."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._jobs = 0

    def run(self, work: Callable[..., Any], *, check: bool = True, **options: Any) -> Job:
        """Runs a job to its end. The options are those of `start`."""
        job = self.start(work, **options)
        try:
            return job.wait(check=check)
        finally:
            for node in job.nodes.values():
                node.kill()

    def start(
        self,
        work: Callable[..., Any],
        *,
        workers: int | Sequence[str] = 2,
        servers: int | Sequence[str] = 2,
        scheduler: str = OURS,
        store: str | None = "dist_sync",
        env: Mapping[str, str] | None = None,
        node_env: Mapping[str, Mapping[str, str]] | None = None,
        node_cwd: Mapping[str, Path] | None = None,
        wrapper: Sequence[str] = (),
    ) -> Job:
        """Starts a job whose workers call `work` with a store of the type `store`, or with nothing.

        `workers` and `servers` are a count of our nodes, or each rank's kind. `node_env` and `node_cwd`
        are keyed by a node's name or role. An empty value unsets a variable. `wrapper` goes before every
        node's command.
        """
        self._jobs += 1
        directory = self._directory / f"job{self._jobs}"
        records = directory.with_suffix(".nodes")
        directory.mkdir()
        records.mkdir()
        (records / "work").write_bytes(cloudpickle.dumps((work, store)))
        servers, workers = ([OURS] * n if isinstance(n, int) else n for n in (servers, workers))
        seats = {"scheduler": scheduler}
        for role, kinds in (("server", servers), ("worker", workers)):
            seats |= {f"{role}{rank}": kind for rank, kind in enumerate(kinds)}
        # Both kinds of scheduler rank the nodes of one host by port.
        ports = dict(zip(seats, self.enter_context(reserved_ports(len(seats))), strict=True))
        node_env, node_cwd = node_env or {}, node_cwd or {}
        job_env = {
            **environment(),
            "PYTHONPATH": os.pathsep.join(str(build.ROOT / folder) for folder in ("python", "tests")),
            "DMLC_NUM_WORKER": str(len(workers)),
            "DMLC_NUM_SERVER": str(len(servers)),
            "DMLC_PS_ROOT_URI": LOOPBACK,
            "DMLC_PS_ROOT_PORT": str(ports["scheduler"]),
            "DMLC_NODE_HOST": LOOPBACK,
        }

        def launch(name: str, kind: str, own_env: Mapping[str, str]) -> Node:
            role = name.rstrip(string.digits)
            port = ports.get(name) or self.enter_context(reserved_ports(1))[0]
            settings = {
                **job_env,
                "DMLC_ROLE": role,
                "PORT": str(port),
                **(ZEROED_HEAP if (role, kind) == ("server", STOCK) else {}),
                **(env or {}),
                **node_env.get(role, {}),
                **node_env.get(name, {}),
                **own_env,
            }
            if settings.get("DMLC_LOCAL"):
                self.callback(_remove_socket, Path("/tmp", str(port)))
            namesakes = sum(node.name == name for node in job.removed)
            log = records / (f"{name}-{namesakes + 1}.log" if namesakes else f"{name}.log")
            worker = [sys.executable, "-m", "support.worker", kind, str(records), log.stem]
            stock = [sys.executable, "-c", STOCK_SCHEDULER if role == "scheduler" else STOCK_SERVER]
            serve = stock if kind == STOCK else SERVE[kind]
            with log.open("wb") as output:
                process = subprocess.Popen(
                    [*wrapper, *(worker if role == "worker" else serve)],
                    env={name: value for name, value in settings.items() if value},
                    cwd=node_cwd.get(name, node_cwd.get(role, directory)),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            node = Node(name, port, process, log)
            self.callback(node.kill)
            return node

        job = Job(directory, launch)
        for name, kind in seats.items():
            job.add(name, kind=kind)
        return job


def _remove_socket(path: Path) -> None:
    """Under DMLC_LOCAL a node listens at /tmp/<port>, and may leave that behind."""
    if path.is_socket():
        path.unlink()
