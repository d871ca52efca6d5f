"""Times the tables' part of a recommender's step through kvscope and through TorchRec, in turn.

A step looks up bags in 26 tables, sums them, runs the backward pass, and applies row-wise Adagrad. TorchRec
shards its tables over the workers, on gloo, with FBGEMM's fused optimizer. `scripts/bench tables` runs this.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed.model_parallel import DistributedModelParallel

import kvscope.torch

NAMES = [f"table{number}" for number in range(26)]
# TorchRec's tables have this many rows, so the ids stay below it.
ROWS = 200_000
WIDTH, BATCH, LEARNING_RATE = 32, 2048, 0.01


class Batch(NamedTuple):
    # For each table, the ids of all its bags, and each bag's length.
    ids: list[torch.Tensor]
    lengths: torch.Tensor


Step = Callable[[Batch], None]


def draw_batch(random: np.random.Generator) -> Batch:
    """A bag has 1 to 5 ids. They follow Zipf's law, and a prime scatters the frequent ones."""
    lengths = random.integers(1, 6, (len(NAMES), BATCH))
    ids = [random.zipf(1.1, count) % ROWS * 7919 % ROWS for count in lengths.sum(1)]
    return Batch([torch.from_numpy(each) for each in ids], torch.from_numpy(lengths))


def through_torchrec() -> Step:
    configs = [torchrec.EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=[name]) for name in NAMES]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": LEARNING_RATE})
    model = DistributedModelParallel(tables, device=torch.device("cpu"))

    def step(batch: Batch) -> None:
        ids, lengths = torch.cat(batch.ids), batch.lengths.flatten().int()
        pooled = model(torchrec.KeyedJaggedTensor.from_lengths_sync(NAMES, ids, lengths))
        pooled.values().square().mean().backward()

    return step


def through_kvscope(tables: kvscope.torch.EmbeddingBagCollection) -> Step:
    def step(batch: Batch) -> None:
        offsets = batch.lengths.cumsum(1) - batch.lengths
        pooled = tables(dict(zip(NAMES, zip(batch.ids, offsets, strict=True), strict=True)))
        torch.cat(list(pooled.values()), 1).square().mean().backward()
        tables.step()

    return step


def compare(store: Any, steps: int, turns: int, is_alone: bool) -> dict[str, float]:
    """Each way's median, over the turns, of the milliseconds per step. An untimed turn makes the rows."""
    optimizer = kvscope.optimizer.create("groupadagrad", learning_rate=LEARNING_RATE)
    table = kvscope.torch.Table(WIDTH, optimizer=optimizer)
    tables = kvscope.torch.EmbeddingBagCollection(store, dict.fromkeys(NAMES, table))
    ways = {"kvscope": through_kvscope(tables)} | ({} if is_alone else {"torchrec": through_torchrec()})
    random = np.random.default_rng(store.rank)
    batches = [draw_batch(random) for _ in range(steps)]

    times: dict[str, list[float]] = {way: [] for way in ways}
    for turn in range(1 + turns):
        for way in reversed(ways) if turn % 2 else ways:
            dist.barrier()
            start = time.perf_counter()
            for batch in batches:
                ways[way](batch)
            if way == "kvscope":
                # This waits for the servers' last update, which would otherwise fall in TorchRec's turn.
                assert store.update_count(NAMES[-1]) == (1 + turn) * steps
            dist.barrier()
            times[way].append((time.perf_counter() - start) * 1000 / steps)
    return {way: statistics.median(each[1:]) for way, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="in each turn")
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--alone", action="store_true", help="leave TorchRec out")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    with kvscope.kv.create("dist_sync") as store:
        for way, ms in compare(store, options.steps, options.turns, options.alone).items():
            if store.rank == 0:
                print("figure", f"{way}_ms", ms, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
