"""DistributedDataParallel with one slow rank and no capture. Sleeps stand for work."""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import kvscope
import kvscope.torch


def slow_rank(way: str, steps: int, work: float, delay: float) -> Any:
    """Rank 0 waits for rank 1 in each of PyTorch's ways: for gradients, for a scalar, and in a barrier."""
    dist.init_process_group("kvscope" if way == "backend" else "gloo")
    store = kvscope.kv.create("dist_sync")
    layers = [torch.nn.Linear(64, 64) for _ in range(3)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.01)
    table = None
    if way == "hook":
        model.register_comm_hook(kvscope.torch.HookState(store), kvscope.torch.allreduce_hook)
    if way == "table":
        table = kvscope.torch.Embedding(store, "table", 100, 64)
        store.set_optimizer(kvscope.optimizer.SGD(learning_rate=1e-4), keys=["table"])
    third = (work + delay * (dist.get_rank() == 1)) / 3
    for _ in range(steps):
        time.sleep(third)
        dist.barrier()
        time.sleep(third)
        loss = model(table(torch.arange(8)) if table else torch.ones(8, 64)).sum()
        dist.all_reduce(loss.detach().clone())
        time.sleep(third)
        loss.backward()
        if table:
            table.step()
    found = store.stats()
    dist.barrier()
    store.close()
    dist.destroy_process_group()
    return found
