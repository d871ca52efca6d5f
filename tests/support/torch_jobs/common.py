"""What the jobs share."""

import contextlib
import json
import os
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..build import COMMAND


def rank() -> int:
    return int(os.environ["RANK"])


@contextlib.contextmanager
def groups(seconds: float = 60) -> Iterator[tuple[Any, Any]]:
    """The default group, on our backend, and one of gloo's with the same ranks."""
    dist.init_process_group("kvscope", timeout=timedelta(seconds=seconds))
    yield dist.group.WORLD, dist.new_group(backend="gloo")
    dist.destroy_process_group()


def total() -> float:
    """How many ranks the default group has, by a sum."""
    values = torch.ones(1)
    dist.all_reduce(values)
    return float(values)


def refusal(action: Callable[[], object]) -> str | None:
    try:
        action()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return None


@contextlib.contextmanager
def warning_once(text: str) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum(text in str(each.message) for each in caught) == 1, [str(each.message) for each in caught]


def wait_for_file(name: str) -> None:
    while not Path(name).exists():
        time.sleep(0.005)


def children() -> list[str]:
    """The roles of this process's children."""
    processes = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    settings = [line for pid in processes for line in Path(f"/proc/{pid}/environ").read_text().split("\0")]
    return sorted(line.partition("=")[2] for line in settings if line.startswith("DMLC_ROLE="))


def held_by_servers() -> tuple[int, int]:
    """The keys and bytes that `kvscope status` finds on the servers. Every rank calls it."""
    dist.barrier()
    address = dist.group.WORLD._store.scheduler_address
    command = [str(COMMAND), "status", "--json", "--interval=1ms", "--scheduler", address]
    nodes = json.loads(subprocess.check_output(command))["nodes"]
    dist.barrier()
    servers = [node for node in nodes if node["node"].startswith("server")]
    return sum(server["keys"] for server in servers), sum(server["bytes"] for server in servers)


@contextlib.contextmanager
def without_inner_sums() -> Iterator[None]:
    """Fails if the block has one of PyTorch's own backends sum anything."""
    with torch.autograd.profiler.profile() as profile:
        yield
    names = {event.name() for event in profile.kineto_results.events()}
    assert not [name for name in names if name.startswith("c10d::") and "reduce" in name], names


def flat(model: Any) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten().double() for parameter in model.parameters()])
