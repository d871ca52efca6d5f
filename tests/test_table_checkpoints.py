"""Saving, loading and exporting growing tables."""

import json
import os
import shutil
import signal
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from support import api, build
from support.api import refusal
from support.checkpoints import update_count
from support.faults import ones
from support.tables import EXTREME_IDS, Table, export, load, save

SAMPLES = Path(__file__).parent / "samples"
SGD = ("sgd", {"learning_rate": 1})
SCHEDULE = {"lr_scheduler": "factor", "lr_scheduler.step": 2, "lr_scheduler.factor": 0.5}
NO_DIFFERENCES = {"missing": [], "unexpected": [], "mismatched": []}


@pytest.fixture
def kv():
    with closing(api.Store("local")) as store:
        yield store


def saves_of(path, table):
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["tables"])[table]["saves"]


def row_files(path):
    return sorted(Path(f"{path}.tables").glob("*.rows"))


def model(kv, *, sets_optimizers=True):
    kv.init("dense", ones())
    return [
        Table(kv, "a/../b", 5, sets_optimizers and ("adam", SCHEDULE), admit_after=2, expire_after=2),
        Table(kv, "half", 3, sets_optimizers and ("groupadagrad", {}), dtype="bfloat16"),
    ]


def train(tables, steps):
    for number in steps:
        random = np.random.default_rng([number, tables[0].kv.rank])
        for table in tables:
            ids = [*EXTREME_IDS, *map(int, random.integers(0, 60, 20))]
            table.train(ids, random.standard_normal((len(ids), table.width)))
    return [table.contents() for table in tables]


@pytest.mark.quick
def test_training_goes_on_with_the_same_bits_from_deltas_on_other_numbers_of_servers(cluster, tmp_path):
    path = tmp_path / "model"

    def stretch(steps, *, saves=True):
        def work(kv):
            tables = model(kv, sets_optimizers=steps.start == 0)
            if steps.start and kv.rank == 0:
                assert load(kv, path) == NO_DIFFERENCES
            kv.barrier()
            assert update_count(kv, "half") == steps.start
            for number in steps:
                kv.barrier()
                contents = train(tables, [number])
                if saves and kv.rank == 0:
                    save(kv, path, delta=True)
            kv.barrier()
            return contents

        return work

    unbroken = cluster.run(stretch(range(8), saves=False), servers=1).results
    cluster.run(stretch(range(3)), servers=2)
    cluster.run(stretch(range(3, 5)), servers=3)
    assert [len(each["files"]) for each in saves_of(path, "half")] == [2, 2, 2, 3, 3]
    assert cluster.run(stretch(range(5, 8)), servers=2).results[0] == unbroken[0]


def test_a_delta_holds_only_what_changed_and_a_whole_save_removes_the_older_files(kv, tmp_path):
    path = tmp_path / "model"
    table = Table(kv, "t", 4, SGD, max_rows=10_000)
    table.train(range(10_000))
    save(kv, path, delta=True)
    table.train([1, 2, 3])
    table.train([20_000])
    table.train([30_000])
    table.remove([30_000])
    save(kv, path, delta=True)
    row, preamble = 12 + 16, 48
    sizes = [each["files"][0]["bytes"] for each in saves_of(path, "t")]
    assert sizes == [preamble + 10_000 * row, preamble + 4 * row + 2 * 8]
    save(kv, tmp_path / "elsewhere")
    save(kv, path, delta=True)
    assert (len(saves_of(path, "t")), len(row_files(path))) == (1, 1)
    for _ in range(20):
        table.train(table.ids())
        save(kv, path, delta=True)
    assert len(row_files(path)) == len(saves_of(path, "t")) < 6


@pytest.mark.parametrize("victim", ["worker0", "server1"])
def test_a_kill_in_mid_save_leaves_the_last_checkpoint_whole(cluster, kv, tmp_path, victim):
    path = tmp_path / "model"

    def work(kv):
        table = Table(kv, "t", 1, SGD, init="constant")
        for number in range(3):
            table.train(range(100))
            if number == 2:
                Path("fatal").touch()
            save(kv, path, delta=number == 1)

    preload = {victim: {"LD_PRELOAD": str(build.preload("fatal_sync", tmp_path))}}
    job = cluster.run(work, workers=1, node_env=preload, check=False)
    assert job[victim].status == -signal.SIGKILL
    table = Table(kv, "t", 1)
    load(kv, path)
    assert table.read(range(100)).tolist() == [[-2]] * 100
    save(kv, path, delta=True)
    assert len(row_files(path)) == 5


def test_a_directory_that_the_servers_cannot_see_is_an_error_and_the_job_goes_on(cluster, tmp_path):
    private = tmp_path / "private"
    private.mkdir()

    def work(kv):
        table = Table(kv, "t", 1, SGD, init="constant")
        table.train([1])
        error = refusal(save, kv, private / "model")
        save(kv, tmp_path / "model")
        return error, sorted(os.listdir(private))

    script = 'mount -t tmpfs own "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(private)]
    [(error, left)] = cluster.run(work, workers=1, wrapper=wrapper).results
    assert "must share the directory" in error
    assert "model" not in left


def test_no_damage_to_a_file_of_rows_changes_the_store(kv, tmp_path):
    path = tmp_path / "model"
    kv.init("key", ones())
    first, second = Table(kv, "first", 1, SGD), Table(kv, "second", 2, SGD, admit_after=2)
    first.train([1])
    second.train([1, 1, 2, 2, 3])
    save(kv, path)
    first.train([1, 2])
    kv.push("key", 2 * ones())
    before = first.contents(), second.contents()
    file = max(row_files(path), key=lambda file: file.stat().st_size)
    whole = file.read_bytes()
    flips = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flips, whole[:-1], whole + b"\0", b""]:
        file.write_bytes(damaged)
        error = refusal(load, kv, path)
        assert file.name in error
        assert "damaged" in error
    file.unlink()
    assert f"cannot find {file}" in refusal(load, kv, path)
    assert (first.contents(), second.contents(), kv.pull("key")[0]) == (*before, 2)


def test_a_checkpoint_that_differs_loads_only_on_request_and_lists_what_differs(cluster, kv, tmp_path):
    path = tmp_path / "old"
    for name in ("kept", "dropped", "wider"):
        Table(kv, name, 1, SGD, init="constant").train([1])
        kv.init(f"{name} key", 5 * ones(2))
    save(kv, path)

    def work(kv):
        tables = [
            Table(kv, name, 1 + (name == "wider"), SGD, init="constant")
            for name in ("kept", "added", "wider")
        ]
        for name in ("kept", "added", "wider"):
            kv.init(f"{name} key", ones(2 + (name == "wider")))
        for table in tables:
            table.train([2])
        error, before = refusal(load, kv, path), tables[0].ids()
        found = load(kv, path, partial=True)
        values = [kv.pull(f"{table.name} key")[0] for table in tables]
        return error, before, found, [table.ids() for table in tables], values

    [(error, *rest)] = cluster.run(work, workers=1).results
    assert 'it has the table "dropped"' in error
    assert "strict=False" in error
    found = {
        "missing": ["added key", "added"],
        "unexpected": ["dropped key", "dropped"],
        "mismatched": ["wider key", "wider"],
    }
    assert rest == [[2], found, [[1], [2], [2]], [5, 1, 1]]


def test_named_tables_are_saved_and_loaded_apart_from_the_rest_of_the_store(kv, tmp_path):
    kv.set_optimizer("sgd", {"learning_rate": 1, "momentum": 0.5})
    kv.init("key", 0 * ones(1))
    table, other = (Table(kv, name, 1, SGD, init="constant") for name in ("t", "other"))
    table.train([1])
    save(kv, tmp_path / "model", names=["t"])
    for each in (table, other):
        each.train([1])
    kv.push("key", ones(1))
    assert load(kv, tmp_path / "model", names=["t"]) == NO_DIFFERENCES
    assert [table.read([1]).item(), other.read([1]).item(), kv.pushpull("key", ones(1)).item()] == [
        -1,
        -1,
        -2.5,
    ]
    save(kv, tmp_path / "all")
    assert load(kv, tmp_path / "all", names=["t"]) == NO_DIFFERENCES
    assert 'has "key" too, which this delta would drop' in refusal(
        save, kv, tmp_path / "all", names=["t"], delta=True
    )
    assert 'no key or table "u"' in refusal(save, kv, tmp_path / "model", names=["u"])


def test_a_delta_holds_only_the_counts_towards_admission_that_changed(kv, tmp_path):
    path = tmp_path / "model"
    table = Table(kv, "t", 1, admit_after=3)
    table.use(range(5000))
    save(kv, path)
    table.use([1, 2, 2])
    save(kv, path, delta=True)
    assert saves_of(path, "t")[1]["files"][0]["bytes"] == 48 + 16 + 2 * 12
    load(kv, path)
    table.remove([2])
    table.use([1, 2, 2, 3])
    assert table.ids() == [1]


def test_a_checkpoint_over_the_tables_cap_is_refused(kv, tmp_path):
    with closing(api.Store("local")) as larger:
        Table(larger, "t", 1).use(range(5))
        save(larger, tmp_path / "model")
    Table(kv, "t", 1, max_rows=4)
    assert "its 5 rows are more than its cap of 4" in refusal(load, kv, tmp_path / "model")


def test_a_table_that_resharding_took_over_its_cap_loads_again(cluster, kv, tmp_path):
    path, settings = tmp_path / "model", {"max_rows": 300, "when_full": "refuse"}
    first = Table(kv, "t", 1, **settings)
    first.use(range(300))
    save(kv, path)

    def work(kv):
        table = Table(kv, "t", 1, **settings)
        load(kv, path)
        for new in range(300, 400):
            with suppress(api.Error):
                table.use([new])
        save(kv, path)

    cluster.run(work, workers=1, servers=3)
    load(kv, path)
    assert first.stats()["rows"] > 300


def test_an_export_leaves_out_the_rows_that_go_while_it_runs(cluster, tmp_path):
    def work(kv):
        table = Table(kv, "t", 64, init="constant", init_value=-1)
        ids = np.arange(60_000)
        if kv.rank == 0:
            table.set_rows(ids, np.ones((len(ids), 64)) * ids[:, None])
        kv.barrier()
        if kv.rank == 0:
            export(kv, tmp_path / "served")
        while len(ids) > 1000 and not (tmp_path / "served").exists():
            table.remove(ids[-50:])
            ids = ids[:-50]

    cluster.run(work)
    served = load_file(tmp_path / "served")
    assert len(served["t.ids"]) >= 1000
    assert (served["t.weight"] == served["t.ids"][:, None]).all()


def test_an_export_is_plain_safetensors_in_the_order_of_the_ids(cluster, tmp_path):
    def work(kv):
        tables = (
            Table(kv, "wide", 600, init="uniform"),
            Table(kv, "half", 3, dtype="float16"),
            Table(kv, "empty", 2),
        )
        ids = np.array([*EXTREME_IDS, *range(5, 4000)], "uint64")
        rows = [table.use(ids) for table in tables[:2]]
        export(kv, tmp_path / "served")
        return ids.view("int64"), rows

    [(ids, rows)] = cluster.run(work, workers=1, servers=3).results
    served = load_file(tmp_path / "served")
    for name, expected in zip(("wide", "half"), rows, strict=True):
        np.testing.assert_array_equal(served[f"{name}.ids"], np.sort(ids))
        np.testing.assert_array_equal(served[f"{name}.weight"], expected[ids.argsort()])
    assert (served["half.weight"].dtype, served["empty.weight"].shape) == ("float16", (0, 2))


def sample_tables(kv):
    return [Table(kv, "adam", 3, admit_after=2), Table(kv, "half", 3, dtype="float16", seed=7)]


@pytest.mark.quick
def test_the_version_3_sample_loads_and_exports_as_it_did_when_it_was_written(cluster, tmp_path):
    """Two servers wrote a whole save and a delta. The export is from one more step after them."""
    shutil.copytree(SAMPLES / "checkpoint_v3", tmp_path / "copy")

    def work(kv):
        tables = sample_tables(kv)
        load(kv, tmp_path / "copy" / "model.safetensors")
        for table in tables:
            table.train([*EXTREME_IDS, *range(2, 40)], 0.25)
        export(kv, tmp_path / "again")

    cluster.run(work, workers=1, servers=3)
    again, sample = load_file(tmp_path / "again"), load_file(SAMPLES / "export_v1.safetensors")
    assert list(again) == list(sample)
    for name, tensor in sample.items():
        np.testing.assert_array_equal(again[name], tensor)
