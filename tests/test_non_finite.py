"""KVSCOPE_CHECK_FINITE names the worker, key and round that first pushed NaN or infinity."""

import re

import numpy as np
import pytest

from support import api
from support.arrays import Rows
from support.cluster import OURS, STOCK
from support.command import kvscope, report

pytestmark = pytest.mark.quick

WARN = {"KVSCOPE_CHECK_FINITE": "warn", "KVSCOPE_CAPTURE_BINARY": "out"}
ABORT = {"KVSCOPE_CHECK_FINITE": "abort", "KVSCOPE_CAPTURE": "out"}
BFLOAT16_NAN = 0x7FC0


def found(*traces):
    findings = report(*traces)["findings"]
    faults = [each for each in findings if each["kind"] in ("non_finite", "failure")]
    assert faults == findings[: len(faults)]
    return [(each["kind"], each["node"], each["key"], each["from_step"]) for each in faults]


def accusations(job):
    return re.findall(r"worker\d+ pushed .*", "".join(node.output for node in job.nodes.values()))


def spread_from(culprits, keys=("a", "b")):
    """Each step's gradients come from the last step's sums, so all of them are NaN after round 3."""

    def work(kv):
        for key in keys:
            kv.init(key, np.zeros(4, "f"))
        value = np.zeros(4, "f")
        for step in range(1, 6):
            kv.pushpull(keys[0], value)
            value = kv.pushpull(keys[1], value + (np.nan if step == 3 and kv.rank in culprits else 0))
        return value

    return work


def test_a_warning_names_only_the_first_worker_and_the_job_goes_on(cluster):
    job = cluster.run(spread_from([1]), workers=3, env=WARN)
    assert all(np.isnan(result).all() for result in job.results)
    assert accusations(job) == ['worker1 pushed NaN in round 3 of key "b"']
    kvscope("merge", "out", cwd=job.directory)
    assert found(job.directory / "timeline.json") == [("non_finite", "worker1", "b", 3)]
    assert "1. worker1 pushed NaN in round 3" in kvscope("report", job.directory / "out").stdout


def test_nothing_is_checked_unless_asked(cluster):
    job = cluster.run(spread_from([1]), env={"KVSCOPE_CAPTURE": "out"})
    assert accusations(job) == []
    assert found(job.directory / "out") == []


def test_no_worker_is_blamed_if_all_diverge_at_once(cluster):
    assert found(cluster.run(spread_from([0, 1]), env=WARN).directory / "out") == [
        ("non_finite", None, "b", 3)
    ]


def test_no_worker_is_blamed_for_a_sum_that_overflows_or_for_a_mask(cluster):
    def work(kv):
        kv.init("mask", np.full(4, -np.inf, "f"))
        kv.pull("mask")
        value = np.full(4, 20_000, "float16")
        kv.init("w", value)
        for _ in range(4):
            value = kv.pushpull("w", value)

    job = cluster.run(work, env=WARN)
    assert accusations(job) == []
    assert 'round 2 of key "w" came back with infinity' in job["worker0"].output
    assert found(job.directory / "out") == [("non_finite", None, "w", 2)]


@pytest.mark.parametrize(
    ("form", "dtype", "size", "bad"),
    [
        ("batched", api.BFLOAT16, 4, BFLOAT16_NAN),
        ("split", "float64", 1_100_000, -np.inf),
        ("rows", "float16", 4, np.inf),
        ("compressed", "float32", 100, np.nan),
        ("async", "float32", 4, np.nan),
    ],
)
def test_abort_fails_the_job_before_a_server_gets_the_push(cluster, form, dtype, size, bad):
    def work(kv):
        values = np.zeros((1, size), dtype)
        wrap = (lambda: Rows((1, size), [0], values)) if form == "rows" else (lambda: values)
        if form == "compressed":
            kv.compress(0.5)
        if form == "async":
            kv.set_optimizer("sgd", {})
        kv.init("w", wrap())
        for step in (1, 2):
            values[0, -1] = bad if (step, kv.rank) == (2, 1) else 0
            kv.push("w", wrap())
            kv.pull("w")
        kv.barrier()

    job = cluster.run(work, store="dist_async" if form == "async" else "dist_sync", env=ABORT, check=False)
    message = f'worker1 pushed {"infinity" if np.isinf(bad) else "NaN"} in round 2 of key "w"'
    assert all(node.status == 1 and message in node.output for node in job.nodes.values()), job.report()
    flights = sorted(job.directory.glob("flight_*.json"))
    for traces in (flights, [job.directory / "out"]):
        assert found(*traces) == [("non_finite", "worker1", "w", 2)]
    for server in job.directory.glob("flight_server*.json"):
        assert '"node":"worker1","key":"w","round":2' not in server.read_text()
    assert any('"node":"worker1","key":"w","round":1' in path.read_text() for path in flights)


@pytest.mark.parametrize("env", [WARN, ABORT], ids=["warn", "abort"])
def test_a_server_checks_for_a_stock_worker(cluster, env):
    job = cluster.run(
        spread_from([1], keys=(0, 1)), workers=[OURS, STOCK], servers=1, env=env, check=env is WARN
    )
    assert 'worker1 pushed NaN in round 3 of key "1"' in job["server0"].output
    assert found(job.directory / "out") == [("non_finite", "worker1", "1", 3)]
    if env is ABORT:
        assert all(node.status for node in job.nodes.values())
        assert "came back" not in job["worker0"].output
        assert found(job.directory) == [("non_finite", "worker1", "1", 3)]
