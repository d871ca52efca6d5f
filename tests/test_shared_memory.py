"""Workers and servers on one host: what they share, when they do without, and what a peer may do there."""

import contextlib
import ctypes
import functools
import os
import resource
import signal
import struct
from pathlib import Path

import numpy as np
import pytest

from support import api, wire
from support.cluster import wait_until
from support.faults import await_files, expect_failure, ones, spare_memory
from support.member import VECTOR, ask, member
from support.package import SETTINGS, mx
from support.rings import ARENA, CAPACITY, WRITTEN, RingLink

pytestmark = pytest.mark.quick

ON = {"KVSCOPE_SHM": "1"}
SIZE = 300_000


def is_shared(array):
    address = api.fetch(ctypes.c_void_p, "MXNDArrayGetData", array.handle).value
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[1].endswith("s")
    raise AssertionError("the array is not mapped")


def three_rounds(kv):
    """Returns an array that has been summed in place, through a view that was taken before."""
    array = api.Array([SIZE])
    view = array.view()
    view[:] = 1
    kv.init(0, array)
    for _ in range(3):
        kv.pushpull_into(0, array, array)
    kv.wait()
    assert set(view) == {kv.num_workers**3}
    return array


def sharing(kv):
    return is_shared(three_rounds(kv))


def test_an_array_is_shared_at_its_own_address_unless_either_end_says_no(cluster):
    files = set(os.listdir("/dev/shm"))
    assert cluster.run(sharing, env=ON, node_env={"worker1": {"KVSCOPE_SHM": "0"}}).results == [True, False]
    assert cluster.run(sharing, env=ON, node_env={"server": {"KVSCOPE_SHM": "0"}}).results == [False, False]
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "kvscope" in name]


def test_the_size_of_dev_shm_does_not_matter(cluster):
    tiny = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    tiny += ['mount -t tmpfs -o size=4k none /dev/shm && exec "$@"', "sh"]
    assert cluster.run(sharing, env=ON, wrapper=tiny).results == [True, True]


@pytest.mark.parametrize("limit", [4 << 10, 1 << 20], ids=["no rings", "no arena"])
def test_without_room_to_share_the_values_travel(cluster, limit):
    def work():
        # Unlike Python, a C program dies of a file that grows past this limit.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        kv = api.Store("dist_sync")
        shared = sharing(kv)
        kv.close()
        return shared

    assert cluster.run(work, store=None, env=ON).results == [False, False]


def test_locked_pages_stay_the_arrays_own_through_transfers_and_an_abort(cluster):
    """A pipe holds on to the very pages that vmsplice gives it, as a device does to those it has locked."""

    def work(kv):
        array, out = api.Array([SIZE]), api.Array([SIZE])
        view = array.view()
        reader, writer = os.pipe()
        first_element = (ctypes.c_size_t * 2)(view.ctypes.data, 4)
        for _ in range(5):
            assert ctypes.CDLL(None).vmsplice(writer, first_element, ctypes.c_size_t(1), 0) == 4
        kv.init(0, array)
        pinned, summed = [], []
        for value in (1, 2, 3, 4):
            array.view()[:] = value
            kv.pushpull_into(0, array, out)
            summed.append(out.numpy()[0])
            pinned += struct.unpack("f", os.read(reader, 4))
        kv.barrier()
        if kv.rank == 0:
            # The other worker never joins this round.
            kv.pushpull_into(0, array, array)
            api.call("KVScopeAbort", "bored")
            view[:] = 5
            print(is_shared(array), summed, [*pinned, *struct.unpack("f", os.read(reader, 4))], flush=True)
            Path("printed").touch()
        wait_until(Path("printed").exists)

    job = cluster.run(work, env=ON, check=False)
    assert "True [2.0, 4.0, 6.0, 8.0] [1.0, 2.0, 3.0, 4.0, 5.0]" in job["worker0"].output, job.report()


def test_an_array_made_before_the_store_is_shared_and_a_child_forked_then_has_its_own(cluster):
    def work():
        array = api.Array.of(ones(SIZE))
        if (child := os.fork()) == 0:
            array.view()[:] += 1
            fresh = api.Array.of(7 * ones(SIZE))
            total = array.numpy()[-1] + fresh.numpy()[-1]
            del array, fresh
            os._exit(int(total))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.closing(api.Store("dist_sync")) as kv:
            kv.init(0, array)
            return status, is_shared(array), set(kv.pushpull(0, array)), set(api.Array([SIZE]).numpy())

    assert cluster.run(work, store=None, env=ON).results == [(9, True, {2}, {0})] * 2


def test_a_child_with_no_room_for_its_copies_gets_errors_and_cannot_write_the_parents(cluster):
    def work(kv):
        array = api.Array([32 << 20])
        view = array.view()
        with spare_memory(32 << 20):
            if (child := os.fork()) == 0:
                view[0] = 1
                os._exit(7 if "no room for its own copies" in api.refusal(api.Array, [1]) else 1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), view[0]

    job = cluster.run(work, workers=1, env=ON)
    assert job.results == [(7, 0)]
    assert "cannot copy a shared array" in job["worker0"].output


def test_a_server_that_cannot_map_the_arenas_has_the_values_sent(cluster):
    def work(kv):
        arrays = [api.Array.of(ones(5 << 20)) for _ in range(4)]
        for key, array in enumerate(arrays):
            kv.init(key, array)
        for _ in range(2):
            for key, array in enumerate(arrays):
                kv.pushpull_into(key, array, array)
        borrowed = ones(5 << 20)
        staged = mx.nd.from_numpy(borrowed)
        kv.call(
            "MXKVStorePush",
            1,
            api.vector(ctypes.c_int, [0]),
            api.vector(ctypes.c_void_p, [staged._handle]),
            0,
        )
        return {array.numpy()[-1] for array in arrays}, kv.pull(0)[-1]

    limit = ["sh", "-c", '[ "$DMLC_ROLE" != server ] || ulimit -v 800000; exec "$@"', "sh"]
    job = cluster.run(work, workers=4, servers=1, env=ON | SETTINGS | {"KVSCOPE_LOG": "info"}, wrapper=limit)
    assert job.results == [({16}, 4)] * 4
    assert any("travel as messages" in node.output for node in job.nodes.values())


def test_a_freed_array_gives_its_memory_back(cluster):
    def work(kv):
        def held():
            files = [file for file in Path("/proc/self/fd").iterdir() if "memfd:kv" in str(file.resolve())]
            return sum(file.stat().st_blocks * 512 for file in files)

        array = three_rounds(kv)
        before = held()
        del array
        return before - held()

    assert min(cluster.run(work, env=ON).results) >= 4 * SIZE


@pytest.mark.parametrize("job_is_over", [False, True])
def test_a_forked_child_has_arrays_of_its_own(cluster, job_is_over):
    def work(kv):
        array, told = three_rounds(kv), Path(f"changed{kv.rank}")
        view = array.view()
        if job_is_over:
            kv.close()
        if (child := os.fork()) == 0:
            wait_until(told.exists)
            view += 1
            os._exit(int(view[-1]))
        view[:] = 20
        told.touch()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), set(view)

    assert cluster.run(work, env=ON).results == [(9, {20}), (9, {20})]


def test_a_server_that_wakes_after_an_abort_cannot_reach_the_array(cluster):
    def work(kv):
        array = three_rounds(kv)
        Path("trained").touch()
        wait_until(Path("frozen").exists)
        view = array.view()
        kv.pull_into(0, array)
        api.call("KVScopeAbort", "bored")
        assert "worker0 gave up: bored" in api.refusal(kv.wait)
        view[:] = -1
        Path("aborted").touch()
        wait_until(Path("over").exists)
        print("it holds", set(view.tolist()), flush=True)

    job = cluster.start(work, workers=1, servers=1, env=ON)
    await_files(job, "trained")
    job["server0"].process.send_signal(signal.SIGSTOP)
    (job.directory / "frozen").touch()
    wait_until((job.directory / "aborted").exists)
    job["server0"].process.send_signal(signal.SIGCONT)
    expect_failure(job, ["scheduler", "server0"], "worker0 gave up: bored")
    (job.directory / "over").touch()
    expect_failure(job, ["worker0"], "it holds {-1.0}")


def lent(*, share=16, source=0, target=0, piece=(0, 0)):
    """A push, a pull or both, of values in the worker's memory."""
    header = {4: 1, 5: int(source > 0), 12: int(target > 0), 7: 0, 8: 0, 103: share, 105: source, 106: target}
    header |= {104: piece[0], 110: piece[1]}
    frames = [wire.protobuf(header), struct.pack("<Q", VECTOR)]
    return b"".join(wire.frame(frame, wire.MORE) for frame in frames) + wire.frame(b"")


def test_a_server_checks_what_it_is_lent(cluster):
    bad = [
        (lent(source=ARENA - 12), "outside"),
        (lent(target=ARENA), "outside"),
        (lent(source=(1 << 64) - 8), "outside"),
        (lent(source=64, share=(1 << 64) - 4), "outside"),
        (lent(source=66), "not aligned"),
        (lent(source=64, piece=(0, 8)), "no piece"),
        (lent(source=64, piece=(0, 1 << 63)), "no piece"),
        # The later piece of a request that is not open is dropped.
        (lent(source=64, piece=(8, 16)) + lent(source=66), "not aligned"),
        (lent(source=64, share=12), "has 3 elements"),
    ]
    with member(cluster, dial=RingLink) as (job, link):
        for request, words in bad:
            assert words.encode() in ask(link, request)[0]
        ask(link, lent(target=ARENA - 16))
        assert link.arena[-16:] == (7 * ones()).tobytes()
        # A target may overlap its source in any way.
        link.arena[64:80] = np.arange(4, dtype="f").tobytes()
        ask(link, lent(source=64, target=68))
        assert np.frombuffer(link.arena[64:84], "f").tolist() == [0, 0, 1, 2, 3]
        link.publish(WRITTEN, link.count(WRITTEN) + CAPACITY + 1)
        expect_failure(job, ["server0"], "worker0", "impossible count")


def test_memory_that_could_shrink_is_declined(cluster):
    with member(cluster, dial=functools.partial(RingLink, sealed=False)) as (_, link):
        assert not link.is_accepted
        assert b"its link has none" in ask(link, lent(target=64))[0]
