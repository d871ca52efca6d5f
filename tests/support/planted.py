"""An ordinary DDP trainer on three ranks, run once for each planted cause and way of recording.

Each run leaves its traces in a folder named `WAY CAUSE`. Sleeps stand for work. It is one program because
importing PyTorch takes seconds.
"""

import contextlib
import functools
import gc
import hashlib
import json
import multiprocessing
import operator
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import kvscope
import kvscope.torch
from kvscope import _watch
from kvscope._watch.trace_file import TraceFile

RANKS, STEPS, LATER, DELAY = 3, 15, 7, 0.1


class Sleep(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, values: torch.Tensor, seconds: float) -> torch.Tensor:
        context.seconds = seconds
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        time.sleep(context.seconds)
        return gradient, None


class Net(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, cause: str) -> None:
        super().__init__()
        self._run = (
            functools.partial(checkpoint, use_reentrant=True) if cause == "checkpoints" else operator.call
        )
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3))
        self.norm = torch.nn.BatchNorm1d(64) if cause == "batchnorm" else torch.nn.Identity()

    def forward(self, values: torch.Tensor, forward: float, backward: list[float]) -> torch.Tensor:
        time.sleep(forward)
        for layer, seconds in zip(self.layers, backward, strict=True):
            values = self._run(self._layer, layer, values.requires_grad_(), seconds)
        return self.norm(values)

    @staticmethod
    def _layer(layer: torch.nn.Module, values: torch.Tensor, seconds: float) -> torch.Tensor:
        return Sleep.apply(layer(values).relu(), seconds)


class Data(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, seconds: float, first_delay: float) -> None:
        self._seconds, self._first_delay, self._rank = seconds, first_delay, dist.get_rank()

    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, step: int) -> torch.Tensor:
        time.sleep(self._seconds + self._first_delay * (step == 0))
        return torch.randn(8, 64, generator=torch.Generator().manual_seed(RANKS * step + self._rank))


def collect_a_large_heap() -> None:
    """Makes the collector's own time long, with little work."""

    class Slow:
        def __del__(self) -> None:
            time.sleep(12 * DELAY)

    cycle: list[object] = [Slow()]
    cycle.append(cycle)
    del cycle
    gc.collect()


def reduce_twice(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Launches a collective from gloo's own thread, as PowerSGD's hook does."""
    first = dist.all_reduce(bucket.buffer().div_(RANKS**2), async_op=True).get_future()
    return first.then(lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0])


def train(way: str, cause: str, store: kvscope.kv.KVStore, profile: Any) -> str:
    """Returns a digest of the trained weights."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    # Chained collectives of several buckets could be launched in different orders.
    bucket_mb = 1 if cause == "chained hook" else 0.01
    model = torch.nn.parallel.DistributedDataParallel(Net(cause), bucket_cap_mb=bucket_mb)
    optimizer, table = torch.optim.SGD(model.parameters(), lr=1e-3), None
    if way == "hook":
        model.register_comm_hook(kvscope.torch.HookState(store, cause), kvscope.torch.allreduce_hook)
    if cause == "chained hook":
        model.register_comm_hook(None, reduce_twice)
    if way == "table":
        table = kvscope.torch.Embedding(store, f"table {cause}", 100, 64)
        store.set_optimizer(kvscope.optimizer.SGD(learning_rate=1e-4), keys=[f"table {cause}"])
    is_loader_slow = cause == "input" or (
        cause in ("loader", "batchnorm", "logging", "chained hook") and rank == 1
    )
    # Every loader has a process that is too slow. Rank 0's starts last, so it alone is much waited for.
    prefetches = cause == "prefetched input"
    loader = torch.utils.data.DataLoader(
        Data(DELAY * is_loader_slow + 1.5 * DELAY * prefetches, DELAY * (prefetches and rank == 0)),
        batch_size=None,
        num_workers=int(prefetches),
    )
    for step, batch in enumerate(loader):
        is_long = (cause == "lengths" and step % RANKS == rank) or (
            cause == "later" and rank == 1 and step >= LATER
        )
        backward = [0.005 + DELAY / 3 * (cause == "backward" and rank == 1)] * 3
        backward[0] += DELAY * (cause in ("last gradient", "checkpoints") and rank == 1)
        if (cause, rank, step) == ("saves", 0, 10):
            with torch.profiler.record_function("save"):
                time.sleep(12 * DELAY)
        if (cause, rank, step) == ("garbage", 2, 10):
            collect_a_large_heap()
        values = batch + table(torch.randint(100, (8,))) if table else batch
        loss = model(values, 0.005 + 1.5 * DELAY * is_long, backward).sum()
        if cause == "logging":
            dist.all_reduce(loss.detach().clone())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if table:
            table.step()
        if profile:
            profile.step()
    return hashlib.sha256(
        b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    ).hexdigest()


@contextlib.contextmanager
def recorded(way: str, folder: Path) -> Iterator[Any]:
    rank = dist.get_rank()
    if way == "plain":
        yield None
    elif way == "watch":
        # A process has one recording, so only the first can be asked for in public.
        kvscope.torch.watch(folder)
        if folder.name != "watch none":
            _watch.install(TraceFile(str(folder)))
        yield None
    elif way in ("hook", "table"):
        with kvscope.profiler.capture(folder / f"{rank}.json", profile_api=False):
            yield None
    else:
        # Beside a capture of ours, the same process has two traces.
        ours = kvscope.profiler.capture(folder / f"rank{rank}" / "ours.json") if way == "both" else None
        with (
            ours or contextlib.nullcontext(),
            torch.profiler.profile(schedule=lambda _: torch.profiler.ProfilerAction.RECORD) as profile,
        ):
            yield profile
        (folder / f"rank{rank}").mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / f"rank{rank}" / "trace.json.gz"))


def run_rank(rank: int, port: str, runs: list[str]) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    dist.init_process_group("gloo")
    digests = {}
    with kvscope.kv.create("dist_sync") as store:
        for run in runs:
            way, cause = run.split(" ", 1)
            with recorded(way, Path(run)) as profile:
                digests[run] = train(way, cause, store, profile)
    Path(f"weights{rank}.digests").write_text(json.dumps(digests))
    dist.destroy_process_group()


if __name__ == "__main__":
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, sys.argv[1], sys.argv[2:])) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
