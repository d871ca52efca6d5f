"""Trains a digit classifier while workers come and go. The servers hold the weights and Adam's state.

kvscope launch -n 4 -s 2 --replicas 2 --min-workers 2 --replace 10 -- python examples_py/elastic_digits.py

Kill any process, and training goes on. A worker that gets SIGTERM finishes its step and leaves, and is
replaced too. There is no process group.
"""

import argparse
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch

import kvscope
from kvscope.torch import ServerOptimizer

DIGITS = Path(__file__).parents[1] / "examples_c" / "digits" / "digits.csv"
# The workers share a batch. Up to six get equal shares, so their number does not change the result.
BATCH = 60


def batch_of(step: int, rows: torch.Tensor) -> torch.Tensor:
    """The step alone decides the batch, so a newcomer needs nothing else to find its place in the data."""
    epoch, number = divmod(step, len(rows) // BATCH)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(epoch))
    return rows[order[number * BATCH : (number + 1) * BATCH]]


def train(store: kvscope.kv.KVStore, steps: int, pause: float) -> torch.nn.Module:
    preempted = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())
    table = torch.from_numpy(np.loadtxt(DIGITS, delimiter=",", dtype=np.float32))
    pixels, labels = table[:, :64] / 16, table[:, 64].long()
    held_out = torch.arange(len(table)) % 5 == 0
    rows = torch.nonzero(~held_out).flatten()

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = ServerOptimizer(store, model, kvscope.optimizer.Adam(learning_rate=0.01))

    workers = 0
    # In a worker that has joined late, the first `next_step` also gives the model the current weights.
    while not preempted.is_set() and (now := store.next_step()).step < steps:
        if now.workers != workers or now.newcomers:
            workers = now.workers
            print(f"step {now.step}: {workers} workers, and this is number {now.place}", flush=True)
        share = batch_of(now.step, rows)[now.place :: now.workers]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pixels[share]), labels[share]).backward()
        time.sleep(pause)
        optimizer.step()

    if preempted.is_set():
        # With the status 0 it would count as finished, and nobody would take its place.
        raise SystemExit(128 + signal.SIGTERM)
    accuracy = (model(pixels[held_out]).argmax(1) == labels[held_out]).float().mean()
    print(f"finished, held-out accuracy: {accuracy:.3f}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument(
        "--pause", type=float, default=0.05, help="seconds in each step, to leave time to kill"
    )
    options = parser.parse_args()
    with kvscope.kv.create("dist_sync") as store:
        train(store, options.steps, options.pause)


if __name__ == "__main__":
    main()
