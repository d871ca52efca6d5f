"""A job that is run again, or restarted, keeps the captures of the one before."""

import json
import os
import sys

import numpy as np

from support import api
from support.cluster import wait_until
from support.command import kvscope
from support.package import run, torch_python, torchrun
from support.traces import events

ONES = np.ones(4, "f")
# Each attempt pushes a key of its own, and the first fails.
TRAINER = """
import os, sys, numpy as np, kvscope as mx
attempt = os.environ.get("KVSCOPE_RESTART") or os.environ["TORCHELASTIC_RESTART_COUNT"]
kv, value = mx.kv.create("dist_sync"), np.ones(4, "f")
kv.init(f"attempt{attempt}", value)
kv.pushpull(f"attempt{attempt}", value)
sys.exit(attempt == "0")
"""


def pushed_keys(trace, node="worker0"):
    """The keys that each process with this name has pushed, once the trace is merged."""
    merged = trace.with_name(".merged.json")
    kvscope("merge", trace, "-o", merged)
    nodes = json.loads(merged.read_text())["kvscope"]["nodes"]
    pushes = [event for event in events(merged, "request") if event["args"]["op"] == "pushpull"]
    pids = [pid for pid, described in enumerate(nodes, 1) if described["node"] == node]
    return sorted([push["args"]["key"] for push in pushes if push["pid"] == pid] for pid in pids)


def test_a_second_job_keeps_the_captures_and_flight_recorders_of_the_first(cluster, tmp_path):
    folders = {
        "KVSCOPE_CAPTURE": "json",
        "KVSCOPE_CAPTURE_BINARY": "binary",
        "KVSCOPE_PROFILE_DIR": "flights",
    }
    env = {name: str(tmp_path / folder) for name, folder in folders.items()}
    for key in ("first", "second"):

        def work(kv, key=key):
            kv.init(key, ONES)
            kv.pushpull(key, ONES)
            os._exit(3)

        cluster.run(work, workers=1, servers=1, env=env, check=False)
    for name in ("json/server0{}.json", "binary/server0{}.kvcap"):
        assert pushed_keys(tmp_path / name.format(""), "server0") == [["first"]]
        assert pushed_keys(tmp_path / name.format(".2"), "server0") == [["second"]]
    for name, key in (("flight_server0.json", "first"), ("flight_server0.2.json", "second")):
        assert events(tmp_path / "flights" / name)[0]["args"]["key"] == key


def test_a_process_that_joins_a_second_job_begins_a_second_file(cluster, tmp_path):
    def step(key):
        kv = api.Store("dist_sync")
        kv.init(key, ONES)
        kv.pushpull(key, ONES)
        kv.close()

    def work():
        step("first")
        api.call("MXInitPSEnv", *api.pairs({"DMLC_PS_ROOT_PORT": port, "PORT": 0}))
        step("second")

    # This job's own worker never joins it, and leaves its place to the other's.
    other = cluster.start(lambda: None, workers=1, servers=1, store=None)
    port = other["scheduler"].port
    wait_until(lambda: other["worker0"].status == 0)
    cluster.run(
        work, workers=1, servers=1, store=None, node_env={"worker": {"KVSCOPE_CAPTURE": str(tmp_path)}}
    )
    assert pushed_keys(tmp_path / "worker0.json") == [["first"]]
    assert pushed_keys(tmp_path / "worker0.2.json") == [["second"]]


def test_the_launchers_timeline_has_every_attempt(tmp_path):
    run(
        ["kvscope", "launch", "-n1", "--restarts=1", "--profile=out", sys.executable, "-c", TRAINER], tmp_path
    )
    assert pushed_keys(tmp_path / "out/timeline.json") == [["attempt0"], ["attempt1"]]


def test_torchrun_keeps_the_attempt_that_failed(tmp_path):
    command = ["env", "KVSCOPE_CAPTURE_BINARY=out", torch_python(), "-c", TRAINER]
    torchrun(["--nproc-per-node=1", "--max-restarts=1", "--no-python", *command], tmp_path)
    assert pushed_keys(tmp_path / "out") == [["attempt0"], ["attempt1"]]
