"""Jobs in which every node is kvscope's."""

from ctypes import byref, c_int
from pathlib import Path

import numpy as np
import pytest

from support import api
from support.arrays import Rows
from support.cluster import wait_until
from support.traces import events
from support.training import SPLIT_EARLY

pytestmark = pytest.mark.both_transports


def test_names_find_their_values_in_any_order_of_init(cluster):
    sizes = {"a": 4, "b": 4, "wide": 301, "größe": 9}

    def work(kv):
        names = list(sizes)[kv.rank :] + list(sizes)[: kv.rank]
        for name in names:
            kv.init(name, np.full(sizes[name], ord(name[0]) + 1000 * kv.rank, "f"))
        first = {name: kv.pull(name).tolist() for name in names}
        kv.barrier()
        for name in names:
            kv.push(name, np.full(sizes[name], ord(name[0]), "f"))
        return first, {name: kv.pull(name).tolist() for name in names}

    for first, summed in cluster.run(work, workers=3, env=SPLIT_EARLY).results:
        assert first == {name: [ord(name[0])] * size for name, size in sizes.items()}
        assert summed == {name: [3 * ord(name[0])] * size for name, size in sizes.items()}


def resnet50_shapes():
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            convolutions += [(4 * width, channels, 1, 1)] * (block == 0)
            channels = 4 * width
    normalised = [each for shape in convolutions for each in (shape, shape[:1], shape[:1])]
    return [*normalised, (1000, channels), (1000,)]


def bytes_held(cluster, shapes, servers):
    """What each server's trace says that it was given."""

    def work(kv):
        kv.run_server_profiler(True)
        for key, shape in enumerate(shapes):
            kv.init(key, api.Array(shape))
        kv.run_server_profiler(False)

    job = cluster.run(work, workers=1, servers=servers)
    traces = [events(job.directory / f"rank{rank}_profile.json", "request") for rank in range(servers)]
    return [sum(request["args"]["bytes"] for request in trace) for trace in traces]


@pytest.mark.parametrize("servers", [2, 3, 4])
def test_resnet50_is_spread_evenly(cluster, servers):
    held = bytes_held(cluster, resnet50_shapes(), servers)
    assert sum(held) == 4 * 25_557_032
    assert held == pytest.approx([np.mean(held)] * servers, rel=0.1)


def test_a_small_networks_weights_do_not_all_go_to_one_server(cluster):
    assert min(bytes_held(cluster, [(256, 256), (256,)] * 3, 2)) >= 4 * 256 * 256


def test_deterministic_sums_follow_the_ranks_whoever_comes_first(cluster):
    random = np.random.default_rng(0)
    gradients = (random.normal(size=(4, 70_001)) * 10.0 ** random.integers(-3, 4, (4, 70_001))).astype("f")
    orders = [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)]

    def work(kv):
        kv.init("sum", gradients[0])
        kv.init("marker", gradients[0, :1])
        sums = []
        for order in orders:
            for rank in order:
                if rank == kv.rank:
                    kv.push("sum", gradients[rank])
                    # This travels behind the push, so the push has arrived when it returns.
                    kv.pull("marker")
                kv.barrier()
            sums.append(kv.pull("sum").tobytes())
        return sums

    in_rank_order = (gradients[0] + gradients[1] + gradients[2] + gradients[3]).tobytes()
    job = cluster.run(work, workers=4, servers=1, env={"KVSCOPE_DETERMINISTIC": "1"})
    assert [total == in_rank_order for sums in job.results for total in sums] == [True] * 12
    assert len(set(cluster.run(work, workers=4, servers=1).results[0])) > 1


def test_a_value_over_two_gibibytes(cluster):
    size = 2**29 + 1024
    places = [0, 2**28, 2**29 - 1, 2**29, size - 1]

    def work(kv):
        array = api.Array([size])
        kv.init(0, array)
        array.view()[places] = range(1, 6)
        kv.push(0, array)
        array.view()[places] = -1
        kv.pull_into(0, array)
        return array.view()[places].tolist(), np.count_nonzero(array.view().view("int32"))

    assert cluster.run(work, workers=1, servers=1).results == [([1, 2, 3, 4, 5], 5)]


@pytest.fixture(scope="module")
def sums(module_cluster):
    def work(kv):
        summed = {}
        for dtype in ("uint8", "int8", "int32", "int64", "float16", "float64", api.BFLOAT16):
            kv.init(dtype, term(dtype, 0))
            summed[dtype] = kv.pushpull(dtype, term(dtype, kv.rank + 1))
        return summed

    return module_cluster.run(work, workers=3, servers=3, env=SPLIT_EARLY).results


def term(dtype, factor):
    """Multiples of a ramp. The wide integers have more digits than a float of their size holds."""
    values = (np.arange(301) % 20 - (0 if dtype == "uint8" else 10)) * factor
    if dtype == api.BFLOAT16:
        return (values.astype("f").view("uint32") >> 16).astype(dtype)
    return (values * {"int32": 2**24 + 1, "int64": 2**53 + 1}.get(dtype, 1)).astype(dtype)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64", "float16", "float64", api.BFLOAT16])
def test_sums_are_exact_in_every_type(sums, dtype):
    for summed in sums:
        np.testing.assert_array_equal(summed[dtype], term(dtype, 1 + 2 + 3))


@pytest.mark.parametrize(("multi_precision", "expected"), [(False, 1), (True, 1 - 2**-7)])
def test_small_bfloat16_steps_add_up_only_in_master_weights(cluster, multi_precision, expected):
    one = np.full(301, 0x3F80, api.BFLOAT16)

    def work(kv):
        kv.set_optimizer("sgd", {"learning_rate": 2**-11, "multi_precision": multi_precision})
        kv.init(0, one)
        return [kv.pushpull(0, one) for _ in range(8)][-1]

    bits = cluster.run(work, env=SPLIT_EARLY).results[0]
    assert (bits.astype("uint32") << 16).view("f").tolist() == [expected] * 301


@pytest.mark.quick
def test_async_pushes_apply_at_once_and_each_counts(cluster):
    def work(kv):
        kv.set_optimizer("sgd", {"learning_rate": 1})
        kv.init(0, np.zeros(301, "f"))
        alone = kv.pushpull(0, np.ones(301, "f")).tolist() if kv.rank == 2 else None
        kv.barrier()
        for _ in range(50 * (kv.rank + 1)):
            kv.push(0, np.ones(301, "f"))
        kv.wait()
        kv.barrier()
        return alone, kv.pull(0).tolist()

    results = cluster.run(work, workers=3, store="dist_async", env=SPLIT_EARLY).results
    assert results[2][0] == [-1] * 301
    assert [total for _, total in results] == [[-301] * 301] * 3


@pytest.mark.quick
def test_rows_are_summed_over_their_union(cluster):
    def work(kv):
        kv.init(0, Rows.of(np.full((41, 5), 7, "f")))
        tables = []
        for ids in ([kv.rank, 40], [20] * kv.rank):
            kv.push(0, Rows((41, 5), ids, np.full((len(ids), 5), 1 + kv.rank, "f")))
            tables.append(kv.pull_rows(0, [0, 1, 20, 40])[:, 4].tolist())
        return tables

    assert cluster.run(work, env=SPLIT_EARLY).results == [[[1, 2, 0, 3], [0, 0, 2, 0]]] * 2


@pytest.mark.parametrize("leaver", [0, 1])
def test_without_the_exit_barrier_a_worker_leaves_while_another_trains(cluster, leaver):
    def work(kv):
        kv.set_optimizer("sgd", {"learning_rate": 1})
        kv.init(0, np.zeros(1, "f"))
        if kv.rank == leaver:
            kv.call("MXKVStoreSetBarrierBeforeExit", 0)
            kv.push(0, np.ones(1, "f"))
            return None
        wait_until(Path("gone").exists)
        return kv.pushpull(0, np.ones(1, "f")).tolist()

    job = cluster.start(work, store="dist_async")
    wait_until(lambda: job[f"worker{leaver}"].status is not None)
    (job.directory / "gone").touch()
    assert job.wait().results[1 - leaver] == [-2]


def test_dead_nodes_are_counted_by_group(cluster):
    def work():
        kv, count = api.Store("dist_sync"), c_int()

        def dead(group):
            kv.call("MXKVStoreGetNumDeadNode", group, byref(count), 60)
            return count.value

        before = dead(7)
        Path("counted").touch()
        wait_until(lambda: dead(7))
        return before, {group: dead(group) for group in (1, 2, 4, 7, 8, 10)}

    job = cluster.start(work, workers=1, store=None)
    wait_until((job.directory / "counted").exists)
    job["server1"].kill()
    assert job.wait(check=False).results == [(0, {1: 0, 2: 1, 4: 0, 7: 1, 8: 0, 10: 1})]
