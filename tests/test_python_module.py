"""Stock MXNet's Module and FeedForward on the store `kvscope`."""

import numpy as np
import pytest

from support.package import SETTINGS

BATCH = 8
DATA = np.random.default_rng(0).normal(size=(2, BATCH, 5))


def network(mxnet, shards, seed):
    """A linear model, one batch of some of the two shards, and first weights that depend on the seed."""
    data = DATA[shards].reshape(-1, 5)
    batches = mxnet.io.NDArrayIter(data, data[:, :1] * 2 + 1, len(data))
    layer = mxnet.sym.FullyConnected(mxnet.sym.Variable("data"), num_hidden=1, name="fc")
    weight = mxnet.nd.array(np.random.default_rng(seed).normal(size=(1, 5)))
    first = {"fc_weight": weight, "fc_bias": mxnet.nd.full(1, seed)}
    return mxnet.sym.LinearRegressionOutput(layer, name="softmax"), batches, first


def flatten(parameters):
    return np.concatenate([parameters[name].asnumpy().ravel() for name in sorted(parameters)])


def fit_module(mxnet, kvstore, shards, seed, devices=1):
    symbol, batches, first = network(mxnet, shards, seed)
    module = mxnet.mod.Module(symbol, context=[mxnet.cpu(number) for number in range(devices)])
    settings = {"learning_rate": 0.05, "momentum": 0.9}
    module.fit(
        batches, kvstore=kvstore, optimizer_params=settings, arg_params=first, num_epoch=5, eval_metric="mse"
    )
    return flatten(module.get_params()[0])


def fit_feed_forward(mxnet, kvstore, shards, seed):
    symbol, batches, first = network(mxnet, shards, seed)
    model = mxnet.model.FeedForward(symbol, num_epoch=5, arg_params=first, learning_rate=0.05, momentum=0.9)
    model.fit(batches, kvstore=kvstore, eval_metric="mse")
    return flatten(model.arg_params)


@pytest.fixture(scope="module")
def results(module_cluster):
    def work():
        import mxnet
        from mxnet.contrib.svrg_optimization.svrg_module import SVRGModule

        import kvscope.mxnet  # noqa: F401

        store = mxnet.kv.create("kvscope")
        shard = [store.rank], store.rank
        seen = {
            "alone": fit_module(mxnet, None, [0, 1], seed=0),
            "name": fit_module(mxnet, "kvscope", *shard),
            "instance": fit_module(mxnet, store, *shard),
            "two devices": fit_module(mxnet, "KVScope", *shard, devices=2),
            "FeedForward": fit_feed_forward(mxnet, "kvscope", *shard),
        }
        symbol, batches, first = network(mxnet, *shard)
        try:
            module = SVRGModule(symbol, update_freq=2)
            module.fit(batches, kvstore="kvscope", arg_params=first, num_epoch=1, eval_metric="mse")
        except NotImplementedError as error:
            seen["SVRG"] = str(error)
        return seen

    return module_cluster.run(work, store=None, servers=1, env=SETTINGS).results


@pytest.mark.parametrize("way", ["name", "instance", "two devices", "FeedForward"])
def test_workers_reach_the_weights_of_one_process_with_all_the_data(results, way):
    for seen in results:
        np.testing.assert_allclose(seen[way], seen["alone"], atol=1e-5)


def test_a_module_that_needs_more_than_sums_is_told_what_to_use(results):
    assert all("use kvstore='dist_sync'" in seen["SVRG"] for seen in results)
