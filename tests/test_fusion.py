"""A push and the pull right after it travel as one request, and nothing that a program sees changes."""

from pathlib import Path

import numpy as np
import pytest

from support import api
from support.cluster import wait_until
from support.faults import await_files, ones, traffic
from support.traces import events

pytestmark = [pytest.mark.both_transports, pytest.mark.quick]

STEPS = 200


@pytest.mark.parametrize(("size", "in_place"), [(4, True), (100_000, True), (100_000, False)])
def test_they_are_one_request_but_two_in_traces(cluster, tmp_path, size, in_place):
    def work(kv):
        source = api.Array([size])
        target = source if in_place else api.Array([size])
        kv.init(0, source)
        for step in range(STEPS):
            source.view()[:] = step + kv.rank
            kv.push(0, source)
            kv.pull_into(0, target)
            assert np.all(target.view() == 2 * step + 1)
        Path(f"done{kv.rank}").touch()
        wait_until(Path("go").exists)

    job = cluster.start(work, servers=1, env={"KVSCOPE_CAPTURE": str(tmp_path / "traces")})
    await_files(job, "done0", "done1")
    count = traffic(job["worker1"])["requests"]
    (job.directory / "go").touch()
    job.wait()
    # A push leaves by itself if its worker loses the core before it calls the pull.
    assert STEPS < count < 1.5 * STEPS

    def requests(node, peer):
        listed = (event["args"] for event in events(tmp_path / f"traces/{node}.json", "request"))
        return sorted((each["round"], each["op"], each["id"]) for each in listed if each["peer"] == peer)

    sent = requests("worker1", "server0")
    assert [each[:2] for each in sent] == [(1 + step, op) for step in range(STEPS) for op in ("pull", "push")]
    assert requests("server0", "worker1") == sent


def test_a_push_whose_pull_never_comes_leaves_by_itself(cluster):
    def work(kv):
        array = api.Array.of(ones())
        kv.init(0, array)
        for _ in range(3):
            kv.push(0, array)
            kv.pull_into(0, array)
            kv.wait()
        kv.push(0, array)
        if kv.rank == 0:
            kv.wait()
            Path("summed").touch()
        wait_until(Path("summed").exists)
        return kv.pull(0).tolist()

    assert cluster.run(work).results == [[16] * 4] * 2


def test_a_push_does_not_wait_for_its_pulls_output(cluster):
    """Worker 0's output is busy with key 1, which worker 1 pushes only once it has key 0."""

    def work(kv):
        source, output = api.Array.of(ones()), api.Array([4])
        kv.init(0, source)
        kv.init(1, source)
        for is_last in [False] * 3 + [True]:
            if is_last and kv.rank == 0:
                kv.pushpull_into(1, ones(), output)
            kv.push(0, source)
            kv.pull_into(0, output)
            kv.wait()
        if kv.rank == 1:
            kv.pushpull(1, 5 * ones())
        return output.numpy().tolist()

    assert cluster.run(work).results == [[2] * 4] * 2
