"""`kvscope diff`, and the exit statuses for CI, on simulated jobs whose differences are known exactly."""

import json
import re
from dataclasses import replace

import pytest

from support.command import kvscope
from support.synthetic import Model, Simulation
from support.synthetic_ranks import Job, Ranks

FAILED_GATE = 3
# A step takes 42 ms or so.
JOBS = {
    "base": Job(),
    "again": Job(seed=1),
    "slow data": Job(seed=2, extra={"data": lambda rank, step: 10 * (rank == 2)}),
    "slow network": Job(seed=3, bucket_ms=3),
    "hiccup": Job(seed=4, extra={"other": lambda rank, step: 2000 * (rank == 1 and step == 20)}),
    "late onset": Job(seed=5, extra={"data": lambda rank, step: 40 * (rank == 2 and step > 25)}),
    "short": Job(steps=6, extra={"data": lambda rank, step: 50}),
    "reshaped": Job(workers=5, extra={"gc": lambda rank, step: 5}),
    "many": Job(workers=40, steps=30, jitter=0.01),
    "many slower": Job(
        seed=1,
        workers=40,
        steps=30,
        jitter=0.01,
        extra={"forward": lambda rank, step: 12, "data": lambda rank, step: 9 * (rank == 33)},
    ),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    return {name: Ranks(job).write(directory / name) for name, job in JOBS.items()}


def diff(before, after):
    return json.loads(kvscope("diff", "--json", before, after).stdout)


def changed(changes):
    return {one["name"]: one["verdict"] for one in changes if one["verdict"] != "within_noise"}


def words(done):
    return " ".join(done.stdout.split())


def test_another_run_of_the_same_job_is_within_noise(runs):
    found = diff(runs["base"], runs["again"])
    of_workers = [one for worker in found["workers"] for one in worker["split"] + worker["phases"]]
    assert (found["version"], len(found["workers"])) == (1, 4)
    assert found["step"]["change_ms"] != 0
    assert changed([found["step"], *found["split"], *found["phases"], *of_workers]) == {}
    passed = kvscope("diff", runs["base"], runs["again"], "--max-slowdown", "5%")
    assert "is within noise" in passed.stdout
    assert passed.stderr == ""


def test_a_change_is_traced_to_its_worker_and_phase(runs):
    found = diff(runs["base"], runs["slow data"])
    cost = Ranks(JOBS["slow data"]).step_ms - Ranks(JOBS["base"]).step_ms
    assert (found["step"]["verdict"], found["step"]["change_ms"]) == ("slower", pytest.approx(cost, rel=0.05))
    assert changed(found["split"]).items() >= {"compute": "slower", "wait": "slower"}.items()
    assert changed(found["phases"]) == {"data": "slower"}
    assert [changed(worker["phases"]) for worker in found["workers"]] == [{}, {}, {"data": "slower"}, {}]
    assert [(one["kind"], one["node"]) for one in found["added"]["findings"]] == [("slow_worker", "worker2")]
    printed = words(kvscope("diff", runs["base"], runs["slow data"]))
    assert "New finding: worker2" in printed
    assert re.search(r"worker2 data [\d.]+ 11.0 \+\S+ \S+ slower", printed)


def test_a_new_findings_figures_are_shown_even_within_noise(runs):
    printed = words(kvscope("diff", runs["base"], runs["late onset"]))
    assert re.search(r"New finding: worker2 .* worker2 data [\d.]+ 16.0 \+\S+ \S+ within noise", printed)


def test_the_reverse_is_faster_and_its_finding_is_gone(runs):
    passed = kvscope("diff", runs["slow data"], runs["base"], "--max-slowdown=0%")
    assert re.search(r"The step is \S+ ms faster .* Gone: worker2", words(passed))


def test_a_slower_network_is_transfer_and_no_phase(runs):
    found = diff(runs["base"], runs["slow network"])
    assert (changed(found["split"]), changed(found["phases"])) == ({"transfer": "slower"}, {})


def test_one_worker_is_not_lost_among_many_that_changed(runs):
    printed = words(kvscope("diff", runs["many"], runs["many slower"]))
    assert "and 37 more forward worker33 data" in printed


def test_runs_may_differ_in_workers_and_phases(runs):
    found = diff(runs["base"], runs["reshaped"])
    assert (found["added"]["workers"], len(found["workers"])) == (["worker4"], 4)
    [new] = found["added"]["phases"]
    assert changed(found["phases"]) == {new: "slower"}
    printed = words(kvscope("diff", runs["reshaped"], runs["base"]))
    assert "Workers only in the earlier run: worker4." in printed
    assert "different numbers of workers" in printed


def test_keys_and_servers_are_compared(tmp_path):
    model = Model(keys=[(key, 0, 50_000) for key in ("same", "costly", "grown", "moved", "old")])
    keys = [*model.keys[:2], ("grown", 0, 90_000), ("moved", 1, 50_000), ("new\x1b[2J", 0, 50_000)]
    before = Simulation(model).write(tmp_path / "before")
    after = Simulation(replace(model, seed=1, keys=keys, updates={"costly": 8})).write(tmp_path / "after")
    found = diff(before, after)
    assert (changed(found["keys"]), changed(found["servers"])) == (
        {"costly": "slower"},
        {"server0": "slower"},
    )
    assert [[key["name"] for key in found["keys"] if key[how]] for how in ("resized", "moved")] == [
        ["grown"],
        ["moved"],
    ]
    assert (found["removed"]["keys"], found["added"]["keys"]) == (["old"], ["new\x1b[2J"])
    printed = words(kvscope("diff", before, after))
    assert "grown 50.0 kB -> 90.0 kB" in printed
    assert r"Keys only in the later run: new\u{1b}[2J." in printed
    assert " same " not in printed


def test_the_gate_fails_only_over_its_limit(runs):
    failed = kvscope("diff", runs["base"], runs["slow data"], "--max-slowdown", "15%", status=FAILED_GATE)
    assert "ms slower" in failed.stdout
    assert "over 15%" in failed.stderr
    assert kvscope("diff", runs["base"], runs["slow data"], "--max-slowdown", "30%").stderr == ""


def test_one_long_step_passes_the_gate_with_a_warning(runs):
    passed = kvscope("diff", runs["base"], runs["hiccup"], "--max-slowdown", "5%")
    assert "does not rule out 5%" in passed.stderr


@pytest.mark.parametrize("pair", [("base", "short"), ("short", "base")])
def test_too_few_steps_do_not_pass_the_gate(runs, pair):
    paths = [runs[name] for name in pair]
    assert diff(*paths)["step"]["verdict"] == "too_few_steps"
    refused = kvscope("diff", *paths, "--max-slowdown", "5%", status=1)
    assert "too few steps to tell" in refused.stdout
    assert "too few steps to tell" in refused.stderr


def test_a_job_that_failed_does_not_pass_the_gate(runs, tmp_path):
    failure = {"error": "its connection closed", "lost": "worker1"}
    description = {"version": 1, "node": "server0", "role": "server", "rank": 0, "failure": failure}
    (tmp_path / "flight.json").write_text(json.dumps({"traceEvents": [], "kvscope": description}))
    refused = kvscope("diff", runs["base"], tmp_path / "flight.json", "--max-slowdown", "5%", status=3)
    assert "New finding: worker1 stopped" in words(refused)


def test_an_error_says_which_run_it_is_about(runs, tmp_path):
    assert "the later run: " in kvscope("diff", runs["base"], tmp_path / "missing.json", status=1).stderr


@pytest.mark.parametrize("limit", ["0.05", "-5%", "nan%", "inf%", "%"])
def test_a_limit_must_be_a_percentage(limit):
    assert "such as 5%" in kvscope("diff", "a", "b", f"--max-slowdown={limit}", status=2).stderr


def test_a_negative_limit_is_not_taken_for_an_option():
    assert "such as 5%" in kvscope("diff", "a", "b", "--max-slowdown", "-5%", status=2).stderr


@pytest.mark.parametrize("limit", ["15 %", " 15% ", "15%\r"])
def test_a_limit_may_have_spaces(runs, limit):
    failed = kvscope("diff", runs["base"], runs["slow data"], "--max-slowdown", limit, status=FAILED_GATE)
    assert "over 15%" in failed.stderr


@pytest.mark.parametrize("kinds", ["pauses, slow_worker", "slow_worker\r", "Slow-Worker", "ANY"])
def test_kinds_may_be_typed_loosely(runs, kinds):
    kvscope("report", runs["slow data"], "--fail-on", kinds, status=FAILED_GATE)


@pytest.mark.parametrize(
    ("run", "options", "status"),
    [
        ("slow data", "--fail-on slow_worker", FAILED_GATE),
        ("slow data", "--fail-on any", FAILED_GATE),
        ("slow data", "--fail-on pauses,slow_worker", FAILED_GATE),
        ("slow data", "--fail-on slow_worker --fail-on pauses", FAILED_GATE),
        ("slow data", "--fail-on pauses,slow_link", 0),
        ("base", "--fail-on any", 0),
    ],
)
def test_a_report_fails_on_the_kinds_that_it_is_given(runs, run, options, status):
    done = kvscope("report", *options.split(), runs[run], status=status)
    assert done.stdout == kvscope("report", runs[run]).stdout
    assert done.stderr == ("kvscope: --fail-on: the report found slow_worker\n" if status else "")


def test_an_unknown_kind_is_a_usage_error(runs):
    assert "slow_worker" in kvscope("report", runs["base"], "--fail-on", "pauses,slow", status=2).stderr


def test_an_inconclusive_report_passes_with_a_warning(tmp_path):
    traces = Ranks(Job(steps=2)).write(tmp_path / "traces")
    assert "cannot rule a finding out" in kvscope("report", traces, "--fail-on", "any").stderr


def test_a_run_that_failed_after_good_steps_fails_the_gate(runs, tmp_path):
    broken = Ranks(Job()).write(tmp_path / "broken")
    description = {
        "version": 1,
        "node": "server0",
        "role": "server",
        "failure": {"error": "it closed", "lost": "worker1"},
    }
    (broken / "flight.json").write_text(json.dumps({"traceEvents": [], "kvscope": description}))
    assert (
        "failure" in kvscope("diff", runs["base"], broken, "--max-slowdown", "5%", status=FAILED_GATE).stderr
    )
