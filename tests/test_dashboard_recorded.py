"""`kvscope dashboard --recording`: on a real job under `kvscope record`, and on simulated traces."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, environment, wait_until
from support.command import report
from support.dashboard import Dashboard
from support.package import torch_python
from support.synthetic_ranks import Job, Ranks

SLOW_WORKER = 'kvscope_finding_seconds{kind="slow_worker",node="worker1"}'
LATE = {"data": lambda rank, _: 30.0 * (rank == 1)}


def until(dashboard, condition):
    """The first metrics that meet the condition."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition(metrics := dashboard.metrics()):
        assert time.monotonic() < deadline, metrics
        time.sleep(0.05)
    return metrics


def test_it_follows_a_real_job_from_before_its_start_to_its_end(tmp_path, perfetto):
    output = tmp_path / "out"
    command = [
        build.COMMAND,
        "record",
        "-o",
        output,
        "--",
        torch_python(),
        "-m",
        "support.torch_jobs.until_told",
    ]
    with Dashboard("--recording", output, "--interval", "300ms") as dashboard:
        wait_until(lambda: b"Waiting for the job: there is no folder" in dashboard.ask("/").body)
        with subprocess.Popen(
            command, cwd=tmp_path, env={**environment(), "GLOO_SOCKET_IFNAME": "lo"}
        ) as job:
            try:
                healthy = until(
                    dashboard, lambda found: found.get("kvscope_steps_total", 0) >= 20 or job.poll()
                )
                (tmp_path / "slow").touch()
                slowed = until(dashboard, lambda found: found.get(SLOW_WORKER, 0) > 0.02)
                timeline = dashboard.ask("/timeline.json?seconds=1", "POST").body
            finally:
                (tmp_path / "enough").touch()
        assert job.returncode == 0
        assert healthy["kvscope_step_seconds"] >= 0.02
        assert slowed['kvscope_phase_seconds{phase="data"}'] > healthy['kvscope_phase_seconds{phase="data"}']
        wait_until(lambda: b"The job has ended." in dashboard.ask("/").body, 30)
    (tmp_path / "timeline.json").write_bytes(timeline)
    assert {"steps", "phases"} <= set(
        perfetto.load(tmp_path / "timeline.json").column("select name from thread")
    )
    assert 1 <= report(tmp_path / "timeline.json")["steps"] < slowed["kvscope_steps_total"]


def test_a_recording_of_a_terabyte_is_not_read_whole(tmp_path):
    traces = Ranks(Job(workers=2, steps=600, extra=LATE)).write(tmp_path / "traces")
    for path in traces.iterdir():
        text = path.read_bytes()
        with path.open("wb") as sparse:
            sparse.write(text[: len(text) // 4])
            sparse.seek(1 << 39)
            # The recorder is in the middle of a line.
            sparse.write(text[len(text) // 4 :].removesuffix(b"\n]}\n") + b',\n{"ph":"X","cat":"kvsc')
    with Dashboard("--recording", traces, "--interval", "1h") as dashboard:
        assert until(dashboard, lambda found: SLOW_WORKER in found)["kvscope_steps_total"] == 601
        read = re.search(r"rchar: (\d+)", Path(f"/proc/{dashboard.process.pid}/io").read_text())
        assert int(read[1]) < 300e6
    for path in traces.iterdir():
        path.unlink()


def test_the_chart_covers_the_whole_run_and_the_findings_its_last_steps(tmp_path):
    early = {"data": lambda rank, step: 60.0 * (rank == 1 and step < 1000)}
    traces = Ranks(Job(workers=2, steps=2000, extra=early)).write(tmp_path / "traces")
    with Dashboard("--recording", traces) as dashboard:
        metrics = until(dashboard, lambda found: "kvscope_step_seconds" in found)
        ranges = re.findall(r"Steps (\d+) to (\d+), .*\n(\S+) ms", dashboard.ask("/").body.decode())
    assert SLOW_WORKER not in metrics
    assert 100 < len(ranges) <= 240
    assert int(ranges[0][0]) < 20
    assert int(ranges[-1][1]) >= 1999
    for first, last, ms in ranges:
        if not int(first) <= 1000 <= int(last) + 1:
            assert float(ms) == pytest.approx(101 if int(first) < 1000 else 41, abs=2)


def test_it_leaves_out_an_earlier_run_and_what_is_no_trace(tmp_path):
    earlier = Ranks(Job(workers=4, extra=LATE)).write(tmp_path / "earlier")
    for path in earlier.iterdir():
        path.write_text(path.read_text().replace('"unix_us": 17', '"unix_us": 16'))
    latest = Ranks(Job(workers=2)).write(tmp_path / "latest")
    (latest / "notes.json").write_text('{"kvscope": [1, ')
    os.mkfifo(latest / "pipe.json")
    with Dashboard("--recording", tmp_path) as dashboard:
        metrics = until(dashboard, lambda found: "kvscope_step_seconds" in found)
    assert len([series for series in metrics if series.startswith("kvscope_worker_own")]) == 2
    assert SLOW_WORKER not in metrics
