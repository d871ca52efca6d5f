"""A node that is frozen or cut off ends the job with its name. One that is only slow does not."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from support import wire
from support.cluster import OURS, STOCK, Cluster
from support.faults import (
    HEARTBEAT_SECONDS,
    QUICK_HEARTBEAT,
    expect_failure,
    finish_training,
    ones,
    start_training,
)
from support.hosts import Hosts

pytestmark = pytest.mark.both_transports

NODES = {"scheduler", "server0", "server1", "worker0", "worker1"}


def every_survivor_names_a_frozen_node(cluster, victim, **kinds):
    job = start_training(cluster, QUICK_HEARTBEAT, **kinds)
    job[victim].process.send_signal(signal.SIGSTOP)
    expect_failure(job, NODES - {victim}, f"lost {victim}", "KVSCOPE_HEARTBEAT_TIMEOUT")
    job[victim].process.send_signal(signal.SIGCONT)
    expect_failure(job, [victim])


def a_host_that_is_cut_off_is_named_and_ends_too(cluster):
    with Hosts(sorted(NODES)) as hosts:
        job = start_training(cluster, QUICK_HEARTBEAT, **hosts.options)
        hosts.cut_off("server1")
        expect_failure(job, NODES - {"server1"}, "lost server1", "cut off")
        expect_failure(job, ["server1"], "cut off")


def one_cut_link_ends_the_job_although_the_scheduler_hears_both_ends(cluster):
    with Hosts(sorted(NODES)) as hosts:
        job = start_training(cluster, QUICK_HEARTBEAT, **hosts.options)
        hosts.separate("server1", "worker0")
        expect_failure(job, NODES, "cut off")
    assert all("lost server1" in job[name].output or "lost worker0" in job[name].output for name in NODES)


def a_worker_that_computes_for_long_is_not_dead(cluster):
    def work(kv):
        kv.init(0, ones())
        if kv.rank == 1:
            time.sleep(2 * HEARTBEAT_SECONDS)
        return kv.pushpull(0, ones()).tolist()

    job = cluster.run(work, env={**QUICK_HEARTBEAT, "KVSCOPE_DEADLOCK_TIMEOUT": "0.1"})
    assert job.results == [[2] * 4] * 2


def a_job_that_is_stopped_as_a_whole_goes_on(cluster):
    job = start_training(cluster, QUICK_HEARTBEAT)
    for sent, pause in ((signal.SIGSTOP, 1.5 * HEARTBEAT_SECONDS), (signal.SIGCONT, 0)):
        for node in job.nodes.values():
            node.process.send_signal(sent)
        time.sleep(pause)
    finish_training(job)


def an_idle_connection_is_dropped(cluster):
    job = start_training(cluster, QUICK_HEARTBEAT, workers=1, servers=1)
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(wire.Link(node.port, wire.GREETING[:10])) for node in job.nodes.values()]
        assert all(link.until_closed().startswith(wire.GREETING) for link in links)
    finish_training(job)


SCENARIOS = {
    f"frozen {victim} among {company}": partial(every_survivor_names_a_frozen_node, victim=victim, **kinds)
    for victim, stock in (("scheduler", "workers"), ("server0", "workers"), ("worker0", "servers"))
    for company, kinds in (("ours", {}), (f"stock {stock}", {stock: [OURS, STOCK]}))
} | {
    scenario.__name__: scenario
    for scenario in (
        a_host_that_is_cut_off_is_named_and_ends_too,
        one_cut_link_ends_the_job_although_the_scheduler_hears_both_ends,
        a_worker_that_computes_for_long_is_not_dead,
        a_job_that_is_stopped_as_a_whole_goes_on,
        an_idle_connection_is_dropped,
    )
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They mostly wait for a timeout, so they run side by side."""

    def run(scenario, directory):
        with Cluster(directory) as cluster:
            scenario(cluster)

    with ThreadPoolExecutor(6) as pool:
        return {name: pool.submit(run, SCENARIOS[name], tmp_path_factory.mktemp("job")) for name in SCENARIOS}


@pytest.mark.parametrize("name", SCENARIOS)
def test_heartbeats(runs, name):
    runs[name].result()
