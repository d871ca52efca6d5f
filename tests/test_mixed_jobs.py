"""Jobs in which kvscope's nodes and stock MXNet's work together."""

import numpy as np
import pytest

from support.api import refusal
from support.arrays import Rows
from support.cluster import OURS, STOCK
from support.traces import events, pushed_rounds
from support.training import SPLIT_EARLY, relative_difference

GLUON_STEPS = 25


@pytest.mark.quick
@pytest.mark.parametrize("scheduler", [OURS, STOCK])
@pytest.mark.both_transports
def test_both_kinds_of_worker_train_on_both_kinds_of_server(cluster, perfetto, scheduler):
    sizes = {"small": 7, "other": 9, "sharded": 1001}

    def work(kv):
        kv.set_optimizer("sgd", {"learning_rate": 0.5})
        if kv.rank == 0:
            kv.configure_server_profiler(filename="p.json")
            kv.run_server_profiler(True)
        for key, size in sizes.items():
            kv.init(key, np.arange(size, dtype="f"))
        for _ in range(3):
            for key, size in sizes.items():
                kv.push(key, np.full(size, 1 + kv.rank, "f"))
            weights = {key: kv.pull(key) for key in sizes}
        return kv.rank, weights

    job = cluster.run(
        work,
        scheduler=scheduler,
        servers=[OURS, STOCK],
        workers=[STOCK, OURS] if scheduler == OURS else [OURS, STOCK],
        env=SPLIT_EARLY,
    )
    assert [rank for rank, _ in job.results] == [0, 1]
    for _, weights in job.results:
        for key, size in sizes.items():
            np.testing.assert_array_equal(weights[key], np.arange(size) - 3 * 0.5 * (1 + 2))
    perfetto.load(job.directory / "rank0_p.json")
    peers = perfetto.column("select distinct string_value from args where key = 'args.peer' order by 1")
    assert peers == ["worker0", "worker1"]


def train_gluon(kv):
    """An ordinary Gluon script. Every rank runs all of it, the profiler's calls too."""
    import mxnet as mx

    mx.random.seed(1)
    net = mx.gluon.nn.Sequential()
    table = mx.gluon.contrib.nn.SparseEmbedding(23, 6)
    layers = [mx.gluon.nn.Dense(17, activation="tanh", in_units=12), mx.gluon.nn.Dense(3, in_units=17)]
    net.add(table, *layers)
    net.initialize(mx.init.Xavier())
    tokens = mx.nd.array(np.random.default_rng(kv.rank).integers(23, size=(32, 2)))
    labels = tokens[:, 0] % 3
    settings = {"learning_rate": 0.3, "momentum": 0.8, "wd": 1e-3, "rescale_grad": 1 / 64}
    trainer = mx.gluon.Trainer(
        net.collect_params(), "sgd", settings, kvstore=kv.mxnet, update_on_kvstore=True
    )
    mx.profiler.set_config(filename="gluon.json", profile_all=True, profile_process="server")
    mx.profiler.set_state("run", profile_process="server")
    losses = []
    for _ in range(GLUON_STEPS):
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(net(tokens), labels)
        loss.backward()
        trainer.step(1)
        losses.append(loss.mean().asscalar())
    arrays = [table.weight.row_sparse_data(mx.nd.arange(23))]
    arrays += [parameter.data() for layer in layers for parameter in (layer.weight, layer.bias)]
    weights = [array.asnumpy() for array in arrays]
    mx.profiler.set_state("stop", profile_process="server")
    mx.profiler.dump(profile_process="server")
    return losses, weights


def test_gluon_reaches_stock_weights_on_our_nodes_and_profiles_them(cluster, perfetto):
    ours, stock = (
        cluster.run(train_gluon, workers=[STOCK] * 2, servers=[kind] * 2, scheduler=kind, env=SPLIT_EARLY)
        for kind in (OURS, STOCK)
    )
    for (losses, weights), (_, expected) in zip(ours.results, stock.results, strict=True):
        assert losses[-1] < losses[0] / 4
        assert relative_difference(weights, expected) < 1e-5
    for rank in (0, 1):
        trace = ours.directory / f"rank{rank}_gluon.json"
        assert pushed_rounds(trace) == list(range(1, GLUON_STEPS + 1))
        assert set(perfetto.load(trace).column("select name from slice")) > {"receive", "sum", "update"}
    assert [ours[name].output for name in ("scheduler", "server0", "server1")] == ["", "", ""]


@pytest.mark.parametrize("scheduler", [OURS, STOCK])
def test_our_workers_train_on_three_stock_servers(cluster, scheduler):
    dense = np.linspace(-1, 1, 1013, dtype="f")
    table = np.arange(41 * 5, dtype="float64").reshape(41, 5)

    def work(kv):
        kv.compress(0.75)
        kv.configure_server_profiler(filename="stock.json", profile_all=True)
        kv.run_server_profiler(True)
        kv.init("2bit", np.zeros_like(dense))
        kv.init("scaled", np.ones(7, "float64"))
        kv.init("table", Rows.of(table))
        kv.init("half", np.ones(301, "float16"))
        kv.set_optimizer("sgd", {"learning_rate": 1, "lr_mult.scaled": 0.25})
        for _ in range(4):
            kv.push("2bit", dense * (1 + kv.rank))
            kv.push("scaled", np.ones(7, "float64"))
            kv.push("table", Rows(table.shape, [kv.rank, 40], np.ones((2, 5))))
            got = {"2bit": kv.pull("2bit"), "scaled": kv.pull("scaled")}
            got["table"] = kv.pull_rows("table", [40, 0, 1, 20, 0])
        kv.barrier()
        kv.set_optimizer("sgd", {"learning_rate": 2**-14, "multi_precision": True})
        for _ in range(8):
            got["half"] = kv.pushpull("half", np.ones(301, "float16"))
        kv.run_server_profiler(False)
        kv.call("MXKVStoreSetServerProfilerDump", 1)
        return got

    job = cluster.run(work, servers=[STOCK] * 3, scheduler=scheduler, env=SPLIT_EARLY)
    sent = np.zeros_like(dense)
    for gradient in (dense, 2 * dense):
        residual = np.zeros_like(dense)
        for _ in range(4):
            residual += gradient
            emitted = np.where(abs(residual) >= 0.75, np.copysign(0.75, residual), 0)
            residual -= emitted
            sent += emitted
    for got in job.results:
        np.testing.assert_array_equal(got["2bit"], -sent)
        np.testing.assert_array_equal(got["scaled"], np.full(7, 1 - 4 * 2 * 0.25))
        np.testing.assert_array_equal(got["table"], table[[0, 1, 20, 40]] - [[4], [4], [0], [8]])
        # Each step is too small to change a float16, so only master weights get here.
        np.testing.assert_array_equal(got["half"], np.full(301, 1 - 2**-10))
    for rank in range(3):
        assert any("sgd" in event["name"] for event in events(job.directory / f"rank{rank}_stock.json"))


def test_what_stock_servers_cannot_do_is_refused_before_it_reaches_them(cluster):
    def work(kv):
        kv.init(0, np.zeros(3, "f"))
        refusals = [
            refusal(kv.set_optimizer, "adamw", {}),
            refusal(kv.update_optimizer, {"wd": 1}),
            refusal(kv.init, 1, np.zeros(3, "int32")),
            refusal(kv.configure_server_profiler, filename="a,b.json"),
        ]
        return refusals, kv.pushpull(0, np.ones(3, "f")).tolist()

    [(refusals, value)] = cluster.run(work, workers=1, servers=[STOCK]).results
    assert [text for text in refusals if "server0 is a stock MXNet server" not in text] == []
    assert value == [1, 1, 1]
