"""`kvscope status`."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, LOOPBACK, OURS, STOCK, environment, wait_until
from support.command import kvscope


def options(job):
    return ["status", "--scheduler", f"{LOOPBACK}:{job['scheduler'].port}", "--interval", "50ms"]


def status(job):
    return json.loads(kvscope(*options(job), "--json").stdout)


def nodes(job):
    return {node["node"]: node for node in status(job)["nodes"]}


def start(cluster, then, **options):
    """Starts a job, and returns once its keys are initialised."""

    def work(kv):
        kv.init("weight", np.zeros(1000, "f"))
        kv.init("bias", np.zeros(10, "f"))
        kv.barrier()
        Path("begun").touch()
        then(kv)

    job = cluster.start(work, **options)
    wait_until((job.directory / "begun").exists)
    return job


def release(job):
    (job.directory / "go").touch()
    job.wait()


def wait_for_release():
    wait_until(Path("go").exists)


@pytest.fixture(scope="module")
def stuck(module_cluster):
    """A job whose second round lacks worker 1's push."""

    def then(kv):
        kv.pushpull("weight", np.ones(1000, "f"))
        if kv.rank == 1:
            wait_for_release()
        kv.pushpull("weight", np.ones(1000, "f"))

    job = start(module_cluster, then, workers=3)
    awaited = {"key": "weight", "round": 2, "waiting_for": ["worker1"]}
    wait_until(lambda: nodes(job)["server0"]["open_rounds"] == [awaited])
    yield job
    release(job)


def test_json_has_every_node_and_what_it_holds(stuck):
    found = nodes(stuck)
    assert list(found) == list(stuck.nodes)
    assert all(node["address"] == f"{LOOPBACK}:{stuck[name].port}" for name, node in found.items())
    assert [(found[name]["keys"], found[name]["bytes"]) for name in ("server0", "server1")] == [
        (1, 4000),
        (1, 40),
    ]
    assert found["server1"]["open_rounds"] == []
    assert found["server0"]["requests_per_second"] == 0
    assert found["worker0"]["unfinished_operations"] == 1


def test_the_text_says_who_a_round_is_waiting_for(stuck):
    rows = [line.split() for line in kvscope(*options(stuck)).stdout.splitlines()]
    assert ["weight", "server0", "2", "worker1"] in rows
    assert ["server0", f"{LOOPBACK}:{stuck['server0'].port}", "kvscope", "1", "4.0", "kB"] in [
        r[:6] for r in rows
    ]


def test_it_says_who_a_barrier_is_waiting_for_and_which_nodes_are_stock(cluster):
    def then(kv):
        if kv.rank == 0:
            wait_for_release()
        kv.barrier()

    job = start(cluster, then, workers=[OURS, STOCK], servers=1)
    wait_until(lambda: status(job)["barrier_waits_for"] == ["worker0"])
    assert "A barrier is waiting for worker0." in kvscope(*options(job)).stdout
    assert [name for name, node in nodes(job).items() if node["stock"]] == ["worker1"]
    release(job)


def test_watch_shows_rates_until_the_job_ends(cluster):
    def then(kv):
        while not Path("go").exists():
            kv.pushpull("weight", np.ones(1000, "f"))

    job = start(cluster, then, workers=1, servers=1)
    command = [build.COMMAND, *options(job), "--watch", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as watcher:
        try:
            servers = (json.loads(line)["nodes"][1] for line in watcher.stdout)
            busy = (server for server in servers if server["requests_per_second"] >= 200)
            for server in (next(busy), next(busy)):
                for rate in (server["bytes_in_per_second"], server["bytes_out_per_second"]):
                    assert rate == pytest.approx(4000 * server["requests_per_second"], rel=0.25)
            release(job)
            assert "the job has ended" in watcher.communicate(timeout=DEADLINE_SECONDS)[1]
            assert watcher.returncode == 0
        finally:
            watcher.kill()


# It runs in a network namespace of its own, where the command sees no other test's job.
FINDING = """
ip link set lo up
trap 'kill $(jobs -p); wait' EXIT
status() { "$0" status --interval 1ms --json 2>&1; }
export DMLC_NUM_WORKER=1 DMLC_NUM_SERVER=1
serve() { DMLC_ROLE=$1 DMLC_PS_ROOT_URI=127.0.0.1 DMLC_PS_ROOT_PORT=$2 "$0" serve & }
status
serve scheduler 9091
serve server 9091
until status | grep '"server"'; do sleep 0.02; done
serve server 9092
until status | grep several; do sleep 0.02; done
"""


def test_without_an_address_it_finds_the_only_job_on_this_host_or_asks_for_one(cluster, tmp_path):
    elsewhere = start(cluster, lambda _: wait_for_release(), workers=1, servers=1)
    command = ["timeout", "60", "unshare", "--map-root-user", "--net", "bash", "-c", FINDING, build.COMMAND]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    none, one, several = done.stdout.splitlines()
    assert "no scheduler or server on this host; say which job with --scheduler HOST:PORT" in none
    assert json.loads(one)["nodes"][0]["address"] == "127.0.0.1:9091"
    assert "(127.0.0.1:9091, 127.0.0.1:9092); say which job" in several
    release(elsewhere)
