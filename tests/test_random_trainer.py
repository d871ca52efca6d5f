"""A seeded random program of pushes and pulls, checked against NumPy. `KVSCOPE_SEEDS` asks for more."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ctypes import c_int, c_void_p

import numpy as np
import pytest

from support import api
from support.layout import on_hosts

WORKERS, THREADS, STEPS = 3, 2, 150
SEEDS = [pytest.param(0, marks=pytest.mark.quick), *range(1, int(os.environ.get("KVSCOPE_SEEDS", 2)))]
SPLIT_ELEMENTS = 100_000
# In bytes: a sum that is copied, a batch, a range that stays in cache, a shared array, a chunk or
# a compute thread's key, and two chunks. Then a key that is split, and one whose shards have two chunks.
THRESHOLDS = [8, 1 << 10, 4 << 10, 32 << 10, 64 << 10, 256 << 10, 512 << 10, 4 * SPLIT_ELEMENTS, 1 << 20]
TRANSPORTS = {
    "tcp": {"env": {"KVSCOPE_SHM": "0"}},
    "shared memory": {"env": {"KVSCOPE_SHM": "1"}},
    "both": {"env": {"KVSCOPE_SHM": "1"}, "node_env": {"worker1": {"KVSCOPE_SHM": "0"}}},
    "two hosts": {
        "env": {"KVSCOPE_SHM": "1"},
        "node_env": on_hosts((2, 1), (1, 1), node_env={"worker2": {"KVSCOPE_SHM": "0"}})["node_env"],
    },
}


class Twin:
    """One of this worker's arrays, and what it should hold on every worker. Views of it are views of both."""

    def __init__(self, array, model):
        self.array, self.model = array, model

    def view(self, begin, size):
        return Twin(self.array.slice(begin, begin + size), self.model[:, begin : begin + size])


class Program:
    """One thread's keys, arrays and steps, alike on every worker. Integers wrap, so sums are exact."""

    def __init__(self, seed, thread, stores):
        self.random = np.random.default_rng([seed, thread])
        self.rank = stores[0].rank
        self.sizes = [int(bytes // 4 + self.random.integers(-1, 2)) for bytes in THRESHOLDS]
        self.flat = [self.fresh(max(self.sizes) + 3) for _ in range(2)]
        self.keys = {}
        # Both stores use the same numbers, for keys of different sizes.
        for store in stores:
            for at, size in enumerate(self.random.permutation(self.sizes)):
                first = self.fresh(size)
                store.init(100 * thread + at, first.array)
                self.keys[store, 100 * thread + at] = first.model[0]
        self.kept = []

    def fresh(self, size):
        model = self.random.integers(-(1 << 31), 1 << 31, (WORKERS, size), "int32")
        return Twin(api.Array.of(model[self.rank]), model)

    def pick(self, size):
        """An array that is used again, a view that may overlap others, or one that is freed in flight."""
        fitting = [twin for twin in self.kept if twin.model.shape[1] == size]
        match self.random.integers(4):
            case 0 | 1 if fitting:
                return fitting[self.random.integers(len(fitting))]
            case 2:
                flat = self.flat[self.random.integers(2)]
                return flat.view(int(self.random.integers(flat.model.shape[1] - size + 1)), size)
            case choice:
                twin = self.fresh(size)
                self.kept += [twin] * (choice != 3)
                return twin

    def step(self):
        store, key = list(self.keys)[self.random.integers(len(self.keys))]
        size = len(self.keys[store, key])
        pushes, pulls = [(1, 0), (0, 1), (1, 1), (1, 1), (2, 1), (1, 2)][self.random.integers(6)]
        sources = [self.pick(size) for _ in range(pushes)]
        is_in_place = pushes and self.random.integers(2)
        targets = [sources[0] if is_in_place else self.pick(size) for _ in range(min(pulls, 1))]
        targets += [self.fresh(size) for _ in range(pulls - 1)]
        self.kept += targets[1:]
        is_one_call = not (sources and targets) or self.random.integers(2)
        for arrays in [(sources, targets)] if is_one_call else [(sources, []), ([], targets)]:
            self.call(store, key, *arrays)
        if sources:
            self.keys[store, key] = sum(twin.model.sum(0, "int32") for twin in sources)
        for twin in targets:
            twin.model[:] = self.keys[store, key]

    def call(self, store, key, sources, targets):
        groups = [group for group in (sources, targets) if group]
        keys = [part for group in groups for part in (len(group), api.vector(c_int, [key] * len(group)))]
        handles = [api.vector(c_void_p, [twin.array.handle for twin in group]) for group in groups]
        function = "MXKVStore" + "Push" * bool(sources) + "Pull" * bool(targets)
        store.call(function, *keys, *handles, int(self.random.integers(-2, 3)))

    def check(self, twin):
        assert np.array_equal(twin.array.numpy(), twin.model[self.rank])

    def run(self):
        for _ in range(STEPS):
            self.step()
            twins = self.flat + self.kept
            twin = twins[self.random.integers(len(twins))]
            match self.random.integers(8):
                case 0:
                    self.check(twin)
                case 1:
                    twin.model += np.arange(WORKERS, dtype="int32")[:, None]
                    twin.array.view()[:] += self.rank
        for twin in self.flat + self.kept:
            self.check(twin)
        return all(np.array_equal(store.pull(key), value) for (store, key), value in self.keys.items())


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_array_holds_what_numpy_says(cluster, seed, transport):
    def work(first):
        with closing(api.Store("dist_sync")) as second, ThreadPoolExecutor(THREADS) as threads:
            programs = [Program(seed, thread, [first, second]) for thread in range(THREADS)]
            try:
                return list(threads.map(Program.run, programs))
            except AssertionError:
                api.call("KVScopeAbort", "a wrong value")
                raise

    env = {
        **TRANSPORTS[transport]["env"],
        "MXNET_KVSTORE_BIGARRAY_BOUND": str(SPLIT_ELEMENTS),
        "KVSCOPE_SERVER_THREADS": str(seed % 2 * 2),
        "KVSCOPE_IO_THREADS": str(seed % 3),
        "KVSCOPE_DETERMINISTIC": str(seed % 3 == 2),
    }
    job = cluster.run(work, workers=WORKERS, env=env, node_env=TRANSPORTS[transport].get("node_env"))
    assert job.results == [[True] * THREADS] * WORKERS
