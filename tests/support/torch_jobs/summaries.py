"""PyTorch jobs with one slow rank and no capture. Sleeps stand for work."""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kvscope
import kvscope.torch


def _end_with_stats(store: kvscope.kv.KVStore) -> Any:
    found = store.stats()
    dist.barrier()
    store.close()
    dist.destroy_process_group()
    return found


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
    return _end_with_stats(store)


def sharded(steps: int, work: float, delay: float) -> Any:
    """FSDP2 sums every layer's gradients through the same keys."""
    dist.init_process_group("kvscope")
    store = kvscope.kv.create("dist_sync")
    model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(12)])
    for module in [*model, model]:
        fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(steps):
        time.sleep(work + delay * (dist.get_rank() == 1))
        model(torch.ones(8, 64)).sum().backward()
        dist.all_reduce(torch.ones(1 << 16))
        dist.all_reduce(torch.ones(1 << 16))
        optimizer.step()
    return _end_with_stats(store)


def _double(weight: torch.Tensor) -> None:
    torch.autograd.backward([(2 * weight).sum()])


def scripted_backward() -> float:
    """TorchScript knows `backward` as a built-in, by its identity."""
    dist.init_process_group("kvscope")
    weight = torch.ones(1, requires_grad=True)
    dist.all_reduce(torch.ones(1))
    torch.jit.script(_double)(weight)
    dist.destroy_process_group()
    assert weight.grad is not None
    return float(weight.grad)
