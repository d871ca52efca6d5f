"""One worker of the churn benchmark. It trains a digit classifier with Adam until it is killed.

Each step sleeps for most of its time, as if an accelerator were computing, so that a few cores can run a
whole job. A step that has counted is logged for `progress`.
"""

import argparse
import os
import time
import zlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

DIGITS = Path(__file__).parents[2] / "examples_c" / "digits" / "digits.csv"
BATCH, LEARNING_RATE = 32, 0.001
# torchft's default is a minute, for which a survivor may wait on a peer that has died.
TORCHFT_TIMEOUT = timedelta(seconds=2)


class Task:
    def __init__(self, sleep: float) -> None:
        table = torch.from_numpy(np.loadtxt(DIGITS, delimiter=",", dtype=np.float32))
        self._pixels = table[:, :64] / 16
        self._labels = table[:, 64].long()
        self._sleep = sleep
        torch.manual_seed(0)
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.model = torch.nn.Sequential(linear(64, 256), relu(), linear(256, 256), relu(), linear(256, 10))
        # Each worker draws batches of its own.
        torch.seed()

    def compute(self, model: torch.nn.Module) -> None:
        rows = torch.randint(len(self._labels), [BATCH])
        loss = torch.nn.functional.cross_entropy(model(self._pixels[rows]), self._labels[rows])
        time.sleep(self._sleep)
        loss.backward()

    def checksum(self) -> int:
        return zlib.crc32(torch.nn.utils.parameters_to_vector(self.model.parameters()).detach().numpy())


# Each of these yields the job's step and this worker's rank, once its gradient is in the weights.
Steps = Iterator[tuple[int, int]]


def under_kvscope(task: Task) -> Steps:
    import kvscope.torch

    with kvscope.kv.create("dist_sync") as store:
        adam = kvscope.optimizer.Adam(learning_rate=LEARNING_RATE)
        optimizer = kvscope.torch.ServerOptimizer(store, task.model, adam)
        while True:
            now = store.next_step()
            optimizer.zero_grad()
            task.compute(task.model)
            optimizer.step()
            yield now.step, store.rank


def under_torchrun(task: Task) -> Steps:
    """It saves after every step, so a restart repeats at most one. That is part of its unbroken speed too."""
    # The agent's store outlives a restart, with the addresses of the workers before it.
    store, rank, size = next(dist.rendezvous("env://"))
    fresh = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=fresh, rank=rank, world_size=size)
    optimizer = torch.optim.Adam(task.model.parameters(), LEARNING_RATE)
    step = 0
    if os.path.exists("checkpoint"):
        step, weights, state = torch.load("checkpoint")
        task.model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    model = torch.nn.parallel.DistributedDataParallel(task.model)
    while True:
        optimizer.zero_grad()
        task.compute(model)
        optimizer.step()
        if rank == 0:
            torch.save((step + 1, task.model.state_dict(), optimizer.state_dict()), "checkpoint.draft")
            os.replace("checkpoint.draft", "checkpoint")
        yield step, rank
        step += 1


def under_torchft(task: Task) -> Steps:
    """Each worker is a replica group of its own, and a newcomer gets its state from a live one."""
    import torchft

    rank = int(os.environ["REPLICA_GROUP_ID"])
    adam = torch.optim.Adam(task.model.parameters(), LEARNING_RATE)

    def load(state: dict[str, object]) -> None:
        task.model.load_state_dict(state["model"])
        adam.load_state_dict(state["adam"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(TORCHFT_TIMEOUT),
        load_state_dict=load,
        state_dict=lambda: {"model": task.model.state_dict(), "adam": adam.state_dict()},
        min_replica_size=int(os.environ["MIN_REPLICAS"]),
        timeout=TORCHFT_TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"worker{rank}",
        hostname="127.0.0.1",
        init_sync=False,
    )
    parameters = list(task.model.parameters())
    optimizer = torchft.Optimizer(manager, adam)
    while True:
        optimizer.zero_grad()
        task.compute(task.model)
        # torchft's DistributedDataParallel would do this, but fails an assertion when a peer has died.
        gradients = torch.nn.utils.parameters_to_vector(each.grad for each in parameters)
        manager.allreduce(gradients).wait()
        torch.nn.utils.vector_to_parameters(gradients, (each.grad for each in parameters))
        before = manager.current_step()
        optimizer.step()
        # A step may be dropped, and one in which this worker is healed has no gradient of its own.
        if manager.is_participating() and manager.current_step() > before:
            yield manager.current_step() - 1, rank


LOOPS = {"kvscope": under_kvscope, "torchrun": under_torchrun, "torchft": under_torchft}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=LOOPS)
    parser.add_argument("sleep", type=float, help="seconds in each step")
    options = parser.parse_args()
    task = Task(options.sleep)
    with open("steps.log", "a", buffering=1) as log:
        for step, rank in LOOPS[options.system](task):
            log.write(f"{time.monotonic()} {step} {rank} {task.checksum()}\n")


if __name__ == "__main__":
    main()
