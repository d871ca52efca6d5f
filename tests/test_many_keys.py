"""Stores with very many keys."""

import ctypes
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from support import api
from support.checkpoints import update_count
from support.cluster import wait_until
from support.faults import await_files, ones, resident_bytes
from support.traces import events

KEYS = 400_000


def test_400_000_small_keys_take_under_600_bytes_each(cluster):
    def work(kv):
        def pause(name):
            kv.barrier()
            Path(f"{name}{kv.rank}").touch()
            wait_until(Path(name).exists)

        names = api.texts([f"layer{key}.weight" for key in range(KEYS)])
        value, last = api.Array.of((1 + kv.rank) * ones()), f"layer{KEYS - 1}.weight"
        values = np.full(KEYS, value.handle.value, "uint64").ctypes
        pause("before")
        kv.call("MXKVStoreInitEx", *names, values)
        kv.call("MXKVStorePushEx", *names, values, 0)
        kv.wait()
        kv.pull_into(last, value)
        pause("after")
        return value.numpy().tolist(), update_count(kv, last)

    job = cluster.start(work, servers=1)
    sizes = []
    for moment in ("before", "after"):
        await_files(job, f"{moment}0", f"{moment}1")
        sizes.append({name: resident_bytes(node.process.pid) for name, node in job.nodes.items()})
        (job.directory / moment).touch()
    assert job.wait().results == [([3] * 4, 1)] * 2
    each = {name: (sizes[1][name] - sizes[0][name]) / KEYS for name in job.nodes}
    assert max(each.values()) < 600, each


def test_the_names_in_one_init_may_be_longer_than_any_message(cluster):
    def work(kv):
        names = [f"{key:01000}" for key in range(70_000)]
        value = api.Array.of(ones())
        kv.call(
            "MXKVStoreInitEx", *api.texts(names), api.vector(ctypes.c_void_p, [value.handle] * len(names))
        )
        too_long = (
            api.refusal(kv.init, "x" * (64 << 20), value),
            api.refusal(kv.send_command, 9, "x" * (64 << 20)),
        )
        return kv.pushpull(names[-1], value).tolist(), all("limit" in error for error in too_long)

    assert cluster.run(work).results == [([2] * 4, True)] * 2


@pytest.mark.both_transports
def test_keys_that_are_views_of_one_array_are_each_tried_only_twice(cluster):
    """Every try at starting an operation uses up a request's number, which a trace shows."""
    count = 8000

    def work(kv):
        flat = api.Array.of(np.arange(count, dtype="f"))
        views = [flat.slice(key, key + 1) for key in range(count)]
        keys, handles = (
            api.vector(ctypes.c_int, range(count)),
            api.vector(ctypes.c_void_p, [v.handle for v in views]),
        )
        kv.call("MXKVStoreInit", count, keys, handles)
        kv.run_server_profiler(True)
        kv.barrier()
        kv.call("MXKVStorePushPull", count, keys, count, keys, handles, handles, 0)
        is_right = np.array_equal(flat.numpy(), 2 * np.arange(count))
        kv.barrier()
        kv.run_server_profiler(False)
        return is_right

    job = cluster.run(work, servers=1)
    assert job.results == [True, True]
    assert (
        count
        < max(int(e["args"]["id"]) for e in events(job.directory / "rank0_profile.json", "request"))
        < 4 * count
    )


def test_a_local_store_takes_negative_keys_and_ignores_unknown_compression_settings():
    with closing(api.Store("local")) as kv:
        kv.call(
            "MXKVStoreSetGradientCompression", *api.pairs({"type": "2bit", "threshold": 2, "speed": "max"})
        )
        kv.init(-3, ones())
        assert (kv.pushpull(-3, 5 * ones()).tolist(), update_count(kv, "-3")) == ([2] * 4, 1)
