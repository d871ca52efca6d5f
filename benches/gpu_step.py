"""Times a step of real models on CUDA: with no exchange, through gloo and through kvscope.

torchrun --nproc-per-node 2 benches/gpu_step.py resnet50 gpt2

Workers share a GPU if there are too few. Each way's first gradients are checked against gloo's.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

import kvscope
import kvscope.torch

WAYS = ("no exchange", "gloo", "backend", "hook")
STEPS = 5
# A network, and what gives its loss on one batch.
Workload = tuple[Any, Callable[[Any], Any]]


def resnet50() -> Workload:
    import torchvision

    images = torch.randn(64, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, [64], device="cuda")
    return torchvision.models.resnet50(), lambda model: torch.nn.functional.cross_entropy(
        model(images), labels
    )


def gpt2() -> Workload:
    import transformers

    config = transformers.GPT2Config()
    tokens = torch.randint(config.vocab_size, [8, 512], device="cuda")
    return transformers.GPT2LMHeadModel(config), lambda model: model(input_ids=tokens, labels=tokens).loss


WORKLOADS = {"resnet50": resnet50, "gpt2": gpt2}


class Trainer:
    def __init__(self, name: str, way: str, store: kvscope.kv.KVStore, gloo: Any) -> None:
        torch.manual_seed(store.rank)
        network, self._loss = WORKLOADS[name]()
        group = None if way == "backend" else gloo
        self._model = torch.nn.parallel.DistributedDataParallel(
            network.cuda(), process_group=group, broadcast_buffers=False
        )
        if way == "no exchange":
            self._model.register_comm_hook(None, noop_hook)
        elif way == "hook":
            self._model.register_comm_hook(kvscope.torch.HookState(store, name), kvscope.torch.allreduce_hook)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.001)
        self.step_ms(1)
        self.first_gradients = torch.cat([each.grad.flatten() for each in self._model.parameters()])
        self.step_ms(3)

    def step_ms(self, steps: int) -> float:
        torch.cuda.synchronize()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            self._optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = self._loss(self._model)
            loss.backward()
            self._optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / steps


def compare(name: str, store: kvscope.kv.KVStore, gloo: Any, runs: int) -> dict[str, float]:
    """Each way's median step, in milliseconds."""
    trainers = {way: Trainer(name, way, store, gloo) for way in WAYS}
    expected = trainers["gloo"].first_gradients
    for way in ("backend", "hook"):
        # Kernels in bfloat16 do not repeat themselves exactly.
        error = float((trainers[way].first_gradients - expected).norm() / expected.norm())
        if not error < 0.05:
            raise SystemExit(f"{name}: the gradients through the {way} differ from gloo's by {error:.1%}")
    turns = [{way: trainers[way].step_ms(STEPS) for way in WAYS} for _ in range(runs)]
    return {way: statistics.median(turn[way] for turn in turns) for way in WAYS}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=WORKLOADS)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("kvscope")
    gloo = dist.new_group(backend="gloo")
    with kvscope.kv.create("dist_sync") as store:
        for name in options.models:
            times = compare(name, store, gloo, options.runs)
            gc.collect()
            if store.rank == 0:
                print(f"{name}, {store.num_workers} workers, {torch.cuda.get_device_name()}:")
                for way, ms in times.items():
                    cost = ms / times["no exchange"] - 1
                    print(f"  {way:12}{ms:7.1f} ms{times['gloo'] / ms:7.2f}x gloo{cost:+7.0%}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
