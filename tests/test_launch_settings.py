"""The settings that `kvscope launch` gives its nodes."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import build
from support.cluster import environment, wait_until
from support.command import kvscope
from support.timeline import Timeline

STOCK_WORKER = """
import os, mxnet as mx
kv, value = mx.kv.create("dist_sync"), mx.nd.ones(200_000)
kv.broadcast(0, value, value)
kv.pushpull(0, value, value)
print(set(value.asnumpy().tolist()), os.environ["DMLC_PS_WATER_MARK"])
"""


def test_p3_has_stock_workers_slice_their_values(tmp_path):
    options = ["-n2", "-s1", "--p3", "--profile", tmp_path]
    out = kvscope("launch", *options, sys.executable, "-c", STOCK_WORKER, cwd=tmp_path).stdout
    assert {"[worker0] {2.0} 10", "[worker1] {2.0} 10"} <= set(out.splitlines())
    requests = Timeline(tmp_path / "timeline.json").of("server0", "request")
    assert max(request["args"]["bytes"] for request in requests) == 4 * 40_000


@pytest.mark.parametrize(
    ("inherited", "options", "linger"),
    [(None, [], "inf"), ("", [], "inf"), ("3", [], "3"), (None, ["--env=KVSCOPE_LINGER=0"], "0")],
)
def test_the_scheduler_lingers_unless_the_user_says_otherwise(tmp_path, inherited, options, linger):
    env = environment() | ({} if inherited is None else {"KVSCOPE_LINGER": inherited})
    command = [build.COMMAND, "launch", "-n1", *options, "sh", "-c", "touch begun; exec sleep 1000"]
    with subprocess.Popen(command, cwd=tmp_path, env=env) as launcher:
        try:
            wait_until((tmp_path / "begun").exists)
            children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
            environments = [Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") for pid in children]
        finally:
            launcher.terminate()
    [scheduler] = [variables for variables in environments if b"DMLC_ROLE=scheduler" in variables]
    assert f"KVSCOPE_LINGER={linger}".encode() in scheduler


def test_torchruns_variables_can_be_left_out(tmp_path):
    show = 'echo "${RANK-none} ${WORLD_SIZE-none} ${MASTER_PORT-none}"; exec sleep 99'
    command = [build.COMMAND, "launch", "-n1", "--no-torch-env", "sh", "-c", show]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, text=True
    ) as launcher:
        line = launcher.stdout.readline()
        launcher.terminate()
    assert line == "[worker0] none none none\n"


def test_workers_get_torchruns_variables_unless_the_user_gives_them(tmp_path):
    show = 'echo "$RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT"; exec sleep 99'
    command = [build.COMMAND, "launch", "-n2", "--env=LOCAL_RANK=0", "sh", "-c", show]
    env = environment() | {"RANK": "7", "MASTER_PORT": "1234"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as launcher:
        lines = sorted(launcher.stdout.readline() for _ in range(2))
        launcher.terminate()
    assert lines == [f"[worker{rank}] {rank} 2 0 2 127.0.0.1 1234\n" for rank in range(2)]
