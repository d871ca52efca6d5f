"""`kvscope report`, on simulated PyTorch jobs whose costs are known exactly."""

import json
import random
import re
from dataclasses import replace

import pytest

from support.command import blamed, kvscope, report
from support.synthetic_ranks import Job, Ranks
from support.timeline import Timeline

pytestmark = pytest.mark.quick


def on(rank, ms, when=lambda step: True):
    return lambda other, step: ms * (other == rank and when(step))


def everyone(ms, when=lambda step: True):
    return lambda rank, step: ms * when(step)


def in_turn(ms, workers=4):
    return lambda rank, step: ms * (random.Random(step).randrange(workers) == rank)


# What is planted, what the fixed twin has instead, and the finding's kind, node and phase.
CAUSES = {
    "loader": ({"data": on(1, 30)}, {}, ("slow_worker", "worker1", "data")),
    "backward": ({"backward": on(0, 20)}, {}, ("slow_worker", "worker0", "backward")),
    "optimizer": ({"optimizer": on(3, 9)}, {}, ("slow_worker", "worker3", "optimizer")),
    "logging": ({"other": on(0, 12)}, {}, ("slow_worker", "worker0", "other")),
    "now and then": (
        {"forward": on(2, 60, lambda step: step % 5 == 0)},
        {},
        ("slow_worker", "worker2", "forward"),
    ),
    "later": ({"forward": on(1, 50, lambda step: step >= 30)}, {}, ("slow_worker", "worker1", "forward")),
    "saves": ({"other": on(0, 900, lambda step: step == 25)}, {}, ("pauses", "worker0", "other")),
    "garbage": ({"gc": on(2, 150, lambda step: step % 13 == 0)}, {}, ("pauses", "worker2", "gc")),
    "everybody's garbage": (
        {"gc": lambda rank, step: 90 * (step % 20 == 3 * rank)},
        {},
        ("pauses", None, "gc"),
    ),
    "evaluation": ({"other": everyone(300, lambda step: step % 20 == 0)}, {}, ("pauses", None, "other")),
    "frequent evaluation": (
        {"other": everyone(500, lambda step: step % 6 == 0)},
        {},
        ("pauses", None, "other"),
    ),
    "long evaluation": (
        {"other": everyone(300, lambda step: 20 <= step < 24)},
        {},
        ("pauses", None, "other"),
    ),
    "lengths": ({"forward": in_turn(40)}, {"forward": everyone(10)}, ("imbalance", None, "forward")),
    "input": ({"data": everyone(40)}, {}, ("input_bound", None, "data")),
}


@pytest.fixture
def verdict(tmp_path):
    return lambda job, ranks=None: report(Ranks(job).write(tmp_path / "traces", ranks))


@pytest.mark.parametrize(
    "job", [Job(), Job(seed=1, broadcasts=True, bucket_ms=2)], ids=["plain", "broadcasts"]
)
@pytest.mark.parametrize("cause", CAUSES)
def test_a_planted_cause_is_the_only_finding_and_predicts_its_twin(verdict, cause, job):
    planted, fixed, expected = CAUSES[cause]
    found = verdict(replace(job, extra=planted))
    [finding] = found["findings"]
    assert (finding["kind"], finding["node"], finding["phase"]) == expected
    assert finding["from_step"] == (30 if cause == "later" else None)
    assert found["step_ms"] == pytest.approx(Ranks(replace(job, extra=planted)).step_ms, rel=1e-4)
    assert finding["fixed_step_ms"] == pytest.approx(Ranks(replace(job, extra=fixed)).step_ms, rel=0.03)
    assert finding["ms_per_step"] == pytest.approx(found["step_ms"] - finding["fixed_step_ms"], abs=0.5)
    assert finding["evidence"][0]["ms"] > 0


@pytest.mark.parametrize("workers", [1, 2, 16])
def test_a_healthy_job_is_clear_and_its_backward_pass_is_compute(verdict, workers):
    found = verdict(Job(workers=workers, bucket_ms=4))
    assert (found["verdict"], found["findings"], found["notes"], found["steps"]) == ("clear", [], [], 40)
    assert found["split"]["transfer_ms"] == pytest.approx(4, abs=0.01)
    phases = {row["phase"]: round(row["ms"]) for row in found["phases"]}
    assert phases == {"data": 1, "forward": 12, "backward": 24, "optimizer": 3, "other": 0}


@pytest.mark.parametrize("workers", [2, 3, 8])
@pytest.mark.parametrize("seed", range(4))
def test_whoever_is_late_most_often_by_chance_is_not_blamed(verdict, workers, seed):
    def lengths(rank, step):
        return random.Random(f"{seed} {rank} {step}").expovariate(1 / 15)

    assert blamed(verdict(Job(workers=workers, steps=20, extra={"forward": lengths}))) == [
        ("imbalance", None)
    ]


def test_full_links_are_network_bound(verdict):
    [finding] = verdict(Job(bucket_ms=20))["findings"]
    assert (finding["kind"], finding["node"]) == ("network_bound", None)
    assert finding["fixed_step_ms"] == pytest.approx(Ranks(Job(bucket_ms=2)).step_ms, rel=0.01)
    assert "4.0 MB per step, at 50.0 MB/s" in finding["message"]


def test_a_slow_worker_costs_nothing_while_full_links_hide_it(verdict):
    found = verdict(Job(bucket_ms=40, extra={"backward": on(1, 16)}))
    assert blamed(found) == [("network_bound", None)]


def test_two_causes_are_ranked_and_each_predicts_its_own_fix(verdict):
    slow, saves = {"data": on(1, 15)}, {"other": on(0, 1500, lambda step: step == 9)}
    found = verdict(Job(extra=slow | saves))
    assert blamed(found) == [("pauses", "worker0"), ("slow_worker", "worker1")]
    assert found["findings"][0]["steps"] == [9]
    twins = [Ranks(Job(extra=left)).step_ms for left in (slow, saves)]
    assert [finding["fixed_step_ms"] for finding in found["findings"]] == pytest.approx(twins, rel=0.02)
    assert found["median_step_ms"] < 60 < found["step_ms"] < 1500 < found["p99_step_ms"]


def test_a_slow_worker_that_a_slower_one_hides_is_named_too(verdict):
    found = verdict(Job(extra={"data": on(1, 30), "forward": on(2, 20)}))
    assert blamed(found) == [("slow_worker", "worker1"), ("slow_worker", "worker2")]
    assert found["findings"][1]["fixed_step_ms"] == pytest.approx(found["step_ms"], rel=0.01)


@pytest.mark.parametrize("extra", [on(1, 20), on(1, 900, lambda step: step == 7)], ids=["slow", "pause"])
def test_the_programs_own_span_says_where_the_time_went(verdict, extra):
    [finding] = verdict(Job(extra={"other": extra}, spans={"other": "upload", "forward": "model"}))[
        "findings"
    ]
    assert 'its span "upload"' in finding["message"]


def test_the_advice_fits_the_phase(tmp_path):
    def advice(phase):
        return report(Ranks(Job(extra={phase: on(1, 30)})).write(tmp_path / phase))["findings"][0]["message"]

    assert "loader" in advice("data")
    assert re.search("loader|input|data", advice("backward")) is None


def test_missing_ranks_are_not_taken_for_a_slow_network(verdict):
    found = verdict(Job(extra={"data": on(3, 60)}), range(2))
    assert (found["verdict"], found["findings"]) == ("inconclusive", [])
    assert "only 2 of the job's 4 workers" in found["notes"][0]


def test_few_steps_say_what_they_can(tmp_path):
    one, three = (Ranks(Job(steps=n, extra={"data": on(2, 30)})).write(tmp_path / str(n)) for n in (1, 3))
    assert report(one)["verdict"] == "inconclusive"
    assert "worker2 waited least" in report(one)["notes"][0]
    assert blamed(report(three)) == [("slow_worker", "worker2")]
    assert "only 3 complete steps" in report(three)["notes"][0]


@pytest.mark.parametrize("ahead_ms", [-7000, 25])
def test_the_collectives_align_the_clocks_of_two_hosts(tmp_path, ahead_ms):
    job = Ranks(
        Job(steps=200, extra={"data": on(3, 30)}, hosts=dict.fromkeys((2, 3), ("far", ahead_ms, 150)))
    )
    folders = job.write(tmp_path / "near", range(2)), job.write(tmp_path / "far", range(2, 4))
    [finding] = report(*folders)["findings"]
    assert (finding["node"], finding["ms_per_step"]) == ("worker3", pytest.approx(30, rel=0.05))
    kvscope("merge", *folders, cwd=tmp_path)
    timeline = Timeline(tmp_path / "timeline.json")
    near, far = (
        [e["ts"] + e["dur"] for e in timeline.of(node, "kvscope.collective")] for node in timeline.nodes[::3]
    )
    assert max(abs(a - b) for a, b in zip(near, far, strict=True)) < 100
    assert blamed(report(tmp_path / "timeline.json")) == [("slow_worker", "worker3")]


@pytest.mark.parametrize("damage", ["array", "cut"])
def test_a_timeline_that_has_lost_its_description_gets_a_report_with_a_note(tmp_path, damage):
    kvscope("merge", Ranks(Job(extra={"data": on(1, 30)})).write(tmp_path / "traces"), cwd=tmp_path)
    text = (tmp_path / "timeline.json").read_text()
    kept = json.dumps(json.loads(text)["traceEvents"]) if damage == "array" else text[: len(text) * 9 // 10]
    (tmp_path / "damaged.json").write_text(kept)
    found = report(tmp_path / "damaged.json")
    assert blamed(found) == [("slow_worker", "worker1")]
    assert "damaged.json" in found["notes"][0]


def test_a_slow_worker_among_many_uneven_ones_is_named_with_what_hides_it(verdict):
    def forward(rank, step):
        return random.Random(f"{rank} {step}").expovariate(0.1) + 35 * (rank == 17)

    [slow] = [
        each for each in verdict(Job(workers=64, extra={"forward": forward}))["findings"] if each["node"]
    ]
    assert (slow["node"], slow["ms_per_step"]) == ("worker17", pytest.approx(35, rel=0.2))
    assert "Other delays hide this one" in slow["message"]


def test_one_worker_that_evaluates_while_all_restart_their_loaders_is_named(verdict):
    def is_epoch_end(step):
        return step % 10 == 0

    found = verdict(
        Job(workers=2, extra={"data": everyone(90, is_epoch_end), "other": on(0, 350, is_epoch_end)})
    )
    assert (blamed(found)[0], found["findings"][0]["phase"]) == (("pauses", "worker0"), "other")


def test_one_burst_of_slow_steps_names_its_worker(verdict):
    [finding] = verdict(Job(steps=200, extra={"forward": on(1, 400, lambda step: 100 <= step < 108)}))[
        "findings"
    ]
    assert (finding["node"], finding["steps"]) == ("worker1", list(range(100, 108)))


def test_a_capture_that_began_later_is_not_taken_for_another_clock(tmp_path):
    traces = Ranks(Job(extra={"other": on(1, 900, lambda step: step == 20)})).write(tmp_path / "traces")
    trace = json.loads((traces / "worker2.json").read_text())
    start = next(event["ts"] for event in trace["traceEvents"] if event["name"] == "step 6")
    trace["traceEvents"] = [event for event in trace["traceEvents"] if event["ts"] >= start]
    (traces / "worker2.json").write_text(json.dumps(trace))
    found = report(traces)
    assert (found["steps"], blamed(found), found["findings"][0]["steps"]) == (
        35,
        [("pauses", "worker1")],
        [20],
    )


def test_an_earlier_run_in_the_folder_is_not_mixed_in(tmp_path):
    Ranks(Job(steps=60, extra={"data": on(3, 30)})).write(tmp_path / "old")
    Ranks(Job(hosts=dict.fromkeys(range(4), ("new", 86_400e3, 0)))).write(tmp_path / "new", range(2))
    found = report(tmp_path)
    assert (found["steps"], len(found["workers"]), found["findings"]) == (40, 2, [])
    assert "this is the latest" in found["notes"][-1]
