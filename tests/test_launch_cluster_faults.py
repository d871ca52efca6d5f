"""`kvscope launch` on a cluster whose hosts cannot all be reached, or whose output nobody takes."""

import os
import select
import sys

import pytest

from support.cluster import DEADLINE_SECONDS, wait_until
from support.datacenter import NODES, OTHER_PORT, Datacenter

# It draws a bar, and trains until its job fails.
TRAINER = """
import os, pathlib, time, numpy as np
from support import api
kv, value = api.Store("dist_sync"), np.ones(100, "f")
kv.init("w", value)
print("\\rbar", end="", flush=True)
pathlib.Path(f"worker{kv.rank}@{os.uname().nodename}").touch()
try:
    while True:
        kv.pushpull("w", value)
        time.sleep(0.01)
finally:
    os._exit(3)
"""


@pytest.fixture
def center(tmp_path):
    with Datacenter(tmp_path) as center:
        (center.shared / "hosts").write_text("\n".join(NODES))
        yield center


def launched(center, *arguments, env=None):
    return center.running("kvscope", "launch", "-Hhosts", "--env=PYTHONPATH", *arguments, env=env)


@pytest.mark.parametrize("kind", ["ssh", "mpi", "slurm"])
def test_a_host_that_is_cut_off_is_named_last(center, kind):
    if kind == "slurm":
        center.wait_for_slurm()
    arguments = ["--launcher", kind, "-n3", "-s1", sys.executable, "-c", TRAINER]
    with launched(center, *arguments, env={"KVSCOPE_HEARTBEAT_TIMEOUT": "4"}) as launcher:
        wait_until(lambda: len(list(center.shared.glob("worker*"))) == 3 or launcher.poll())

        # The job is running, so this is the time to see what else crosses the cluster.
        assert select.select([launcher.stdout], [], [], DEADLINE_SECONDS)[0]
        assert b"] bar" in os.read(launcher.stdout.fileno(), 1 << 16)
        [scheduler] = [pid for pid, line in center.commands("head").items() if line.endswith(" serve ")]
        assert b"KVSCOPE_LINGER=inf\0" in center.path("head", f"/proc/{scheduler}/environ").read_bytes()

        [victim] = center.shared.glob("worker*@node2")
        center.cut_off("node2")
        errors = launcher.communicate(timeout=DEADLINE_SECONDS)[1]
    expected = f"kvscope: the job failed because the launcher lost contact with node2 ({victim.name[:7]})"
    assert (launcher.returncode, errors.splitlines()[-1]) == (1, expected), errors


def test_a_host_is_not_called_lost_because_its_output_is_held_up(center):
    worker = (
        'if [ "$DMLC_WORKER_ID" = 0 ]; then exec yes; fi; while [ ! -e fail ]; do sleep 0.01; done; exit 7'
    )
    with launched(center, "-n2", "-s1", "sh", "-c", worker) as launcher:
        assert select.select([launcher.stdout], [], [], DEADLINE_SECONDS)[0]
        (center.shared / "fail").touch()
        # Nothing reads the standard output until the launcher has ended.
        assert launcher.wait(DEADLINE_SECONDS) == 7
        errors = launcher.stderr.read().splitlines()
    assert "kvscope: gave up waiting for worker0 on node2" in errors
    assert errors[-1] == "kvscope: worker1 failed on node3 (exit status: 7)"


def test_a_number_after_a_colon_is_a_port_and_a_failure_says_so(center):
    def last_line(hosts, options="", status=1):
        line = f"kvscope launch -n1 -H <(echo '{hosts}') {options} sh -c 'exit 7'"
        return center.run("bash", "-c", line, status=status).stderr.splitlines()[-1]

    hint = '":4" after node1 means ssh port 4: for 4 slots, write "node1 slots=4"'
    for options in ("", "--launcher mpi", "--sync-dst-dir copy"):
        assert last_line("node1:4  # big", options).endswith(hint)
    for hosts in ("node1 port=4", "node1:4 slots=2", f"node2:{OTHER_PORT}\nnode9"):
        assert last_line(hosts).endswith("ended before the job began (exit status: 255)")
    assert "worker0 failed on node1" in last_line(f"node1:{OTHER_PORT}", status=7)
