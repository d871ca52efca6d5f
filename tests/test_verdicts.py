"""The report on a real PyTorch trainer with planted causes, under each way of recording it.

A busy machine adds costs of its own, so these tests look only at what was planted.
"""

import json

import pytest

from support.cluster import reserved_ports
from support.command import kvscope, report
from support.package import run, torch_python
from support.timeline import Timeline

LOADER = ("slow_worker", "worker1", "data")
BACKWARD = ("slow_worker", "worker1", "backward")
VERDICTS = {
    "loader": LOADER,
    "batchnorm": LOADER,
    "logging": LOADER,
    "chained hook": LOADER,
    "backward": BACKWARD,
    "last gradient": BACKWARD,
    "checkpoints": BACKWARD,
    "later": ("slow_worker", "worker1", "forward"),
    "saves": ("pauses", "worker0", "other"),
    "garbage": ("pauses", "worker2", "gc"),
    "lengths": ("imbalance", None, "forward"),
    "prefetched input": ("input_bound", None, "data"),
    "input": ("input_bound", None, "data"),
}
# In the order in which they run. The recorder is not installed until the hook's first.
CAUSES = {
    "plain": ["batchnorm"],
    "profiler": ["none", "batchnorm", "last gradient", "lengths"],
    "both": ["loader"],
    "hook": [
        "none",
        "batchnorm",
        "logging",
        "backward",
        "last gradient",
        "later",
        "saves",
        "lengths",
        "input",
    ],
    "table": ["loader"],
    "watch": ["none", "batchnorm", "chained hook", "checkpoints", "garbage", "prefetched input"],
}
RUNS = [f"{way} {cause}" for way, causes in CAUSES.items() for cause in causes]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    with reserved_ports(1) as (port,):
        run([torch_python(), "-m", "support.planted", port, *RUNS], directory, seconds=300)
    return directory


def finding_of(found, kind, node):
    [finding] = [each for each in found["findings"] if (each["kind"], each["node"]) == (kind, node)]
    return finding


@pytest.mark.parametrize("name", [name for name in RUNS[1:] if not name.endswith("none")])
def test_the_planted_cause_is_found_and_no_other_worker_is_called_slow(runs, name):
    kind, node, phase = VERDICTS[name.split(" ", 1)[1]]
    found = report(runs / name)
    assert finding_of(found, kind, node)["phase"] == phase
    assert {each["node"] for each in found["findings"] if each["kind"] == "slow_worker"} <= {node}


@pytest.mark.parametrize("way", ["profiler", "hook", "watch"])
def test_a_backward_pass_beside_the_exchange_is_compute(runs, way):
    found = report(runs / f"{way} none")
    assert "slow_worker" not in [finding["kind"] for finding in found["findings"]]
    phases = {row["phase"]: row["ms"] for row in found["phases"]}
    # These are the lengths of the sleeps.
    assert phases["forward"] >= 5
    assert phases["backward"] >= 15
    assert found["split"]["compute_ms"] == pytest.approx(sum(phases.values()))


def test_a_worker_that_becomes_slow_has_the_step_at_which_it_did(runs):
    found = report(runs / "hook later")
    # The process has counted the earlier runs' steps too, and a capture's first step is not measured.
    step_zero = found["history"][0]["first_step"] - 1
    assert finding_of(found, "slow_worker", "worker1")["from_step"] - step_zero == pytest.approx(7, abs=1)


def test_a_pause_counts_in_the_mean_and_names_the_programs_span(runs):
    found = report(runs / "hook saves")
    assert found["p99_step_ms"] > 1200
    assert found["step_ms"] > 1200 / 14 + 20
    assert 'its span "save"' in finding_of(found, "pauses", "worker0")["message"]


def test_watching_changes_no_bit_of_the_weights(runs):
    digests = json.loads((runs / "weights1.digests").read_text())
    assert digests["watch batchnorm"] == digests["plain batchnorm"] != digests["watch none"]


@pytest.mark.parametrize("name", ["profiler batchnorm", "both loader"])
def test_the_traces_of_each_rank_are_one_worker_and_merge_into_the_same_verdict(runs, tmp_path, name):
    kvscope("merge", runs / name, cwd=tmp_path)
    assert Timeline(tmp_path / "timeline.json").nodes == ["worker0", "worker1", "worker2"]
    merged, parts = (
        finding_of(report(path), *LOADER[:2]) for path in (tmp_path / "timeline.json", runs / name)
    )
    assert merged["fixed_step_ms"] == pytest.approx(parts["fixed_step_ms"], rel=0.01)
