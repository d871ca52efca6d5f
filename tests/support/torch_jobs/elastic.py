"""Workers of elastic jobs. Some send themselves a signal at a given step, so that no test needs a clock."""

import json
import os
import runpy
import signal
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import kvscope.torch
from kvscope.torch import Embedding, HookState, ServerOptimizer

from ..build import ROOT
from .common import flat, rank, refusal


def _meet_fate(step: int) -> None:
    if os.environ.get("FATAL_STEP") == str(step):
        os.kill(os.getpid(), signal.Signals[os.environ.get("SIGNAL", "SIGKILL")])


def example(steps: int) -> dict[str, Any]:
    taken: list[int] = []
    next_step = kvscope.kv.KVStore.next_step

    def fateful_step(store: kvscope.kv.KVStore) -> kvscope.kv.Step:
        now = next_step(store)
        taken.append(now.step)
        _meet_fate(now.step)
        return now

    kvscope.kv.KVStore.next_step = fateful_step  # type: ignore[method-assign,assignment]
    torch.seed()
    with kvscope.kv.create("dist_sync") as store:
        model = runpy.run_path(str(ROOT / "examples_py/elastic_digits.py"))["train"](store, steps, 0)
    return {"steps": taken, "weights": flat(model).tolist()}


class _Everything(torch.nn.Module):  # type: ignore[misc]
    """Its output is the sum of one value of each kind, which all start at 1 and have the rate 1."""

    def __init__(self, store: kvscope.kv.KVStore, sgd: kvscope.optimizer.Optimizer) -> None:
        super().__init__()
        self.dense = torch.nn.Parameter(torch.tensor(1.0 + store.rank))
        self.frozen = torch.nn.Parameter(torch.tensor(1.0 + store.rank), requires_grad=False)
        self.unused = torch.nn.Parameter(torch.ones(1))
        self.fixed = Embedding(store, "fixed", 4, 1, torch.full([4, 1], 1.0 + store.rank), optimizer=sgd)
        self.growing = Embedding(store, "growing", None, 1, optimizer=sgd, init=0.0)
        self.growing.load_state_dict({"ids": torch.tensor([3]), "weight": torch.ones(1, 1)})

    def forward(self) -> torch.Tensor:
        ids = torch.tensor(3)
        return torch.stack([self.dense, self.fixed(ids)[0], self.growing(ids)[0]])


def everything(steps: int) -> dict[str, Any]:
    """Each worker's gradient is its rank plus 1. It notes each in a file, which outlasts a kill."""
    seen: dict[str, Any] = {"values": {}}
    with kvscope.kv.create("dist_sync") as store:
        sgd = kvscope.optimizer.SGD(learning_rate=1)
        model = _Everything(store, sgd)
        optimizer = ServerOptimizer(store, model, sgd)
        halving = kvscope.optimizer.SGD(lr_scheduler=kvscope.lr_scheduler.FactorScheduler(1, 0.5, base_lr=1))
        other = ServerOptimizer(store, torch.nn.Linear(1, 1), halving, prefix="other.")
        seen["late"] = store.is_late
        while (now := store.next_step()).step < steps:
            _meet_fate(now.step)
            with torch.no_grad():
                seen["values"][now.step] = model().tolist()
            optimizer.zero_grad()
            (model().sum() * (store.rank + 1)).backward()
            with open("gradients", "a") as file:
                print(now.step, store.rank + 1, file=file)
            optimizer.step()
            other.step()
        seen["place"] = [now.workers, now.place, store.members()]
        seen["contributors"] = [store.contributors(key) for key in ("dense", "fixed", "growing")]
        seen["untrained"] = [model.frozen.item(), model.unused.item()]
        seen["rate"] = halving.learning_rate
        seen["hook"] = refusal(lambda: HookState(store))

        model.growing.save(f"saved by {store.rank}")
        store.barrier()
        [saved] = Path().glob("saved by ?")
        model.growing.load_state_dict({"ids": torch.tensor([3]), "weight": torch.zeros(1, 1)})
        seen["replaced"] = model.growing.state_dict()["weight"].item()
        model.growing.load(saved)
        seen["loaded"] = [saved.name, model.growing.state_dict()["weight"].item()]
        # Its error is longer than one message.
        seen["missing"] = refusal(lambda: model.growing.load("missing/" * 200))

        if seen["late"]:
            # It is the first by rank, and never returns from the load.
            store.load = lambda *_, **__: os._exit(0)  # type: ignore[method-assign]
            Path("seen by the newcomer").write_text(json.dumps(seen))
        model.growing.load_state_dict({"ids": torch.tensor([3]), "weight": torch.zeros(1, 1)})
        model.growing.load(saved)
        seen["loaded by the next"] = model.growing.state_dict()["weight"].item()
    return seen


def hook(steps: int) -> dict[str, Any]:
    backend = refusal(
        lambda: dist.init_process_group("kvscope", f"file://{Path.cwd()}/{rank()}", rank=0, world_size=1)
    )
    dist.init_process_group("gloo", f"file://{Path.cwd()}/gloo", rank=rank(), world_size=3)
    gradients = []
    with kvscope.kv.create("dist_sync") as store:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model.register_comm_hook(HookState(store), kvscope.torch.allreduce_hook)
        for step in range(steps):
            _meet_fate(step)
            model.zero_grad()
            model(torch.tensor([store.rank + 1.0])).backward()
            gradients.append(model.module.weight.grad.item())
    return {"backend": backend, "gradients": gradients}


def _awkward_model(seed: int) -> Any:
    """It has sparse gradients, a weight that is not contiguous, and one that two layers share."""
    torch.manual_seed(seed)
    convolution = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    first, second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    second.weight = first.weight
    embedding = torch.nn.Embedding(12, 18, sparse=True)
    layers = torch.nn.Unflatten(1, (2, 3, 3)), convolution, torch.nn.Flatten(), first, torch.nn.Tanh(), second
    return torch.nn.Sequential(embedding, *layers)


def beside_pytorch(store_type: str) -> dict[str, float]:
    """In a job that is not elastic, or in none."""
    own = _awkward_model(0)
    start, sgd = flat(own), torch.optim.SGD(own.parameters(), 0.1, momentum=0.9)
    with kvscope.kv.create(store_type) as store:
        model = _awkward_model(store.rank)
        optimizer = ServerOptimizer(store, model, kvscope.optimizer.SGD(learning_rate=0.1, momentum=0.9))
        while (now := store.next_step()).step < 6:
            batch = torch.arange(now.step, now.step + 6)
            for network, each, ids in (own, sgd, batch), (model, optimizer, batch[now.place :: now.workers]):
                each.zero_grad()
                (network(ids) - 1).square().mean().backward()
                each.step()
        assert (store.is_elastic, store.is_late, now.newcomers) == (False, False, 0)
        assert store.members() == list(range(store.num_workers))
        assert store.contributors("0.weight") == store.num_workers
    moved, difference = ((flat(own) - other).abs().max().item() for other in (start, flat(model)))
    return {"moved": moved, "difference": difference}
