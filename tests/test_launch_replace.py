"""`kvscope launch` with jobs that survive losses: what it starts again, what it says, and how it exits."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, LOOPBACK, environment, reserved_ports, wait_until
from support.command import kvscope
from support.datacenter import NODES, Datacenter

# It notes each step in a file of its own, until told to finish. The weight counts every worker's steps.
TRAINER = """
import ctypes, os, pathlib, time, numpy as np
from support import api
kv, step = api.Store("dist_sync"), (ctypes.c_uint64 * 4)(32)
kv.set_optimizer("sgd", {"learning_rate": 1})
for key in ("w", "v", "u", "finish"):
    kv.init(key, np.zeros(1, "f"))
with open(f"worker{kv.rank}.{os.environ['KVSCOPE_REPLACEMENT']}.steps", "wb", buffering=0) as steps:
    while True:
        kv.call("KVScopeNextStep", step)
        weights = [-int(kv.pushpull(key, np.ones(1, "f"))[0]) for key in "wvu"]
        steps.write(b".")
        if kv.pushpull("finish", np.full(1, os.path.exists("finish"), "f"))[0]:
            break
        time.sleep(0.01)
print(step[1] + 1, *weights)
kv.close()
"""
TRAIN = [sys.executable, "-c", TRAINER]
# It then stays in the job without a store.
HOLD = """
pathlib.Path(f"{os.getpid()}.closed").touch()
while not os.path.exists("leave"):
    time.sleep(0.01)
"""


class Launch:
    """A launcher at work. `hosts` are the first processes of the places where its nodes may be."""

    def __init__(self, process, directory, hosts):
        self.process, self.directory, self.hosts = process, directory, hosts

    @property
    def errors(self):
        return (self.directory / "errors").read_text()

    def wait_until(self, condition):
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: condition() or self.process.poll() is not None, 60)
        assert condition(), self.errors

    def find(self, name, replacement=0):
        """The id of a node's first process, if that runs."""
        role, rank = re.fullmatch(r"(\D+)(\d*)", name).groups()
        wanted = {f"DMLC_ROLE={role}", f"KVSCOPE_REPLACEMENT={replacement}"}
        wanted |= {f"DMLC_{role.upper()}_ID={rank}"} if rank else set()
        family = list(self.hosts)
        for pid in family:
            with contextlib.suppress(OSError):
                if wanted <= set(Path(f"/proc/{pid}/environ").read_text().split("\0")):
                    return pid
                for listing in Path(f"/proc/{pid}/task").glob("*/children"):
                    family += map(int, listing.read_text().split())
        return None

    def agent_of(self, name, replacement=0):
        return int(
            re.search(r"PPid:\s+(\d+)", Path(f"/proc/{self.find(name, replacement)}/status").read_text())[1]
        )

    def kill(self, name, replacement=0, number=signal.SIGKILL):
        self.wait_until(lambda: self.find(name, replacement))
        os.kill(self.find(name, replacement), number)

    def train(self, worker="worker0", replacement=0):
        """Waits until a worker has made some more steps."""
        path = self.directory / f"{worker}.{replacement}.steps"
        self.wait_until(path.exists)
        enough = path.stat().st_size + 10
        self.wait_until(lambda: path.stat().st_size >= enough)

    def finish(self, status=0):
        """The workers' lines, and the launcher's own without their times."""
        (self.directory / "finish").touch()
        out = self.process.communicate(timeout=DEADLINE_SECONDS)[0]
        assert self.process.returncode == status, self.errors
        own = re.findall(r"(?m)^kvscope: (.*)", re.sub(r" after [\d.]+ s,", ",", self.errors))
        return [line for line in out.splitlines() if line.startswith("[worker")], own


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(options, *command, **env):
            process = subprocess.Popen(
                [build.COMMAND, "launch", *options.split(), "--", *(command or TRAIN)],
                cwd=tmp_path,
                env=environment() | env,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context((tmp_path / "errors").open("w")),
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return Launch(process, tmp_path, [process.pid])

        yield start


def assert_every_push_counted(lines):
    assert len(lines) == 2
    for line in lines:
        steps, *weights = map(int, line.split()[1:])
        assert weights == [2 * steps] * 3


KILLED = "(signal: 9 (SIGKILL))"


def test_servers_are_replaced_until_none_are_left_and_the_scheduler_always(launch, tmp_path):
    job = launch("-n2 -s3 --replicas 2 --replace 1 --profile out")
    job.train()
    job.kill("server0")
    job.train()
    job.kill("scheduler")
    job.wait_until(lambda: job.find("scheduler", 1) and job.find("server0", 1))
    job.train()
    job.kill("server0", 1)
    job.train()
    lines, said = job.finish()
    assert_every_push_counted(lines)
    assert said[:7] == [
        f"lost server0 {KILLED}; replacing it (1 of 1)",
        f"lost scheduler {KILLED}; restarting it",
        f"lost server0 {KILLED}; no replacements are left",
        "the job finished, but lost 3 nodes:",
        f"  server0 {KILLED}, replaced",
        f"  scheduler {KILLED}, replaced",
        f"  server0 {KILLED}, not replaced",
    ]
    assert (tmp_path / "out/timeline.json").exists()


def test_a_worker_is_replaced_with_its_rank_and_what_it_started_is_killed(launch):
    wrapper = ["sh", "-c", '"$@"; exit', "sh", *TRAIN]
    job = launch("-n2 -s1 --replace 5", *wrapper, KVSCOPE_MIN_WORKERS="1")
    job.train("worker1")
    job.kill("worker1")
    job.train("worker1", 1)
    assert not job.find("worker1", 0)
    lines, said = job.finish()
    assert len({line.split(" ", 1)[1] for line in lines}) == 1 < len(lines)
    assert said[1:] == ["the job finished, but lost 1 node:", f"  worker1 {KILLED}, replaced"]


def test_a_replacement_that_has_joined_may_work_on_after_the_job_but_a_latecomer_is_ended(launch, tmp_path):
    late = '[ $RANK$KVSCOPE_REPLACEMENT != 21 ] || exec sleep 999; "$@"'
    upload = "[ $RANK = 0 ] || { sleep 2.5; touch uploaded; }"
    job = launch("-n3 -s1 --min-workers 1 --replace 2", "sh", "-c", f"{late}; {upload}", "sh", *TRAIN)
    job.train()
    job.kill("worker1")
    job.kill("worker2")
    for _ in range(3):
        job.train("worker1", 1)
    assert "the job finished before the new worker2 joined it" in job.finish()[1]
    assert (tmp_path / "uploaded").exists()


def test_frozen_nodes_are_ended_with_the_job(launch):
    job = launch("-n2 -s2 --replicas 2 --min-workers 1", KVSCOPE_HEARTBEAT_TIMEOUT="2")
    job.train()
    job.kill("server1", number=signal.SIGSTOP)
    job.kill("worker1", number=signal.SIGSTOP)
    job.train()
    assert job.finish()[1] == [
        "the job finished, but lost 2 nodes:",
        "  server1 (it was frozen), ended with the job",
        "  worker1 (it was frozen), ended with the job",
    ]


def test_a_scheduler_that_stays_frozen_fails_the_job(launch):
    job = launch("-n2 -s2 --replicas 2 --min-workers 1 --replace 3", KVSCOPE_HEARTBEAT_TIMEOUT="1")
    job.train()
    job.kill("scheduler", number=signal.SIGSTOP)
    job.process.wait(DEADLINE_SECONDS)
    assert "the scheduler is frozen, and the other nodes have given up on it" in job.finish(1)[1]


def test_a_drained_server_is_not_replaced(launch):
    job = launch("-n2 -s3 --replicas 2 --replace 1")
    job.train()
    port = re.search(r"ROOT_PORT=(\d+)", Path(f"/proc/{job.find('scheduler')}/environ").read_text())[1]
    kvscope("drain", "--scheduler", f"127.0.0.1:{port}", "server1")
    job.wait_until(lambda: not job.find("server1"))
    job.train()
    lines, said = job.finish()
    assert_every_push_counted(lines)
    assert said == []


def test_a_scheduler_lost_as_the_workers_leave_does_not_hold_up_the_end(launch, tmp_path):
    worker = '"$@"; touch $RANK.left; while [ ! -e exit ]; do sleep 0.01; done'
    job = launch("-n2 -s1 --replicas 1", "sh", "-c", worker, "sh", *TRAIN[:2], TRAINER + HOLD)
    job.train()
    (tmp_path / "finish").touch()
    job.wait_until(lambda: len(list(tmp_path.glob("*.closed"))) == 2)
    job.kill("scheduler", number=signal.SIGSTOP)
    (tmp_path / "leave").touch()
    job.wait_until(lambda: len(list(tmp_path.glob("*.left"))) == 2)
    job.kill("scheduler")
    job.wait_until(lambda: job.find("scheduler", 1))
    (tmp_path / "exit").touch()
    assert job.finish()[1][1:] == ["the job finished, but lost 1 node:", f"  scheduler {KILLED}, replaced"]


@pytest.mark.parametrize(
    ("options", "victim", "status", "last"),
    [
        ("--replicas 2 --replace 1", "worker1", 137, f"worker1 failed {KILLED}"),
        ("--min-workers 2", "worker1", 1, "scheduler failed (exit status: 1)"),
        ("--min-workers 1", "server0", 1, "scheduler failed (exit status: 1)"),
    ],
)
def test_a_loss_that_the_job_cannot_survive_fails_it(launch, options, victim, status, last):
    job = launch(f"-n2 -s2 {options}", KVSCOPE_HEARTBEAT_TIMEOUT="2")
    job.train()
    job.kill(victim)
    job.process.wait(DEADLINE_SECONDS)
    said = job.finish(status)[1]
    assert said[-1] == last
    assert all(victim in line for line in said if line.startswith(("lost", " "))), said


def test_a_job_whose_workers_all_fail_gives_their_status(launch):
    said = launch("-n1 --min-workers 1 --replace 1", "sh", "-c", "exit 7").finish(7)[1]
    assert said[-3:] == [
        "  worker0 (exit status: 7), replaced",
        "  worker0 (exit status: 7), not replaced",
        "worker0 failed (exit status: 7)",
    ]


def test_a_job_that_can_never_fill_fails_at_once(launch):
    job = launch("-n1 -s2 --replicas 2 --server-cmd no-such-program")
    assert re.fullmatch(r"server\d failed \(exit status: 127\)", job.finish(127)[1][-1])


def test_the_last_worker_is_replaced_although_another_has_run_out_of_data(launch):
    trainer = TRAINER.replace("while True:", "while kv.rank == 0 or step[1] < 3:")
    job = launch("-n2 -s1 --min-workers 1 --replace 1", sys.executable, "-c", trainer)
    job.train()
    job.wait_until(lambda: not job.find("worker1"))
    job.train()
    job.kill("worker0")
    job.train("worker0", 1)
    assert job.finish()[1][-1] == f"  worker0 {KILLED}, replaced"


def test_a_scheduler_that_keeps_dying_is_given_up(launch):
    job = launch("-n1 --replicas 1", "sleep", "999")
    replacement = 0
    while "giving up" not in job.errors:
        job.kill("scheduler", replacement)
        replacement += 1
        job.wait_until(lambda: "giving up" in job.errors or job.find("scheduler", replacement))  # noqa: B023
        assert replacement < 50
    assert replacement >= 5
    assert job.finish(137)[1][-1] == f"scheduler failed {KILLED}"


def test_a_flag_counts_before_a_variable(launch):
    show = "echo $KVSCOPE_REPLICAS $KVSCOPE_MIN_WORKERS; exit 3"
    job = launch("-n1 -s3 --replicas 3 --env KVSCOPE_REPLICAS=2", "sh", "-c", show, KVSCOPE_MIN_WORKERS="1")
    assert job.finish(3)[0] == ["[worker0] 3 1"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--replicas 3", '--replicas is "3"; expected a number from 1 to 2, the number of servers'),
        ("--min-workers 0", '--min-workers is "0"; expected a number from 1 to 4, the number of workers'),
        ("--env KVSCOPE_REPLICAS=two", 'KVSCOPE_REPLICAS is "two"'),
        ("--env-worker KVSCOPE_MIN_WORKERS=1", "KVSCOPE_MIN_WORKERS must be the same on every node"),
        ("--replace 1", "--replace needs --replicas or --min-workers"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    assert cause in kvscope("launch", "-n4", "-s2", *options.split(), "true", status=1).stderr


@pytest.fixture(scope="module")
def center(tmp_path_factory):
    with Datacenter(tmp_path_factory.mktemp("center")) as center:
        (center.shared / "hosts").write_text("\n".join(NODES))
        yield center


@contextlib.contextmanager
def launched_on(center, launcher, options):
    directory = Path(tempfile.mkdtemp(dir=center.shared))
    command = [
        "kvscope",
        "launch",
        "--launcher",
        launcher,
        "-H../hosts",
        "--env=PYTHONPATH",
        *options.split(),
    ]
    # A host's root is reached through its first process.
    hosts = [int(center.path(node, "/").parts[2]) for node in NODES]
    with (
        (directory / "errors").open("w") as errors,
        center.running(*command, *TRAIN, cwd=directory, stderr=errors) as process,
    ):
        yield Launch(process, directory, [process.pid, *hosts])


@pytest.mark.parametrize("launcher", ["ssh", "mpi", "slurm"])
def test_nodes_are_replaced_on_their_hosts_and_keep_their_traces(center, launcher):
    if launcher == "slurm":
        center.wait_for_slurm()
    with launched_on(
        center, launcher, "-n2 -s2 --replicas 2 --min-workers 1 --replace 2 --profile out"
    ) as job:
        job.train()
        # The merge then fails, and keeps the traces as they came.
        (job.directory / "out/timeline.json").mkdir()
        job.kill("server1")
        job.kill("worker1")
        job.train("worker1", 1)
        job.wait_until(lambda: job.find("server1", 1))
        assert "the job finished, but lost 2 nodes:" in job.finish(1)[1]
    traces = {path.stem: path.read_text() for path in job.directory.glob("out/traces-*/*")}
    for name in ("server1", "worker1"):
        first, second = (re.search(r'"host":"\w+"', traces[stem])[0] for stem in (name, f"{name}.2"))
        assert first == second
        assert traces[name] != traces[f"{name}.2"]


@pytest.mark.parametrize("launcher", ["mpi", "slurm"])
def test_a_job_goes_on_without_an_agent_that_cannot_be_replaced(center, launcher):
    center.wait_for_slurm()
    with launched_on(center, launcher, "-n2 -s1 --min-workers 1 --replace 1") as job:
        job.train()
        os.kill(job.agent_of("worker1"), signal.SIGKILL)
        # mpirun would take a second to end the other tasks.
        for _ in range(15):
            job.train()
        loss, summary, _ = job.finish()[1]
    assert loss.endswith("only --launcher ssh can start another agent")
    assert summary == "the job finished, but lost 1 node:"


def test_a_node_on_a_host_that_shuts_down_is_replaced_through_a_new_login(center):
    with launched_on(center, "ssh", "-n2 -s1 --min-workers 1 --replace 1") as job:
        job.train()
        agent = job.agent_of("worker1")
        os.kill(agent, signal.SIGTERM)
        job.train("worker1", 1)
        assert job.agent_of("worker1", 1) != agent
        job.finish()


def test_a_lost_agent_is_replaced_once_its_host_can_be_reached_again(center, tmp_path):
    with launched_on(center, "ssh", "-n2 -s1 --min-workers 1 --replace 1") as job:
        job.train()
        agent = job.agent_of("worker1")
        keys = center.shared.parent / "etc/key.pub"
        keys.rename(tmp_path / "keys")
        try:
            os.kill(agent, signal.SIGKILL)
            job.wait_until(lambda: "cannot start worker1 on node3" in job.errors)
            job.train()
        finally:
            (tmp_path / "keys").rename(keys)
        job.train("worker1", 1)
        assert (
            job.finish()[1][-1]
            == "  worker1 on node3 (the launcher lost its connection to the host), replaced"
        )


def test_under_torchrun_rank_0_sets_the_job_up_and_may_leave_it_first(forks, tmp_path):
    with reserved_ports(1) as (port,):
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
        envs = [{**job, "RANK": rank, "GROUP_RANK": rank} for rank in range(2)]
        envs[0] |= {"KVSCOPE_REPLICAS": 2, "KVSCOPE_MIN_WORKERS": 1}
        with forks.start("elastic_nodes:leave_in_turn", tmp_path, envs) as (first, second):
            assert first.wait() == [2]
            (tmp_path / "left").touch()
            assert second.wait() == [2, 1]
