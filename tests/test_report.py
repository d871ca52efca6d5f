"""`kvscope report`, on simulated jobs whose costs are known exactly."""

import json
from dataclasses import replace

import pytest

from support.command import blamed, kvscope, report
from support.synthetic import Model, Simulation

HEALTHY = Model()
SPLIT = Model(keys=[("table", 0, 4_000_000), ("table", 1, 4_000_000), ("bias", 0, 20_000)])
PACKED = Model(keys=[("a", 0, 40_000), ("b", 1, 40_000)], workers=2, steps=9, compute_ms=5, jitter_ms=0.05)
NARROW = Model(keys=[("table", 0, 400_000), ("table", 1, 400_000)], bytes_per_ms=50e3)
HOT_KEYS = [("table", 1, 8_000_000), ("bias", 0, 20_000)]
TINY_KEYS = [(f"bias{n}", n % 2, 200) for n in range(400)]
# A healthy job, what is planted in it, and the finding's kind, node and key.
CAUSES = {
    "slow worker": (HEALTHY, {"slow": {"worker2": (15, 1)}}, ("slow_worker", "worker2", None)),
    "one step in five": (HEALTHY, {"slow": {"worker0": (60, 5)}}, ("slow_worker", "worker0", None)),
    "worker's link": (HEALTHY, {"delays": {"worker1": 6}}, ("slow_link", "worker1", None)),
    "server's link": (HEALTHY, {"delays": {"server1": 6}}, ("slow_link", "server1", None)),
    "hot server": (SPLIT, {"keys": HOT_KEYS}, ("hot_server", "server1", "table")),
    "narrow hot server": (
        NARROW,
        {"keys": [("table", 0, 800_000), ("bias", 1, 100)]},
        ("hot_server", "server0", "table"),
    ),
    "costly update": (HEALTHY, {"updates": {"layer1": 12}}, ("slow_update", "server1", "layer1")),
    "tiny keys": (PACKED, {"keys": TINY_KEYS}, ("small_keys", None, None)),
}
VIEWS = pytest.mark.parametrize("role", ["", "server"], ids=["all nodes", "servers alone"])


@pytest.fixture
def verdict(tmp_path):
    return lambda model, role="": report(Simulation(model).write(tmp_path / "traces", role))


@VIEWS
@pytest.mark.parametrize("cause", CAUSES)
def test_a_planted_cause_is_the_only_finding_and_has_its_cost(tmp_path, cause, role):
    twin, planted, expected = CAUSES[cause]
    twin = replace(twin, seed=len(role))
    job = Simulation(replace(twin, **planted))
    [finding] = report(job.write(tmp_path / "traces", role))["findings"]
    assert (finding["kind"], finding["node"], finding["key"]) == expected
    assert finding["ms_per_step"] == pytest.approx(job.step_ms - Simulation(twin).step_ms, rel=0.2)
    assert (finding["node"] or "400 keys") in finding["message"]


@VIEWS
@pytest.mark.parametrize(
    "model",
    [HEALTHY, PACKED, Model(workers=1), Model(is_async=True, jitter_ms=3), Model(slow={"worker1": (60, 30)})],
    ids=["plain", "packed", "alone", "async", "one hiccup"],
)
def test_a_healthy_job_is_clear(verdict, model, role):
    found = verdict(model, role)
    assert (found["verdict"], found["findings"], found["steps"]) == ("clear", [], model.steps - 1)


@VIEWS
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (SPLIT, ("network_bound", None)),
        (NARROW, ("network_bound", None)),
        (Model(delays={"server0": 5, "server1": 5}), ("network_bound", None)),
        (Model(workers=8, jitter_ms=3), ("imbalance", None)),
        (Model(slow={"worker1": (500, 30)}), ("pauses", "worker1")),
    ],
    ids=["large", "narrow", "all far apart", "noisy", "one long pause"],
)
def test_a_job_that_waits_a_lot_says_for_what(verdict, model, expected, role):
    assert blamed(verdict(model, role)) == [expected]


@VIEWS
@pytest.mark.parametrize("cause", ["slow worker", "one step in five", "worker's link", "costly update"])
def test_an_async_job_gets_a_verdict(verdict, cause, role):
    twin, planted, expected = CAUSES[cause]
    model = replace(twin, is_async=True, **planted)
    found = verdict(model, role)
    assert (found["mode"], found["split"]["wait_ms"], blamed(found)) == ("async", 0, [expected[:2]])
    cost = Simulation(model).step_ms - Simulation(replace(twin, is_async=True)).step_ms
    assert found["findings"][0]["ms_per_step"] == pytest.approx(cost, rel=0.2)


@VIEWS
def test_two_causes_are_ranked_by_cost(verdict, role):
    found = verdict(Model(slow={"worker0": (10, 1)}, updates={"layer0": 25}), role)
    assert blamed(found) == [("slow_update", "server0"), ("slow_worker", "worker0")]


def test_workers_traces_alone_show_a_slow_worker(verdict):
    found = verdict(Model(slow={"worker1": (30, 1)}), "worker")
    assert blamed(found) == [("slow_worker", "worker1")]
    assert "no server's trace" in found["notes"][0]


def test_the_tables_divide_the_step(verdict):
    model = Model(slow={"worker1": (30, 1)}, updates={"layer0": 5}, jitter_ms=0)
    found = verdict(model)
    assert found["step_ms"] == pytest.approx(Simulation(model).step_ms, rel=0.01)
    assert sum(found["split"].values()) == pytest.approx(found["step_ms"])
    parts = [
        [round(row[part]) for part in ("compute_ms", "wait_ms", "server_ms")] for row in found["workers"]
    ]
    assert parts == [pytest.approx(row, abs=1) for row in ([20, 30, 5], [50, 0, 5], [20, 30, 5])]
    assert [(row["keys"], row["bytes"], round(row["update_ms"])) for row in found["servers"]] == [
        (2, 400_000, 5),
        (2, 400_000, 0),
    ]
    assert [(row["key"], row["servers"], row["bytes"]) for row in found["keys"]] == [
        (key, [f"server{server}"], size) for key, server, size in model.keys
    ]


def test_a_timeline_gives_the_same_report_as_its_parts(tmp_path):
    traces = Simulation(Model(delays={"worker1": 6})).write(tmp_path / "traces")
    kvscope("merge", traces, "-o", tmp_path / "timeline.json.gz")
    assert report(tmp_path / "timeline.json.gz") == report(traces)


def test_too_few_steps_give_no_verdict(tmp_path):
    traces = Simulation(Model(steps=3, slow={"worker1": (30, 1)})).write(tmp_path / "traces")
    assert "too few steps for a verdict" in kvscope("report", traces).stdout


def test_the_text_leads_with_the_finding_and_spells_out_control_characters(tmp_path):
    model = Model(keys=[("a\x1b[2J", 0, 1000)], servers=1, slow={"worker1": (50, 5)}, jitter_ms=0)
    printed = kvscope("report", Simulation(model).write(tmp_path / "traces")).stdout
    assert printed.splitlines()[2].startswith("1. worker1 takes 10.0 ms per step longer")
    assert "slow in 8 of 40 steps" in " ".join(printed.split())
    assert "\x1b" not in printed
    assert r"a\u{1b}[2J" in printed


def test_a_failure_alone_has_no_tables(tmp_path):
    failure = {"error": "its connection closed", "lost": "worker1"}
    description = {"version": 1, "node": "server0", "role": "server", "rank": 0, "failure": failure}
    (tmp_path / "flight.json").write_text(json.dumps({"traceEvents": [], "kvscope": description}))
    printed = kvscope("report", "flight.json", "--html", "page.html", cwd=tmp_path).stdout
    for text in (printed, (tmp_path / "page.html").read_text()):
        assert "worker1 stopped (its connection closed)" in text
        assert " ms" not in text


def test_a_trace_without_steps_is_refused_with_how_to_record_them(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps([{"ph": "X", "ts": 1, "dur": 1, "pid": 1, "tid": 1}]))
    refusal = kvscope("report", tmp_path / "other.json", status=1).stderr
    assert "no step, collective or push" in refusal
    assert "kvscope record -o DIR" in refusal


@pytest.mark.parametrize(
    ("change", "loss"),
    [
        ({"ts": None}, 'left out 1 of its events, for lack of a valid "ts"'),
        ({"dur": "n/a"}, 'gave 1 of its spans no length, for lack of a valid "dur"'),
        ({"args": {"peer": "worker0"}}, 'cannot analyse 1 of its requests, for lack of valid "args"'),
    ],
    ids=["ts", "dur", "args"],
)
def test_what_cannot_be_read_of_an_event_is_counted_in_a_note(tmp_path, change, loss):
    path = Simulation(PACKED).write(tmp_path / "traces") / "server0.json"
    trace = json.loads(path.read_text())
    next(event for event in trace["traceEvents"] if event.get("cat") == "request").update(change)
    path.write_text(json.dumps(trace))
    assert f"{path}: {loss}" in report(path.parent)["notes"]
