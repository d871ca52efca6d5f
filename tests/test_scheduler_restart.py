"""A job that survives losses trains on without its scheduler, and a new one rebuilds it from the members."""

import signal
from pathlib import Path

import pytest

from support.cluster import wait_until
from support.faults import await_files, await_output, expect_failure, node_status, ones
from support.pacing import Pace, reach
from support.recovery import await_view, await_whole, resilient

STEPS = 8
SIZE = 1_000_003


def count_steps(kv):
    """The key counts every push."""
    kv.set_optimizer("sgd", {"learning_rate": 1})
    kv.init(0, 0 * ones(SIZE))
    kv.barrier()
    number, totals = 0, {}
    while number < STEPS:
        if not kv.is_late():
            reach(number)
        number = kv.next_step().number + 1
        total = kv.pushpull(0, -ones(SIZE))
        totals[number] = total.min(), total.max()
    return totals


def counts(workers):
    return {number: (workers * number,) * 2 for number in range(1, STEPS + 1)}


@pytest.mark.quick
def test_training_goes_on_without_a_scheduler_and_the_next_one_handles_losses(cluster):
    job = cluster.start(count_steps, servers=3, env=resilient())
    pace = Pace(job)
    pace.enter_step()
    chains = await_whole(job).chains
    job.remove("scheduler")
    pace.advance(2)
    job.add("scheduler")
    assert await_whole(job).chains == chains
    pace.enter_step()
    job.remove("server0")
    assert pace.finish().results == [counts(2)] * 2
    assert "the scheduler rebuilt its state from the members" in job["scheduler"].output


def test_a_server_that_is_lost_while_there_is_no_scheduler_is_replaced_by_the_next(cluster):
    job = cluster.start(count_steps, env=resilient(timeout=600))
    pace = Pace(job)
    pace.enter_step()
    job.remove("scheduler")
    job.remove("server1")
    job.add("server2")
    job.add("scheduler")
    await_whole(job)
    pace.enter_step()
    job.remove("server0")
    assert pace.finish().results == [counts(2)] * 2


def test_barriers_that_are_open_when_the_scheduler_is_lost_hold_until_all_have_come(cluster):
    """Worker 0 enters each before the loss, worker 1 while there is no scheduler, and worker 2 after."""

    def work(kv):
        early = []
        for barrier in range(2):
            wait_until(Path(f"go{barrier}for{kv.rank}").exists)
            Path(f"entering{barrier}by{kv.rank}").touch()
            kv.barrier()
            early.append(not Path(f"entering{barrier}by2").exists())
        return early

    def send_in(barrier, rank):
        (job.directory / f"go{barrier}for{rank}").touch()
        await_files(job, f"entering{barrier}by{rank}")

    def await_barrier(*absent):
        await_whole(job)
        wait_until(lambda: node_status(job["scheduler"])["barrier_waits_for"] == list(absent))

    job = cluster.start(work, workers=3, env=resilient())
    for barrier in range(2):
        send_in(barrier, 0)
        await_barrier("worker1", "worker2")
        job.remove("scheduler")
        send_in(barrier, 1)
        job.add("scheduler")
        await_barrier("worker2")
        (job.directory / f"go{barrier}for2").touch()
    assert job.wait().results == [[False, False]] * 3


def test_a_worker_that_waits_to_join_is_let_in_by_the_next_scheduler(cluster):
    job = cluster.start(count_steps, env=resilient(min_workers=2))
    pace = Pace(job)
    pace.advance(2)
    job.remove("worker1")
    job.add("worker2")
    await_view(job, lambda view: view.states.get("worker2") == "waiting")
    job.remove("scheduler")
    job.add("scheduler")
    veteran, newcomer = pace.finish().results
    assert veteran == counts(2)
    assert newcomer == {number: veteran[number] for number in range(3, STEPS + 1)}


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_members_give_up_on_a_scheduler_that_does_not_come_back(cluster, fault):
    job = cluster.start(count_steps, env=resilient(timeout=1.5))
    Pace(job).advance()
    job["scheduler"].process.send_signal(fault)
    await_output(job["server0"], "has not come back")
    (job.directory / "unpaced").touch()
    expect_failure(job, job.nodes.keys() - {"scheduler"}, "scheduler", "KVSCOPE_HEARTBEAT_TIMEOUT")
