"""Schedules and multipliers give MXNet's rates, from the Python package, the C API and a pickle."""

import numpy as np
import pytest

from support.cluster import OURS, STOCK
from support.package import SETTINGS, mx


def decaying(schedule, step, **settings):
    parts = {"lr_scheduler": schedule, "lr_scheduler.step": step, "lr_scheduler.factor": 0.9}
    return {"learning_rate": 1, **parts, **settings}


FRACTIONAL = {
    "epoch": ("sgd", decaying("factor", 60000 / 128, begin_num_update=930)),
    # Ten additions of 1.1 give a little less than 11, so MXNet's tenth decay comes early.
    "rounding": ("sgd", decaying("factor", 1.1)),
    "milestones": ("sgd", decaying("multifactor", [2.75, 3.5, 9.25])),
    "resumed": ("adam", decaying("factor", 2.25, begin_num_update=4.5)),
    "batches": ("lbsgd", {"learning_rate": 1, "batch_scale": 2.5}),
}


@pytest.fixture(scope="module")
def trained(module_cluster):
    def work(kv):
        weights = {}
        for key, (name, optimizer) in enumerate(FRACTIONAL.items()):
            kv.set_optimizer(*optimizer)
            kv.init(key, np.zeros(1, "f"))
            weights[name] = [kv.pushpull(key, np.ones(1, "f"))[0] for _ in range(15)]
        return weights

    jobs = {
        (worker, server): module_cluster.start(work, workers=[worker], servers=[server], scheduler=server)
        for worker in (OURS, STOCK)
        for server in (OURS, STOCK)
    }
    return {kinds: job.wait().results[0] for kinds, job in jobs.items()}


@pytest.mark.parametrize("name", FRACTIONAL)
@pytest.mark.parametrize("kinds", [(OURS, OURS), (STOCK, OURS), (OURS, STOCK)], ids="-".join)
def test_fractional_counts_train_as_on_mxnet(trained, kinds, name):
    expected = trained[STOCK, STOCK][name]
    assert expected[-1] < -1
    np.testing.assert_allclose(trained[kinds][name], expected, rtol=1e-5)


def rates_and_weights(mx):
    """What `learning_rate` says before and after each step, and the weights, under each schedule."""
    schedules = mx.lr_scheduler
    seen = []
    for schedule, begin in [
        (schedules.FactorScheduler(step=60000 / 128, factor=0.5, base_lr=1), 465),
        (schedules.FactorScheduler(1.5, 0.5, 0.1, 2, 3, 0.25, "constant"), 0),
        (schedules.MultiFactorScheduler([3.5, 5], 0.5, 2, 2, 0.25, "linear"), 0),
        (schedules.PolyScheduler(6, 2, 3, 0.1, 2, 0.25, "constant"), 0),
        (schedules.CosineScheduler(6, 2, 0.1, 3, 0.25, "linear"), 0),
    ]:
        optimizer = mx.optimizer.SGD(lr_scheduler=schedule, begin_num_update=begin)
        kv, weight, one = mx.kv.create("local"), mx.nd.zeros(1), mx.nd.ones(1)
        kv.init([0, 1], [weight, weight])
        kv.push(0, weight)
        kv.set_optimizer(optimizer)
        seen.append(optimizer.learning_rate)
        for _ in range(8):
            kv.push(1, [one, one])
            kv.pushpull(0, one, weight)
            seen += [weight.asscalar(), optimizer.learning_rate]
    return seen


def default_rates(mx):
    return {name: mx.optimizer.create(name).learning_rate for name in STOCK_OPTIMIZERS}


STOCK_OPTIMIZERS = [name for name in mx.optimizer.__all__ if name not in ("AdamW", "Optimizer", "create")]


def replaced_multipliers(mx, store_type="local"):
    """Two keys' weights after each change of the multipliers."""
    optimizer = mx.optimizer.SGD(learning_rate=0.5, wd=0.5)
    optimizer.set_lr_mult({1: 0})
    optimizer.set_lr_mult({0: 0})
    kv, weights = mx.kv.create(store_type), [mx.nd.ones(1), mx.nd.ones(1)]
    kv.set_optimizer(optimizer)
    kv.init([0, 1], weights)
    seen = []
    for change, factors in [
        (optimizer.set_wd_mult, {1: 0}),
        (optimizer.set_lr_mult, {}),
        (optimizer.set_wd_mult, {0: 3}),
        (optimizer.set_lr_mult, {1: 0}),
        (optimizer.set_lr_mult, {}),
        (optimizer.set_wd_mult, {}),
    ]:
        change(factors)
        kv.pushpull([0, 1], [mx.nd.ones(1) / kv.num_workers for _ in weights], weights)
        seen.append([weight.asscalar() for weight in weights])
    return seen


@pytest.fixture(scope="module")
def on_mxnet(module_cluster):
    def work(kv):
        import mxnet

        return {
            script.__name__: script(mxnet)
            for script in (rates_and_weights, default_rates, replaced_multipliers)
        }

    return module_cluster.run(work, workers=1, servers=1, env=SETTINGS).results[0]


def test_positional_schedules_give_and_report_mxnets_rates(on_mxnet):
    np.testing.assert_allclose(rates_and_weights(mx), on_mxnet["rates_and_weights"], rtol=1e-6)


def test_learning_rate_is_mxnets_default_or_the_latest_that_was_set(on_mxnet):
    assert default_rates(mx) == on_mxnet["default_rates"]
    optimizer = mx.optimizer.Adam(lr_scheduler=mx.lr_scheduler.PolyScheduler(9, warmup_steps=2))
    assert optimizer.learning_rate == 0
    optimizer.set_learning_rate(0.25)
    assert optimizer.learning_rate == 0.25


def test_later_multipliers_replace_earlier_ones(on_mxnet, cluster):
    def work():
        import kvscope

        return replaced_multipliers(kvscope, "dist_sync")

    for seen in [replaced_multipliers(mx), *cluster.run(work, store=None, env=SETTINGS).results]:
        np.testing.assert_allclose(seen, on_mxnet["replaced_multipliers"], rtol=1e-6)


def test_a_checkpoint_keeps_a_fractional_schedule(tmp_path):
    def train(kv):
        weight = np.zeros(1)
        for _ in range(6):
            kv.pushpull(0, np.ones(1), weight)
        return weight[0]

    saved, loaded = mx.kv.create(), mx.kv.create()
    saved.set_optimizer(mx.optimizer.SGD(lr_scheduler=mx.lr_scheduler.FactorScheduler(2.6, 0.5)))
    for kv in (saved, loaded):
        kv.init(0, np.zeros(1))
    train(saved)
    saved.save_optimizer_states(tmp_path / "states")
    loaded.load_optimizer_states(tmp_path / "states")
    assert train(loaded) == train(saved)
