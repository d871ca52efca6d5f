"""A worker that times a dense workload through kvscope's Python package and through gloo, in turn.

The suite starts one for each rank, with torch.distributed's variables. Without DMLC_ROLE it times only gloo.
kvscope gets all keys in one call. gloo gets whichever way of gloo_bench.py is fastest in a trial.
"""

import argparse
import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gloo_bench import allreduces

# The values repeat with this period, so that misplaced data is caught.
PERIOD = 251
# Each way of gloo's is tried once for this many timed steps.
STEPS_PER_TRIAL = 4


@dataclass
class Exchange:
    """One way to sum a flat array of values over all ranks."""

    write: Callable[[Any], object]
    step: Callable[[], object]
    holds: Callable[[Any], bool]


class Timer:
    """Times steps, each on new values, and checks every sum."""

    def __init__(self, floats: int) -> None:
        self._pattern = np.resize(np.arange(1, PERIOD + 1, dtype="f"), floats)
        self._values = np.empty_like(self._pattern)
        self._steps = 0

    def step_ms(self, exchange: Exchange) -> float:
        """The slowest rank's time, which every rank gets."""
        ranks = dist.get_world_size()
        self._steps += 1
        exchange.write(np.multiply(self._pattern, dist.get_rank() + self._steps, out=self._values))
        dist.barrier()
        start = time.perf_counter()
        exchange.step()
        ms = torch.tensor(1e3 * (time.perf_counter() - start))
        # This also keeps the check from taking a core from a rank that is still being timed.
        dist.all_reduce(ms, dist.ReduceOp.MAX)
        np.multiply(self._pattern, sum(range(ranks)) + ranks * self._steps, out=self._values)
        if not exchange.holds(self._values):
            raise SystemExit(f"step {self._steps} gave a wrong sum")
        return float(ms)


def fastest_gloo(timer: Timer, lengths: list[int], trials: int) -> Exchange:
    data = torch.empty(sum(lengths))
    write, holds = functools.partial(np.copyto, data.numpy()), functools.partial(np.array_equal, data.numpy())
    ways = [Exchange(write, step, holds) for step in allreduces(data, lengths).values()]
    timer.step_ms(ways[0])
    times = [[timer.step_ms(way) for way in ways] for _ in range(trials)]
    return ways[int(np.min(times, axis=0).argmin())]


def through_kvscope(stack: contextlib.ExitStack, lengths: Sequence[int]) -> Exchange:
    import kvscope

    store = stack.enter_context(kvscope.kv.create("dist_sync"))
    keys = list(range(len(lengths)))
    arrays = [kvscope.nd.zeros(length) for length in lengths]
    store.init(keys, arrays)

    def by_key(values: Any) -> Iterator[tuple[Any, Any]]:
        return zip(arrays, np.split(values, np.cumsum(lengths[:-1], dtype=int)), strict=True)

    def write(values: Any) -> None:
        for array, part in by_key(values):
            array[:] = part
        kvscope.nd.waitall()

    def step() -> None:
        store.pushpull(keys, arrays)
        kvscope.nd.waitall()

    def holds(values: Any) -> bool:
        return all(np.array_equal(array.asnumpy(), part) for array, part in by_key(values))

    return Exchange(write, step, holds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flat", action="store_true", help="give gloo one flat buffer, and try no other way")
    parser.add_argument("steps", type=int)
    parser.add_argument("lengths", type=int, nargs="+", help="how many floats each key has")
    options = parser.parse_args()
    floats = sum(options.lengths)

    dist.init_process_group("gloo")
    timer = Timer(floats)
    with contextlib.ExitStack() as stack:
        trials = max(1, options.steps // STEPS_PER_TRIAL)
        exchanges = {"gloo_ms": fastest_gloo(timer, [floats] if options.flat else options.lengths, trials)}
        if "DMLC_ROLE" in os.environ:
            exchanges["kvscope_ms"] = through_kvscope(stack, options.lengths)
            for _ in range(trials):
                timer.step_ms(exchanges["kvscope_ms"])
        times: dict[str, list[float]] = {name: [] for name in exchanges}
        for turn in range(options.steps):
            for name in sorted(exchanges, reverse=turn % 2 == 1):
                times[name].append(timer.step_ms(exchanges[name]))
    if dist.get_rank() == 0:
        for name, each in times.items():
            print("figure", name, statistics.median(each), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
