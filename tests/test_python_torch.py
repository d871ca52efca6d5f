"""PyTorch under the real torchrun: tensors, the hook against gloo, the embedding table and the launch."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.cluster import LOOPBACK, environment, reserved_ports, wait_until
from support.package import SETTINGS, run, torch_python, torchrun

pytestmark = pytest.mark.both_transports


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Two launchers with one worker each, as on two hosts."""
    directory = tmp_path_factory.mktemp("torch")
    with reserved_ports(1) as (port,), ThreadPoolExecutor() as threads:

        def launch(host):
            torchrun(["--nnodes", 2, "--node-rank", host, "-m", "support.torch_worker"], directory, port=port)

        list(threads.map(launch, range(2)))
    return [json.loads((directory / f"seen{rank}.json").read_text()) for rank in range(2)]


def test_ranks_follow_torchruns_and_each_host_has_a_server_until_the_store_closes(seen):
    assert [each["place"] for each in seen] == [
        {"rank": 0, "workers": 2, "children": ["scheduler", "server"]},
        {"rank": 1, "workers": 2, "children": ["server"]},
    ]
    assert [each["left"] for each in seen] == [[], []]


def test_tensors_are_used_in_place_or_refused(seen):
    tensors = dict(seen[1]["tensors"])
    for message, cause in zip(tensors.pop("refusals"), ["meta", "sparse_coo", "int16"], strict=True):
        assert cause in message
    assert (tensors.pop("parameter"), tensors.pop("strided")) == ([6], [3, 0, 3, 0])
    assert list(tensors.values()) == [[3]] * 4


@pytest.mark.parametrize(("case", "tolerance"), [("float32", 1e-6), ("views", 1e-6), ("bfloat16", 2e-3)])
def test_a_model_trained_through_the_hook_has_gloos_weights(seen, case, tolerance):
    for each in seen:
        assert each[case]["difference"] <= tolerance < each[case]["moved"] / 5
        assert each[case]["rounds_of_third_key"] >= 4


def test_a_table_on_the_servers_trains_as_pytorchs_own(seen):
    for each in seen:
        assert each["table"]["difference"] < 1e-5 < 0.1 < each["table"]["moved"]
        assert each["table"]["no_ids"] == [0, 2, 16]


def test_misuse_of_the_table_or_the_hook_is_refused(seen):
    table = seen[0]["table"]
    assert "set_optimizer" in table["no_optimizer"]
    assert "has an optimizer" in table["hook"]
    assert "70000" in table["outside"][0]
    assert "-1" in table["outside"][1]


def test_the_examples_learn(seen):
    first, last = seen[0]["ratings"]
    assert last < first / 20
    assert seen[0]["digits"][0] >= 0.95


def test_the_benchmark_gives_both_step_times(seen):
    assert min(seen[0]["benchmark"][way] for way in ("kvscope_ms", "gloo_ms")) > 0


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_no_node_outlives_a_worker_that_is_killed_before_the_job_has_filled(tmp_path):
    # The job lacks a server, as if a second host had not come.
    job = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "GROUP_WORLD_SIZE": "2",
        "MASTER_ADDR": LOOPBACK,
    }
    command = [torch_python(), "-c", "import kvscope; kvscope.kv.create('dist_sync')"]
    with reserved_ports(1) as (port,):
        env = {**environment(), **SETTINGS, **job, "MASTER_PORT": str(port)}
        with subprocess.Popen(command, cwd=tmp_path, env=env) as worker:
            children = Path(f"/proc/{worker.pid}/task/{worker.pid}/children")
            try:
                wait_until(lambda: worker.poll() is not None or len(children.read_text().split()) == 2)
                nodes = [int(node) for node in children.read_text().split()]
            finally:
                worker.kill()
    try:
        wait_until(lambda: not any(map(is_running, nodes)))
    finally:
        for node in filter(is_running, nodes):
            os.kill(node, signal.SIGKILL)


def test_torchruns_variables_without_pytorch_are_an_error(tmp_path):
    variables = ["RANK=0", "WORLD_SIZE=1", f"MASTER_ADDR={LOOPBACK}", "MASTER_PORT=1"]
    program = "import sys, kvscope; sys.modules['torch'] = None; kvscope.kv.create('dist_sync')"
    assert "needs PyTorch" in run(["env", *variables, "python", "-c", program], tmp_path, check=False).stderr
