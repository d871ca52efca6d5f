"""Capturing a running job with `kvscope profile`."""

import contextlib
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from support import api, build
from support.cluster import DEADLINE_SECONDS, LOOPBACK, OURS, STOCK, environment, reserved_ports, wait_until
from support.command import kvscope, report
from support.timeline import Timeline
from support.traces import pushed_rounds
from support.training import SPLIT_EARLY

NODES = ["scheduler", "server0", "server1", "worker0", "worker1"]


@pytest.fixture
def start_job(cluster, tmp_path):
    """Starts a job that trains until there is a file `stop`. Each worker returns its number of steps."""

    def start(own_capture=False, **options):
        def work(kv):
            kv.init(0, np.zeros(200, "f"))
            if own_capture:
                api.call("MXSetProfilerConfig", *api.pairs({"profile_servers": 1}))
                api.call("MXSetProfilerState", 1)
            kv.barrier()
            Path("begun").touch()
            steps = 1
            while not kv.pushpull(0, np.full(200, Path("stop").exists(), "f"))[0]:
                time.sleep(0.005)
                steps += 1
            if own_capture:
                api.call("MXSetProfilerState", 0)
            return steps

        (tmp_path / "spool").mkdir()
        job = cluster.start(work, env={**SPLIT_EARLY, "TMPDIR": str(tmp_path / "spool")}, **options)
        wait_until((job.directory / "begun").exists)
        return job

    return start


def address(job, node="scheduler"):
    return f"{LOOPBACK}:{job[node].port}"


def finish(job):
    (job.directory / "stop").touch()
    return job.wait().results[0]


@contextlib.contextmanager
def recording(job, output, busy_nodes=4):
    """Runs `kvscope profile` with no end in sight, until it has fetched ten rounds of each busy node."""

    def has_fetched():
        parts, so_far = list(output.parent.glob(".kvscope-*/*.kvcap")), output.parent.parent / "so_far.json"
        if len(parts) <= busy_nodes or not all(part.stat().st_size for part in parts):
            return False
        kvscope("merge", *parts, "-o", so_far)
        timeline = Timeline(so_far)
        return sum(len(timeline.rounds(node)) >= 10 for node in timeline.nodes) == busy_nodes

    command = [build.COMMAND, "profile", "--scheduler", address(job), "--duration", "1h", "-o", output]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as observer:
        try:
            wait_until(lambda: observer.poll() is not None or has_fetched())
            assert observer.poll() is None
            yield observer
        finally:
            observer.kill()


def interrupt(observer):
    observer.send_signal(signal.SIGINT)
    printed = observer.communicate(timeout=DEADLINE_SECONDS)[0]
    assert observer.returncode == 0
    return printed


def spooled_files(job):
    """How many temporary trace files the nodes hold open."""
    count = 0
    for descriptor in (
        fd for node in job.nodes.values() for fd in Path(f"/proc/{node.process.pid}/fd").iterdir()
    ):
        with contextlib.suppress(FileNotFoundError):
            count += descriptor.readlink().parent.name == "spool"
    return count


def test_it_attaches_for_its_duration_and_leaves_nothing_behind(start_job, tmp_path, perfetto):
    job, output = start_job(), tmp_path / "out/timeline.json"
    kvscope("profile", "--scheduler", address(job), "--duration", "200ms", "-o", output)
    assert Timeline(output).nodes == NODES
    perfetto.load(output)
    wait_until(lambda: spooled_files(job) == 0)
    finish(job)
    assert list(output.parent.iterdir()) == [output]
    assert sorted(path.name for path in job.directory.iterdir()) == ["begun", "stop"]


def test_an_interrupt_keeps_what_was_recorded(start_job, tmp_path, perfetto):
    job, output = start_job(), tmp_path / "out/timeline.json"
    with recording(job, output) as observer:
        assert "Where a step goes" in interrupt(observer)
    timeline = Timeline(output)
    assert all(len(timeline.rounds(node)) >= 10 for node in NODES[1:])
    assert np.min(timeline.delays()) >= 0
    assert perfetto.load(output).column("select count(*) from flow") == [2 * len(timeline.delays())]
    assert finish(job) >= timeline.rounds("server0")[-1]


def test_the_nodes_stop_recording_when_it_is_killed(start_job, tmp_path):
    job = start_job()
    with recording(job, tmp_path / "out/timeline.json") as observer:
        assert spooled_files(job) == len(NODES)
        observer.kill()
    wait_until(lambda: spooled_files(job) == 0)
    assert finish(job) >= 10


def test_neither_the_trainers_capture_nor_another_observers_is_disturbed(start_job, tmp_path):
    job, outer, inner = start_job(own_capture=True), tmp_path / "a/outer.json", tmp_path / "b/inner.json"
    with recording(job, outer) as first:
        with recording(job, inner) as second:
            interrupt(second)
        interrupt(first)
    steps = finish(job)
    for name in ("worker0_profile.json", "profile_ps_1.json"):
        assert pushed_rounds(job.directory / name) == list(range(1, steps + 1))
    assert set(Timeline(inner).rounds("server0")) < set(Timeline(outer).rounds("server0"))


def test_it_ends_with_the_job_and_keeps_what_it_has(start_job, tmp_path):
    job, output = start_job(), tmp_path / "out/timeline.json"
    with recording(job, output) as observer:
        finish(job)
        assert observer.wait(DEADLINE_SECONDS) == 0
    assert all(len(Timeline(output).rounds(node)) >= 10 for node in NODES[1:])


def test_stock_workers_are_seen_through_the_servers(start_job, tmp_path):
    job, output = start_job(workers=[STOCK, OURS]), tmp_path / "out/timeline.json"
    with recording(job, output, busy_nodes=3) as observer:
        interrupt(observer)
    finish(job)
    assert Timeline(output).nodes == ["scheduler", "server0", "server1", "worker1"]
    assert [row["node"] for row in report(output)["workers"]] == ["worker0", "worker1"]


def test_a_wrong_address_is_explained_and_does_no_harm(start_job, tmp_path):
    def refusal(target):
        return kvscope("profile", "--scheduler", target, "-o", tmp_path / "no.json", status=1).stderr

    job = start_job(scheduler=STOCK)
    assert "needs kvscope's scheduler" in refusal(address(job))
    assert "is not a scheduler" in refusal(address(job, "server0"))
    assert "is not HOST:PORT" in refusal(LOOPBACK)
    with reserved_ports(1) as [unused]:
        assert f"cannot reach a scheduler at {LOOPBACK}:{unused}" in refusal(f"{LOOPBACK}:{unused}")
    assert finish(job) > 0
    assert not (tmp_path / "no.json").exists()
