"""The command on a full disk, under low limits, and with nobody reading its output."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, LOOPBACK, environment, reserved_ports, wait_until
from support.command import kvscope, report
from support.synthetic import Model, Simulation
from support.timeline import Timeline

NODES = ["scheduler", "server0", "worker0", "worker1"]
# It fails with the given status, unless the job has been restarted.
TRAINER = """
import os, sys, numpy as np
from support import api
kv, value = api.Store("dist_sync"), np.ones(100, "f")
kv.init("w", value)
for _ in range(int(sys.argv[1])):
    kv.pushpull("w", value)
kv.barrier()
if kv.rank == 1 and os.environ["KVSCOPE_RESTART"] == "0" and int(sys.argv[2]):
    os._exit(int(sys.argv[2]))
kv.close()
"""
ENDLESS = """
import pathlib, numpy as np
from support import api
kv, value = api.Store("dist_sync"), np.ones(100, "f")
kv.init("w", value)
pathlib.Path("begun").touch()
while True:
    kv.pushpull("w", value)
"""


def launch(*options, steps=3, status=0):
    trainer = [sys.executable, "-c", TRAINER, str(steps), str(status)]
    return ["launch", "-n2", "-s1", *options, "--", *trainer]


@pytest.fixture
def shell(tmp_path):
    """Runs a script that may mount file systems of its own. "$@" is the command with these arguments."""

    def run(script, *arguments, status=0):
        command = ["unshare", "--map-root-user", "--mount", "bash", "-ec", script, "bash", build.COMMAND]
        env = {**environment(), "PATH": f"{build.RELEASE}:{os.environ['PATH']}"}
        done = subprocess.run(
            [*command, *arguments],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def traces(tmp_path):
    return Simulation(Model(steps=40)).write(tmp_path / "traces")


def advice(errors):
    """The command that an error says will merge the traces."""
    [line] = re.findall(r"the traces are kept, and this merges them: (.*)", errors)
    return line


@pytest.mark.parametrize(("job_status", "status"), [(0, 1), (7, 7)])
def test_traces_outlive_a_timeline_that_does_not_fit(shell, tmp_path, job_status, status):
    kvscope(*launch("--profile", "whole", steps=300), cwd=tmp_path)
    # The binary captures fit, but neither their timeline nor the JSON of them all.
    size = (tmp_path / "whole/timeline.json").stat().st_size // 3
    script = f"""
        mkdir disk; mount -t tmpfs -o size={size} tmpfs disk
        "$@" 2>errors || echo $?
        ls -A disk/*
        mount -o remount,size=64m disk
        eval "$(sed -n 's/.*this merges them: //p' errors)" >&2
        cp disk/*/timeline.json .
    """
    said = shell(script, *launch("--profile", "disk/it's full", steps=300, status=job_status)).stdout
    assert re.fullmatch(rf"{status}\ntraces-\w+\n", said), said
    assert "No space left on device" in (tmp_path / "errors").read_text()
    timeline = Timeline(tmp_path / "timeline.json")
    assert (timeline.nodes, timeline.rounds("server0")) == (NODES, list(range(1, 301)))


def test_a_capture_from_outside_is_kept_too(shell, tmp_path):
    (tmp_path / "taken").mkdir()
    with reserved_ports(1) as [port]:
        command = [build.COMMAND, "launch", "-n2", "-s1", f"--port={port}", sys.executable, "-c", ENDLESS]
        with subprocess.Popen(command, cwd=tmp_path, env=environment()) as job:
            try:
                wait_until((tmp_path / "begun").exists)
                options = ["--scheduler", f"{LOOPBACK}:{port}", "--duration=200ms", "-o", "taken"]
                errors = kvscope("profile", *options, status=1, cwd=tmp_path).stderr
            finally:
                job.terminate()
    assert [path.suffix for path in tmp_path.glob("traces-*/*")] == [".json"] * len(NODES)
    shell(f"rmdir taken; {advice(errors)}")
    assert Timeline(tmp_path / "taken").nodes == NODES


def test_a_restart_that_cannot_begin_leaves_the_timeline_of_the_failure(tmp_path):
    worker = tmp_path / "worker"
    trainer = shlex.join([sys.executable, "-c", TRAINER + "os.remove('worker')", "3", "0"])
    worker.write_text(f"#!/bin/sh\n{trainer}\nexit 7\n")
    worker.chmod(0o755)
    failed = kvscope("launch", "-n1", "--restarts=1", "--profile=out", "./worker", status=1, cwd=tmp_path)
    assert "cannot run ./worker" in failed.stderr.splitlines()[-1]
    assert Timeline(tmp_path / "out/timeline.json").rounds("server0") == [1, 2, 3]


@pytest.mark.parametrize("command", ["report --html", "merge -o"])
@pytest.mark.parametrize(
    ("limit", "cause"),
    [("mount -t tmpfs -o size=4k tmpfs disk", "No space left"), ("ulimit -f 4", "File too large")],
)
def test_an_old_file_stays_whole_if_the_new_one_does_not_fit(shell, traces, command, limit, cause):
    script = f'mkdir disk; {limit}; echo old >disk/out; "$@" || echo $?; ls -A disk; cat disk/out'
    done = shell(script, *command.split(), "disk/out", traces)
    assert done.stdout == "1\nout\nold\n"
    assert f"cannot write disk/out: {cause}" in done.stderr


def test_a_page_goes_through_a_link_a_mount_or_a_pipe_and_keeps_its_mode(shell, traces, tmp_path):
    script = """
        touch linked mounted point; chmod 640 linked; ln -s linked link; mount --bind mounted point
        "$@" link; "$@" point; "$@" >(cat >piped); wait $!
    """
    shell(script, "report", traces, "--html")
    [page] = {(tmp_path / name).read_text() for name in ("linked", "mounted", "piped")}
    assert "worker1" in page
    assert (tmp_path / "linked").stat().st_mode & 0o777 == 0o640


@pytest.fixture
def unread(tmp_path):
    """Runs the command with both streams on a pipe that has no reader, and returns its status."""
    reader, writer = os.pipe()
    os.close(reader)

    def run(*arguments):
        command = [build.COMMAND, *arguments]
        options = {"cwd": tmp_path, "env": environment(), "timeout": DEADLINE_SECONDS}
        return subprocess.call(command, stdout=writer, stderr=writer, **options)

    yield run
    os.close(writer)


@pytest.mark.parametrize(("restarts", "status"), [(0, 7), (1, 0)])
def test_a_job_that_nobody_reads_keeps_its_status_restarts_and_timeline(unread, tmp_path, restarts, status):
    assert unread(*launch("--profile=out", f"--restarts={restarts}", status=7)) == status
    assert Timeline(tmp_path / "out/timeline.json").rounds("server0") == [1, 2, 3]


def test_other_commands_that_nobody_reads_keep_their_status_and_files(unread, traces, tmp_path):
    # This makes the merge warn.
    (traces / "notes.json").write_text("no trace")
    assert unread("merge", traces) == 0
    assert report(tmp_path / "timeline.json")["steps"] == report(traces)["steps"]
    assert unread("report", traces, "--html=page.html") == 0
    assert "worker1" in (tmp_path / "page.html").read_text()
    # Without an address they would find the job of a test that runs beside this one.
    observers = [[command, "--scheduler=nowhere"] for command in ("status", "profile")]
    for failing in (["merge", "missing"], ["report", "missing"], ["serve"], *observers):
        assert unread(*failing) == 1, failing


def test_a_large_job_raises_the_soft_limit_on_open_files(shell):
    # The last worker fails, so that the launcher need not wait for a job that nobody joins.
    worker = 'ulimit -Sn; [ "$DMLC_WORKER_ID" != 359 ] || exit 7'
    out = shell('ulimit -Sn 1024; "$@"', "launch", "-n360", "-s1", "sh", "-c", worker, status=7).stdout
    limits = dict(line.split() for line in out.splitlines())
    assert int(limits["[worker359]"]) > 1024


def test_a_small_job_keeps_the_users_limit(shell):
    done = shell('ulimit -Sn 1024; "$@"', "launch", "-n1", "sh", "-c", "ulimit -Sn; exit 7", status=7)
    assert done.stdout == "[worker0] 1024\n"


def test_the_scheduler_and_servers_raise_their_own_limit(cluster):
    low = ["sh", "-c", '[ "$DMLC_ROLE" = worker ] || ulimit -Sn 8; exec "$@"', "sh"]
    assert cluster.run(lambda kv: kv.rank, workers=3, servers=1, wrapper=low).results == [0, 1, 2]


@pytest.mark.parametrize("workers", [20, 100])
def test_a_hard_limit_that_is_too_low_is_named(shell, workers):
    done = shell('ulimit -n 64; "$@"', "launch", f"-n{workers}", "-s1", "sleep", "1000", status=1)
    assert "the limit is 64, so raise the hard limit (ulimit -Hn)" in done.stderr.splitlines()[-1]
