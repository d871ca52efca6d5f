"""How jobs on the backend start, and how they are found."""

import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..build import COMMAND
from .common import children, rank, refusal, total, wait_for_file

# CLONE_NEWUSER and CLONE_NEWNET.
_NEW_USER_AND_NETWORK = 0x5000_0000


def note_place() -> None:
    """Writes the scheduler's address and the roles of this rank's nodes, in the second of two groups."""
    import kvscope

    dist.init_process_group("kvscope")
    assert total() == dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group("kvscope")
    with kvscope.kv.create("dist_sync") as store:
        assert total() == dist.get_world_size()
        assert kvscope.kv.create("local").scheduler_address is None
        Path(f"place{rank()}").write_text(" ".join([str(store.scheduler_address), *children()]))
    dist.destroy_process_group()


def _train_until_told(own: int) -> None:
    dist.init_process_group("kvscope", rank=own, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    is_told = torch.zeros(1)
    while not is_told:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.005)
        Path("begun").touch()
        dist.all_reduce(is_told.fill_(Path("end").exists()))


def observed_in_own_network() -> list[str]:
    """What the commands print with no address. No other test's job can be found in this network namespace."""
    user = os.geteuid()
    # Its thread would forbid a new user namespace.
    faulthandler.cancel_dump_traceback_later()
    while len(os.listdir("/proc/self/task")) > 1:
        time.sleep(0.01)
    assert ctypes.CDLL(None).unshare(_NEW_USER_AND_NETWORK) == 0
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    ranks = torch.multiprocessing.start_processes(
        _train_until_told, nprocs=2, join=False, start_method="fork"
    )
    wait_for_file("begun")
    commands = [["status", "--interval=1ms"], ["profile", "--duration=500ms"]]
    printed = [subprocess.check_output([COMMAND, *words], text=True) for words in commands]
    Path("end").touch()
    while not ranks.join():
        pass
    assert not list(Path().glob("flight_*"))
    return printed


def nccl_choices(jobs: list[Any]) -> list[bool]:
    from kvscope.torch._inner import has_gpu_for_each_rank

    return list(map(has_gpu_for_each_rank, jobs))


def without_torchruns_variables(method: str) -> float:
    own = int(os.environ.pop("RANK"))
    host, port, _ = map(os.environ.pop, ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))
    url = f"tcp://{host}:{port}" if method == "tcp" else Path("meeting").absolute().as_uri()
    dist.init_process_group("kvscope", init_method=url, rank=own, world_size=2)
    return total()


def untouched_program() -> dict[str, Any]:
    """What the entry point has done to a program that does not use it."""
    # The compiler, which the server has imported, registers this one, with the effect that we avoid.
    del dist.Backend._plugins["FAKE"]
    dist.init_process_group("cpu:gloo")
    return {"loaded": [name for name in sys.modules if "kvscope" in name], "name": dist.group.WORLD.name()}


def refused() -> str | None:
    import kvscope

    kvscope.kv._torchrun._PORT_SECONDS = 0
    return refusal(lambda: dist.init_process_group("kvscope"))


def agents_store() -> None:
    """Stands for torchrun's own store, which outlives the workers."""
    _store = dist.TCPStore(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=True, wait_for_workers=False
    )
    Path("listening").touch()
    signal.pause()


def in_unfilled_job() -> None:
    """Rank 1 stops before it joins."""
    import kvscope

    if rank() == 1:
        kvscope.kv._torchrun.call = lambda *_: signal.pause()  # type: ignore[attr-defined]
    kvscope.kv.create("dist_sync")


def attempt(way: str, dies: bool) -> float:
    """One that `dies` does so before it has joined, and leaves its keys in torchrun's store."""
    import kvscope

    if dies:
        kvscope.kv._torchrun.subprocess.Popen = lambda *_, **__: os._exit(9)  # type: ignore[attr-defined]
    if way == "backend":
        dist.init_process_group("kvscope")
        return total()
    with kvscope.kv.create("dist_sync") as store:
        values = torch.ones(1)
        store.init(0, values)
        store.pushpull(0, values)
        return float(values)
