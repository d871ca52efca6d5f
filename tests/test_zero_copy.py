"""Large values are spliced into sockets, so the kernel reads them from the sender's own memory."""

import signal
import struct
from pathlib import Path

import pytest

from support import api, wire
from support.cluster import wait_until
from support.faults import await_files, expect_failure, ones
from support.member import member

TCP = {"KVSCOPE_SHM": "0"}
SIZE = 40_000


def pipes():
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        links += [str(descriptor.readlink())] if descriptor.exists() else []
    return sum(link.startswith("pipe:") for link in links)


def test_each_node_decides_for_itself(cluster):
    def work(kv):
        kv.init(0, ones(SIZE))
        return set(kv.pushpull(0, ones(SIZE))), pipes() > 0

    job = cluster.run(work, env=TCP, node_env={"worker1": {"KVSCOPE_ZERO_COPY": "0"}})
    assert job.results == [({2}, True), ({2}, False)]


def test_nobody_sums_what_a_worker_wrote_after_it_gave_up(cluster):
    """Its push lies in the socket of a frozen server, and no scheduler tells anyone that it has given up."""

    def work(kv):
        array = api.Array([SIZE])
        view = array.view()
        kv.init(0, array)
        for _ in range(20):
            kv.pushpull_into(0, array, array)
        kv.wait()
        view[:] = 1
        if kv.rank == 1:
            kv.pushpull_into(0, array, array)
        Path(f"ready{kv.rank}").touch()
        if kv.rank == 1:
            try:
                return set(array.numpy())
            except api.Error:
                return {2}
        wait_until(Path("frozen").exists)
        kv.pushpull_into(0, array, array)
        api.call("KVScopeAbort", "it has had enough")
        view[:] = 666
        Path("overwritten").touch()
        return None

    job = cluster.start(work, servers=1, env=TCP)
    await_files(job, "ready0", "ready1")
    for name in ("scheduler", "server0"):
        job[name].process.send_signal(signal.SIGSTOP)
    (job.directory / "frozen").touch()
    wait_until((job.directory / "overwritten").exists)
    job["server0"].process.send_signal(signal.SIGCONT)
    wait_until(lambda: job["worker1"].status is not None)
    assert job["worker1"].result == {2}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (b"\x01R" + struct.pack("<I", 1), "receipt for values that were not sent"),
        (b"\x01B" + bytes(23), "batch is malformed"),
        (b"\x01B" + bytes(70_000), "batch of 70000 bytes is over the limit"),
    ],
    ids=["receipt", "short batch", "long batch"],
)
def test_a_frame_that_makes_no_sense_ends_the_link_and_names_the_cause(cluster, command, cause):
    with member(cluster) as (job, link):
        link.sendall(wire.frame(command, wire.COMMAND))
        expect_failure(job, ["server0"], "worker0", cause)
