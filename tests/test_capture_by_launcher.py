"""Capturing with `kvscope launch --profile`."""

import subprocess
import sys

import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, environment
from support.command import blamed, kvscope, report
from support.timeline import Timeline

pytestmark = [pytest.mark.both_transports, pytest.mark.quick]

NODES = ["scheduler", "server0", "server1", "worker0", "worker1"]
TRAINER = """
import os, sys, time, numpy as np
from ctypes import c_void_p
from support import api
steps, slow_seconds, status = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
kv, value = api.Store("dist_sync"), np.ones(100, "f")
task = api.fetch(c_void_p, "MXProfileCreateTask", api.fetch(c_void_p, "MXProfileCreateDomain", "own"), "step")
for key in "ab":
    kv.init(key, value)
for _ in range(steps):
    api.call("MXProfileDurationStart", task)
    time.sleep(slow_seconds * kv.rank)
    for key in "ab":
        kv.pushpull(key, value)
    api.call("MXProfileDurationStop", task)
kv.barrier()
if status and kv.rank == 1:
    os._exit(status)
kv.close()
"""


@pytest.fixture
def launch(tmp_path):
    def run(*options, steps, slow_seconds=0, status=0):
        trainer = [sys.executable, "-c", TRAINER, steps, slow_seconds, status]
        return kvscope(
            "launch", "-n2", "--profile", "out", *options, "--", *trainer, status=status, cwd=tmp_path
        )

    return run


def test_an_unchanged_trainer_gets_a_timeline_and_a_verdict(launch, tmp_path, perfetto):
    printed = launch(steps=20, slow_seconds=0.08).stdout
    assert "1. worker1 takes" in printed
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == ["out", "out/timeline.json"]

    timeline = Timeline(tmp_path / "out/timeline.json")
    assert timeline.nodes == NODES
    assert all(timeline.rounds(node) == list(range(1, 21)) for node in NODES[1:])
    assert len(timeline.of("worker0", "own")) == 20
    arrows = perfetto.load(tmp_path / "out/timeline.json").column("select count(*) from flow")
    assert arrows == [2 * len(timeline.delays())]

    verdict = report(tmp_path / "out/timeline.json")
    assert blamed(verdict)[0] == ("slow_worker", "worker1")
    # A busy machine can stretch the sleep, but not shorten it.
    assert 40 < verdict["findings"][0]["ms_per_step"] < verdict["workers"][1]["step_ms"]
    healthy, slow = verdict["workers"]
    assert slow["compute_ms"] >= 80
    assert healthy["wait_ms"] > 40 > slow["wait_ms"]


def test_a_window_holds_only_its_steps(launch, tmp_path):
    launch("--profile-steps", "5:12", steps=30)
    timeline = Timeline(tmp_path / "out/timeline.json")
    assert all(timeline.rounds(node) == list(range(5, 13)) for node in NODES[1:])
    assert 7 <= len(timeline.of("worker1", "own")) <= 8


def test_a_window_after_the_last_step_is_empty(launch):
    assert "No report: these traces have no step" in launch("--profile-steps", "50:60", steps=2).stdout


def test_a_job_that_fails_keeps_its_status_and_its_timeline(launch, tmp_path):
    launch(steps=3, status=7)
    assert Timeline(tmp_path / "out/timeline.json").rounds("server0") == [1, 2, 3]


def test_a_reader_that_has_gone_changes_neither_the_status_nor_the_files(tmp_path):
    command = [
        build.COMMAND,
        "launch",
        "-n2",
        "--profile",
        tmp_path,
        sys.executable,
        "-c",
        TRAINER,
        "3",
        "0",
        "7",
    ]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as launcher:
        launcher.stdout.close()
        assert launcher.wait(DEADLINE_SECONDS) == 7
    assert (tmp_path / "timeline.json").exists()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("steps", ["9:3", "a:b", "1:2:3"])
def test_a_bad_window_is_refused(tmp_path, steps):
    refused = kvscope("launch", "-n1", "--profile", tmp_path, "--profile-steps", steps, "true", status=2)
    assert "--profile-steps" in refused.stderr
