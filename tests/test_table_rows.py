"""Which ids get a row, what it first holds, and when it goes."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from support import api
from support.api import refusal
from support.cluster import wait_until
from support.faults import await_files, resident_bytes, spare_memory
from support.tables import Table, step

SGD = ("sgd", {"learning_rate": 1})


@pytest.fixture
def kv():
    with closing(api.Store("local")) as store:
        yield store


def test_first_values_follow_their_distribution_and_depend_only_on_the_seed_and_the_id(kv):
    ids = np.arange(20_000)
    normal = Table(kv, "normal", 5, seed=1, init_mean=3, init_std=2).read(ids)
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.03)
    assert np.abs(np.corrcoef(np.hstack([normal[1:], normal[:-1]]).T) - np.eye(10)).max() < 0.03
    uniform = Table(kv, "uniform", 5, init="uniform", init_low=-1, init_high=3).read(ids)
    assert np.histogram(uniform, 4, (-1, 3))[0] == pytest.approx([25_000] * 4, rel=0.03)
    assert (Table(kv, "same", 5, seed=1, init_mean=3, init_std=2).use(ids[::-1])[::-1] == normal).all()
    assert (Table(kv, "a", 5).read(ids[:9]) != Table(kv, "b", 5).read(ids[:9])).all()


def test_evaluation_creates_nothing_and_may_read_zeros(kv):
    table = Table(kv, "t", 1, SGD, init="constant", init_value=4, absent="zeros")
    table.train([1])
    assert table.read([1, 2]).ravel().tolist() == [3, 0]
    assert table.ids() == [1]


def test_an_id_is_admitted_at_its_nth_sighting_by_any_worker(cluster):
    def work(kv):
        table = Table(kv, "t", 1, SGD, init="constant", admit_after=3)
        table.train([1, 2, 2] if kv.rank else [1, 2, 3])
        table.read([1, 1, 1])
        seen = [table.ids(), table.stats()["candidates"]]
        kv.barrier()
        table.train([1] if kv.rank else [])
        return [*seen, table.ids(), table.read([1, 2, 3]).ravel().tolist()]

    assert cluster.run(work, servers=2).results == [[[2], 2, [1, 2], [-0.5, -1.5, 0]]] * 2


def test_candidates_are_bounded_and_the_latest_are_kept(kv):
    table = Table(kv, "t", 1, admit_after=2, max_candidates=100)
    table.use(range(10_000))
    assert table.stats()["candidates"] <= 100
    table.use([0, 9990])
    assert table.ids() == [9990]


@pytest.mark.parametrize("count", [3, 400_000])
def test_a_row_expires_after_n_steps_unused_and_starts_afresh(kv, count):
    table = Table(kv, "t", 1, SGD, init="constant", expire_after=3)
    table.train(range(count))
    for _ in range(2):
        table.train([0])
    assert (table.stats()["rows"], table.read([1]).item()) == (count, -1)
    table.train([0])
    assert (table.ids(), table.read([1]).item()) == ([0], 0)
    assert table.train([0, 1]).ravel().tolist() == [-4, 0]
    for _ in range(3):
        table.train([0, 1])
    assert (table.stats()["rows"], table.stats()["expired"]) == (2, count - 1)


def test_a_cap_evicts_the_least_used_on_every_server(cluster):
    def work(kv):
        table = Table(kv, "t", 1, SGD, init="constant", max_rows=1000)
        hot = range(400)
        for number in range(1, 41):
            table.train([*hot, *hot, *range(1000 * number, 1000 * number + 200)])
        return table.stats(), np.unique(table.read(hot)).tolist()

    ((stats, hot),) = cluster.run(work, workers=1, servers=3).results
    assert (stats["rows"], stats["created"], stats["evicted"], hot) == (1000, 8400, 7400, [-80])


def test_a_cap_on_bytes_counts_the_optimizers_state(kv):
    table = Table(kv, "t", 16, ("adam", {}), max_bytes=20 << 20)
    table.use(range(150_000))
    assert 18 << 20 < table.stats()["bytes"] <= 20 << 20


def test_a_full_table_can_refuse_and_keeps_its_rows(kv):
    table = Table(kv, "t", 1, SGD, init="constant", max_rows=2, when_full="refuse")
    table.train([1, 2])
    assert "refuses the id 3: it has its share of the cap of 2 rows" in refusal(table.use, [1, 3])
    assert api.library().KVScopeGetLastErrorKind() == 4
    assert table.train([1, 2]).ravel().tolist() == [-1, -1]
    table.remove([2])
    table.use([3])
    assert table.ids() == [1, 3]


def test_an_endless_stream_of_new_ids_under_a_cap_holds_memory_flat(kv):
    table = Table(kv, "t", 16, SGD, max_rows=20_000, admit_after=2, max_candidates=20_000, init="constant")
    sizes = []
    for number in range(120):
        ids = np.arange(10_000 * number, 10_000 * (number + 1))
        table.train(np.concatenate([ids, ids[::2]]))
        sizes.append((table.stats()["bytes"], resident_bytes(os.getpid())))
    assert table.stats()["evicted"] == 580_000
    assert sizes[-1][0] < 1.05 * sizes[40][0]
    assert sizes[-1][1] < sizes[40][1] + (4 << 20)


def test_a_server_at_its_memory_limit_refuses_or_evicts_and_goes_on(cluster):
    def work(kv):
        refusing = Table(kv, "refusing", 256, SGD, init="constant")
        evicting = Table(kv, "evicting", 256, SGD, init="constant", when_full="evict")
        for table in (refusing, evicting):
            table.train(range(2000))
        table.stats()
        Path("ready").touch()
        wait_until(lambda: os.path.exists("limited"))
        error = refusal(lambda: [refusing.use(range(1000 * n, 1000 * (n + 1))) for n in range(400)])
        assert "out of memory" in refusal(kv.set_key_optimizer, ["evicting", "refusing"], "adam", {})
        for n in range(20):
            evicting.train(range(1000 * n, 1000 * (n + 1)))
        refusing.train([5])
        return error, evicting.stats()["evicted"], refusing.read([5])[0, 0]

    job = cluster.start(work, workers=1, servers=1, env={"KVSCOPE_SHM": "0"})
    await_files(job, "ready")
    with spare_memory(160 << 20, job["server0"].process.pid):
        (job.directory / "limited").touch()
        wait_until(lambda: job["worker0"].status is not None)
    ((error, evicted, value),) = job.wait().results
    assert '"refusing": it is full at' in error
    assert "out of memory" in error
    assert evicted > 0
    assert value == -2


def test_an_optimizer_that_one_server_has_no_memory_for_is_set_on_none(cluster):
    def work(kv):
        table = Table(kv, "t", 256, SGD, init="constant")
        table.use(range(40_000))
        Path("ready").touch()
        wait_until(lambda: os.path.exists("limited"))
        error = refusal(kv.set_key_optimizer, ["t"], "adam", {})
        table.train(range(100))
        return error, np.unique(table.read(range(100))).tolist()

    job = cluster.start(work, workers=1, servers=2, env={"KVSCOPE_SHM": "0"})
    await_files(job, "ready")
    with spare_memory(60 << 20, job["server1"].process.pid):
        (job.directory / "limited").touch()
        [(error, values)] = job.wait().results
    assert ('server1: the table "t": out of memory' in error, values) == (True, [-1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_updates_too_small_for_16_bits_add_up_on_average(kv, dtype):
    table = Table(kv, "t", 33, SGD, init="constant", init_value=1, dtype=dtype)
    for _ in range(100):
        table.train(range(200), [[1e-4] * 16 + [-1e-4] * 16 + [0]])
    rows = table.read(range(200))
    assert (rows[:, :16].mean(), rows[:, 16:32].mean()) == pytest.approx((0.99, 1.01), abs=6e-4)
    assert (rows[:, 32] == 1).all()
    assert not (rows.view("uint32") & (0x1FFF if dtype == "float16" else 0xFFFF)).any()
    wide = Table(kv, "wide", 33)
    wide.use(range(200))
    assert wide.stats()["bytes"] - table.stats()["bytes"] == pytest.approx(200 * 64, abs=2000)


def test_rows_can_be_set_with_fresh_state_and_removed(cluster):
    def work(kv):
        table = Table(kv, "t", 300, ("sgd", {"learning_rate": 1, "momentum": 0.5}), admit_after=9)
        ids = np.arange(8000, dtype="uint64") * np.uint64(2**51)
        table.set_rows(ids, np.ones((8000, 300)) * np.arange(8000)[:, None])
        table.train(ids[:2])
        table.set_rows(ids[:1], np.zeros((1, 300)))
        table.train(ids[:2])
        table.remove(ids[3:7999])
        step(table)
        return table.ids(), table.read(ids[[0, 1, 2, 7999]])[:, -1].tolist()

    ((ids, values),) = cluster.run(work, workers=1, servers=2).results
    assert (ids, values) == ([7999 * 2**51, 0, 2**51, 2**52], [-1, -1.5, 2, 7999])
