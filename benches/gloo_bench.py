"""A dense workload as an in-place allreduce on PyTorch's gloo: gloo_bench.py RANKS STEPS FLOATS...

Like mpi_bench, it tries a blocking call for each key, all keys in flight, and one call over a flat buffer.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

# The values grow with each step, and must not overflow.
ROUND_STEPS = 16
# A way whose first step takes this many times the best so far is given no more.
HOPELESS = 3


def run_round(step: Callable[[], object], data: torch.Tensor, steps: int) -> list[float]:
    ranks = dist.get_world_size()
    data.fill_(dist.get_rank() + 1)
    dist.barrier()
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - start))
    dist.barrier()
    want = (ranks + 1) / 2 * ranks**steps
    if not all(abs(extreme.item() - want) <= 1e-4 * want for extreme in data.aminmax()):
        raise SystemExit(f"the sum is not {want} everywhere")
    return times


def allreduces(data: torch.Tensor, lengths: list[int]) -> dict[str, Callable[[], object]]:
    """The ways to sum `data`, which holds keys of these lengths, by the names of their figures."""
    keys = data.split(lengths)
    ways: dict[str, Callable[[], object]] = {"flat_ms": lambda: dist.all_reduce(data)}
    if len(keys) > 1:
        ways["in_flight_ms"] = lambda: [w.wait() for w in [dist.all_reduce(k, async_op=True) for k in keys]]
        ways["per_key_ms"] = lambda: [dist.all_reduce(key) for key in keys]
    return ways


def run_rank(rank: int, ranks: int, directory: str, steps: int, lengths: list[int]) -> None:
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=ranks)
    data = torch.empty(sum(lengths))
    figures: dict[str, float] = {}
    for name, step in allreduces(data, lengths).items():
        times = run_round(step, data, 1)
        hopeless = torch.tensor(bool(figures) and times[0] > HOPELESS * min(figures.values()))
        dist.broadcast(hopeless, 0)
        if not hopeless:
            rounds = [min(ROUND_STEPS, steps - done) for done in range(0, steps, ROUND_STEPS)]
            times = [ms for count in rounds for ms in run_round(step, data, count)]
        figures[name] = statistics.median(times)
    if rank == 0:
        for name, value in {**figures, "median_ms": min(figures.values())}.items():
            print("figure", name, value, flush=True)
    dist.destroy_process_group()


def main() -> None:
    ranks, steps, *lengths = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as directory:
        arguments = (ranks, directory, steps, lengths)
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main()
