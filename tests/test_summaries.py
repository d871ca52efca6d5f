"""The step time and findings of `kvscope status` and of a store, with no capture. Sleeps stand for work."""

import ctypes
import json
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from support import api, tables
from support.cluster import LOOPBACK, OURS, STOCK, wait_until
from support.command import blamed, kvscope
from support.faults import await_files, start_training
from support.package import SETTINGS, mx
from support.recovery import await_whole, resilient

STEPS, WORK, DELAY = 12, 0.02, 0.06
SLOW = ("slow_worker", "worker1")
VALUE = np.ones(2000, "f")


def stats(kv):
    return json.loads(api.fetch(ctypes.c_char_p, "KVScopeGetStats", kv.handle).value)


def status(job, *options):
    address = f"{LOOPBACK}:{job['scheduler'].port}"
    return kvscope("status", "--scheduler", address, "--interval", "20ms", *options).stdout


def performance(job):
    return json.loads(status(job, "--json"))["performance"]


def await_performance(job, condition):
    seen = []

    def look():
        assert all(node.status is None for node in job.nodes.values()), job.report()
        seen[:] = [performance(job)]
        return seen[0] and condition(seen[0])

    try:
        wait_until(look, 60)
    except TimeoutError:
        raise AssertionError(seen[0] and {**seen[0], "history": None}) from None
    return seen[0]


def slow_workers(found):
    return [node for kind, node in blamed(found) if kind == "slow_worker"]


def assert_names_worker1(found):
    assert blamed(found)[0] == SLOW
    assert slow_workers(found) == ["worker1"]
    assert found["findings"][0]["ms_per_step"] == pytest.approx(1000 * DELAY, rel=0.35)
    assert sum(found["split"].values()) == pytest.approx(found["step_ms"], rel=0.01)


def compute(kv, share=1):
    time.sleep(share * (WORK + DELAY * (kv.rank == 1)))


def after_steps(step, prepare=lambda kv: [kv.init(key, VALUE) for key in "abc"]):
    """A worker that trains, and then asks for the statistics while the others wait."""

    def work(kv):
        prepared = prepare(kv)
        kv.barrier()
        for _ in range(STEPS):
            step(kv, prepared)
        kv.wait()
        found = stats(kv) if kv.rank == 0 else None
        kv.barrier()
        return found

    return work


def wait_for_each_key(kv, _):
    for key in "abc":
        compute(kv, 1 / 3)
        kv.pushpull(key, VALUE)


def pull_first(kv, _):
    kv.pull("a")
    compute(kv)
    kv.push("a", VALUE)


def accumulate(kv, _):
    for _ in range(2):
        compute(kv, 1 / 2)
        kv.push("a", VALUE)
    kv.pull("a")


def meet_in_a_barrier(kv, _):
    compute(kv)
    kv.barrier()
    kv.pushpull("a", VALUE)


@pytest.mark.parametrize("step", [wait_for_each_key, pull_first, accumulate, meet_in_a_barrier])
def test_a_loop_that_marks_nothing_has_its_steps_and_its_slow_worker(cluster, step):
    found = cluster.run(after_steps(step), servers=1).results[0]
    assert (found["steps"], found["recent_steps"], found["mode"]) == (STEPS - 1, STEPS - 2, "sync")
    assert_names_worker1(found)
    assert found["split"]["wait_ms"] > found["split"]["transfer_ms"]


def test_a_slow_updater_is_named_and_not_the_worker_that_works_while_it_waits(cluster):
    def step(kv, _):
        time.sleep(WORK)
        kv.push(0, VALUE[:100])
        time.sleep(DELAY / 2 * (kv.rank == 1))
        kv.pull(0)

    updater = f"exec {sys.executable} -m evaluation.store.costly_server {1000 * DELAY}"
    wrapper = ["sh", "-c", f'[ "$DMLC_ROLE" != server ] || {updater}; exec "$@"', "sh"]
    work = after_steps(step, lambda kv: kv.init(0, VALUE[:100]))
    found = cluster.run(work, servers=1, wrapper=wrapper, env=SETTINGS).results[0]
    assert blamed(found) == [("slow_update", "server0")]
    assert found["findings"][0]["key"] == "0"
    assert found["servers"][0]["busy_ms"] >= 1000 * DELAY
    assert found["workers"][1]["own_ms"] > found["workers"][0]["own_ms"] + 250 * DELAY


def test_tables_alone_make_steps(cluster):
    def step(kv, table):
        compute(kv)
        table.train(range(50), 1)

    found = cluster.run(after_steps(step, lambda kv: tables.Table(kv, "table", 4, ("sgd", {})))).results[0]
    assert_names_worker1(found)
    assert all(server["bytes"] > 0 and server["busy_ms"] > 0 for server in found["servers"])


def test_a_worker_of_an_async_job_is_slow_and_nobody_waits(cluster):
    def prepare(kv):
        kv.set_optimizer("sgd", {})
        kv.init("a", VALUE)

    def work(kv):
        after_steps(pull_first, prepare)(kv)
        found = stats(kv)
        kv.barrier()
        return found

    found = cluster.run(work, store="dist_async").results[0]
    assert (found["mode"], found["split"]["wait_ms"]) == ("async", 0)
    assert_names_worker1(found)


def test_keys_in_batches_are_counted(cluster):
    count = 32_000

    def prepare(kv):
        arrays = [api.Array([8]) for _ in range(count)]
        keys = api.vector(ctypes.c_int, range(count))
        handles = api.vector(ctypes.c_void_p, [array.handle for array in arrays])
        kv.call("MXKVStoreInit", count, keys, handles)
        return keys, handles, arrays

    def step(kv, prepared):
        keys, handles, _ = prepared
        kv.call("MXKVStorePushPull", count, keys, count, keys, handles, handles, 0)
        kv.wait()

    found = cluster.run(after_steps(step, prepare), workers=1).results[0]
    assert sum(server["bytes"] for server in found["servers"]) == count * 32
    [finding] = [finding for finding in found["findings"] if finding["kind"] == "small_keys"]
    assert finding["message"].startswith(f"{count} keys of 32 B")


def test_marks_give_the_steps_and_phases_and_status_agrees_with_the_store(cluster):
    def work():
        with mx.kv.create("dist_sync") as kv:
            value = VALUE.copy()
            kv.init("a", value)
            mx.profiler.step()
            for _ in range(STEPS):
                # Unmarked, these would be two steps.
                for _ in range(2):
                    with mx.profiler.phase("forward"):
                        time.sleep(WORK / 2)
                    kv.pushpull("a", value)
                with mx.profiler.phase("<save>"):
                    time.sleep(DELAY * (kv.rank == 1))
                mx.profiler.step()
            kv.barrier()
            found = kv.stats()
            Path(f"asked{kv.rank}").touch()
            wait_until(Path("go").exists)
            return found

    began = time.time()
    job = cluster.start(work, store=None, env=SETTINGS)
    await_files(job, "asked0", "asked1")
    outside, text = performance(job), " ".join(status(job).split())
    (job.directory / "go").touch()
    found = job.wait().results[0]
    assert_names_worker1(found)
    assert (found["steps"], found["findings"][0]["phase"]) == (STEPS, "<save>")
    assert [phase["phase"] for phase in found["phases"]] == ["forward", "<save>", "other"]
    assert outside["step_ms"] == pytest.approx(found["step_ms"], rel=1e-3)
    assert blamed(outside) == blamed(found)
    assert f"over the last {STEPS - 1} of {STEPS} steps" in text
    assert all(words in text for words in ("1. worker1 takes", "Where a step goes", "waiting for other"))

    fast, slow = found["workers"]
    assert min(slow["recent_own_ms"]) >= 1000 * (WORK + DELAY) > fast["own_ms"]
    assert fast["blocked_ms"] > 500 * DELAY > slow["blocked_ms"]
    history = found["history"]
    assert sum(part["steps"] for part in history) == STEPS - 1
    assert 1000 * began < history[0]["start_unix_ms"] < history[-1]["end_unix_ms"] < 1000 * time.time()
    assert all(part["max_step_ms"] >= part["step_ms"] > part["blocked_ms"] > 0 for part in history)


def train_for_ever(kv):
    """Rank 1 is slow while there is a file `slow`."""
    kv.init("a", VALUE)
    while True:
        kv.next_step()
        time.sleep(WORK + DELAY * (kv.rank == 1 and Path("slow").exists()))
        kv.pushpull("a", VALUE)


def test_a_worker_is_named_while_it_is_slow_and_not_before_or_after(cluster):
    job = cluster.start(train_for_ever)
    healthy = await_performance(job, lambda found: found["steps"] >= 40 and not slow_workers(found))
    (job.directory / "slow").touch()
    found = await_performance(job, slow_workers)
    assert slow_workers(found) == ["worker1"]
    [finding] = [each for each in found["findings"] if each["kind"] == "slow_worker"]
    assert healthy["steps"] <= finding["from_step"] < found["steps"]
    (job.directory / "slow").unlink()
    found = await_performance(job, lambda found: not slow_workers(found))
    assert max(part["max_step_ms"] for part in found["history"]) > 1000 * DELAY


@pytest.mark.parametrize(
    "options",
    [{"workers": [OURS, STOCK]}, {"node_env": {"worker0": {"KVSCOPE_SUMMARY": "0"}}}],
    ids=["stock", "off"],
)
def test_the_servers_stand_in_for_a_worker_with_no_summary(cluster, options):
    def work(kv):
        kv.init(0, VALUE)
        while True:
            compute(kv)
            kv.pushpull(0, VALUE)

    found = await_performance(cluster.start(work, **options), lambda found: found["recent_steps"] >= STEPS)
    assert_names_worker1(found)
    assert found["notes"][0].startswith("there is no summary from worker")
    assert "the servers' view" in found["notes"][1]


def test_a_job_that_loses_nodes_is_measured_from_then_on_and_a_newcomer_can_be_named(cluster):
    job = cluster.start(train_for_ever, servers=3, env=resilient(min_workers=1))
    before = await_performance(job, lambda found: found["steps"] >= STEPS)
    job.remove("server2")
    job.remove("worker1")
    await_whole(job)
    await_performance(job, lambda found: [worker["node"] for worker in found["workers"]] == ["worker0"])
    (job.directory / "slow").touch()
    job.add("worker1")
    found = await_performance(
        job, lambda found: len(found["workers"]) == 2 and found["recent_steps"] >= STEPS
    )
    assert_names_worker1(found)
    assert found["notes"] == ["only the steps since the last loss or recovery are measured"]
    assert [server["node"] for server in found["servers"]] == ["server0", "server1"]
    assert found["history"][0]["first_step"] == before["history"][0]["first_step"]


def test_with_summaries_off_status_has_none_and_the_store_says_why(cluster):
    def work(kv):
        kv.init("a", VALUE)
        for _ in range(5):
            kv.pushpull("a", VALUE)
        refusal = api.refusal(stats, kv)
        Path("asked").touch()
        wait_until(Path("go").exists)
        return refusal

    job = cluster.start(work, workers=1, env={"KVSCOPE_SUMMARY": "0"})
    wait_until((job.directory / "asked").exists)
    assert performance(job) is None
    assert "per step" not in status(job)
    (job.directory / "go").touch()
    assert "no node of the job has a summary; server0: KVSCOPE_SUMMARY is 0" in job.wait().results[0]


def test_a_local_store_has_no_statistics():
    with (
        mx.kv.create("local") as kv,
        pytest.raises(mx.Error, match="a local store cannot give the statistics"),
    ):
        kv.stats()


@pytest.mark.parametrize("way", ["backend", "hook", "table"])
def test_a_pytorch_rank_that_waits_inside_pytorch_is_not_taken_for_slow(forks, tmp_path, way):
    found = forks.run("summaries:slow_rank", tmp_path, way, STEPS, WORK, DELAY)[0]
    assert_names_worker1(found)
    assert found["step_ms"] >= 1000 * (WORK + DELAY) * 0.95


def test_a_step_of_fsdp2_lasts_until_its_update(forks, tmp_path):
    found = forks.run("summaries:sharded", tmp_path, STEPS, WORK, DELAY)[0]
    assert found["steps"] == STEPS
    assert found["step_ms"] >= 1000 * (WORK + DELAY) * 0.95
    assert slow_workers(found) == ["worker1"]


def test_torchscript_can_still_call_backward(forks, tmp_path):
    assert forks.run("summaries:scripted_backward", tmp_path) == [2, 2]


def test_status_says_that_a_frozen_server_has_stalled_the_job(cluster):
    """The others are asked for their steps only once the server has been given up."""
    job = start_training(cluster, {}, workers=1, servers=1)
    await_performance(job, lambda found: found["recent_steps"])
    job["server0"].process.send_signal(signal.SIGSTOP)
    text = " ".join(status(job).split())
    assert "server0 does not answer" in text
    assert "no step has ended for" in text.lower()
