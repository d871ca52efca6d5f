"""Values that travel in pieces, or not at all, give the results of values that travel whole."""

import signal
import struct
from pathlib import Path

import numpy as np
import pytest

from support import api, wire
from support.arrays import Rows
from support.cluster import wait_until
from support.faults import await_files, expect_failure, ones
from support.member import ask, declared_push, member
from support.traces import events

PIECE = 256 << 10
SHAPE = (1543, 131)  # a little over three pieces of floats
TCP, SHM = {"KVSCOPE_SHM": "0"}, {"KVSCOPE_SHM": "1"}
JOBS = {
    "tcp": {"env": TCP},
    "one host": {"env": SHM},
    "one worker nearby": {"env": SHM, "node_env": {"worker1": TCP}},
    "threads": {"env": SHM | {"KVSCOPE_SERVER_THREADS": "2"}, "node_env": {"worker0": TCP}},
    "deterministic": {"env": SHM | {"KVSCOPE_DETERMINISTIC": "1"}, "node_env": {"worker0": TCP}},
}
CASES = [
    ("float32", None),
    ("int32", None),
    ("float16", None),
    ("float32", "adam"),
    ("float64", "nag"),
    ("float32", "dcasgd"),
    ("float32", "lamb"),
    ("float16", "adam"),
]


def gradient(rank, step, dtype):
    return (100 * np.random.default_rng([rank, step]).standard_normal(SHAPE)).astype(dtype)


def train(kv, ranks):
    """Each case's value after each step. The pushes are the sums of those of `ranks`."""
    seen = []
    for key, (dtype, optimizer) in enumerate(CASES):
        kv.init(key, gradient(0, 0, dtype))
        if optimizer:
            kv.set_optimizer(optimizer, {"wd": 0.1})
        kv.barrier()
        # The arrays are used again, so the later steps find them shared.
        source, target = api.Array(SHAPE, dtype), api.Array(SHAPE, dtype)
        for step in range(1, 5):
            source.view()[:] = sum(gradient(rank, step, dtype) for rank in ranks)
            out = source if step == 3 else target
            if (step + kv.rank) % 2:
                kv.pushpull_into(key, source, out)
            else:
                kv.push(key, source)
                kv.pull_into(key, out)
            seen.append(out.numpy().tobytes())
        kv.barrier()
    return seen


@pytest.fixture(scope="module")
def whole(module_cluster):
    """A local store never cuts a value."""
    job = module_cluster.start(lambda kv: train(kv, [0, 1]), workers=1, servers=1, store="local")
    wait_until(lambda: job["worker0"].status is not None)
    assert job["worker0"].status == 0, job.report()
    return job["worker0"].result


@pytest.mark.parametrize("job", JOBS)
def test_every_way_gives_the_bits_of_a_local_store(cluster, whole, job):
    for seen in cluster.run(lambda kv: train(kv, [kv.rank]), **JOBS[job]).results:
        assert [CASES[at // 4] for at in range(len(whole)) if seen[at] != whole[at]] == []


@pytest.mark.quick
@pytest.mark.parametrize("env", [TCP, SHM], ids=["tcp", "one host"])
def test_rows_and_dense_values_meet_in_one_round(cluster, env):
    def work(kv):
        kv.init(0, Rows(SHAPE, [], ones((0, SHAPE[1]))))
        kv.push(0, Rows(SHAPE, [1, 1542], ones((2, SHAPE[1]))) if kv.rank else ones(SHAPE))
        return kv.pull_rows(0, [0, 1, 1541, 1542])[:, -1].tolist()

    assert cluster.run(work, env=env).results == [[1, 2, 1, 2]] * 2


@pytest.mark.parametrize("env", [TCP, SHM], ids=["tcp", "one host"])
def test_an_asynchronous_pull_never_sees_part_of_a_push(cluster, env):
    def work(kv):
        kv.init(0, 0 * ones(SHAPE))
        kv.set_optimizer("test", {})
        source = api.Array.of(ones(SHAPE))
        assert all(np.ptp(kv.pushpull(0, source)) == 0 for _ in range(30))
        kv.barrier()
        return set(kv.pull(0).flat)

    assert cluster.run(work, store="dist_async", env=env).results == [{60}, {60}]


def phases_after_a_freeze(cluster, env, sizes, priorities):
    """The server's phases of one push of each key, all made while it was stopped."""

    def work(kv):
        arrays = [api.Array([size]) for size in sizes]
        for key, array in enumerate(arrays):
            kv.init(key, array)
        kv.run_server_profiler(True)
        Path("ready").touch()
        wait_until(Path("frozen").exists)
        for key, array in enumerate(arrays):
            kv.push(key, array, priorities[key])
        Path("pushed").touch()
        kv.wait()
        kv.run_server_profiler(False)

    job = cluster.start(work, workers=1, servers=1, env=env)
    await_files(job, "ready")
    job["server0"].process.send_signal(signal.SIGSTOP)
    (job.directory / "frozen").touch()
    await_files(job, "pushed")
    job["server0"].process.send_signal(signal.SIGCONT)
    return events(job.wait().directory / "rank0_profile.json", "phase")


def test_an_urgent_key_overtakes_a_large_one(cluster):
    phases = phases_after_a_freeze(cluster, TCP, sizes=[16 << 20, 4], priorities=[0, 1])
    large, urgent = (phase for phase in phases if phase["name"] == "receive")
    assert urgent["args"]["key"] == "1"
    assert urgent["ts"] < large["ts"] + large["dur"]


def test_waiting_behind_a_large_key_is_not_taken_for_a_slow_link(cluster):
    phases = phases_after_a_freeze(cluster, SHM | {"KVSCOPE_SERVER_THREADS": "0"}, [1 << 20] * 3, [0] * 3)
    last = {phase["name"]: phase["dur"] for phase in phases if phase["args"]["key"] == "2"}
    assert last["receive"] == 0 < last["queue"]


def piece(at, length=PIECE, share=3 * PIECE, key=7):
    header = wire.protobuf({4: 1, 5: 1, 7: 0, 8: 0, 103: share, 104: at})
    return (
        wire.frame(header, wire.MORE)
        + wire.frame(struct.pack("<Q", key), wire.MORE)
        + wire.frame(bytes(length))
    )


def test_a_server_checks_the_pieces(cluster):
    with member(cluster, workers=2) as (job, link):
        ask(link, declared_push(wire.DENSE, [7], ones(3 * PIECE // 4)))
        assert b"no piece" in ask(link, piece(0, length=8))[0]
        assert b"no piece" in ask(link, piece(0, share=1 << 60))[0]
        assert b"initialised with" in ask(link, piece(0, share=2 * PIECE) + piece(PIECE, share=2 * PIECE))[0]
        assert b"not been initialised" in ask(link, piece(0, key=8) + piece(PIECE, key=8))[0]
        assert b"out of order" in ask(link, piece(0) + piece(2 * PIECE))[0]
        assert ask(link, wire.pull(wire.DENSE, [7]))[2] == ones(PIECE // 4).tobytes()
        link.sendall(piece(0) + piece(PIECE + 4))
        expect_failure(job, ["server0"], "worker0", "no piece")
