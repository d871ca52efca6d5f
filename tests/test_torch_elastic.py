"""PyTorch jobs whose workers are killed, leave and join. `support/torch_jobs/elastic.py` has the workers."""

import contextlib
import json
import re
import signal
import statistics

import pytest

from support.cluster import LOOPBACK
from support.torch_forks import finish


class ElasticJob(contextlib.ExitStack):
    """A scheduler and two servers. The test starts the workers."""

    def __init__(self, cluster, forks, function, steps, *, most, least):
        super().__init__()
        settings = {"DMLC_NUM_WORKER": str(most), "KVSCOPE_MIN_WORKERS": str(least), "KVSCOPE_REPLICAS": "2"}
        self.nodes = cluster.start(None, workers=0, servers=2, env=settings)
        self._start = lambda env: forks.start(f"elastic:{function}", self.nodes.directory, [env], steps)
        self._settings = {
            **settings,
            "DMLC_ROLE": "worker",
            "DMLC_NUM_SERVER": 2,
            "DMLC_NODE_HOST": LOOPBACK,
            "DMLC_PS_ROOT_URI": LOOPBACK,
            "DMLC_PS_ROOT_PORT": self.nodes["scheduler"].port,
        }

    def start_worker(self, rank, **env):
        env = {**self._settings, "DMLC_WORKER_ID": rank, "RANK": rank, **env}
        return self.enter_context(self._start(env))[0]


def test_the_example_trains_through_kills_a_newcomer_and_a_preemption(cluster, forks):
    with ElasticJob(cluster, forks, "example", 150, most=4, least=3) as job:
        killed = [job.start_worker(0, FATAL_STEP=20), job.start_worker(1, FATAL_STEP=40)]
        preempted = job.start_worker(2, FATAL_STEP=100, SIGNAL="SIGTERM")
        survivor = job.start_worker(3)
        for worker in killed:
            worker.wait(-signal.SIGKILL)
        # The job is below its minimum, so it cannot end before this one comes.
        newcomer = job.start_worker(0)
        preempted.wait(128 + signal.SIGTERM)
        last, stayed, joined = finish([job.start_worker(2), survivor, newcomer])
        job.nodes.wait()
    assert last["steps"] in (list(range(101, 151)), list(range(102, 151)))
    assert stayed["steps"] == list(range(151))
    assert 40 < joined["steps"][0] < 100
    assert joined["steps"] == stayed["steps"][joined["steps"][0] :]
    assert joined["weights"] == stayed["weights"] == last["weights"]
    assert float(re.search(r"finished, held-out accuracy: (\S+)", newcomer.output)[1]) > 0.9


@pytest.mark.both_transports
def test_parameters_and_tables_get_the_mean_of_those_who_took_part(cluster, forks):
    with ElasticJob(cluster, forks, "everything", 10, most=3, least=2) as job:
        killed = [job.start_worker(0, FATAL_STEP=1), job.start_worker(1, FATAL_STEP=4)]
        survivor = job.start_worker(2)
        for worker in killed:
            worker.wait(-signal.SIGKILL)
        _, stayed = finish([job.start_worker(1), survivor])

    joined = json.loads((job.nodes.directory / "seen by the newcomer").read_text())
    pushes = [line.split() for line in (job.nodes.directory / "gradients").read_text().splitlines()]
    means = [statistics.mean(int(value) for at, value in pushes if int(at) == step) for step in range(10)]
    assert means[:4] + means[-1:] == [2, 2.5, 2.5, 2.5, 2.5]
    assert (joined["late"], stayed["late"]) == (True, False)
    for place, seen in enumerate([joined, stayed]):
        for step, values in seen["values"].items():
            assert values == [1 - sum(means[: int(step)])] * 3, step
        assert "9" in seen["values"]
        assert seen["place"] == [2, place, [1, 2]]
        assert seen["contributors"] == [2, 2, 2]
        assert seen["untrained"] == [1, 1]
        assert seen["rate"] == 0.5**9
        assert seen["replaced"] == 0
        assert seen["loaded"] == ["saved by 1", 1 - sum(means)]
        assert "missing/" * 200 in seen["missing"]
    assert stayed["loaded by the next"] == 1 - sum(means)
    assert stayed["hook"] is None
    assert "ServerOptimizer" in joined["hook"]


def test_the_hook_averages_over_the_survivors_and_the_backend_is_refused(cluster, forks):
    with ElasticJob(cluster, forks, "hook", 5, most=3, least=2) as job:
        killed = job.start_worker(0, FATAL_STEP=3)
        survivors = finish([job.start_worker(1), job.start_worker(2)])
        killed.wait(-signal.SIGKILL)
        job.nodes.wait()
    for seen in survivors:
        assert seen["gradients"] == [2, 2, 2, 2.5, 2.5]
        assert "KVSCOPE_MIN_WORKERS" in seen["backend"]


@pytest.mark.parametrize(("store", "ranks"), [("local", 1), ("dist_sync", 2)])
def test_outside_an_elastic_job_the_server_optimizer_gives_pytorchs_weights(forks, tmp_path, store, ranks):
    for seen in forks.run("elastic:beside_pytorch", tmp_path, store, ranks=ranks):
        assert seen["difference"] < 1e-5 < 0.1 < seen["moved"]
