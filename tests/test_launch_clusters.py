"""`kvscope launch` through real ssh, Open MPI and Slurm, on hosts that share no output folder."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, wait_until
from support.datacenter import NODES, OTHER_PORT, Datacenter, child_of
from support.timeline import Timeline

# The order is not that of the addresses, which the servers' ranks would otherwise follow.
HOSTFILE = f"\ufeff# A rack\r\n\r\nnode3\r\n  user@node2:{OTHER_PORT} slots=2  # big\r\nnode1 slots = 1"
LAUNCH = {
    "ssh": "kvscope launch -H ../hosts",
    "mpi": "kvscope launch --launcher mpi -H ../hosts",
    "slurm": "kvscope launch --launcher slurm",
    "salloc": "salloc --quiet --nodes=3 kvscope launch --launcher slurm",
    "salloc-mpi": "salloc --quiet --nodes=3 kvscope launch --launcher mpi",
}
OWN_RANK = {"ssh": "DMLC_WORKER_ID", "mpi": "OMPI_COMM_WORLD_RANK", "salloc-mpi": "OMPI_COMM_WORLD_RANK"}
ARGUMENTS = ["two words", "$(touch made)", "; touch made", "*", "", "'\"", "a\nb\\", "-n", "--", "ü\udcff"]
TOKEN = "a secret; with 'quotes'"

# It says what it was given, trains, and waits to be told how to end.
TRAINER = """
import json, os, pathlib, signal, sys, numpy as np
from support import api
from support.cluster import wait_until
kv, value = api.Store("dist_sync"), np.ones(100, "f")
print(json.dumps({"rank": kv.rank, "host": os.uname().nodename, "argv": sys.argv[1:], "env": {**os.environ}}))
print("error", kv.rank, end="", file=sys.stderr, flush=True)
sys.stdout.flush()
kv.init("w", value)
for _ in range(3):
    assert kv.pushpull("w", value)[0] == kv.num_workers
if os.fork() == 0:
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    pathlib.Path(f"ready{kv.rank}").touch()
    wait_until(lambda: False)
if kv.rank == 1:
    wait_until(lambda: {"succeed", "fail"} & set(os.listdir()))
    if os.path.exists("fail"):
        os._exit(7)
kv.barrier()
kv.close()
"""


@pytest.fixture(scope="module")
def center(tmp_path_factory):
    with Datacenter(tmp_path_factory.mktemp("center")) as center:
        (center.shared / "hosts").write_text(HOSTFILE)
        center.path("node2", center.home / ".bashrc").write_text("printf 'A greeting with no end of line'")
        yield center


@pytest.fixture
def start(center):
    """Starts a `Launch`, and stops it if the test does not."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            launch = Launch(center, *arguments, **options)
            stack.enter_context(launch.process)
            stack.callback(launch.signal, signal.SIGTERM)
            return launch

        yield start


class Launch:
    """One run of the launcher, in a shared directory of its own."""

    def __init__(self, center, launcher, *options, env=None):
        if launcher not in ("ssh", "mpi"):
            center.wait_for_slurm()
        self.center, self.directory = center, Path(tempfile.mkdtemp(prefix="it's ", dir=center.shared))
        self.profile = center.home / self.directory.name
        self._before = {host: center.commands(host) for host in center.addresses}
        command = [*LAUNCH[launcher].split(), "--env", "PYTHONPATH", "--profile", self.profile, *options]
        command += ["--", sys.executable, "-c", TRAINER, *ARGUMENTS]
        self.process = center.start(*command, cwd=self.directory, env=env)

    def signal(self, number):
        if self.process.poll() is None:
            os.kill(child_of(self.process.pid), number)

    def wait_until_trained(self, workers):
        wait_until(lambda: len(list(self.directory.glob("ready*"))) == workers or self.process.poll())
        assert self.process.poll() is None, self.process.communicate()

    def finish(self, status):
        """Checks that the launcher leaves nothing anywhere, and returns its output and errors."""
        out, err = self.process.communicate(timeout=DEADLINE_SECONDS)
        assert self.process.returncode == status, out + err
        for host, before in self._before.items():
            wait_until(lambda: self.center.commands(host).keys() <= before.keys(), 30)  # noqa: B023
        assert not list(self.center.path("node2", self.center.home).glob("tmp/kvscope*"))
        return out, err


@pytest.mark.parametrize("launcher", LAUNCH)
def test_a_job_runs_on_three_hosts_and_gives_one_timeline(center, start, launcher):
    # The server finds its rank in the name of its own trace.
    server = 'kvscope serve; echo "$A,$B,$(uname -n),$(ls "$KVSCOPE_CAPTURE")"'
    options = ["-n3", "-s2", "--server-cmd", server, "--env", "PATH,COPIED", "--env", "A:it's $all"]
    options += ["--env-worker", "B=worker", "--env-server", "B:server"]
    inherited = {
        "KVSCOPE_TOKEN": TOKEN,
        "COPIED": "a\nb",
        "DMLC_USE_KUBERNETES": "1",
        "DMLC_NODE_HOST": "head",
    }
    launch = start(launcher, *options, env=inherited)
    launch.wait_until_trained(3)
    for host, address in center.addresses.items():
        assert not [command for command in center.commands(host).values() if "a secret" in command]
        assert center.listeners(host, "kvscope") | center.listeners(host, "python") == {address}
        assert center.path(host, launch.profile).exists() == (host == "head")
    (launch.directory / "succeed").touch()
    out, err = launch.finish(0)

    said = dict(line[1:].split("] ", 1) for line in out.splitlines() if line.startswith("["))
    timeline = Timeline(launch.profile / "timeline.json")
    hosts = {node: description["host"] for node, description in timeline.descriptions.items()}
    for rank in range(3):
        worker = json.loads(said[f"worker{rank}"])
        assert (worker["rank"], worker["host"], worker["argv"]) == (rank, hosts[f"worker{rank}"], ARGUMENTS)
        expected = {"A": "it's $all", "B": "worker", "COPIED": "a\nb", "KVSCOPE_TOKEN": TOKEN}
        expected |= {OWN_RANK.get(launcher, "SLURM_PROCID"): str(rank), "PWD": str(launch.directory)}
        expected["DMLC_NODE_HOST"] = center.addresses[worker["host"]]
        neighbours = [other for other in range(3) if hosts[f"worker{other}"] == worker["host"]]
        expected |= {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": center.addresses[hosts["worker0"]]}
        expected |= {"LOCAL_RANK": str(neighbours.index(rank)), "LOCAL_WORLD_SIZE": str(len(neighbours))}
        expected["MASTER_PORT"] = json.loads(said["worker0"])["env"]["MASTER_PORT"]
        assert {name: worker["env"].get(name) for name in expected} == expected
        assert f"[worker{rank}] error {rank}\n" in err
        if launcher == "ssh":
            assert worker["env"]["SSH_CONNECTION"].endswith(f" {OTHER_PORT}") == (worker["host"] == "node2")
    for name in ("server0", "server1"):
        assert said[name] == f"it's $all,server,{hosts[name]},{name}.kvcap"
    assert not (launch.directory / "made").exists()

    assert timeline.nodes == ["scheduler", "server0", "server1", "worker0", "worker1", "worker2"]
    assert set(hosts.values()) == {"head", *NODES}
    if launcher in ("ssh", "mpi"):
        assert " ".join(map(hosts.get, timeline.nodes)) == "head node3 node2 node1 node3 node2"
    assert all(timeline.rounds(f"worker{rank}") == [1, 2, 3] for rank in range(3))
    assert len(timeline.delays()) >= 9


@pytest.mark.parametrize("launcher", ["ssh", "mpi", "slurm"])
def test_a_failed_job_is_restarted_and_then_gives_its_status_and_timeline(start, launcher):
    launch = start(launcher, "-n2", "-s1", "--restarts", "1")
    (launch.directory / "fail").touch()
    out, err = launch.finish(7)
    assert [
        json.loads(line[10:])["env"]["KVSCOPE_RESTART"] for line in out.splitlines() if "[worker1]" in line
    ] == ["0", "1"]
    timeline = Timeline(launch.profile / "timeline.json")
    failure = f"kvscope: worker1 failed on {timeline.descriptions['worker1']['host']} (exit status: 7)"
    own_lines = [line for line in err.splitlines() if line.startswith("kvscope:")]
    assert own_lines == [failure, "kvscope: restarting the job (1 of 1)", failure]
    assert timeline.rounds("server0") == [1, 2, 3]
    described = json.loads((launch.profile / "timeline.json").read_text())["kvscope"]["nodes"]
    assert len({node["job"] for node in described if node["node"] == "server0"}) == 2


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.parametrize("launcher", ["ssh", "mpi", "slurm"])
def test_no_process_outlives_the_launcher(start, launcher, ending, status):
    launch = start(launcher, "-n2", "-s1")
    launch.wait_until_trained(2)
    launch.signal(ending)
    launch.finish(status)


def test_a_lost_agent_fails_the_job(center, start):
    launch = start("ssh", "-n2", "-s1")
    launch.wait_until_trained(2)
    [ssh] = [
        pid
        for pid, command in center.commands("head").items()
        if command.startswith("ssh") and " node3 " in command
    ]
    center.run("sh", "-c", f"kill -KILL {ssh}")
    assert "server0 failed on node3 (the launcher lost its connection" in launch.finish(1)[1]


def test_the_directory_is_copied_to_a_host_that_has_no_kvscope(center):
    project = center.home / "project"
    project.mkdir()
    shutil.copy(build.COMMAND, project)
    (project / "hosts").write_text("alias\n")
    (project / "data").write_text("copied")
    launch = ["./kvscope", "launch", "-s1", "-H", "hosts"]
    assert "kvscope is not on node3" in center.run(*launch, "-n1", "true", cwd=project, status=1).stderr

    # That is more logins than sshd takes at once. The workers wait for each other, and the last one fails.
    worker = 'echo "$(cat data) $PWD"; touch "$DMLC_WORKER_ID.up"; set -- *.up; [ $# -lt 12 ] || exit 7'
    options = ["-n12", "--sync-dst-dir", "~/new/it's here"]
    out = center.run(*launch, *options, "sh", "-c", worker, cwd=project, status=7).stdout
    assert set(out.splitlines()) == {
        f"[worker{rank}] copied {center.home}/new/it's here" for rank in range(12)
    }


def test_a_stock_worker_joins_from_another_host(center):
    worker = "import mxnet as mx; print(mx.kv.create('dist_sync').num_workers)"
    done = center.run("kvscope", "launch", "-H", "hosts", "-n1", sys.executable, "-c", worker)
    assert done.stdout == "[worker0] 1\n"


def test_a_job_that_cannot_begin_says_why(center):
    causes = {
        "kvscope launch -n1 -H <(echo node1:1) true": "[ssh node1] ssh: connect to host node1 port 1",
        "kvscope launch -n1 --launcher slurm -H <(echo node9) true": "srun ended before the job began",
        "kvscope launch -n1 -H hosts ./nothing": "worker0 failed on node2 (cannot run ./nothing",
        "mkdir ~/own; cd ~/own; kvscope launch -n1 -H <(echo node1) true": "or use --sync-dst-dir",
        "kvscope launch -n1 -H <(echo node1) --sync-dst-dir /proc/x true": "could not copy this directory",
        "DMLC_PS_ROOT_URI=0.0.0.0 kvscope launch -n1 -H hosts true": "not an address of this machine",
        "DMLC_INTERFACE=lo kvscope launch -n1 --launcher slurm true": "cannot reach the launcher at 127.",
        "PATH=/nowhere $(which kvscope) launch -n1 --launcher mpi true": "cannot run mpirun",
    }
    center.wait_for_slurm()
    with ThreadPoolExecutor(len(causes)) as pool:
        failures = pool.map(lambda line: center.run("bash", "-c", line, status=1), causes)
        for failure, cause in zip(failures, causes.values(), strict=True):
            assert cause in failure.stderr


def test_an_interrupted_wait_in_the_queue_leaves_no_job(center, start):
    running = start("slurm", "-n5", "-s1")
    running.wait_until_trained(5)
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        with center.start(*LAUNCH["slurm"].split(), "-n1", "true") as queued:
            wait_until(lambda: center.run("squeue", "--noheader", "--states=pending").stdout)
            os.kill(child_of(queued.pid), number)
            assert queued.wait(DEADLINE_SECONDS) == status
        wait_until(lambda: not center.run("squeue", "--noheader", "--states=pending").stdout, 30)
