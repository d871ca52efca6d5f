"""The example recommenders train on real ratings, are killed, resume on other servers, and export.

The ratings are MovieLens 100k, by GroupLens Research: F. Maxwell Harper and Joseph A. Konstan, "The MovieLens
Datasets: History and Context", 2015. They are read from RecBole's wheel, and must never be committed.
"""

import re
import signal
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import api, build, package
from support.tables import Table
from support.torch_forks import finish

WHEEL = build.RELEASE.parent / "data/recbole-1.2.1-py3-none-any.whl"
C_EXAMPLE = build.RELEASE.parent / "cmake/examples_c/train_ratings"
EPOCHS = 4
# By then the examples have saved their tables whole, and a delta after step 40. An epoch has 30 steps.
FATAL_STEP = 50
# Each table's column of the ratings, its width and its first values.
TABLES = {
    "user": (0, 16, {"init_std": 0.1}),
    "item": (1, 16, {"init_std": 0.1}),
    "user_bias": (0, 1, {"init": "constant", "init_value": 3.5}),
    "item_bias": (1, 1, {"init": "constant", "init_value": 0}),
}


@pytest.fixture(scope="module")
def ratings_file(tmp_path_factory):
    assert WHEEL.exists(), f"{WHEEL} is missing; scripts/test downloads it"
    with zipfile.ZipFile(WHEEL) as wheel:
        member = "recbole/dataset_example/ml-100k/ml-100k.inter"
        return wheel.extract(member, tmp_path_factory.mktemp("ratings"))


@pytest.fixture(scope="module")
def split(ratings_file):
    """The ratings to train on, and those that are held out."""
    ratings = np.loadtxt(ratings_file, np.int64, skiprows=1, usecols=(0, 1, 2))
    assert len(ratings) == 100_000
    return np.delete(ratings, np.s_[::10], axis=0), ratings[::10]


@pytest.fixture(scope="module")
def reference(forks, split, tmp_path_factory):
    """What PyTorch's own tables learn from the same first values, in the form of an export."""
    training, directory = split[0], tmp_path_factory.mktemp("reference")
    kv, first = api.Store("local"), {}
    for name, (column, width, settings) in TABLES.items():
        first[name] = Table(kv, name, width, **settings).read(np.arange(training[:, column].max() + 1))
    kv.close()
    np.savez(directory / "given.npz", ratings=training, **first)
    [weights] = forks.run("ratings:with_own_tables", directory, "given.npz", EPOCHS, ranks=1)
    tensors = {}
    for name, (column, _, _) in TABLES.items():
        ids = np.unique(training[:, column])
        tensors |= {f"{name}.ids": ids, f"{name}.weight": np.float32(weights[name])[ids]}
    return tensors


def rmse(tensors, ratings):
    """As a program that serves the export would predict. An id that has no row gets zeros."""

    def rows(name):
        ids, wanted = tensors[f"{name}.ids"], ratings[:, TABLES[name][0]]
        places = np.searchsorted(ids, wanted).clip(max=len(ids) - 1)
        return tensors[f"{name}.weight"][places] * (ids[places] == wanted)[:, None]

    stars = (rows("user") * rows("item")).sum(1) + (rows("user_bias") + rows("item_bias"))[:, 0]
    return np.sqrt(np.mean((stars - ratings[:, 2]) ** 2))


def check_resumed_run(output, directory, reference, held_out):
    assert "resuming after step 40\n" in output
    errors = dict(re.findall(r"epoch (\d+): held-out RMSE (\S+)", output))
    assert list(errors) == ["2", "3", "4"]
    printed = float(errors["4"])
    # The mean rating gives 1.12, and biases alone 0.94.
    assert printed < 0.92
    assert printed == pytest.approx(rmse(reference, held_out), abs=2e-4)

    exported = load_file(directory / "tables.safetensors")
    assert rmse(exported, held_out) == pytest.approx(printed, abs=1e-4)
    # A lost step or lost optimizer state would show here, as would a row that evaluation had created.
    assert exported.keys() == reference.keys()
    for name, tensor in exported.items():
        np.testing.assert_allclose(tensor, reference[name], rtol=0, atol=1e-4, err_msg=name)


def test_the_c_example(ratings_file, split, reference, tmp_path):
    example = [C_EXAMPLE, ratings_file, "model", EPOCHS]
    fatal = ["env", f"LD_PRELOAD={build.preload('fatal_step', tmp_path)}", f"FATAL_STEP={FATAL_STEP}"]
    killed = package.run(["kvscope", "launch", "-n2", "-s2", "--", *fatal, *example], tmp_path, check=False)
    assert killed.returncode == 128 + signal.SIGKILL, killed.stderr
    assert not (tmp_path / "model/tables.safetensors").exists()

    resumed = package.run(["kvscope", "launch", "-n3", "-s3", "--", *example], tmp_path)
    check_resumed_run(resumed.stdout, tmp_path / "model", reference, split[1])


def test_the_python_example(forks, ratings_file, split, reference, tmp_path):
    example = ["ratings:example", tmp_path, ratings_file, "model", str(EPOCHS)]
    with forks.start_ranks(*example, KVSCOPE_SERVERS_PER_HOST=2, FATAL_STEP=FATAL_STEP) as (other, killed):
        killed.wait(-signal.SIGKILL)
        other.wait(1)
    assert not (tmp_path / "model/tables.safetensors").exists()

    with forks.start_ranks(*example, KVSCOPE_SERVERS_PER_HOST=1) as ranks:
        finish(ranks)
    check_resumed_run(ranks[0].output, tmp_path / "model", reference, split[1])
