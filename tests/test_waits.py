"""A long wait is logged, and one that can never end fails. A job that only looks stuck goes on."""

import ctypes
import sys
import threading
import time
from pathlib import Path

import pytest

from support import api
from support.api import refusal
from support.cluster import OURS, STOCK, wait_until
from support.faults import await_output, expect_failure, ones

pytestmark = pytest.mark.both_transports

IMPATIENT = {"KVSCOPE_DEADLOCK_TIMEOUT": "0.05"}
# Many times what a verdict takes.
LONG_SECONDS = 0.7


@pytest.mark.parametrize("kind", [OURS, STOCK])
def test_a_stalled_round_and_barrier_name_the_missing_rank(cluster, kind):
    def work(kv):
        kv.init(7, ones())
        kv.pushpull(7, ones())
        wait_until(lambda: kv.rank == 0 or Path("push").exists())
        total = kv.pushpull(7, ones()).tolist()
        wait_until(lambda: kv.rank == 0 or Path("meet").exists())
        kv.barrier()
        return total

    job = cluster.start(work, workers=[OURS, kind], servers=1, env={"KVSCOPE_STALL_WARNING": "0.1"})
    await_output(job["server0"], 'round 2 of key "7" has waited over 100ms for worker1')
    before = job["scheduler"].output.count("has waited over 100ms for worker1")
    (job.directory / "push").touch()
    await_output(job["scheduler"], "has waited over 100ms for worker1", before + 1)
    (job.directory / "meet").touch()
    assert job.wait().results == [[2] * 4] * 2
    assert job["server0"].output.count("round 2") == 1


def crossed_keys(kv):
    kv.init("a", ones())
    kv.init("b", ones())
    kv.pushpull("ab"[kv.rank], ones())


def round_against_barrier(kv):
    kv.init("a", ones())
    kv.barrier() if kv.rank else kv.pushpull("a", ones())


def key_that_rank_0_lacks(kv):
    kv.init("ab"[kv.rank], ones())
    kv.pushpull("ab"[kv.rank], ones())


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (crossed_keys, ['worker0 waits for round 1 of key "a"', 'worker1 waits for round 1 of key "b"']),
        (round_against_barrier, ['worker0 waits for round 1 of key "a"', "worker1 is in a barrier"]),
        (key_that_rank_0_lacks, ['worker1 waits for worker0 to initialise key "b"']),
    ],
)
def test_a_deadlock_says_who_waits_for_what(cluster, work, waits):
    job = cluster.start(work, env=IMPATIENT)
    expect_failure(job, job.nodes, "deadlocked", *waits)


def test_different_barriers_fail_and_the_job_goes_on(cluster):
    def work(kv):
        error = refusal(kv.barrier) if kv.rank else refusal(kv.init, "early", ones())
        kv.init("w", ones())
        return error, kv.pushpull("w", ones()).tolist()

    for error, total in cluster.run(work).results:
        assert "worker0 is initialising keys, but worker1 has called MXKVStoreBarrier" in error
        assert total == [2] * 4


def test_a_barrier_fails_when_a_rank_has_left(cluster):
    job = cluster.run(lambda kv: refusal(kv.barrier) if kv.rank else None)
    assert "worker0 has freed its store" in job.results[1]


def test_a_second_thread_may_end_the_wait(cluster):
    def work(kv):
        kv.init("a", ones())
        kv.init("b", ones())
        has_used_the_store = threading.Event()

        def push_late():
            kv.pull("ba"[kv.rank])
            has_used_the_store.set()
            time.sleep(LONG_SECONDS)
            kv.push("ba"[kv.rank], ones())

        thread = threading.Thread(target=push_late)
        thread.start()
        has_used_the_store.wait()
        total = kv.pushpull("ab"[kv.rank], ones()).tolist()
        thread.join()
        return total

    assert cluster.run(work, env=IMPATIENT).results == [[2] * 4] * 2


def serve_slowly():
    @ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    def update(_key, total, stored, _context):
        time.sleep(LONG_SECONDS)
        api.call("MXNDArraySyncCopyFromNDArray", ctypes.c_void_p(stored), ctypes.c_void_p(total), -1)

    store = api.fetch(ctypes.c_void_p, "MXKVStoreCreate", "dist_sync")
    api.call("MXKVStoreSetUpdater", store, update, None)
    api.call("MXKVStoreRunServer", store, None, None)


def test_a_slow_updater_is_no_deadlock(cluster):
    def work(kv):
        kv.init(0, ones())
        began = time.monotonic()
        return kv.pushpull(0, ones()).tolist(), time.monotonic() - began

    script = '[ $DMLC_ROLE = server ] && exec "$0" -c "import test_waits as t; t.serve_slowly()"; exec "$@"'
    job = cluster.run(work, servers=1, env=IMPATIENT, wrapper=["sh", "-c", script, sys.executable])
    assert [total for total, _ in job.results] == [[2] * 4] * 2
    assert all(seconds >= LONG_SECONDS for _, seconds in job.results)
