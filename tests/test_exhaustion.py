"""A node that runs out of memory, file size or descriptors says so, and names itself and the limit."""

import ctypes
import os
import resource
import signal
from contextlib import closing
from pathlib import Path

import pytest

from support import api
from support.checkpoints import load, save
from support.cluster import wait_until
from support.faults import await_files, expect_failure, one_round, ones, spare_memory

pytestmark = pytest.mark.both_transports

KEYS = 100_000


def under_growing_limits(attempt):
    """Tries with more and more memory until that works. Returns how many tries were refused."""
    for refused in range(100):
        try:
            with spare_memory(int((1 << 20) * 1.4**refused)):
                attempt()
            return refused
        except api.Error as error:
            if "out of memory" not in str(error) or "ulimit -v" not in str(error):
                raise
    raise AssertionError("no limit was enough")


@pytest.mark.parametrize("store", ["local", "dist_sync"])
def test_calls_of_any_size_fail_cleanly_for_lack_of_memory(cluster, store):
    def work():
        with closing(api.Store(store)) as kv:
            names = api.texts(range(KEYS))
            value = api.Array.of(ones())
            values = api.vector(ctypes.c_void_p, [value.handle] * KEYS)
            counts = [
                under_growing_limits(lambda: kv.call("MXKVStoreInitEx", *names, values)),
                under_growing_limits(lambda: (kv.call("MXKVStorePushEx", *names, values, 0), kv.wait())),
            ]
        with closing(api.Store(store)) as kv:
            kv.call("MXKVStoreInitEx", KEYS // 20, names[1], values)
            kv.init("large", ones(8 << 20))
            counts += [
                under_growing_limits(lambda: save(kv, "saved")),
                under_growing_limits(lambda: load(kv, "saved")),
            ]
            return counts, kv.pull("large")[-1]

    job = cluster.start(work, store=None, workers=1, servers=1)
    wait_until(lambda: job["worker0"].status is not None)
    assert job["worker0"].status == 0, job.report()
    counts, value = job["worker0"].result
    assert min(counts) > 0
    assert value == 1


def test_keys_that_are_added_one_by_one_run_out_of_memory_with_an_error(cluster):
    def work(kv):
        value = api.Array.of(ones())
        with spare_memory(24 << 20):
            for key in range(10 * KEYS):
                try:
                    kv.call("MXKVStoreInit", 1, api.vector(ctypes.c_int, [key]), ctypes.byref(value.handle))
                except api.Error as error:
                    return str(error)

    job = cluster.start(work, store="local", workers=1, servers=1)
    wait_until(lambda: job["worker0"].status is not None)
    assert job["worker0"].status == 0, job.report()
    assert "out of memory" in job["worker0"].result


def test_a_checkpoint_past_the_file_size_limit_is_an_error_and_the_old_one_stays(cluster):
    def work(kv):
        kv.init(0, ones(100))
        save(kv, "saved")
        old = Path("saved").read_bytes()
        kv.init(1, ones(1 << 20))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        return api.refusal(save, kv, "saved"), Path("saved").read_bytes() == old

    [(error, is_whole)] = cluster.run(work, workers=1).results
    assert "ulimit -f" in error
    assert is_whole


def test_a_server_that_runs_out_of_memory_names_itself(cluster):
    def work(kv):
        Path(f"joined{kv.rank}").touch()
        wait_until(Path("limited").exists)
        kv.init(0, ones(32 << 20))

    job = cluster.start(work, servers=1)
    await_files(job, "joined0", "joined1")
    with spare_memory(64 << 20, job["server0"].process.pid):
        (job.directory / "limited").touch()
        expect_failure(job, job.nodes, "server0 gave up: out of memory", "ulimit -v")


@pytest.mark.parametrize("role", ["scheduler", "server"])
def test_a_node_that_cannot_accept_its_peers_names_itself(cluster, role):
    limit = ["sh", "-c", f'[ "$DMLC_ROLE" != {role} ] || ulimit -n 11; exec "$@"', "sh"]
    job = cluster.start(one_round, workers=6, servers=1, wrapper=limit)
    name = "scheduler" if role == "scheduler" else "server0"
    expect_failure(job, ["scheduler", name], f"{name} gave up", "limit is 11 (ulimit -n)")


def test_a_worker_that_cannot_dial_its_servers_names_itself(cluster):
    def work():
        api.library()
        limit = len(os.listdir("/proc/self/fd")) + 8
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        api.Store("dist_sync")

    job = cluster.start(work, store=None, workers=1, servers=8)
    expect_failure(job, ["scheduler", "worker0"], "worker0 gave up", "ulimit -n")
