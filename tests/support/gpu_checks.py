"""Checks results on a device, for scripts/test-gpu: `torchrun --nproc-per-node 2 gpu_checks.py cuda`.

With `slow` after the device it only trains, with rank 1's forward pass slowed on the GPU.
"""

import contextlib
import copy
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import kvscope
import kvscope.torch

DEVICE = sys.argv[1]


def streams(count: int) -> list[Any]:
    """Contexts that each make a stream of their own current."""
    if DEVICE == "cpu":
        return [contextlib.nullcontext()] * count
    return [torch.cuda.stream(torch.cuda.Stream()) for _ in range(count)]


def delay(cycles: int = 20_000_000) -> None:
    """Holds the current stream up, by about 10 ms."""
    if DEVICE == "cuda":
        torch.cuda._sleep(cycles)


def computed_late(length: int, value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    tensor = torch.zeros(length, dtype=dtype, device=DEVICE)
    delay()
    return tensor.fill_(value)


def stores(store: kvscope.kv.KVStore) -> None:
    lengths, contexts = [5, 40_000, 3_000_000], streams(3)
    store.init(list(map(str, lengths)), [torch.zeros(length, device=DEVICE) for length in lengths])
    for step in range(1, 4):
        tensors = []
        for length, context in zip(lengths, contexts, strict=True):
            with context:
                tensors.append(computed_late(length, step * (store.rank + 1)))
                store.pushpull(str(length), kvscope.nd.from_dlpack(tensors[-1]))
        kvscope.nd.waitall()
        assert all((tensor == 3 * step).all() for tensor in tensors)


def collectives(store: kvscope.kv.KVStore) -> None:
    contexts = streams(3)
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        started: list[tuple[torch.Tensor, Any]] = []
        for length, context in zip([6, 40_000, 3_000_000], contexts, strict=True):
            with context:
                whole = computed_late(length, store.rank + 1, dtype)
                strided = computed_late(2 * length, store.rank + 1, dtype)[::2]
                half = whole.new_empty(length // 2)
                works = [
                    dist.reduce_scatter_tensor(half, whole, async_op=True),
                    dist.all_reduce(whole, async_op=True),
                    dist.all_reduce(strided, async_op=True),
                ]
            started += zip([half, whole, strided], works, strict=True)
        for tensor, work in started:
            work.wait()
            assert (tensor == 3).all()


def training(store: kvscope.kv.KVStore) -> None:
    torch.manual_seed(0)
    width = 2304 if DEVICE == "cuda" else 16
    network = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4))).to(DEVICE)
    gloo = dist.new_group(backend="gloo")

    def train(group: Any, *hook: Any) -> list[torch.Tensor]:
        model = DistributedDataParallel(copy.deepcopy(network), process_group=group)
        if hook:
            model.register_comm_hook(*hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(1 + store.rank)
        for _ in range(4):
            optimizer.zero_grad()
            loss = model(torch.randn(8, width, device=DEVICE)).square().sum(1).mean()
            delay()
            (loss / 100).backward()
            optimizer.step()
        return [parameter.grad for parameter in model.parameters()]

    expected = train(gloo)
    torch.testing.assert_close(train(None), expected)
    torch.testing.assert_close(
        train(gloo, kvscope.torch.HookState(store), kvscope.torch.allreduce_hook), expected
    )
    for compressed, exact in zip(train(None, None, fp16_compress_hook), expected, strict=True):
        assert (compressed - exact).norm() < 0.02 * exact.norm()


def tables(store: kvscope.kv.KVStore) -> None:
    table = kvscope.torch.Embedding(store, "words", 10, 4, weight=torch.zeros(10, 4, device=DEVICE))
    store.set_optimizer(kvscope.optimizer.SGD(learning_rate=1), keys="words")
    with streams(1)[0]:
        table(computed_late(2, 7, torch.int64)).sum().backward()
        table.step()
    rows = table(torch.tensor([3, 7], device=DEVICE))
    assert rows.device.type == DEVICE
    assert rows[:, 0].tolist() == [0, -2]


def growing_tables(store: kvscope.kv.KVStore) -> None:
    config = kvscope.torch.Table(4, optimizer=kvscope.optimizer.SGD(learning_rate=1), init=1.0)
    tables = kvscope.torch.EmbeddingBagCollection(store, {"users": config, "items": config})
    model = DistributedDataParallel(tables.to(DEVICE, torch.float16))
    offsets = torch.tensor([0, 2], device=DEVICE)
    with streams(1)[0]:
        ids, weights = computed_late(2, -7, torch.int64), computed_late(2, 1.5).requires_grad_()
        pooled = model({"users": (ids, offsets, weights), "items": ids.cpu()})
        assert (pooled["users"].device.type, pooled["users"].dtype) == (DEVICE, torch.float16)
        assert pooled["users"][:, 0].tolist() == [3, 0]
        (pooled["users"] * computed_late(4, 1 + store.rank)).sum().backward()
        assert weights.grad.tolist() == [4 + 4 * store.rank] * 2
        # The workers' norms are 6 and 12, so their mean gradient of 4.5 is cut to a ninth.
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1) == 9
        tables.step()
    rows = tables({"users": ids, "items": ids})
    assert [rows[name][0, 0].item() for name in rows] == [0.5, 1]


def slow(store: kvscope.kv.KVStore) -> None:
    network = torch.nn.Linear(256, 256).to(DEVICE)
    network.register_forward_hook(lambda *_: delay(100_000_000 * store.rank))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(40):
        model(torch.ones(8, 256, device=DEVICE)).sum().backward()
        optimizer.step()


def main(checks: list[Callable[[kvscope.kv.KVStore], None]]) -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("kvscope")
    with kvscope.kv.create("dist_sync") as store:
        for check in checks:
            check(store)
            if store.rank == 0:
                print(f"{check.__name__}: right", flush=True)
    # PyTorch can deadlock if a model is the last to let go of its process group.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main([slow] if "slow" in sys.argv else [stores, collectives, training, tables, growing_tables])
