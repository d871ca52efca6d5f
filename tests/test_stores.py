"""Several distributed stores in one process, at once and in turn."""

import ctypes
import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

from support import api
from support.api import refusal
from support.checkpoints import save
from support.cluster import wait_until
from support.faults import await_exit, await_files, expect_failure, ones, resident_bytes
from support.package import run
from support.traces import events

pytestmark = pytest.mark.both_transports


@pytest.mark.quick
def test_stores_have_their_own_keys_modes_and_optimizers(cluster):
    def work(first):
        second, third = api.Store("dist_async"), api.Store("dist_sync")
        first.init("w", ones(3))
        second.init("w", 10 * ones(5))
        third.compress(0.5)
        third.init(7, ones(16))
        second.set_optimizer("sgd", {"learning_rate": 1})
        second.push("w", ones(5))
        seen = [first.pushpull("w", 2 * ones(3)).tolist(), set(third.pushpull(7, 9 * ones(16)))]
        second.wait()
        second.barrier()
        seen += [second.pull("w").tolist(), refusal(first.pull_into, "v", api.Array([3]))]
        # Workers need not agree on the order in which they free them.
        for store in [second, third][:: 1 - 2 * first.rank]:
            store.close()
        return [*seen, first.pushpull("w", ones(3)).tolist()]

    for seen in cluster.run(work).results:
        assert seen == [[4] * 3, {1}, [8] * 5, 'key "v" has not been initialised', [2] * 3]


def test_an_open_round_in_one_store_holds_up_no_call_on_another(cluster):
    def work(first):
        first.init(0, ones())
        if first.rank == 0:
            first.push(0, ones())
        with closing(api.Store("dist_sync")) as second:
            second.init(0, ones())
            second.set_optimizer("sgd", {})
            save(second, f"saved{first.rank}")
            second.barrier()
        first.barrier()
        if first.rank == 1:
            first.push(0, ones())
        return first.pull(0).tolist()

    assert cluster.run(work).results == [[2] * 4] * 2


@pytest.mark.parametrize("waits_at_exit", [1, 0])
def test_stores_follow_one_another_and_give_their_memory_back(cluster, waits_at_exit):
    def work():
        seen = []
        for turn in range(1, 13):
            with closing(api.Store("dist_sync")) as kv:
                kv.call("MXKVStoreSetBarrierBeforeExit", waits_at_exit)
                kv.init("w", ones(turn + (4 << 20)))
                seen.append(kv.pushpull("w", turn * ones(turn + (4 << 20)))[-1])
        Path(f"done{kv.rank}").touch()
        wait_until(Path("measured").exists)
        return seen

    job = cluster.start(work, store=None, servers=1)
    await_files(job, "done0", "done1")
    wait_until(lambda: resident_bytes(job["server0"].process.pid) < 100 << 20, seconds=10)
    (job.directory / "measured").touch()
    assert job.wait().results == [list(range(2, 26, 2))] * 2


def test_three_with_blocks_in_a_row_under_the_launcher(tmp_path):
    (tmp_path / "train.py").write_text(
        "import kvscope as mx\n"
        "for turn in range(3):\n"
        "    with mx.kv.create('dist_sync') as kv:\n"
        "        value = mx.nd.ones(turn + 1)\n"
        "        kv.init('w', value)\n"
        "        kv.pushpull('w', value)\n"
        "        print('sum', value.asnumpy().sum())\n"
    )
    done = run(["kvscope", "launch", "-n", 2, "--profile", "out", "--", sys.executable, "train.py"], tmp_path)
    assert [done.stdout.count(f"sum {total}") for total in (2.0, 4.0, 6.0)] == [2] * 3
    keys = {event["args"]["key"] for event in events(tmp_path / "out/timeline.json", "request")}
    assert keys == {"w", "store1/w", "store2/w"}


def test_a_job_with_no_store_ends_after_it_has_lingered(cluster):
    def work():
        api.Store("dist_sync").close()
        wait_until(Path("over").exists)
        return refusal(api.Store, "dist_sync")

    env = {"KVSCOPE_LINGER": "0.2"}
    job = cluster.start(work, store=None, env=env, node_env={"worker": {"KVSCOPE_CONNECT_TIMEOUT": "5"}})
    await_exit(job, ["scheduler", "server0", "server1"])
    (job.directory / "over").touch()
    assert all("nothing answered" in error for error in job.wait().results)
    assert "KVSCOPE_LINGER" in job["worker0"].output


@pytest.mark.parametrize("exits", [sys.exit, os._exit])
def test_a_worker_that_has_exited_fails_only_the_next_creation(cluster, exits):
    def work():
        kv = api.Store("dist_sync")
        kv.close()
        print(exits(0) if kv.rank else refusal(api.Store, "dist_sync"))

    job = cluster.run(work, store=None)
    assert "cannot create another store, because worker1 has left the job" in job["worker0"].output


def test_a_worker_that_dies_with_any_store_open_ends_the_job(cluster):
    def work(first):
        second = api.Store("dist_sync")
        first.close()
        if second.rank:
            os._exit(0)
        second.barrier()

    expect_failure(cluster.start(work), ["scheduler", "server0", "worker0"], "lost worker1")


def test_a_store_that_only_one_worker_creates_is_a_deadlock(cluster):
    job = cluster.start(
        lambda kv: kv.barrier() if kv.rank else api.Store("dist_sync"),
        env={"KVSCOPE_DEADLOCK_TIMEOUT": "0.2"},
    )
    expect_failure(job, job.nodes, "worker0 is creating a store", "worker1 is in a barrier")


def test_a_store_in_another_job_is_refused_while_one_is_open(cluster):
    def work(kv):
        api.call("MXInitPSEnv", *api.pairs({"DMLC_NUM_SERVER": 5}))
        return refusal(api.Store, "dist_sync")

    assert all("in another job" in error for error in cluster.run(work).results)


def test_one_worker_may_keep_each_store_until_it_has_the_next(cluster):
    def work():
        sums, kept = [], None
        for trial in range(3):
            kv = api.Store("dist_sync")
            if kept:
                kept.close()
            kv.init(0, ones())
            sums.append(kv.pushpull(0, trial * ones())[0])
            kept = kv.close() if kv.rank else kv
        if kept:
            kept.close()
        return sums

    assert cluster.run(work, store=None).results == [[0, 2, 4]] * 2


def test_freeing_a_store_reports_its_own_failed_push(cluster):
    def work(_):
        second = api.Store("dist_async")
        second.init(0, ones())
        second.push(0, ones())
        return refusal(second.close)

    assert all("needs an optimizer" in error for error in cluster.run(work).results)


def test_a_creation_waits_for_a_new_scheduler_if_the_last_was_killed_between_stores(cluster):
    def work():
        kv = api.Store("dist_sync")
        kv.close()
        Path("freed").touch()
        wait_until(Path("killed").exists)
        return refusal(api.Store, "dist_sync")

    job = cluster.start(work, store=None, workers=1, node_env={"worker": {"KVSCOPE_CONNECT_TIMEOUT": "5"}})
    await_files(job, "freed")
    job["scheduler"].kill()
    await_exit(job, ["server0", "server1"])
    (job.directory / "killed").touch()
    await_exit(job, ["worker0"])
    assert "nothing answered" in job["worker0"].result
    assert "lost scheduler" in job["worker0"].output


def serve_with_an_updater_on_command():
    @ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    def keep_the_value(*_):
        pass

    @ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
    def control(*_):
        api.call("MXKVStoreSetUpdater", store, keep_the_value, None)

    store = api.fetch(ctypes.c_void_p, "MXKVStoreCreate", "dist_sync")
    api.call("MXKVStoreRunServer", store, control, None)


def test_an_updater_that_a_controller_sets_is_for_the_store_that_sent_the_command(cluster):
    def work(first):
        with closing(api.Store("dist_sync")) as second:
            second.send_command(9, "")
            with closing(api.Store("dist_sync")) as third:
                for kv in (first, second, third):
                    kv.init(0, ones())
                return [kv.pushpull(0, 5 * ones())[0] for kv in (first, second, third)]

    serve = "import test_stores as t; t.serve_with_an_updater_on_command()"
    wrapper = ["sh", "-c", f'[ $DMLC_ROLE = server ] && exec "$0" -c "{serve}"; exec "$@"', sys.executable]
    assert cluster.run(work, servers=1, wrapper=wrapper).results == [[10, 1, 10]] * 2


def test_workers_must_agree_on_a_stores_mode(cluster):
    def work(kv):
        error = refusal(api.Store, ["dist_sync", "dist_async"][kv.rank])
        with closing(api.Store("dist_sync")) as next_store:
            next_store.init(0, ones())
            return error, next_store.pushpull(0, ones())[0]

    for error, total in cluster.run(work).results:
        assert "worker0 is creating a synchronous store, but worker1 an asynchronous one" in error
        assert total == 2


def test_a_deadlock_across_stores_names_the_store(cluster):
    def work(first):
        stores = [first, api.Store("dist_sync")]
        for kv in stores:
            kv.init("w", ones())
        print(refusal(stores[first.rank].pushpull, "w", ones()), flush=True)

    job = cluster.run(work, env={"KVSCOPE_DEADLOCK_TIMEOUT": "0.2"}, check=False)
    assert 'worker1 waits for round 1 of key "w" of store1' in job["worker0"].output
