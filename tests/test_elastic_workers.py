"""Jobs with KVSCOPE_MIN_WORKERS, whose workers are lost, leave and join while the others train."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from support import api, tables
from support.arrays import Rows
from support.checkpoints import load, save, update_count
from support.cluster import wait_until
from support.faults import await_exit, await_files, expect_failure, node_status, ones
from support.pacing import Pace, reach
from support.recovery import await_view, resilient

STEPS = 8
SIZES = {"large": 1_000_003, "small": 5}
DESCENT = "sgd", {"learning_rate": 1}


def only(values):
    """The value of every element."""
    [value] = np.unique(values)
    return float(value)


def counted_steps(kv):
    """Each of the job's steps that this worker takes part in. The test paces it before the boundary."""
    number = 0
    while number < STEPS:
        if not kv.is_late():
            reach(number)
        step = kv.next_step()
        yield step
        number = step.number + 1


def report_rounds(kv):
    """Rank 0 pushes 12, rank 1 120 and rank 2 1200, so a sum says who is in it."""
    for key, size in SIZES.items():
        kv.init(key, ones(size))
    kv.init("mean", ones(SIZES["large"]))
    kv.init("rows", Rows.of(ones((9, 4))))
    kv.average(["mean", "rows"])
    table = tables.Table(kv, "table", 2, DESCENT, init="constant")
    kv.barrier()
    push, seen = 12 * 10**kv.rank, {}
    for step in counted_steps(kv):
        before = table.train(range(20), -push)
        kv.push("rows", Rows.of(push * ones((9, 4))))
        sums = {only(kv.pushpull(key, push * ones(size))) for key, size in SIZES.items()}
        means = {only(kv.pushpull("mean", push * ones(SIZES["large"]))), only(kv.pull_rows("rows", range(9)))}
        means.add(round(only(table.read(range(20)) - before), 2))
        counts = {kv.contributors(key) for key in (*SIZES, "mean", "rows", "table")}
        seen[step.number] = {"step": step, "sums": sums, "means": means, "counts": counts}
        seen[step.number]["members"] = kv.members()
        Path(f"ended{step.number}by{kv.rank}").touch()
        if step.number == int(os.environ.get("LAST_STEP", -1)):
            break
    return seen


def assert_round(seen, ranks):
    total = sum(12 * 10**rank for rank in ranks)
    assert (seen["sums"], seen["means"], seen["counts"]) == ({total}, {total / len(ranks)}, {len(ranks)})


def end_steps(job, pace, count, ranks):
    pace.advance(count)
    await_files(job, *(f"ended{pace.step - 1}by{rank}" for rank in ranks))


@pytest.mark.quick
@pytest.mark.both_transports
def test_rounds_go_on_without_a_lost_worker_and_its_replacement_joins_at_a_boundary(cluster):
    job = cluster.start(report_rounds, workers=3, env=resilient(min_workers=2))
    pace = Pace(job)
    end_steps(job, pace, 2, range(3))
    job.remove("worker1")
    end_steps(job, pace, 2, (0, 2))
    job.add("worker3")
    await_view(job, lambda view: view.states.get("worker3") == "waiting")
    # The others may begin one more step before they hear of it.
    first, last, newcomer = pace.finish().results
    joined = min(newcomer)
    assert joined in (4, 5)
    for number in range(STEPS):
        ranks = [0, 2] if 2 <= number < joined else [0, 1, 2]
        for seen in (first, last, newcomer):
            if number in seen:
                assert_round(seen[number], ranks)
    assert (first[3]["members"], first[6]["members"]) == ([0, 2], [0, 1, 2])
    assert last[3]["step"] == api.Step(3, workers=2, place=1, newcomers=0, is_newcomer=False)
    assert last[joined]["step"] == api.Step(joined, workers=3, place=2, newcomers=1, is_newcomer=False)
    assert newcomer[joined]["step"] == api.Step(joined, workers=3, place=1, newcomers=1, is_newcomer=True)
    assert newcomer[6]["step"] == api.Step(6, workers=3, place=1, newcomers=0, is_newcomer=False)


def test_workers_that_run_out_of_data_leave_and_count_towards_the_minimum(cluster):
    early = {"worker0": {"LAST_STEP": "1"}, "worker2": {"LAST_STEP": "4"}}
    job = cluster.start(report_rounds, workers=3, env=resilient(min_workers=3), node_env=early)
    pace = Pace(job)
    pace.advance(3)
    await_exit(job, ["worker0"])
    stayer = pace.finish().results[1]
    for number, ranks in enumerate([[0, 1, 2]] * 2 + [[1, 2]] * 3 + [[1]] * 3):
        assert_round(stayer[number], ranks)
    assert "the job lost" not in job["scheduler"].output


def test_a_job_begins_without_a_worker_that_does_not_come_and_takes_it_later(cluster):
    job = cluster.start(
        report_rounds, workers=2, env=resilient(min_workers=2, timeout=2) | {"DMLC_NUM_WORKER": "3"}
    )
    pace = Pace(job)
    end_steps(job, pace, 2, range(2))
    job.add("worker2")
    await_view(job, lambda view: view.states.get("worker2") == "waiting")
    seen = pace.finish().results[0]
    assert_round(seen[1], [0, 1])
    assert_round(seen[STEPS - 1], [0, 1, 2])


@pytest.mark.both_transports
def test_a_frozen_worker_that_is_thawed_fails_with_the_reason_and_its_push_counts_nowhere(cluster):
    job = cluster.start(report_rounds, workers=3, env=resilient(min_workers=2, timeout=2))
    pace = Pace(job)
    end_steps(job, pace, 2, range(3))
    job["worker2"].process.send_signal(signal.SIGSTOP)
    end_steps(job, pace, 2, range(2))
    job["worker2"].process.send_signal(signal.SIGCONT)
    expect_failure(job, ["worker2"], "the job has gone on without worker2", "silent for 2s")
    job.remove("worker2")
    for seen in pace.finish().results:
        for number in range(2, STEPS):
            assert_round(seen[number], [0, 1])


def test_a_worker_that_gives_up_is_the_only_one_lost(cluster):
    def work(kv):
        kv.init(0, ones())
        kv.barrier()
        if kv.rank == 0:
            api.call("KVScopeAbort", "its data is bad")
            os._exit(3)
        return only(kv.pushpull(0, ones())), kv.contributors(0)

    job = cluster.start(work, workers=3, env=resilient(min_workers=1))
    await_exit(job, ["worker0"])
    assert job.remove("worker0").status == 3
    assert job.wait().results == [(2, 2)] * 2
    assert "its data is bad" in job["scheduler"].output


def test_a_barrier_does_not_wait_for_a_lost_worker(cluster):
    def work(kv):
        Path(f"ready{kv.rank}").touch()
        wait_until(lambda: kv.rank != 0)
        kv.barrier()
        # It was the one that should have stored this.
        kv.init(0, kv.rank * ones())
        seen = only(kv.pull(0)), kv.members()
        kv.barrier()
        return seen

    job = cluster.start(work, workers=3, env=resilient(min_workers=2))
    await_files(job, "ready0", "ready1", "ready2")
    job.remove("worker0")
    assert job.wait().results == [(1, [1, 2])] * 2


def test_a_newcomer_does_not_inherit_the_round_that_only_a_lost_worker_had_begun(cluster):
    def work(kv):
        kv.init(0, ones())
        kv.pull(0)
        while (now := kv.next_step()).number < 3:
            if now.number == 1 and not now.is_newcomer and kv.rank == 1:
                kv.push(0, 100 * ones())
                Path("pushed").touch()
                wait_until(lambda: False)
            assert only(kv.pushpull(0, (now.number + 1) * ones())) == 2 * (now.number + 1)
            wait_until(lambda: kv.rank == 1 or os.path.exists("lost"))

    job = cluster.start(work, workers=2, env=resilient(min_workers=2))
    await_files(job, "pushed")
    job.remove("worker1")
    job.add("worker2")
    await_view(job, lambda view: view.states.get("worker2") == "waiting")
    (job.directory / "lost").touch()
    job.wait()


def test_a_late_worker_that_leaves_does_not_count_towards_the_minimum(cluster):
    def work(kv):
        while not os.path.exists("too late") or began:
            began.append(kv.next_step())
            Path(f"begun{kv.rank}").touch()

    began = []
    job = cluster.start(work, workers=2, env=resilient(min_workers=2, timeout=3))
    await_files(job, "begun0", "begun1")
    await_view(job, lambda view: len(view.states) == 4)
    job.remove("worker1")
    (job.directory / "too late").touch()
    job.add("worker2")
    expect_failure(job, ["scheduler"], "the job has had 1 of the 2 workers")


def test_a_worker_lost_in_the_middle_of_a_load_fails_the_job(cluster):
    def work(kv):
        kv.init(0, ones(SIZES["large"]))
        save(kv, Path(f"saved{kv.rank}").absolute())
        kv.barrier()
        reach(0)
        if kv.rank == 0:
            load(kv, Path("saved0").absolute())
        kv.barrier()

    job = cluster.start(work, env=resilient(min_workers=1))
    await_files(job, "reached0")
    job["server0"].process.send_signal(signal.SIGSTOP)
    (job.directory / "unpaced").touch()
    wait_until(lambda: any(node["is_loading"] for node in node_status(job["scheduler"])["view"]["nodes"]))
    job.remove("worker0")
    expect_failure(job, ["scheduler", "worker1"], "the job lost worker0", "it was loading a checkpoint")


def test_below_its_minimum_a_job_waits_for_a_newcomer(cluster):
    job = cluster.start(report_rounds, workers=2, env=resilient(min_workers=2))
    pace = Pace(job)
    end_steps(job, pace, 2, range(2))
    job.remove("worker0")
    await_view(job, lambda view: "worker0" not in view.states)
    (job.directory / "unpaced").touch()
    job.add("worker2")
    veteran, newcomer = job.wait().results
    assert min(newcomer) in (2, 3)
    for number in newcomer:
        assert_round(veteran[number], [0, 1])


def test_below_its_minimum_a_job_ends_with_the_reason_after_the_timeout(cluster):
    job = cluster.start(report_rounds, workers=2, env=resilient(min_workers=2, timeout=2))
    end_steps(job, Pace(job), 2, range(2))
    job.remove("worker0")
    await_view(job, lambda view: "worker0" not in view.states)
    (job.directory / "unpaced").touch()
    expect_failure(job, job.nodes, "1 of the 2 workers that it needs", "KVSCOPE_MIN_WORKERS", "lost worker0")
    assert not (job.directory / "ended3by1").exists()


def test_a_late_workers_set_up_changes_nothing_even_with_rank_0(cluster):
    """The newcomer runs the program from its start. Only rank 1 has a gradient, so no bit may change."""
    adam = "adam", {"learning_rate": 0.1}

    def work(kv):
        checkpoint, refusals = Path("first").absolute(), []
        kv.set_optimizer(*adam)
        kv.init(0, ones(300))
        table = tables.Table(kv, "table", 2, adam, init="constant")
        if kv.rank == 0:
            kv.update_optimizer({"learning_rate": 0.2})
            table.remove([1])
            table.set_rows([2], [[5, 5]])
            if not checkpoint.exists():
                save(kv, checkpoint)
            load(kv, checkpoint)
        kv.barrier()
        if kv.is_late():
            refusals = [api.refusal(kv.pushpull, 0, ones(300)), api.refusal(table.train, [1])]
            table.scale_gradient(0)
        found = kv.pull(0).tobytes(), table.contents()
        Path(f"set up by {os.getpid()}").touch()
        seen = {}
        for step in counted_steps(kv):
            seen[step.number] = kv.pull(0).tobytes(), table.contents()
            kv.pushpull(0, kv.rank * (step.number + 1) * ones(300))
            table.train([1, 2], kv.rank * (step.number + 1))
            table.read([1])
            Path(f"ended{step.number}by{kv.rank}").touch()
        return found, refusals, seen, update_count(kv, "0")

    unbroken = Pace(cluster.start(work)).finish().results[1][2]
    job = cluster.start(work, env=resilient(min_workers=2))
    pace = Pace(job)
    end_steps(job, pace, 3, range(2))
    job.remove("worker0")
    await_files(job, f"set up by {job.add('worker2').process.pid}")
    await_view(job, lambda view: view.states.get("worker2") == "waiting")
    (_, _, veteran, updates), (found, refusals, newcomer, _) = pace.finish().results
    assert (veteran, updates) == (unbroken, STEPS)
    assert found == unbroken[3]
    assert newcomer == {number: unbroken[number] for number in range(3, STEPS)}
    assert ["KVScopeNextStep" in refusal for refusal in refusals] == [True, True], refusals


def test_a_newcomer_joins_a_synchronous_and_an_asynchronous_store_while_a_server_is_lost(cluster):
    def work(kv):
        counter = api.Store("dist_async")
        counter.set_optimizer(*DESCENT)
        counter.init(0, 0 * ones())
        kv.init(0, ones())
        counter.barrier()
        sums = {}
        for step in counted_steps(kv):
            counter.pushpull(0, -ones())
            sums[step.number] = only(kv.pushpull(0, ones()))
            Path(f"ended{step.number}by{kv.rank}").touch()
        counter.barrier()
        pushes = only(counter.pull(0))
        counter.close()
        return sums, pushes

    job = cluster.start(work, servers=3, env=resilient(min_workers=1))
    pace = Pace(job)
    end_steps(job, pace, 2, range(2))
    job.remove("worker1")
    end_steps(job, pace, 2, [0])
    job.add("worker2")
    await_view(job, lambda view: view.states.get("worker2") == "waiting")
    job.remove("server0")
    (sums, pushes), (newcomer, _) = pace.finish().results
    assert sums == {number: 2 if number < 2 or number in newcomer else 1 for number in range(STEPS)}
    assert STEPS - 1 in newcomer
    assert pushes == sum(sums.values())
