"""Measures what `kvscope.torch.watch` adds to a 50 ms step of DistributedDataParallel on two ranks.

The step sleeps, so that the recorder's work shows in the processor time. The two kinds of job take turns.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch._dynamo

import kvscope.torch

RANKS, WARM_UP, STEP_SECONDS = 2, 5, 0.05

Costs = tuple[float, float]


def train(
    rank: int, folder: Path, is_watched: bool, options: argparse.Namespace, out: "SimpleQueue[Costs]"
) -> None:
    if is_watched:
        kvscope.torch.watch(folder / "traces")
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=RANKS)
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(options.buckets)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    clocks = []
    for batch in torch.utils.data.DataLoader(torch.randn(WARM_UP + options.steps, 64)):
        clocks.append((time.perf_counter(), time.process_time()))
        time.sleep(STEP_SECONDS)
        model(batch).sum().backward()
        optimizer.step()
    wall, processor = (
        1000 * (b - a) / (options.steps - 1) for a, b in zip(clocks[WARM_UP], clocks[-1], strict=True)
    )
    out.put((wall, processor))
    # PyTorch can deadlock if the model is the last to let go of its process group.
    del model
    gc.collect()
    torch.distributed.destroy_process_group()


def run(is_watched: bool, options: argparse.Namespace) -> Costs:
    """A rank's wall and processor time per step, in milliseconds."""
    fork = multiprocessing.get_context("fork")
    out: SimpleQueue[Costs] = fork.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=train, args=(rank, Path(folder), is_watched, options, out))
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    if any(rank.exitcode for rank in ranks):
        raise SystemExit("a rank failed")
    return out.get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buckets", type=int, default=4)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    gc.freeze()
    pairs = [(run(False, options), run(True, options)) for _ in range(options.repeats)]
    for at, clock in enumerate(["wall", "processor"]):
        plain = statistics.median(plain[at] for plain, _ in pairs)
        added = statistics.median(watched[at] - plain[at] for plain, watched in pairs)
        print(f"{clock} time per step: {plain:.2f} ms unwatched, and {added:.2f} ms more when watched")


if __name__ == "__main__":
    main()
