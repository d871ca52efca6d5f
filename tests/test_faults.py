"""Requests and accidents after which MXNet hangs, crashes or silently gives wrong values."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import api, build
from support.api import refusal
from support.arrays import Rows
from support.cluster import LOOPBACK, OURS, STOCK, environment, wait_until
from support.faults import ones
from support.training import SPLIT_EARLY

pytestmark = pytest.mark.both_transports


@pytest.mark.parametrize("kind", [OURS, STOCK])
def test_a_ranks_second_push_waits_for_the_next_round(cluster, kind):
    def work(kv):
        kv.init(0, ones())
        if kv.rank == 1:
            kv.barrier()
        for _ in range(2):
            kv.push(0, ones() * 10**kv.rank)
        if kv.rank == 0:
            kv.barrier()
        return kv.pull(0).tolist()

    assert cluster.run(work, workers=[kind] * 2).results == [[11] * 4] * 2


def test_a_round_may_mix_push_and_pushpull(cluster):
    def work(kv):
        kv.init(0, ones())
        if kv.rank == 0:
            return kv.pushpull(0, ones()).tolist()
        kv.push(0, ones())
        kv.wait()
        return kv.pull(0).tolist()

    assert cluster.run(work, workers=[STOCK, STOCK, OURS]).results == [[3] * 4] * 3


def test_pushpull_leaves_its_input_alone(cluster):
    def work(kv):
        source = api.Array.of(ones(301))
        kv.init(0, source)
        return kv.pushpull(0, source).tolist(), source.numpy().tolist()

    assert cluster.run(work, env=SPLIT_EARLY).results == [([2] * 301, [1] * 301)] * 2


BAD_REQUESTS = {
    "pull of an unknown key": (lambda kv: kv.pull_into("nowhere", api.Array([4])), ["nowhere"]),
    "push of an unknown key": (lambda kv: kv.push("nowhere", ones()), ["nowhere"]),
    "integer among names": (lambda kv: kv.push(3, ones()), ["string"]),
    "second init": (lambda kv: kv.init("dense", ones(301)), ["dense", "already"]),
    "wrong shape": (lambda kv: kv.push("dense", ones(300)), ["301", "300"]),
    "wrong dtype": (lambda kv: kv.push("dense", np.ones(301)), ["float32", "float64"]),
    "rows of a dense key": (lambda kv: kv.pull_rows("dense", [0]), ["dense"]),
    "pull of a missing row": (lambda kv: kv.pull_rows("table", [0, 41]), ["41"]),
    "pull of a negative row": (lambda kv: kv.pull_rows("table", [-1]), ["-1"]),
    "push of a missing row": (lambda kv: kv.push("table", Rows((41, 5), [0, 77], ones((2, 5)))), ["77"]),
    "push of unsorted rows": (lambda kv: kv.push("table", Rows((41, 5), [40, 0], ones((2, 5)))), ["ascend"]),
    "optimizer on integers": (lambda kv: kv.push("integers", np.ones(301, "int32")), ["SGD", "int32"]),
    "late compression": (lambda kv: kv.compress(0.5), ["before"]),
    "stop command": (lambda kv: kv.send_command(2, ""), ["free the store"]),
}


@pytest.fixture(scope="module")
def after_bad_requests(module_cluster):
    """For each bad request, its error and what the store then held. Last, the result of a good round."""

    def work(kv):
        kv.set_optimizer("sgd", {"learning_rate": 1})
        kv.init("dense", 7 * ones(301))
        kv.init("table", Rows.of(7 * ones((41, 5))))
        kv.init("integers", np.full(301, 7, "int32"))
        outcomes = {}
        for name, (request, _) in BAD_REQUESTS.items():
            error = refusal(lambda request=request: (request(kv), kv.wait()))
            values = [kv.pull("dense"), kv.pull_rows("table", range(41)), kv.pull("integers")]
            outcomes[name] = error, {float(x) for array in values for x in array.flat}
        kv.barrier()
        return outcomes, kv.pushpull("dense", ones(301)).tolist()

    return module_cluster.run(work, env=SPLIT_EARLY).results


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_gets_an_error_and_changes_nothing(after_bad_requests, name):
    for outcomes, next_round in after_bad_requests:
        error, stored = outcomes[name]
        assert all(word in error for word in BAD_REQUESTS[name][1]), error
        assert stored == {7}
        assert next_round == [5] * 301


def test_an_async_push_needs_an_optimizer(cluster):
    def work(kv):
        kv.init(0, 7 * ones())
        kv.push(0, ones())
        error, unchanged = refusal(kv.pull, 0), kv.pull(0).tolist()
        kv.set_optimizer("sgd", {"learning_rate": 1})
        return error, unchanged, kv.pushpull(0, ones()).tolist()

    [(error, unchanged, updated)] = cluster.run(work, workers=1, store="dist_async").results
    assert "needs an optimizer" in error
    assert (unchanged, updated) == ([7] * 4, [6] * 4)


def test_ranks_that_disagree_on_a_shape_are_told_both(cluster):
    def work(kv):
        error = refusal(kv.init, "w", ones(8)) if kv.rank else kv.init("w", ones(4))
        kv.init("next", ones())
        return error, kv.pushpull("next", ones()).tolist()

    _, (error, value) = cluster.run(work).results
    assert all(word in error for word in ('"w"', "(4", "(8", "worker0")), error
    assert value == [2] * 4


def test_a_round_that_a_finished_rank_will_never_join_fails(cluster):
    def work(kv):
        kv.init("w", ones())
        for _ in range(3):
            kv.pushpull("w", ones())
        return refusal(kv.pushpull, "w", ones()) if kv.rank else None

    error = cluster.run(work).results[1]
    assert all(word in error for word in ('"w"', "round 4", "worker0")), error


def test_in_a_mixed_job_a_second_store_is_refused_and_the_first_goes_on(cluster):
    def work(kv):
        error = refusal(api.Store, "dist_sync")
        kv.init(0, ones())
        return error, kv.pushpull(0, ones()).tolist()

    for error, value in cluster.run(work, servers=[STOCK]).results:
        assert "already has a distributed store" in error
        assert value == [2] * 4


def pull_unknown_key(kv):
    import mxnet as mx

    out = mx.nd.zeros(4)
    kv.mxnet.pull(12, out)
    out.wait_to_read()


def push_once(kv):
    kv.init(0, ones())
    kv.pushpull(0, ones())


def set_own_optimizer(kv):
    import mxnet as mx

    # Pickle looks a class up in its module.
    homemade = type("Homemade", (mx.optimizer.SGD,), {"__module__": "__main__"})
    sys.modules["__main__"].Homemade = homemade
    kv.mxnet.set_optimizer(homemade())


def create_second_store(kv):
    type(kv)("dist_sync")


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (pull_unknown_key, "key 12 has not been initialised"),
        (push_once, "needs an optimizer"),
        (set_own_optimizer, "__main__.Homemade"),
        (create_second_store, "second distributed store"),
    ],
)
def test_a_stock_worker_gets_the_reason_and_is_ended(cluster, work, cause):
    job = cluster.run(work, workers=[STOCK], store="dist_async", check=False)
    assert job["worker0"].status == -signal.SIGABRT
    assert cause in job["worker0"].output
    assert [job[name].status for name in ("scheduler", "server0", "server1")] == [1, 1, 1]


def test_a_stock_worker_with_another_shape_is_told_both(cluster):
    def work(kv):
        kv.init(0, ones(4 + 4 * kv.rank))
        kv.pushpull(0, ones(4 + 4 * kv.rank))

    job = cluster.run(work, workers=[OURS, STOCK], check=False)
    assert job["worker1"].status == -signal.SIGABRT
    assert "has 8 elements, but it was initialised with 4" in job["worker1"].output
    assert "worker1" in job["worker0"].output


def train_until_stopped(kv):
    kv.init(0, ones(301))
    Path(f"training{kv.rank}").touch()
    while True:
        kv.pushpull(0, ones(301))


@pytest.mark.parametrize("victim", ["scheduler", "server1", "worker0", "worker1"])
def test_every_survivor_names_a_killed_node(cluster, victim):
    job = cluster.start(train_until_stopped, env=SPLIT_EARLY)
    wait_until(lambda: len(list(job.directory.glob("training*"))) == 2)
    job[victim].kill()
    job.wait(check=False)
    for survivor in job.nodes.keys() - {victim}:
        assert job[survivor].status == 1, job.report()
        assert f"lost {victim}" in job[survivor].output, job.report()


def test_a_worker_that_exits_in_mid_step_ends_the_job(cluster):
    def work(kv):
        kv.init(0, ones())
        if kv.rank == 1:
            sys.exit(3)
        kv.pushpull(0, ones())

    job = cluster.run(work, check=False)
    assert [node.status for node in job.nodes.values()] == [1, 1, 1, 1, 3]
    assert all("worker1" in node.output for node in job.nodes.values() if node.status == 1), job.report()


def test_a_taken_port_is_explained():
    with socket.create_server((LOOPBACK, 0)) as squatter:
        port = str(squatter.getsockname()[1])
        settings = {"ROLE": "scheduler", "NUM_WORKER": "1", "NUM_SERVER": "1"}
        settings |= {"PS_ROOT_URI": LOOPBACK, "PS_ROOT_PORT": port}
        env = environment() | {f"DMLC_{name}": value for name, value in settings.items()}
        ended = subprocess.run([build.COMMAND, "serve"], env=env, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert all(word in ended.stderr for word in (f"{LOOPBACK}:{port}", "in use", "DMLC_PS_ROOT_PORT"))


def test_a_node_advertises_the_address_that_routes_to_the_scheduler(cluster):
    job = cluster.run(push_once, env={"DMLC_NODE_HOST": "", "KVSCOPE_LOG": "info"})
    assert f"listens at {LOOPBACK}:{job['server0'].port}" in job["server0"].output
