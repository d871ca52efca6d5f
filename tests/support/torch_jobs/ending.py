"""How jobs on the backend fail and end."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from .common import rank, refusal, total, wait_for_file


def survivor(fate: str, way: str) -> list[str | None]:
    """Rank 1 meets its fate after a step. Rank 0 gives the errors of its next step and of a later sum."""
    dist.init_process_group("kvscope")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    if way == "callbacks":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if way == "hook":
        import kvscope.torch

        state = kvscope.torch.HookState(kvscope.kv.create("dist_sync"), process_group=dist.group.WORLD)
        model.register_comm_hook(state, kvscope.torch.allreduce_hook)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    dist.barrier()
    if rank() == 1:
        wait_for_file("past the barrier")
        if fate == "stalls":
            wait_for_file("failed")
        elif fate == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fate == "raises":
            raise KeyError("no such batch")
        return []
    Path("past the barrier").touch()
    if fate == "stalls":
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    errors = [refusal(model(torch.ones(2)).sum().backward), refusal(total)]
    Path("failed").touch()
    del model
    dist.destroy_process_group()
    return errors


def deadlocked_hook() -> str | None:
    import kvscope.torch

    dist.init_process_group("gloo")
    store = kvscope.kv.create("dist_sync")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model.register_comm_hook(kvscope.torch.HookState(store), kvscope.torch.allreduce_hook)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
    return refusal(store.barrier if rank() else model(torch.ones(2)).sum().backward)


def exit_while_the_other_is_in_gloo() -> str | None:
    """Only rank 1's exit ends rank 0's wait."""
    dist.init_process_group("kvscope")
    total()
    if rank() == 1:
        dist.destroy_process_group()
        sys.exit(3)
    return refusal(lambda: dist.broadcast(torch.ones(1), 1))


def first_rank_leaves_early() -> list[int]:
    """Returns the ids of the nodes that this rank started. Neither rank destroys its group."""
    dist.init_process_group("kvscope")
    sys.modules["kvscope.kv._torchrun"]._RELEASE_SECONDS = 0  # type: ignore[attr-defined]
    total()
    if rank() == 1:
        wait_for_file("end")
    return [int(pid) for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()]


def exit_with_sums_under_way(is_joined: bool) -> None:
    dist.init_process_group("kvscope")
    sys.modules["kvscope.torch._sums"]._CLOSE_SECONDS = 60 if is_joined else 0.2  # type: ignore[attr-defined]
    if rank() == 1 and not is_joined:
        wait_for_file("end")
        return
    time.sleep(0.2 * rank())
    future = dist.all_reduce(torch.ones(100_000), async_op=True).get_future()
    future.then(lambda done: Path(f"sum{rank()}").write_text(str(done.value()[0].mean().item())))


def interrupted() -> None:
    dist.init_process_group("kvscope")
    if rank() == 1:
        wait_for_file("end")
        return
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    total()
