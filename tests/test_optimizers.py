"""Every optimizer and schedule gives the weights on our servers that it gives on MXNet's."""

import functools

import numpy as np
import pytest

from support.cluster import OURS, STOCK
from support.training import SPLIT_EARLY, Case, relative_difference, train_all

COMMON = {"learning_rate": 0.07, "wd": 0.03, "rescale_grad": 0.6, "clip_gradient": 1.1}
BETAS = {"beta1": 0.8, "beta2": 0.95}
MOMENTUM = {"momentum": 0.8}
OWN_SETTINGS = {
    "sgd": MOMENTUM,
    "ccsgd": MOMENTUM,
    "nag": MOMENTUM,
    "signum": {"momentum": 0.7, "wd_lh": 0.02},
    "dcasgd": {"lamda": 0.5},
    "test": {},
    "adam": {**BETAS, "epsilon": 1e-3},
    "adamax": BETAS,
    "nadam": {**BETAS, "epsilon": 1e-3, "schedule_decay": 0.3},
    "ftml": {**BETAS, "epsilon": 1e-3},
    "adagrad": {"eps": 1e-2},
    "adadelta": {"rho": 0.8, "epsilon": 1e-3},
    "rmsprop": {"gamma1": 0.8, "epsilon": 1e-3, "clip_weights": 0.9},
    "ftrl": {"lamda1": 0.3, "beta": 0.7},
    "lars": {**MOMENTUM, "eta": 0.4, "eps": 0.1},
    "lamb": {**BETAS, "epsilon": 1e-3},
    "lbsgd": MOMENTUM,
}
SCHEDULES = {
    "factor": {"step": 2, "factor": 0.5, "stop_factor_lr": 0.012},
    "multifactor": {"step": [2, 5], "factor": 0.3},
    "poly": {"max_update": 7, "pwr": 3, "final_lr": 0.004},
    "cosine": {"max_update": 7, "final_lr": 0.004},
}


def case(optimizer, changes=(), **options):
    return Case(optimizer, {**COMMON, **OWN_SETTINGS.get(optimizer, {}), **dict(changes)}, **options)


def schedule(name, **warmup):
    parts = {f"lr_scheduler.{part}": value for part, value in {**SCHEDULES[name], **warmup}.items()}
    return {"lr_scheduler": name, **parts}


def large_batch(strategy, **options):
    settings = {"batch_scale": 2, "warmup_strategy": strategy, "warmup_epochs": 2, "updates_per_epoch": 3}
    # A stock server overwrites LBSGD's first gradient with its second, so the two are made equal.
    return case("lbsgd", settings, stutters=True, **options)


CASES = {
    **{name: case(name) for name in OWN_SETTINGS},
    **{f"{name}-defaults": Case(name) for name in OWN_SETTINGS if name != "lars"},
    # At the default rate LARS hardly moves.
    "lars-defaults": Case("lars", {"learning_rate": 5}),
    **{f"{name}-no-momentum": case(name, {"momentum": 0}) for name in ("sgd", "nag", "lars")},
    "signum-no-momentum": case("signum", {"momentum": 0, "wd_lh": 0}),
    "rmsprop-centered": case("rmsprop", {"centered": True, "gamma2": 0.6}),
    "lamb-lower-bound": case("lamb", {"lower_bound": 20, "bias_correction": False}),
    "lamb-upper-bound": case("lamb", {"upper_bound": 2}),
    "lars-corrected": case("lars", schedule("factor")),
    "lars-uncorrected": case("lars", {**schedule("factor"), "momentum_correction": False}),
    **{f"lbsgd-{strategy}": large_batch(strategy) for strategy in ("linear", "power2", "sqrt", "lars")},
    "lbsgd-scheduled": case("lbsgd", schedule("cosine")),
    "multipliers": case("sgd", {"lr_mult.#": 0.3, "wd_mult.#": 5}),
    "begin-num-update": case("adam", {**schedule("factor", step=3), "begin_num_update": 4}),
    **{name: case("sgd", schedule(name)) for name in SCHEDULES},
    **{f"{n}-warm-up": case("sgd", schedule(n, warmup_steps=3, warmup_begin_lr=0.01)) for n in SCHEDULES},
    "constant-warm-up": case(
        "adam", schedule("poly", warmup_steps=4, warmup_begin_lr=0.01, warmup_mode="constant")
    ),
    **{f"{name}-sparse": case(name, sparse=True) for name in OWN_SETTINGS if name != "adagrad"},
    **{
        f"{name}-sparse-eager": case(name, {"lazy_update": False}, sparse=True)
        for name in ("sgd", "adam", "lars")
    },
    # On three servers the last gets no rows at all, and the others often get none from one rank.
    "adam-few-rows": case("adam", sparse=True, shapes=[(7, 20)]),
    "sgd-few-rows-eager": case("sgd", {"lazy_update": False}, sparse=True, shapes=[(7, 20)]),
    "sgd-sparse-no-momentum": case("sgd", {"momentum": 0}, sparse=True),
    "lbsgd-sparse-batches": large_batch("lars", sparse=True),
    "adagrad-sparse": case("adagrad", {"wd": 0}, sparse=True),
    "groupadagrad-sparse": case("groupadagrad", {"wd": 0, "eps": 1e-2}, sparse=True),
    "groupadagrad-defaults": Case("groupadagrad", sparse=True),
    **{f"{name}-f64": case(name, dtype="float64") for name in ("sgd", "nag", "adam", "adamax", "nadam")},
    "sgd-sparse-f64": case("sgd", dtype="float64", sparse=True),
    **{f"{name}-f16": case(name, dtype="float16") for name in ("sgd", "nag", "adam")},
    # Multi-precision comes last, since a stock server cannot turn it off.
    **{
        f"{name}-f16-master": case(name, {"multi_precision": True}, dtype="float16")
        for name in ("sgd", "adam", "rmsprop", "lamb")
    },
    "sgd-sparse-f16-master": case("sgd", {"multi_precision": True}, dtype="float16", sparse=True),
}
# What only Python can say. MXNet exempts a bias from weight decay, and LARS does not scale it.
NAMES = {"param_idx2name": {key: "fc_bias" if key % 2 else "fc_weight" for key in range(100)}}
PICKLED_CASES = {
    "named-keys": case("sgd", NAMES),
    "lars-named-keys": case("lars", NAMES),
    "schedule-alone": Case("sgd", schedule("cosine", base_lr=0.2)),
    **{f"{n}-overridden": case("sgd", schedule(n, base_lr=0.2, warmup_steps=2)) for n in SCHEDULES},
    "numpy-scalars": case("sgd", {"rescale_grad": np.float32(2), "clip_gradient": np.int64(3)}),
}
ALL_CASES = PICKLED_CASES | CASES
# Three servers split the larger keys unevenly, and one has no rows of some. The smaller keys stay whole.
SERVERS = [3]
THRESHOLD = 0.7
COMPRESSED = Case("test", shapes=[(5, 7), (29, 11), (1013,)])


def tolerance(name):
    # With master weights only the last rounding can differ. Without, MXNet rounds after every operation.
    if ALL_CASES[name].dtype == "float16":
        return 2**-10 if name.endswith("master") else 8 * 2**-10
    # MXNet's operators hold their settings in f32, whatever the weights are.
    return 1e-6 if ALL_CASES[name].dtype == "float64" else 1e-5


@pytest.fixture(scope="module")
def weights(module_cluster):
    """Every case's weights, from one job for each kind of worker, kind of server and number of servers."""

    @functools.cache
    def job(worker, server, count):
        """A failed job is cached too, so that it runs once and fails all its tests."""

        def work(kv):
            trained = train_all(kv, PICKLED_CASES) if worker == STOCK else {}
            trained |= train_all(kv, CASES, first_key=100)
            if worker == STOCK:
                kv.compress(THRESHOLD)
                trained["2bit"] = COMPRESSED.train(kv, first_key=9000)
            return trained

        nodes = {"workers": [worker] * 2, "servers": [server] * count, "scheduler": server}
        return module_cluster.start(work, env=SPLIT_EARLY, **nodes)

    @functools.cache
    def results(worker, server, count):
        return job(worker, server, count).wait().results

    def of_case(name, worker, server, count):
        first, second = (result[name] for result in results(worker, server, count))
        assert relative_difference(first, second) == 0
        return first

    return of_case


@pytest.mark.parametrize("name", ALL_CASES)
@pytest.mark.parametrize("servers", SERVERS)
def test_stock_workers_get_stock_weights_from_our_servers(weights, servers, name, record_property):
    expected = weights(name, STOCK, STOCK, servers)
    # A stock server whose optimizer raises carries on, with the weights unchanged.
    assert relative_difference(ALL_CASES[name].first_weights(), expected) > 20 * tolerance(name)
    difference = relative_difference(weights(name, STOCK, OURS, servers), expected)
    record_property("relative_difference", difference)
    assert difference <= tolerance(name)


@pytest.mark.parametrize("servers", SERVERS)
def test_two_bit_sums_are_stock_bit_for_bit(weights, servers):
    actual, expected = (weights("2bit", STOCK, server, servers) for server in (OURS, STOCK))
    assert relative_difference(COMPRESSED.first_weights(), expected) > 0.5
    assert [array.tobytes() for array in actual] == [array.tobytes() for array in expected]


def test_our_workers_compress_as_stock_workers_do(cluster, weights):
    def work(kv):
        kv.compress(THRESHOLD)
        return COMPRESSED.train(kv)

    actual = cluster.run(work, servers=3, env=SPLIT_EARLY).results[0]
    assert relative_difference(actual, weights("2bit", STOCK, STOCK, 3)) == 0


@pytest.mark.both_transports
@pytest.mark.parametrize("sparse", [False, True])
def test_large_keys_get_the_same_weights_on_compute_threads(cluster, sparse):
    train = case("adam", sparse=sparse, shapes=[(1201, 1001), (300, 301)], steps=3).train
    inline, threaded = (cluster.run(train, env={"KVSCOPE_SERVER_THREADS": n}).results[0] for n in "02")
    assert relative_difference(threaded, inline) == 0


@pytest.mark.parametrize("name", CASES)
def test_settings_from_c_equal_a_pickle_on_our_servers(weights, name):
    assert relative_difference(weights(name, OURS, OURS, 1), weights(name, STOCK, OURS, 1)) == 0


@pytest.mark.parametrize("name", CASES)
def test_settings_from_c_equal_a_pickle_on_stock_servers(weights, name):
    assert relative_difference(weights(name, OURS, STOCK, 3), weights(name, STOCK, STOCK, 3)) == 0


def test_sgld_adds_independent_normal_noise(cluster):
    rate, decay, size = 0.04, 0.5, 90_001

    def work(kv):
        kv.set_optimizer("sgld", {"learning_rate": rate, "wd": decay, "rescale_grad": 2, "clip_gradient": 3})
        noises = []
        for key in (0, 1):
            kv.init(key, before := np.ones(size, "f"))
            for _ in range(2):
                after = kv.pushpull(key, np.full(size, 5, "f"))
                noises.append((after - (before - rate / 2 * (3 + decay * before))) / rate**0.5)
                before = after
        return noises

    noises = np.array(cluster.run(work, workers=[STOCK], servers=3, env=SPLIT_EARLY).results[0], "float64")
    # Each bound is six standard errors.
    error = 6 / noises.size**0.5
    assert abs(noises.mean()) < error
    assert abs(noises.var() - 1) < error * 2**0.5
    assert abs((noises**4).mean() - 3) < error * 96**0.5
    # Every key, step and server has its own noise, and so do neighbouring elements.
    shards = [noise[start : start + 29_999] for noise in noises for start in (0, 1, 30_000, 60_001)]
    assert np.abs(np.corrcoef(shards) - np.eye(len(shards))).max() < 6 / 29_999**0.5


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("float64", 1e-12)])
def test_adamw_follows_its_formula(cluster, dtype, bound):
    adamw = case("adamw", OWN_SETTINGS["adam"], dtype=dtype)
    rate, decay, rescale, clip, beta1, beta2, epsilon = adamw.settings.values()
    expected = []
    for w in adamw.first_weights():
        w, mean, square = w.astype("float64"), 0, 0
        for step in range(adamw.steps):
            g = np.clip(rescale * sum(adamw.gradient(w.shape, step, rank) for rank in (0, 1)), -clip, clip)
            mean, square = beta1 * mean + (1 - beta1) * g, beta2 * square + (1 - beta2) * g * g
            spread = np.sqrt(square / (1 - beta2 ** (step + 1))) + epsilon
            w = w - rate * (mean / (1 - beta1 ** (step + 1)) / spread + decay * w)
        expected.append(w)
    assert relative_difference(cluster.run(adamw.train, env=SPLIT_EARLY).results[0], expected) < bound


def test_dcasgd_with_momentum_follows_its_formula(cluster):
    # MXNet's own raises an exception, so there is nothing to compare with.
    dcasgd = case("dcasgd", MOMENTUM)
    rate, decay, rescale, clip, lamda, momentum = dcasgd.settings.values()
    expected = []
    for w in dcasgd.first_weights():
        previous, velocity = w, 0
        for step in range(dcasgd.steps):
            g = np.clip(rescale * sum(dcasgd.gradient(w.shape, step, rank) for rank in (0, 1)), -clip, clip)
            velocity = momentum * velocity - rate * (g + decay * w + lamda * g * g * (w - previous))
            previous, w = w, w + velocity
        expected.append(w)
    assert relative_difference(cluster.run(dcasgd.train, env=SPLIT_EARLY).results[0], expected) < 1e-5
