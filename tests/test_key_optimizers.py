"""Optimizers of single keys, beside the store's."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from support import api
from support.api import refusal
from support.arrays import Rows
from support.checkpoints import load, save, update_count
from support.cluster import STOCK
from support.faults import ones
from support.package import mx

SAMPLE = Path(__file__).parent / "samples" / "checkpoint_v2.safetensors"
SIZE = 150_000
SCHEDULE = {"lr_scheduler": "factor", "lr_scheduler.step": 2, "lr_scheduler.factor": 0.5}
STORES = ("sgd", {"learning_rate": 0.1, "momentum": 0.9})
# What each key should behave as. The first has no optimizer of its own.
OPTIMIZERS = {
    "inherits": STORES,
    "sums": None,
    "adam": ("adam", {"learning_rate": 0.01, **SCHEDULE}),
    "nadam": ("nadam", {}),
    "nadam too": ("nadam", {}),
}


def begin(kv, keys=OPTIMIZERS, *, sets_optimizers=True):
    for key in keys:
        kv.init(key, ones(SIZE))
    if sets_optimizers:
        kv.set_key_optimizer(["sums"], None, {})
        kv.set_key_optimizer(["adam"], *OPTIMIZERS["adam"])
        kv.set_key_optimizer(["nadam", "nadam too"], *OPTIMIZERS["nadam"])
        kv.set_optimizer(*STORES)


def train(kv, steps, keys=OPTIMIZERS):
    for step in steps:
        gradient = np.random.default_rng(step).standard_normal(SIZE, "f") / kv.num_workers
        weights = {key: kv.pushpull(key, gradient).tobytes() for key in keys}
    return weights


@pytest.fixture(scope="module")
def alone():
    """Each key's weights after six steps in a store of its own, under that store's optimizer."""
    weights = {}
    for key, optimizer in OPTIMIZERS.items():
        with closing(api.Store("local")) as kv:
            begin(kv, [key], sets_optimizers=False)
            if optimizer:
                kv.set_optimizer(*optimizer)
            weights |= train(kv, range(6), [key])
    return weights


@pytest.mark.quick
@pytest.mark.parametrize("threads", "02")
def test_each_key_trains_as_in_a_store_of_its_own_and_resumes_on_other_servers(
    cluster, tmp_path, alone, threads
):
    def first(kv):
        begin(kv)
        train(kv, range(3))
        if kv.rank == 0:
            save(kv, tmp_path / "half")
        return train(kv, range(3, 6))

    def resumed(kv):
        begin(kv, sets_optimizers=False)
        kv.set_key_optimizer(["inherits", "sums"], "ftrl", {})
        kv.barrier()
        if kv.rank == 0:
            load(kv, tmp_path / "half")
        kv.barrier()
        return train(kv, range(3, 6))

    env = {"MXNET_KVSTORE_BIGARRAY_BOUND": "1000", "KVSCOPE_SERVER_THREADS": threads}
    results = cluster.run(first, env=env).results + cluster.run(resumed, servers=3, env=env).results
    with closing(api.Store("local")) as kv:
        results.append(resumed_locally(kv, tmp_path / "half"))
    assert [[key for key in alone if weights[key] != alone[key]] for weights in results] == [[]] * 5


def resumed_locally(kv, path):
    begin(kv, sets_optimizers=False)
    load(kv, path)
    return train(kv, range(3, 6))


def changes(kv):
    def step():
        return [float(kv.pushpull(key, ones(1) / kv.num_workers)[0]) for key in (0, 1)]

    for key in (0, 1):
        kv.init(key, 0 * ones(1))
    kv.init(2, np.zeros(1, "int32"))
    kv.set_optimizer("sgd", {"learning_rate": 10})
    kv.set_key_optimizer([1], "sgd", {"learning_rate": 1, "momentum": 0.5})
    seen = [step()]
    refusals = [
        refusal(kv.set_key_optimizer, [1, 9], "sgd", {}),
        refusal(kv.set_key_optimizer, [1, 2], "sgd", {}),
        refusal(kv.set_key_optimizer, [1], None, {"wd": 1}),
        refusal(kv.update_key_optimizer, [0], {"wd": 1}),
        refusal(kv.update_key_optimizer, [1], {"beta1": 1}),
    ]
    kv.update_key_optimizer([1], {"learning_rate": 2})
    kv.update_optimizer({"learning_rate": 20})
    seen.append(step())
    kv.set_key_optimizer([1], "default", {})
    seen.append(step())
    kv.set_optimizer("none", {})
    return [*seen, step()], refusals


def test_a_change_reaches_its_own_keys_and_a_refused_one_none(cluster):
    with closing(api.Store("local")) as kv:
        local = changes(kv)
    causes = ['"9" has not been', "int32", '"wd"', "no optimizer of its own", '"beta1"']
    for seen, refusals in [local, *cluster.run(changes).results]:
        assert seen == [[-10, -1], [-30, -3.5], [-50, -23.5], [1, 1]]
        assert [text for cause, text in zip(causes, refusals, strict=True) if cause not in text] == []


def test_a_mixed_job_refuses_them_by_name(cluster):
    def work(kv):
        kv.init(0, ones())
        return refusal(kv.set_key_optimizer, [0], "sgd", {})

    assert "no stock MXNet nodes" in cluster.run(work, workers=1, scheduler=STOCK).results[0]


def test_a_rate_that_was_used_before_can_be_set_again_by_another_rank(cluster):
    def work(kv):
        kv.init(0, 0 * ones(1))
        if kv.rank == 0:
            kv.set_optimizer("sgd", {"learning_rate": 4})
            kv.update_optimizer({"learning_rate": 1})
            kv.update_optimizer({"learning_rate": 8})
        kv.barrier()
        seen = [kv.pushpull(0, ones(1) / 2)[0] for _ in range(2)]
        if kv.rank == 1:
            kv.update_optimizer({"learning_rate": 1})
        kv.barrier()
        return [*seen, kv.pushpull(0, ones(1) / 2)[0]]

    assert cluster.run(work).results == [[-8, -16, -17]] * 2


@pytest.mark.parametrize("optimizer", ["adam", "ftml", "dcasgd"])
def test_shards_that_have_come_unequally_far_resume_as_they_were(cluster, tmp_path, optimizer):
    shape = (9, 2)

    def push(kv, steps):
        for step in steps:
            # The last server's rows come up only after the save, and the first's in every step.
            ids = [0, *[4][: step % 2], *[8][: step > 4]]
            kv.push(0, Rows(shape, ids, (1 + step) * ones((len(ids), 2))))
        return kv.pull_rows(0, range(9)).tolist()

    def work(kv, resumes):
        kv.init(0, Rows.of(ones(shape)))
        if resumes:
            load(kv, tmp_path / "half")
        else:
            kv.set_optimizer(optimizer, {"learning_rate": 0.1})
            push(kv, range(4))
            save(kv, tmp_path / "half")
        return push(kv, range(4, 8))

    job = {"workers": 1, "servers": 3, "store": "dist_async", "env": {"MXNET_KVSTORE_BIGARRAY_BOUND": "1"}}
    unbroken = cluster.run(lambda kv: work(kv, False), **job).results
    assert cluster.run(lambda kv: work(kv, True), **job).results == unbroken


def sample_store(kv):
    for key in ("inherits", "own", "sums"):
        kv.init(key, 0 * ones(2))
    kv.init("table", Rows.of(0 * ones((2, 1))))


def test_a_checkpoint_of_version_2_still_loads():
    """It is from an asynchronous job with two servers, of which one had updated the table twice."""
    with safe_open(SAMPLE, "numpy") as opened:
        assert opened.metadata()["version"] == "2"
        assert [own["keys"] for own in json.loads(opened.metadata()["key_optimizers"])] == [["sums"], ["own"]]
        assert opened.get_tensor("shards:table").tolist() == [[1, 2, 2, -1], [2, 0, -1, -1]]
    with closing(api.Store("local")) as kv:
        sample_store(kv)
        load(kv, SAMPLE)
        assert [kv.pushpull(key, ones(2))[0] for key in ("inherits", "own", "sums")] == [-3, -42.5, 1]
        assert (kv.pull_rows("table", [0, 1]).tolist(), update_count(kv, "table")) == ([[-2], [0]], 2)


def test_the_package_follows_which_keys_use_which_optimizer():
    def step():
        values = [mx.nd.ones(1) for _ in "abc"]
        kv.pushpull(list("abc"), values)
        return [value.asscalar() for value in values]

    slow, fast = mx.optimizer.SGD(learning_rate=1), mx.optimizer.SGD(learning_rate=10)
    with mx.kv.create("local") as kv:
        kv.init(list("abc"), [mx.nd.zeros(1)] * 3)
        kv.set_optimizer(slow)
        kv.set_optimizer(fast, keys=["b", "c"])
        kv.set_optimizer(None, keys="c")
        seen = [step()]
        fast.set_learning_rate(20)
        seen.append(step())
        kv.reset_optimizer("b")
        fast.set_learning_rate(99)
        slow.set_learning_rate(2)
        seen.append(step())
        kv.set_optimizer(None)
        assert [*seen, step()] == [[-1, -10, 1], [-2, -30, 1], [-4, -32, 1], [1, 1, 1]]
        with pytest.raises(mx.Error, match='"d" has not been initialised'):
            kv.set_optimizer(fast, keys=["a", "d"])


def test_a_key_that_returns_to_the_stores_optimizer_starts_afresh():
    with closing(api.Store("local")) as kv:
        kv.set_optimizer("sgd", {"learning_rate": 1, "momentum": 0.5})
        for key in ("leaves", "stays"):
            kv.init(key, ones())
            kv.push(key, ones())
        kv.set_key_optimizer(["leaves"], None, {})
        kv.set_key_optimizer(["leaves", "stays"], "default", {})
        assert [kv.pushpull(key, ones())[0] for key in ("leaves", "stays")] == [-1, -1.5]


def test_a_change_that_one_server_refuses_is_made_on_none(cluster):
    def work(kv):
        for key in "ab":
            kv.init(key, ones())
        kv.set_key_optimizer(["b"], "sgd", {"learning_rate": 1})
        return refusal(kv.update_key_optimizer, ["a", "b"], {"learning_rate": 9}), kv.pushpull("b", ones())[0]

    [(error, value)] = cluster.run(work, workers=1).results
    assert '"a" has no optimizer of its own' in error
    assert value == 0
