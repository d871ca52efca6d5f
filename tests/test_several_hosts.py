"""Jobs on several hosts: each host sums its own workers first, and servers on spare hosts take more."""

import json
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from support import api
from support.arrays import Rows
from support.checkpoints import load, save
from support.cluster import wait_until
from support.command import blamed, report
from support.faults import await_files, expect_failure, observe, ones, traffic
from support.layout import on_hosts
from support.traces import events

pytestmark = pytest.mark.both_transports

SIZE = 1_200_000
PAIRS = on_hosts((2, 1), (2, 1))


def pause(kv):
    kv.barrier()
    Path(f"paused{kv.rank}").touch()
    wait_until(Path("go").exists)


def at_pause(job, workers, look):
    await_files(job, *(f"paused{rank}" for rank in range(workers)))
    seen = look()
    (job.directory / "go").touch()
    return seen


def status(job):
    return {node["node"]: node for node in json.loads(observe(job, "status", "--json").stdout)["nodes"]}


def ramp(rank):
    return (np.arange(SIZE, dtype="f") % 1000) * (rank + 1)


def three_rounds(kv):
    kv.init(0, ones(SIZE))
    total = sum(map(ramp, range(kv.num_workers)))
    is_right = all(np.array_equal(kv.pushpull(0, ramp(kv.rank)), total) for _ in range(3))
    pause(kv)
    return is_right


@pytest.mark.parametrize(
    ("settings", "pushes"),
    [
        pytest.param({}, 1, marks=pytest.mark.quick),
        ({"worker2": {"KVSCOPE_HOST_SUMS": "0"}}, 4),
        ({"server1": {"KVSCOPE_DETERMINISTIC": "1"}}, 4),
    ],
    ids=["summed", "turned off", "deterministic"],
)
def test_a_server_gets_one_push_from_a_host_of_four_workers(cluster, settings, pushes):
    layout = on_hosts((4, 1), (0, 1), node_env=settings)
    job = cluster.start(three_rounds, env={"KVSCOPE_UNEVEN_SHARDS": "0"}, **layout)
    seen = at_pause(job, 4, lambda: traffic(job["server1"], "127.0.0.3"))
    shard = 4 * SIZE // 2
    assert (seen["bytes_in"], seen["bytes_out"]) == ((1 + 3 * pushes) * shard, 3 * pushes * shard)
    assert job.wait().results == [True] * 4


@pytest.mark.parametrize(
    ("hosts", "shares"),
    [
        ([(1, 1)] * 3 + [(0, 1)], [0.2, 0.2, 0.2, 0.4]),
        ([(1, 1)] * 3 + [(0, 1)] * 3, [0, 0, 0, 1 / 3, 1 / 3, 1 / 3]),
    ],
)
def test_spare_servers_hold_more_of_all_but_tables(cluster, hosts, shares):
    table = 3000, 400

    def work(kv):
        for key in range(1, 101):
            kv.init(key, ones(10_000))
        kv.init(101, Rows.of(ones(table)))
        return three_rounds(kv)

    job = cluster.start(work, **on_hosts(*hosts))
    nodes = at_pause(job, 3, lambda: status(job))
    held = [nodes[f"server{rank}"]["bytes"] - 4 * np.prod(table) / len(hosts) for rank in range(len(hosts))]
    assert np.array(held) / (4 * (SIZE + 100 * 10_000)) == pytest.approx(shares, abs=0.005)
    assert job.wait().results == [True] * 3


def test_a_checkpoint_moves_between_even_and_uneven_shards(cluster, tmp_path):
    def train(first, last):
        def work(kv):
            kv.set_optimizer("adam", {"learning_rate": 0.1})
            kv.init(0, ones(SIZE))
            if first and kv.rank == 0:
                load(kv, tmp_path / f"step{first}")
            kv.barrier()
            weights = [kv.pushpull(0, ramp(kv.rank) - 300 * step) for step in range(first, last)][-1]
            if kv.rank == 0:
                save(kv, tmp_path / f"step{last}")
            return weights.tobytes()

        return work

    uneven, even = on_hosts((1, 1), (1, 1), (1, 1), (0, 1)), {"workers": 3}
    cluster.run(train(0, 1), **uneven)
    cluster.run(train(1, 2), **even)
    assert cluster.run(train(2, 3), **uneven).results == cluster.run(train(0, 3), **even).results


def test_rows_can_be_pushed_to_a_key_that_an_even_split_would_cut_between_rows(cluster):
    shape = 128, 10_000

    def work(kv):
        kv.init(0, ones(shape))
        kv.push(0, Rows(shape, [25, 127], ones((2, 10_000))))
        return np.flatnonzero(kv.pull(0).min(1) == 3).tolist()

    assert cluster.run(work, **on_hosts((1, 1), (1, 1), (1, 1), (0, 1))).results == [[25, 127]] * 3


def test_rows_and_dense_values_of_one_host_meet_in_one_round(cluster):
    shape = 1200, 1000

    def work(kv):
        kv.init(0, ones(shape))
        rows = Rows(shape, [kv.rank, 1100], ones((2, 1000)))
        sums = []
        for sparse_ranks in ([0], [0, 1], [0, 1, 2, 3], []):
            kv.push(0, rows if kv.rank in sparse_ranks else ones(shape))
            sums.append(kv.pull(0)[[0, 1, 500, 1100], 7].tolist())
        return sums

    expected = [[4, 3, 3, 4], [3, 3, 2, 4], [1, 1, 0, 4], [4, 4, 4, 4]]
    assert cluster.run(work, **PAIRS).results == [expected] * 4


@pytest.mark.parametrize("ranks", [[0], [0, 1, 2, 3]])
def test_a_refused_push_names_its_key_and_the_next_round_works(cluster, ranks):
    def work(kv):
        kv.init(0, ones(SIZE).astype("int32"))
        kv.set_optimizer("sgd", {})
        kv.barrier()
        if kv.rank in ranks:
            error = api.refusal(kv.pushpull, 0, 9 * ones(SIZE).astype("int32"))
            assert "key 0" in error
            assert "int32" in error
        kv.barrier()
        kv.set_key_optimizer([0], None, {})
        kv.barrier()
        return set(kv.pushpull(0, ones(SIZE).astype("int32")))

    assert cluster.run(work, **PAIRS).results == [{4}] * 4


@pytest.mark.parametrize("leaver", [1, 3])
def test_the_error_names_the_worker_that_has_left(cluster, leaver):
    def work(kv):
        kv.init("weight", ones(SIZE))
        kv.pushpull("weight", ones(SIZE))
        return None if kv.rank == leaver else api.refusal(kv.pushpull, "weight", ones(SIZE))

    errors = cluster.run(work, **PAIRS).results
    del errors[leaver]
    cause = f'round 2 of key "weight" cannot complete, because worker{leaver} has freed its store'
    assert all(cause in error for error in errors), errors


def test_status_and_a_deadlock_name_the_one_worker_that_is_missing(cluster):
    def work(kv):
        kv.init(0, ones(SIZE))
        kv.pushpull(0, ones(SIZE))
        if kv.rank == 3:
            Path("paused").touch()
            wait_until(Path("go").exists)
            kv.barrier()
        kv.pushpull(0, ones(SIZE))

    def missing():
        return [
            round["waiting_for"] for node in status(job).values() for round in node.get("open_rounds", [])
        ]

    job = cluster.start(work, env={"KVSCOPE_DEADLOCK_TIMEOUT": "0.2"}, **PAIRS)
    await_files(job, "paused")
    wait_until(lambda: missing() == [["worker3"]] * 2)
    (job.directory / "go").touch()
    expect_failure(
        job, job.nodes, "deadlocked", "worker2 waits for round 2 of key 0", "worker3 is in a barrier"
    )


def test_the_loss_of_a_server_that_sums_ends_the_job(cluster):
    def work(kv):
        kv.init(0, ones(SIZE))
        while set(kv.pushpull(0, ones(SIZE))) == {4}:
            Path(f"training{kv.rank}").touch()

    job = cluster.start(work, **PAIRS)
    await_files(job, "training0")
    job["server1"].process.send_signal(signal.SIGKILL)
    expect_failure(job, set(job.nodes) - {"server1"}, "lost server1")


def test_traces_and_the_report_name_the_slow_worker_and_not_its_host(cluster, tmp_path):
    def work(kv):
        arrays = [api.Array([100_000]) for _ in range(2)]
        for key, array in enumerate(arrays):
            kv.init(key, array)
        for _ in range(20):
            time.sleep(0.06 if kv.rank == 1 else 0.01)
            for key, array in enumerate(arrays):
                kv.pushpull_into(key, array, array)
            kv.wait()

    cluster.run(work, env={"KVSCOPE_CAPTURE": str(tmp_path / "traces")}, **PAIRS)
    remote = tmp_path / "traces/server1.json"
    served = [event["args"] for event in events(remote, "request") if event["args"]["op"] == "pushpull"]
    assert sorted((each["peer"], each["round"], each["bytes"]) for each in served) == [
        (f"worker{rank}", round, 400_000) for rank in range(4) for round in range(1, 21)
    ]
    for traces in (tmp_path / "traces", remote):
        assert [node for kind, node in blamed(report(traces)) if kind != "pauses" and node] == ["worker1"]


def test_the_report_does_not_call_a_spare_server_hot(cluster, tmp_path):
    def work(kv):
        array = api.Array([SIZE])
        kv.init(0, array)
        for _ in range(30):
            kv.pushpull_into(0, array, array)
        kv.wait()

    layout = on_hosts(*[(1, 1)] * 3, *[(0, 1)] * 3)
    cluster.run(work, env={"KVSCOPE_CAPTURE": str(tmp_path / "traces")}, **layout)
    found = report(tmp_path / "traces")
    assert [server["bytes"] for server in found["servers"]] == [0] * 3 + [4 * SIZE // 3] * 3
    assert "hot_server" not in [kind for kind, _ in blamed(found)]
