"""Jobs whose nodes, names or pushes come late, as MXNet's users are used to."""

import time

import pytest

from support.cluster import OURS, STOCK
from support.faults import HOLD, await_output, one_round, ones
from support.hosts import with_names


@pytest.mark.both_transports
def test_a_stock_worker_may_run_far_ahead_with_one_key(cluster):
    def work(kv):
        kv.init(0, 0 * ones(1))
        kv.set_optimizer("sgd", {"learning_rate": 1})
        kv.barrier()
        time.sleep(0.5 * kv.rank)
        for _ in range(300):
            kv.push(0, ones(1))
        return kv.pull(0).tolist()

    assert cluster.run(work, workers=[STOCK, STOCK]).results == [[-600], [-600]]


def test_a_full_queue_lets_through_the_push_that_its_round_waits_for(cluster):
    def work(kv):
        kv.init(0, 0 * ones(1 << 18))
        kv.init(1, ones(1))
        kv.set_optimizer("test", {})
        kv.barrier()
        if kv.rank:
            kv.pushpull(1, ones(1))
        for _ in range(262):
            kv.push(0, ones(1 << 18))
        if not kv.rank:
            kv.pushpull(1, ones(1))
        return kv.pull(0)[-1]

    assert cluster.run(work, workers=[STOCK, OURS], servers=1).results == [524, 524]


def test_the_schedulers_name_may_resolve_only_after_the_nodes_have_started(cluster, tmp_path):
    hosts = tmp_path / "hosts"
    env = {"DMLC_PS_ROOT_URI": "scheduler.test", "DMLC_NODE_HOST": ""}
    job = cluster.start(one_round, servers=1, env=env, wrapper=with_names(hosts))
    for node in job.nodes.values():
        await_output(node, "trying again")
    hosts.write_text("127.0.0.1 scheduler.test\n")
    assert job.wait().results == [[2] * 4] * 2


def test_with_no_timeout_a_job_waits_and_says_for_whom(cluster):
    env = {"KVSCOPE_CONNECT_TIMEOUT": "0", "KVSCOPE_STALL_WARNING": "0.2"}
    node_env = {
        "scheduler": {"HELD_BY": "scheduler may start"},
        "worker0": {"DMLC_WORKER_ID": "0"},
        "worker1": {"HELD_BY": "data is ready"},
    }
    job = cluster.start(one_round, env=env, node_env=node_env, wrapper=HOLD)
    await_output(job["server0"], "still waiting for the scheduler")
    (job.directory / "scheduler may start").touch()
    await_output(job["scheduler"], "still missing 1 of 2 workers (worker1)", times=12)
    (job.directory / "data is ready").touch()
    assert job.wait().results == [[2] * 4] * 2


@pytest.mark.parametrize("scheduler", [STOCK, OURS])
def test_a_mixed_job_ranks_hosts_as_ps_lite_does(cluster, scheduler):
    node_env = {f"worker{at}": {"DMLC_NODE_HOST": f"127.0.0.{host}"} for at, host in enumerate([2, 4, 3])}
    job = cluster.run(lambda kv: kv.rank, workers=3, servers=[STOCK], scheduler=scheduler, node_env=node_env)
    assert job.results == [2, 0, 1]
