"""`kvscope record`: on a real torchrun job, and with small commands for the rest."""

import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from support import build
from support.cluster import LOOPBACK, environment, reserved_ports, wait_until
from support.command import kvscope, report
from support.package import torch_python
from support.synthetic_ranks import Job, Ranks
from support.timeline import Timeline

# Stands for a job that has recorded the traces in the folder that it is given.
COPY = ["sh", "-c", 'cp "$0"/* "$KVSCOPE_RECORD_DIR"']


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder of a job whose interpreter lacks our package, and what the command printed."""
    output = tmp_path_factory.mktemp("record") / "an 'output' folder"
    with reserved_ports(1) as (port,):
        torchrun = [
            torch_python(),
            "-m",
            "torch.distributed.run",
            "--master-addr",
            LOOPBACK,
            "--master-port",
            port,
        ]
        job = [*torchrun, "--nproc-per-node", 2, "-m", "support.unmodified_trainer"]
        done = kvscope("record", "-o", output, "--", "env", "GLOO_SOCKET_IFNAME=lo", *job)
    assert "kvscope" not in done.stderr
    return output, done.stdout


def test_it_prints_the_report_and_the_folder_gives_it_again(recorded):
    output, printed = recorded
    assert "worker1 takes" in printed
    assert printed.endswith(kvscope("report", output).stdout)
    for found in (report(output), report(output / "timeline.json")):
        [finding] = [each for each in found["findings"] if each["kind"] == "slow_worker"]
        assert (finding["node"], finding["phase"], found["steps"]) == ("worker1", "data", 11)


def test_the_timeline_has_the_steps_phases_and_collectives_of_the_workers_alone(recorded, perfetto):
    path = recorded[0] / "timeline.json"
    timeline = Timeline(path)
    assert timeline.nodes == ["worker0", "worker1"]
    for node in timeline.nodes:
        assert [e["name"] for e in timeline.of(node, "kvscope.optimizer_step")] == [
            f"step {n}" for n in range(1, 12)
        ]
        phases = Counter(event["name"] for event in timeline.of(node, "kvscope.phase"))
        assert (phases["forward"], phases["backward"], phases["optimizer"]) == (24, 24, 24)
        assert phases["data"] >= 24
        collectives = Counter(event["name"] for event in timeline.of(node, "kvscope.collective"))
        assert collectives["all_reduce"] == 12
        assert {
            "broadcast",
            "all_gather",
            "barrier",
            "send 0 to 1",
            "all_reduce in group 1 of rank 0",
        } <= set(collectives)
    spans = sum(event["ph"] == "X" for event in timeline.events)
    assert perfetto.load(path).column("select count(*) from slice") == [spans]


@pytest.fixture
def traces(tmp_path):
    return Ranks(Job(workers=2, steps=5)).write(tmp_path / "made")


def test_a_job_that_fails_keeps_its_status_and_gets_its_timeline(tmp_path, traces):
    failing = [*COPY[:2], COPY[2] + "; exit 7", traces]
    assert "over 5 steps of 2 workers" in kvscope("record", "-o", tmp_path / "out", *failing, status=7).stdout


def test_a_failure_is_a_finding_until_a_later_run_succeeds(tmp_path, traces):
    kvscope("record", "-o", tmp_path / "out", *COPY[:2], COPY[2] + "; exit 7", traces, status=7)
    assert "exit status: 7" in kvscope("report", tmp_path / "out", "--fail-on", "failure", status=3).stdout
    kvscope("record", "-o", tmp_path / "out", *COPY, traces)
    kvscope("report", tmp_path / "out", "--fail-on", "failure")


def test_a_second_run_replaces_the_first_unless_it_records_nothing(tmp_path, traces):
    output, longer = tmp_path / "out", Ranks(Job(workers=3, steps=4)).write(tmp_path / "other")
    kvscope("record", "-o", output, "--", *COPY, traces)
    refusal = kvscope("record", "-o", output, "--", "true", status=1).stderr
    assert "nothing was recorded" in refusal
    assert "kvscope.torch.watch" in refusal
    assert report(output)["steps"] == 5
    kvscope("record", "-o", output, "--", *COPY, longer)
    assert (report(output)["steps"], len(list(output.iterdir()))) == (4, 2)


def test_a_renamed_recording_is_kept_and_so_is_one_that_a_run_without_steps_follows(tmp_path, traces):
    output = tmp_path / "out"
    kvscope("record", "-o", output, "--", *COPY, traces)
    [first] = output.glob("recorded-*")
    kvscope("record", "-o", output, "--", "sh", "-c", 'echo { >"$KVSCOPE_RECORD_DIR/worker0.json"')
    kept = first.rename(first.with_name(first.name[:-6] + "backup"))
    kvscope("record", "-o", output, "--", *COPY, traces)
    assert (kept / "worker0.json").exists()


def test_under_nohup_a_hangup_ends_neither_the_command_nor_the_job(tmp_path, traces):
    script = "kill -HUP $PPID $$; sleep 0.1; " + COPY[2]
    command = ["nohup", build.COMMAND, "record", "-o", tmp_path / "out", "--", "sh", "-c", script, traces]
    assert subprocess.run(command, env=environment(), capture_output=True).returncode == 0


def test_another_hosts_recording_in_the_same_folder_is_kept_and_merged(tmp_path):
    job, output = Ranks(Job(steps=5)), tmp_path / "out"
    job.write(output / "recorded-elsewhere-abcdef", range(2, 4))
    done = kvscope("record", "-o", output, "--", *COPY, job.write(tmp_path / "made", range(2)))
    assert "over 5 steps of 4 workers" in done.stdout


def test_a_command_that_cannot_run_is_named(tmp_path):
    assert "cannot run no-such-job" in kvscope("record", "-o", tmp_path, "no-such-job", status=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_the_programs_own_sitecustomize_and_module_path_still_work(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WORD = 'customized'")
    script = "import sitecustomize; print(sitecustomize.WORD)"
    command = [build.COMMAND, "record", "-o", tmp_path / "out", "--", sys.executable, "-c", script]
    done = subprocess.run(
        command, env=environment() | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.stdout == "customized\n"


def test_a_request_to_stop_reaches_the_job_and_its_traces_are_merged(tmp_path, traces):
    script = COPY[2] + '; touch "$1"; exec sleep 100'
    command = [
        build.COMMAND,
        "record",
        "-o",
        tmp_path / "out",
        "--",
        "sh",
        "-c",
        script,
        traces,
        tmp_path / "ready",
    ]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as process:
        wait_until((tmp_path / "ready").exists)
        os.kill(process.pid, signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert Timeline(tmp_path / "out" / "timeline.json").nodes == ["worker0", "worker1"]
