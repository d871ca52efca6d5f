"""Times a DistributedDataParallel step through kvscope's backend, its hook and gloo, in turn.

After scripts/test has prepared the peers:
PYTHONPATH=tests:python target/venv/bin/python benches/torch_step.py
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

# The width and depth of a stack of linear layers, and the steps in one run.
MODELS = {"small": (128, 4, 100), "medium": (1024, 6, 10), "large": (2048, 6, 4)}
BATCH = 32
WAYS = ("backend", "hook", "gloo")


def arguments(models: list[str] | None, runs: int) -> list[str]:
    """The script and its arguments, for a rank. Rank 0 prints lines of `figure NAME VALUE`."""
    return [str(Path(__file__).resolve()), "--runs", str(runs), *(models or MODELS)]


def measure(models: list[str] | None, runs: int, workers: int) -> dict[str, float]:
    """Runs a job under torchrun, and gives each `MODEL_megabytes` and each median `MODEL_WAY_ms`."""
    from suite.runs import read_figures
    from support.package import torchrun

    with tempfile.TemporaryDirectory() as directory:
        done = torchrun(
            ["--nproc-per-node", workers, *arguments(models, runs)], Path(directory), seconds=1200
        )
    return read_figures(done.stdout)


def compare(
    store: Any, gloo: Any, name: str, width: int, depth: int, steps: int, runs: int
) -> dict[str, float]:
    """One worker's part in timing one model. The default group is on our backend."""
    import torch

    import kvscope.torch

    trainers = {}
    inputs = torch.randn(BATCH, width, generator=torch.Generator().manual_seed(store.rank))
    for way in WAYS:
        torch.manual_seed(0)
        layers = (part for _ in range(depth) for part in (torch.nn.Linear(width, width), torch.nn.Tanh()))
        group = None if way == "backend" else gloo
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
        if way == "hook":
            model.register_comm_hook(kvscope.torch.HookState(store, name), kvscope.torch.allreduce_hook)
        trainers[way] = model, torch.optim.SGD(model.parameters(), lr=0.01)

    def run(way: str, steps: int) -> float:
        model, optimizer = trainers[way]
        torch.distributed.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        return (time.perf_counter() - start) * 1000 / steps

    times: dict[str, list[float]] = {way: [] for way in trainers}
    for way in trainers:
        run(way, 4)
    for turn in range(runs):
        for way in WAYS[turn % len(WAYS) :] + WAYS[: turn % len(WAYS)]:
            times[way].append(run(way, steps))
    gradients = [[each.grad for each in model.parameters()] for model, _ in trainers.values()]
    torch.testing.assert_close(gradients[:-1], gradients[1:])
    megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    return {"megabytes": megabytes, **{f"{way}_ms": statistics.median(times[way]) for way in times}}


def work(models: list[str], runs: int) -> None:
    import torch

    import kvscope.torch

    torch.distributed.init_process_group("kvscope")
    gloo = torch.distributed.new_group(backend="gloo")
    with kvscope.kv.create("dist_sync") as store:
        for model in models:
            for name, value in compare(store, gloo, model, *MODELS[model], runs).items():
                if store.rank == 0:
                    print("figure", f"{model}_{name}", value, flush=True)
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(MODELS)}; by default all")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}")
    if "RANK" in os.environ:
        return work(options.models or list(MODELS), options.runs)
    figures = measure(options.models, options.runs, options.workers)
    for model in options.models or MODELS:
        gloo = figures[f"{model}_gloo_ms"]
        times = {way: figures[f"{model}_{way}_ms"] for way in WAYS}
        print(f"{model}:", ", ".join(f"{way} {ms:.2f} ms ({gloo / ms:.2f}x)" for way, ms in times.items()))


if __name__ == "__main__":
    main()
