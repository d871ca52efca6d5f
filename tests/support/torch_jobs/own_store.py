"""Two workers with a store of their own: tensors, a table, the hook and the benchmark."""

import copy
import os
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

import kvscope
import torch_step
from kvscope.torch import Embedding, HookState, allreduce_hook

from .common import children, refusal

RANK = int(os.environ["RANK"])


def pass_tensors(store: kvscope.kv.KVStore) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
        tensor = torch.full((2, 3), RANK + 1, dtype=dtype)
        store.init(str(dtype), tensor)
        store.pushpull(str(dtype), tensor)
        seen[str(dtype)] = tensor.unique().tolist()
    key, parameter, whole = str(torch.float32), torch.nn.Parameter(torch.zeros(2, 3)), torch.zeros(3, 4)
    store.pull(key, [parameter, whole[:, ::2].T])
    shared = kvscope.nd.from_dlpack(parameter)
    store.pushpull(key, shared)
    shared.wait_to_read()
    seen["parameter"], seen["strided"] = parameter.unique().tolist(), whole[0].tolist()
    unfit = (
        torch.zeros(2, 3, device="meta"),
        torch.zeros(2, 3).to_sparse(),
        torch.zeros(2, 3, dtype=torch.int16),
    )
    return {**seen, "refusals": [refusal(lambda: store.push(key, each)) for each in unfit]}  # noqa: B023


def train_both_ways(store: kvscope.kv.KVStore, name: str, dtype: Any, **options: Any) -> dict[str, float]:
    """Trains one network through gloo and through the hook. Rank 1 has one batch fewer."""
    torch.manual_seed(0)
    layers = (part for _ in range(4) for part in (torch.nn.Linear(300, 300), torch.nn.Tanh()))
    start = torch.nn.Sequential(*layers).to(dtype)
    torch.manual_seed(1 + RANK)
    batches = torch.randn(6 - RANK, 2, 8, 300).to(dtype)

    def train(state: HookState | None) -> torch.Tensor:
        model = DistributedDataParallel(copy.deepcopy(start), bucket_cap_mb=0.3, **options)
        if state:
            model.register_comm_hook(state, allreduce_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
        with model.join():
            for first, second in batches:
                optimizer.zero_grad()
                with model.no_sync():
                    (model(first) - first).square().mean().backward()
                (model(second) - second).square().mean().backward()
                optimizer.step()
        return flat(model)

    def flat(model: Any) -> torch.Tensor:
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()

    gloo, ours = train(None), train(HookState(store, name))
    return {
        "moved": float((gloo - flat(start)).abs().max()),
        "difference": float((gloo - ours).abs().max()),
        "rounds_of_third_key": store.update_count(f"{name}2"),
    }


def train_table(store: kvscope.kv.KVStore) -> dict[str, Any]:
    """Trains a table on the servers, and PyTorch's own on both workers' batches."""
    torch.manual_seed(0)
    # Over the bound at which a key is split between servers.
    start = torch.randn(70_000, 16)
    table = Embedding(store, "table", 70_000, 16, weight=start + RANK)
    seen = {"no_optimizer": refusal(table.step)}
    store.set_optimizer(kvscope.optimizer.SGD(learning_rate=0.1))
    reference = torch.nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for step, batches in enumerate(torch.randint(20, (5, 2, 2, 4, 3)) * 3500):
        optimizer.zero_grad()
        # In one step rank 1 has no gradient at all.
        for rank in range(1 if step == 2 else 2):
            for ids in batches[rank]:
                (reference(ids).sin().sum() / 2).backward()
                if rank == RANK:
                    table(ids).sin().sum().backward()
        optimizer.step()
        table.step()
    with torch.no_grad():
        ours = table(torch.arange(len(start)))
        moved, difference = (float((reference.weight - other).abs().max()) for other in (start, ours))
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model.register_comm_hook(HookState(store, "late"), allreduce_hook)
    return {
        **seen,
        "moved": moved,
        "difference": difference,
        "outside": [refusal(lambda: table(torch.tensor([row]))) for row in (70_000, -1)],  # noqa: B023
        "no_ids": list(table(torch.zeros(0, 2, dtype=torch.int32)).shape),
        "hook": refusal(model(torch.ones(1)).backward),
    }


def main() -> dict[str, Any]:
    seen: dict[str, Any] = {}
    # This job starts before PyTorch's process group, and the next one after it.
    with kvscope.kv.create("dist_sync") as store:
        seen["place"] = {"rank": store.rank, "workers": store.num_workers, "children": children()}
        torch.distributed.init_process_group("kvscope")
        gloo = torch.distributed.new_group(backend="gloo")
        seen["benchmark"] = torch_step.compare(store, gloo, "timed", width=8, depth=2, steps=2, runs=2)
        torch.distributed.destroy_process_group()
        torch.distributed.init_process_group("gloo")
        seen["tensors"] = pass_tensors(store)
        seen["float32"] = train_both_ways(store, "a", torch.float32)
        seen["views"] = train_both_ways(store, "b", torch.float64, gradient_as_bucket_view=True)
        seen["bfloat16"] = train_both_ways(store, "c", torch.bfloat16)
        seen["table"] = train_table(store)
    with kvscope.kv.create("dist_sync") as store:
        seen["next_place"] = {"rank": store.rank, "workers": store.num_workers, "children": children()}
    seen["left"] = children()
    torch.distributed.destroy_process_group()
    return seen
