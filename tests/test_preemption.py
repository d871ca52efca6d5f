"""A job that is warned by a signal can still save, under `kvscope launch` and under torchrun."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from support import build
from support.cluster import DEADLINE_SECONDS, LOOPBACK, environment, reserved_ports, wait_until
from support.command import kvscope
from support.datacenter import NODES, Datacenter, child_of
from support.package import SETTINGS

STOPS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT]
WARNINGS = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM, signal.SIGURG]

# For each signal that it is to expect, it waits, trains one more step 0.2 s later, and saves.
SAVER = """
import pathlib, signal, sys, time, numpy as np, kvscope
expected, caught = [signal.Signals[name] for name in sys.argv[1:]], set()
for number in expected:
    signal.signal(number, lambda number, _: caught.add(number))
with kvscope.kv.create("dist_sync") as store:
    store.init("w", np.zeros(4, "f"))
    for number in expected:
        pathlib.Path(f"{number.name}.{store.rank}.ready").touch()
        while number not in caught:
            time.sleep(0.005)
        time.sleep(0.2)
        store.pushpull("w", np.full(4, number, "f"))
        if store.rank == 0:
            store.save(f"{number.name}.safetensors")
        store.barrier()
"""


def saver(signals):
    return [sys.executable, "-c", SAVER, *(number.name for number in signals)]


def preempt(directory, signals, send):
    """Sends each signal once both workers expect it, and checks what they then save."""
    for number in signals:
        wait_until(lambda: len(list(directory.glob(f"{number.name}.*.ready"))) == 2)  # noqa: B023
        send(number)
    paths = [directory / f"{number.name}.safetensors" for number in signals]
    wait_until(paths[-1].exists, 30)
    for number, path in zip(signals, paths, strict=True):
        assert [2 * number] * 4 in [value.tolist() for value in load_file(path).values()]


def signal_family(pid, number):
    """Signals a process and all its descendants, as Slurm does with a job's control group."""
    family = [pid]
    for member in family:
        for listing in Path(f"/proc/{member}/task").glob("*/children"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                family += map(int, listing.read_text().split())
    for member in reversed(family):
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, number)


@contextlib.contextmanager
def launched(directory, *arguments, **env):
    command = [build.COMMAND, "launch", "-n2", *arguments]
    options = {"env": environment() | SETTINGS | env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=directory, **options) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def finish(launcher, status):
    errors = launcher.communicate(timeout=DEADLINE_SECONDS)[1]
    assert launcher.returncode == status, errors
    return errors


@pytest.mark.parametrize(
    ("signals", "send"),
    [([*WARNINGS, signal.SIGTERM], os.kill), *(([number], signal_family) for number in STOPS)],
    ids=["launcher", *(number.name for number in STOPS)],
)
def test_workers_save_after_a_signal(tmp_path, signals, send):
    with launched(tmp_path, *saver(signals)) as launcher:
        preempt(tmp_path, signals, lambda number: send(launcher.pid, number))
        assert "lost" not in finish(launcher, 128 + signals[-1])


def test_a_job_goes_on_after_warnings_to_every_process(tmp_path):
    with launched(tmp_path, *saver(WARNINGS)) as launcher:
        preempt(tmp_path, WARNINGS, lambda number: signal_family(launcher.pid, number))
        assert finish(launcher, 0) == ""


def test_a_worker_outlives_its_wrapper_and_a_server_of_another_kind_stays(tmp_path):
    server = f"{shlex.quote(sys.executable)} -c 'import kvscope; kvscope.kv.create(\"dist\")'; true"
    options = ["--grace-period=30", "--server-cmd", server]
    wrapper = ["sh", "-c", '"$@" >/dev/null 2>&1; true', "sh"]
    with launched(tmp_path, *options, *wrapper, *saver([signal.SIGTERM])) as launcher:
        preempt(tmp_path, [signal.SIGTERM], lambda number: signal_family(launcher.pid, number))
        finish(launcher, 143)


def test_a_server_command_can_trap_signals_unless_a_grace_period_is_set(tmp_path):
    server = "trap 'touch tidied; exit' TERM; touch ready; sleep 999 & wait"
    worker = "while [ ! -e ready ]; do sleep 0.01; done; exit 3"
    with launched(tmp_path, "--server-cmd", server, "sh", "-c", worker) as launcher:
        finish(launcher, 3)
    assert (tmp_path / "tidied").exists()


def test_a_warned_worker_may_fail_while_another_saves(tmp_path):
    worker = "trap '[ $RANK = 0 ] || exit 99; sleep 2.5; touch saved; exit' USR1"
    worker += "; touch $RANK.ready; sleep 999 & wait"
    with launched(tmp_path, "sh", "-c", worker) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("*.ready"))) == 2)
        launcher.send_signal(signal.SIGUSR1)
        finish(launcher, 99)
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("options", "setting", "said"),
    [
        (["--grace-period=0.1"], "9999", "the grace period is over"),
        ([], "0.1", "the grace period is over"),
        ([], "9999", "the workers have 9999s to exit, or until Ctrl-C"),
    ],
)
def test_a_worker_that_stays_is_killed(tmp_path, options, setting, said):
    worker = "trap '' TERM INT; touch $RANK.ready; exec sleep 999"
    with launched(tmp_path, *options, "sh", "-c", worker, KVSCOPE_GRACE_PERIOD=setting) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("*.ready"))) == 2)
        launcher.terminate()
        assert any(said in line for line in launcher.stderr)
        if "Ctrl-C" in said:
            launcher.send_signal(signal.SIGINT)
        finish(launcher, 143)


def test_a_bad_grace_period_is_named():
    assert "expected seconds" in kvscope("launch", "-n1", "--grace-period=-1", "true", status=2).stderr
    refusal = kvscope("launch", "-n1", "--env=KVSCOPE_GRACE_PERIOD=soon", "true", status=1).stderr
    assert 'KVSCOPE_GRACE_PERIOD is "soon"' in refusal


@pytest.mark.parametrize("grace_period", ["", "0.3"])
def test_a_server_by_itself_stays_only_for_a_grace_period_that_is_set(cluster, grace_period):
    def work(kv):
        Path("ready").touch()
        wait_until(lambda: False)

    job = cluster.start(work, workers=1, servers=1, env={"KVSCOPE_GRACE_PERIOD": grace_period})
    wait_until((job.directory / "ready").exists)
    job["server0"].process.terminate()
    assert job["server0"].process.wait(DEADLINE_SECONDS) == -signal.SIGTERM
    assert ("got SIGTERM; serving for up to 300ms more" in job["server0"].output) == bool(grace_period)


@pytest.fixture(scope="module")
def center(tmp_path_factory):
    with Datacenter(tmp_path_factory.mktemp("center")) as center:
        (center.shared / "hosts").write_text("\n".join(NODES))
        yield center


@contextlib.contextmanager
def launched_on(center, name, *arguments):
    directory = center.shared / name
    directory.mkdir()
    command = ["kvscope", "launch", "-n2", "--env=PYTHONPATH", *arguments]
    with center.running(*command, cwd=directory, env=SETTINGS) as launcher:
        yield launcher, directory


def test_workers_on_other_hosts_save_when_the_launcher_and_its_ssh_are_signalled(center):
    signals = [signal.SIGXCPU, signal.SIGTERM]
    with launched_on(center, "ssh", "-H../hosts", *saver(signals)) as (launcher, directory):
        preempt(directory, signals, lambda number: signal_family(child_of(launcher.pid), number))
        assert "lost" not in finish(launcher, 143)


def test_workers_save_when_slurm_signals_its_tasks(center):
    def scancel(number):
        job = center.run("squeue", "--noheader", "--format=%i").stdout.strip()
        center.run("scancel", f"--signal={number.name}", job)

    center.wait_for_slurm()
    signals = [signal.SIGUSR1, signal.SIGTERM]
    with launched_on(center, "slurm", "--launcher=slurm", *saver(signals)) as (launcher, directory):
        preempt(directory, signals, scancel)
        assert "lost" not in finish(launcher, 0)


def test_workers_save_under_torchrun(forks, tmp_path):
    """torchrun passes SIGTERM on to each worker's process group. The others come as Slurm would send them."""
    stop, warnings = signal.SIGTERM, [*WARNINGS, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT]
    (tmp_path / "saver.py").write_text(SAVER)

    def send(number):
        workers = Path(f"/proc/{torchrun.pid}/task/{torchrun.pid}/children").read_text().split()
        for pid in [torchrun.pid] if number == stop else workers:
            (os.kill if number == stop else signal_family)(int(pid), number)

    with reserved_ports(1) as (port,):
        arguments = ["--master-addr", LOOPBACK, "--master-port", str(port), "--nproc-per-node=2"]
        arguments += ["saver.py", *(number.name for number in [*warnings, stop])]
        with forks.start("server:torchrun", tmp_path, [{}], *arguments) as (torchrun,):
            preempt(tmp_path, [*warnings, stop], send)
            wait_until(lambda: torchrun.status is not None)
            assert "lost" not in torchrun.output
