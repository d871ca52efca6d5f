"""The Python package against stock MXNet: the same scripts on both, and both in one process."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from support import traces
from support.cluster import OURS, STOCK
from support.package import SETTINGS

PROFILING = """
import mxnet as mx
import json

kv = mx.kv.create("dist_sync")
mx.profiler.set_config(filename="server.json", profile_all=True, profile_process="server")
mx.profiler.set_config(filename=f"rank{kv.rank}_worker.json", profile_all=True, profile_process="worker")
for process in ("server", "worker"):
    mx.profiler.set_state(state="run", profile_process=process)

size = (1200, 1200)
kv.init("99", mx.nd.ones(size))
kv.set_optimizer(mx.optimizer.create("sgd"))
weights = mx.nd.zeros(size, dtype="float32")
for _ in range(10):
    kv.push("99", mx.nd.ones(size, dtype="float32") * (kv.rank + 1))
    kv.pull("99", out=weights)
    mx.nd.waitall()

for process in ("server", "worker"):
    mx.profiler.set_state(state="stop", profile_process=process)
final = weights.asnumpy()
if kv.rank == 0:
    parsed = [json.load(open(f"rank{r}_{node}.json")) for r in (0, 1) for node in ("server", "worker")]
"""


def test_the_profiling_scenario_runs_with_only_the_import_changed(cluster):
    def start(kind, source):
        def work():
            names, failure = {}, None
            try:
                exec(source, names)
            except (OSError, ValueError) as error:
                failure = error
            names["kv"]._barrier()
            del names["kv"]
            return names["final"], failure

        nodes = {"workers": [kind] * 2, "servers": [kind] * 2, "scheduler": kind}
        return cluster.start(work, store=None, env=SETTINGS, **nodes)

    stock, ours = start(STOCK, PROFILING), start(OURS, PROFILING.replace("import mxnet", "import kvscope"))
    # Stock's files are not JSON until a dump, so only its weights count.
    for (weights, failure), (expected, _) in zip(ours.wait().results, stock.wait().results, strict=True):
        assert failure is None
        np.testing.assert_allclose(weights, expected, rtol=1e-6)
    files = [ours.directory / f"rank{rank}_{node}.json" for rank in (0, 1) for node in ("server", "worker")]
    assert [len(traces.pushed_rounds(file)) for file in files] == [10] * 4


def local_script(mx):
    """Uses much of what the package mirrors, and returns what it saw."""
    a, whole = mx.nd.array(np.arange(1, 7).reshape(3, 2), mx.cpu()), mx.nd.array([7, -7], dtype="int32")
    seen = [
        a + 1,
        2 - a,
        a * a,
        6 / a,
        -a / 4,
        a - a[0],
        a[1:],
        whole / 2,
        mx.nd.full((2,), 3, dtype="float16") * 0.5,
    ]
    seen += [mx.nd.array(whole), np.float32(2) * a, a == 3, a != a[0]]
    schedules = mx.lr_scheduler
    optimizers = [getattr(mx.optimizer, name)() for name in OPTIMIZERS] + [
        mx.optimizer.create(
            "SGD", learning_rate=0.5, momentum=0.9, wd=0.1, clip_gradient=None, lr_scheduler=schedule
        )
        for schedule in (
            None,
            schedules.FactorScheduler(1, 0.5),
            schedules.MultiFactorScheduler([1, 2], 0.1),
            schedules.PolyScheduler(5, base_lr=0.5, pwr=3),
            schedules.CosineScheduler(5, base_lr=0.5, final_lr=0.1),
        )
    ]
    for optimizer in optimizers:
        kv, outs = mx.kvstore.create("local"), [mx.nd.zeros((3, 2)) for _ in range(2)]
        optimizer.set_lr_mult({4: 2})
        kv.set_optimizer(optimizer)
        kv.init([3, 4], [a, a * 2])
        for _ in range(3):
            kv.push([3, 4], [[a, a], [a / 3]])
            kv.pull([3, 4], out=outs)
            mx.nd.waitall()
        seen += outs

    kv, rows = mx.kv.create("local"), mx.nd.sparse.zeros("row_sparse", (3, 2))
    kv.init("table", mx.nd.sparse.row_sparse_array((a, [0, 1, 2]), shape=(3, 2)))
    kv.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    kv.push("table", mx.nd.sparse.row_sparse_array(([[1, 1]], [2]), shape=(3, 2)))
    kv.row_sparse_pull("table", out=rows, row_ids=mx.nd.array([2, 0, 2], dtype="int64"))
    return [array.asnumpy() for array in (*seen, rows, rows.indices, rows.data)]


OPTIMIZERS = [
    "SGD",
    "NAG",
    "Signum",
    "DCASGD",
    "Adam",
    "Adamax",
    "FTML",
    "AdaGrad",
    "AdaDelta",
    "RMSProp",
    "Ftrl",
    "LAMB",
    "Test",
]


def train(mxnet, kvstore, shards, seed):
    """Trains a small network on some of the two shards of the data."""
    data = np.random.default_rng(0).normal(size=(2, 8, 1, 6, 6))[shards].reshape(-1, 1, 6, 6)
    mxnet.random.seed(seed)
    net = mxnet.gluon.nn.Sequential()
    net.add(mxnet.gluon.nn.Conv2D(8, 3, activation="tanh"), mxnet.gluon.nn.Dense(1))
    net.initialize()
    net(mxnet.nd.array(data)).wait_to_read()
    settings = {"learning_rate": 0.05, "momentum": 0.9}
    trainer = mxnet.gluon.Trainer(net.collect_params(), "sgd", settings, kvstore=kvstore)
    # A step without gradients, in which the store gives every worker rank 0's weights.
    trainer.step(16, ignore_stale_grad=True)
    for _ in range(10):
        with mxnet.autograd.record():
            loss = (net(mxnet.nd.array(data)) - mxnet.nd.array(data[:, 0, 0, :1])) ** 2
        loss.backward()
        trainer.step(16)
    return np.concatenate([value.data().asnumpy().ravel() for value in net.collect_params().values()])


@pytest.fixture(scope="module")
def both(module_cluster):
    def work():
        import mxnet

        import kvscope.mxnet

        rank = mxnet.kv.create("kvscope").rank
        return {
            "trained": [train(mxnet, name, [rank], seed=rank) for name in ("kvscope", "KVScope")],
            "alone": train(mxnet, None, [0, 1], seed=0),
            "scripts": rank == 0 and [local_script(kvscope), local_script(mxnet)],
        }

    # On one worker MXNet's functions are global before ours load, as some of its extensions arrange.
    stock = Path(importlib.util.find_spec("mxnet").origin).with_name("libmxnet.so")
    preload = {"worker0": {"LD_PRELOAD": str(stock)}}
    return module_cluster.run(work, store=None, env=SETTINGS, node_env=preload).results


def test_gluon_trainers_reach_the_weights_of_one_process_with_all_the_data(both):
    for seen in both:
        for weights in seen["trained"]:
            np.testing.assert_allclose(weights, seen["alone"], atol=1e-5)


def test_a_script_gives_the_same_values_on_either_package(both):
    for place, (ours, stock) in enumerate(zip(*both[0]["scripts"], strict=True)):
        assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype), place
        np.testing.assert_allclose(ours, stock, rtol=1e-5, atol=1e-6, err_msg=f"value {place}")
