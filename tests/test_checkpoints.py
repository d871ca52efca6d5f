"""A run that resumes from a checkpoint ends on the bits of one that never stopped."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from support import api
from support.arrays import Rows
from support.checkpoints import begin, load, resume, save, train, update_count
from support.cluster import STOCK
from support.faults import ones
from support.training import SPLIT_EARLY, Case
from test_optimizers import CASES, case, schedule

pytestmark = pytest.mark.quick

SAMPLE = Path(__file__).parent / "samples" / "checkpoint_v1.safetensors"
EXACT = {**SPLIT_EARLY, "KVSCOPE_DETERMINISTIC": "1"}
HALF, WHOLE = 3, 8


def unbroken(case, directory):
    def work(kv):
        begin(kv, case)
        train(kv, case, range(HALF), directory / "half")
        return train(kv, case, range(HALF, WHOLE), directory / "unbroken")

    return work


def resumed(case, directory):
    return lambda kv: train(
        kv, case, range(resume(kv, case, directory / "half"), WHOLE), directory / "resumed"
    )


def locally(work):
    with closing(api.Store("local")) as kv:
        return work(kv)


def tensors(path):
    return {name: tensor.tobytes() for name, tensor in load_file(path).items()}


LOCAL_CASES = {name: case for name, case in CASES.items() if name != "lbsgd-sparse-batches"}
LOCAL_CASES |= {"adamw": Case("adamw", {"wd": 0.1}), "sgld": Case("sgld")}


@pytest.mark.parametrize("name", LOCAL_CASES)
def test_a_local_store_resumes(tmp_path, name):
    assert locally(unbroken(LOCAL_CASES[name], tmp_path)) == locally(resumed(LOCAL_CASES[name], tmp_path))
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()


@pytest.mark.parametrize(
    ("case", "servers"),
    [
        (case("adam", schedule("cosine", warmup_steps=2)), 3),
        (case("sgd", {"multi_precision": True, **schedule("factor")}, dtype="float16"), 1),
        (case("adam", schedule("multifactor"), sparse=True), 3),
        (CASES["groupadagrad-sparse"], 3),
        (CASES["nadam"], 2),
        (CASES["lamb"], 2),
    ],
    ids=lambda value: getattr(value, "optimizer", value),
)
def test_a_job_on_two_servers_resumes_on_this_many(cluster, tmp_path, case, servers):
    expected = cluster.run(unbroken(case, tmp_path), env=EXACT).results
    assert cluster.run(resumed(case, tmp_path), servers=servers, env=EXACT).results == expected
    assert tensors(tmp_path / "resumed") == tensors(tmp_path / "unbroken")


def test_a_checkpoint_moves_between_a_job_and_a_local_store(cluster, tmp_path):
    # Each share of this key is several chunks.
    large = case("adam", schedule("poly"), shapes=[(1201, 1001), (3,)])
    [expected] = cluster.run(unbroken(large, tmp_path), workers=1).results
    assert locally(resumed(large, tmp_path)) == expected
    assert locally(unbroken(large, tmp_path)) == expected
    assert cluster.run(resumed(large, tmp_path), workers=1, servers=3).results == [expected]


def test_a_save_shows_one_round_while_others_push_the_next(cluster, tmp_path):
    def work(kv):
        kv.set_optimizer("sgd", {"learning_rate": 1})
        for key in "abc":
            kv.init(key, 0 * ones(301))
        for step in range(1, 21):
            for key in "abc":
                kv.push(key, ones(301))
            if kv.rank == 0:
                save(kv, tmp_path / str(step))
        kv.wait()

    cluster.run(work, env=SPLIT_EARLY)
    for step in range(1, 21):
        saved = load_file(tmp_path / str(step))
        assert {x for key in "abc" for x in saved[f"weight:{key}"]} == {-2 * step}


def sample_store(kv):
    kv.init("dense", np.zeros((2, 3), "f"))
    kv.init("half", np.zeros(2, "float16"))
    kv.init("table", Rows.of(np.zeros((3, 2), "f")))


def sample_step(kv):
    kv.push("dense", ones((2, 3)))
    kv.push("half", np.ones(2, "float16"))
    kv.push("table", Rows((3, 2), [1], ones((1, 2))))


def write_sample(kv, path):
    sample_store(kv)
    kv.set_optimizer("sgd", {"learning_rate": 1, "momentum": 0.5, "multi_precision": True})
    sample_step(kv)
    sample_step(kv)
    save(kv, path)


def test_the_safetensors_package_opens_a_checkpoint(cluster, tmp_path):
    path = tmp_path / "new" / "saved.safetensors"
    cluster.run(lambda kv: write_sample(kv, path), workers=1, env={"MXNET_KVSTORE_BIGARRAY_BOUND": "4"})
    with safe_open(path, "numpy") as opened:
        assert (opened.metadata()["format"], opened.metadata()["version"]) == ("kvscope", "1")
        assert "SGD" in opened.metadata()["optimizer"]
    saved = load_file(path)
    assert saved["weight:dense"].tolist() == [[-2.5] * 3] * 2
    assert saved["state0:dense"].tolist() == [[-1.5] * 3] * 2
    assert saved["weight:table"].tolist() == [[0, 0], [-2.5, -2.5], [0, 0]]
    assert (saved["weight:half"].dtype, saved["master:half"].dtype) == (np.float16, np.float32)
    assert saved["counts:half"].tolist() == [2, 2]


def test_a_checkpoint_of_version_1_still_loads():
    with closing(api.Store("local")) as kv:
        sample_store(kv)
        load(kv, SAMPLE)
        assert update_count(kv, "dense") == 2
        sample_step(kv)
        assert kv.pull("dense").tolist() == [[-4.25] * 3] * 2
        assert kv.pull("half").tolist() == [-4.25] * 2
        assert kv.pull_rows("table", range(3)).tolist() == [[0, 0], [-4.25, -4.25], [0, 0]]


def test_a_store_with_no_optimizer_keeps_every_type(tmp_path):
    values = {dtype: np.arange(5).astype(dtype) for dtype in api.DTYPE_CODES}
    with closing(api.Store("local")) as first, closing(api.Store("local")) as second:
        for dtype, value in values.items():
            first.init(dtype, value)
            second.init(dtype, np.zeros_like(value))
        save(first, tmp_path / "saved")
        load(second, tmp_path / "saved")
        assert all(np.array_equal(second.pull(dtype), value) for dtype, value in values.items())


def test_lbsgd_refuses_to_save_half_a_batch_of_rows(tmp_path):
    error = api.refusal(locally, unbroken(CASES["lbsgd-sparse-batches"], tmp_path))
    assert "LBSGD is in the middle of gathering gradients" in error
    assert not list(tmp_path.iterdir())


def test_stock_servers_are_refused(cluster):
    def work(kv):
        kv.init(0, ones())
        return api.refusal(save, kv, "saved"), kv.pushpull(0, ones()).tolist()

    [(error, total)] = cluster.run(work, workers=1, servers=[STOCK]).results
    assert "stock" in error.lower()
    assert total == [1] * 4
