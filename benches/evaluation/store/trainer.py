"""A worker that sleeps for its compute, exchanges every key, and times its own steps."""

import random
import statistics
import time
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import Any

import numpy as np

from support import api

from .scenarios import Plan

# Compute varies by this share from step to step.
JITTER = 0.05
WARM_UP_STEPS = 2


def _our_exchange(kv: api.Store, plan: Plan) -> Callable[[], None]:
    arrays = [api.Array([length]) for length in plan.keys]
    calls = [(api.vector(c_int, [key]), api.vector(c_void_p, [a.handle]), a) for key, a in enumerate(arrays)]
    library = api.library()
    push, pull, push_pull = library.MXKVStorePush, library.MXKVStorePull, library.MXKVStorePushPull

    def exchange() -> None:
        for key, value, _ in calls:
            if plan.fused:
                failed = push_pull(kv.handle, 1, key, 1, key, value, value, 0)
            else:
                failed = push(kv.handle, 1, key, value, 0) or pull(kv.handle, 1, key, value, 0)
            if failed:
                raise api.Error(library.MXGetLastError().decode())

    return exchange


def _stock_exchange(kv: Any, plan: Plan) -> Callable[[], None]:
    from support.stock import ndarray

    arrays = [ndarray(np.zeros(length, "f")) for length in plan.keys]

    def exchange() -> None:
        for key, array in enumerate(arrays):
            if plan.fused:
                kv.mxnet.pushpull(key, array)
            else:
                kv.mxnet.push(key, array)
                kv.mxnet.pull(key, array)

    return exchange


def train(plan: Plan, kv: Any) -> float:
    """Returns the median step, in milliseconds."""
    if plan.store == "dist_async":
        kv.set_optimizer("sgd", {})
    for key, length in enumerate(plan.keys):
        kv.init(key, np.zeros(length, "f"))
    exchange = (_stock_exchange if plan.stock else _our_exchange)(kv, plan)
    rng, ends = random.Random(plan.seed + kv.rank), []
    kv.barrier()
    for step in range(plan.steps):
        is_slow = kv.rank == plan.slow_rank and (step + 2) % plan.slow_every == 0
        time.sleep((plan.compute_ms * rng.uniform(1 - JITTER, 1 + JITTER) + is_slow * plan.slow_ms) / 1000)
        exchange()
        kv.wait()
        ends.append(time.perf_counter())
    kv.barrier()
    return 1000 * float(statistics.median(np.diff(ends[WARM_UP_STEPS:])))
