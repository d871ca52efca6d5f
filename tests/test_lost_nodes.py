"""A node that dies ends the job with its name, whatever kinds of node survive it."""

import ctypes
import os
import socket
import threading
from pathlib import Path

import pytest

from support import api
from support.api import refusal
from support.cluster import DEADLINE_SECONDS, OURS, STOCK, wait_until
from support.faults import (
    await_exit,
    await_files,
    expect_failure,
    one_round,
    ones,
    start_training,
)
from support.relay import carry, train_through_relay

pytestmark = pytest.mark.both_transports


@pytest.mark.parametrize(
    ("victim", "stock"), [("scheduler", "servers"), ("server0", "workers"), ("worker0", "workers")]
)
def test_stock_survivors_are_told_who_died(cluster, victim, stock):
    job = start_training(cluster, **{stock: [OURS, STOCK]})
    job[victim].kill()
    expect_failure(job, job.nodes.keys() - {victim}, f"lost {victim}")


def test_one_node_of_ours_is_enough_to_end_every_stock_node(cluster):
    job = start_training(cluster, scheduler=STOCK, workers=[OURS, STOCK], servers=[STOCK])
    job["server0"].kill()
    expect_failure(job, ["scheduler", "worker0", "worker1"], "lost server0")


def test_a_scheduler_that_one_worker_has_lost_does_not_blame_the_server(cluster):
    """Its own end of the link stays open, so only the server can tell it."""
    with train_through_relay(cluster, {}) as (job, near, far):
        threading.Thread(target=carry, args=(near, far), daemon=True).start()
        await_files(job, "training0")
        near.shutdown(socket.SHUT_RDWR)
        expect_failure(job, job.nodes, "the job lost scheduler")


def test_a_forked_child_does_not_hide_its_parents_death(cluster):
    def work(kv):
        one_round(kv)
        if os.fork() == 0:
            try:
                wait_until(Path("noticed").exists, 2 * DEADLINE_SECONDS)
            finally:
                os._exit(0)
        os._exit(3)

    job = cluster.start(work, workers=1, servers=1, env={"KVSCOPE_HEARTBEAT_TIMEOUT": "0"})
    try:
        expect_failure(job, ["scheduler", "server0"], "lost worker0")
    finally:
        (job.directory / "noticed").touch()


def test_later_calls_fail_too_and_the_dead_are_counted(cluster):
    def work(kv):
        one_round(kv)
        Path(f"ready{kv.rank}").touch()
        wait_until(Path("flight_worker0.json").exists)
        errors = [refusal(kv.pull, 0), refusal(kv.barrier), refusal(kv.init, 1, ones())]
        dead = ctypes.c_int()
        kv.call("MXKVStoreGetNumDeadNode", 4, ctypes.byref(dead), 60)
        return [*errors, refusal(kv.call, "KVScopeSaveCheckpoint", "never")], dead.value

    job = cluster.start(work)
    await_files(job, "ready0", "ready1")
    job["worker1"].kill()
    await_exit(job, job.nodes)
    errors, dead = job["worker0"].result
    assert all("lost worker1" in error for error in errors), errors
    assert dead == 1


def test_a_forked_child_is_refused_and_leaves_the_job_alone(cluster):
    def work(kv):
        kv.init(0, ones())
        if (child := os.fork()) == 0:
            os._exit(7 if "forked" in refusal(api.Array, [4]) else 1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), kv.pushpull(0, ones()).tolist()

    assert cluster.run(work).results == [(7, [2] * 4)] * 2
