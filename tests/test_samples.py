"""Files that earlier builds wrote must still open whole. Add samples for a new format; change none."""

from collections import Counter
from pathlib import Path

import pytest

from support.command import blamed, kvscope, report
from support.timeline import Timeline
from support.traces import events

pytestmark = pytest.mark.quick

# A job of two workers and one server, with seven steps in which worker 1 sleeps 20 ms longer.
V1 = Path(__file__).parent / "samples" / "v1"
# The same kind of job, in version 1 of the binary format. Each step has a task, a counter and a marker.
BINARY_V1 = V1.with_name("binary_v1")
# What `kvscope record` wrote for two ranks on gloo. Rank 1's loader sleeps 80 ms in each step.
RECORDED_V1 = V1.with_name("recorded_v1")


def census(trace):
    return Counter(
        (e["ph"], e["cat"], e["name"], str(e.get("args"))) for e in events(trace) if e["cat"] != "merge"
    )


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("worker1.json", ["worker1"]),
        ("server0.json", ["server0"]),
        ("timeline.json", ["scheduler", "server0", "worker0", "worker1"]),
    ],
)
def test_a_version_1_file_keeps_every_event(tmp_path, perfetto, name, nodes):
    assert kvscope("merge", V1 / name, cwd=tmp_path).stderr == ""
    merged = tmp_path / "timeline.json"
    assert Timeline(merged).nodes == nodes
    assert census(merged) == census(V1 / name)
    spans = sum(event["ph"] == "X" for event in events(V1 / name))
    assert perfetto.load(merged).column("select count(*) from slice") == [spans]


@pytest.mark.parametrize("name", ["server0.json", "timeline.json"])
def test_a_version_1_file_still_gets_its_verdict(name):
    found = report(V1 / name)
    assert (found["steps"], blamed(found)) == (6, [("slow_worker", "worker1")])
    assert found["findings"][0]["ms_per_step"] == pytest.approx(20, rel=0.1)


def test_version_1_binary_captures_keep_their_events_and_their_verdict(tmp_path):
    assert kvscope("merge", BINARY_V1, cwd=tmp_path).stderr == ""
    timeline = Timeline(tmp_path / "timeline.json")
    assert timeline.nodes == ["scheduler", "server0", "worker0", "worker1"]
    assert [timeline.rounds(node) for node in timeline.nodes[1:]] == [list(range(1, 8))] * 3
    own = [(e["ph"], e["name"], e.get("s"), e.get("args")) for e in timeline.of("worker1", "trainer")]
    assert own == [
        event
        for step in range(7)
        for event in [
            ("X", f"step {step}", None, None),
            ("C", "samples", None, {"value": 32 * step}),
            ("i", "done", "p", None),
        ]
    ]
    pushes = [e["args"] for e in timeline.of("server0", "request") if e["args"]["op"] == "pushpull"]
    assert Counter((push["peer"], push["key"], push["bytes"]) for push in pushes) == {
        (worker, key, 400): 7 for worker in ("worker0", "worker1") for key in ("weight", "bias")
    }
    found = report(BINARY_V1)
    assert (found["steps"], blamed(found)) == (6, [("slow_worker", "worker1")])
    assert found["findings"][0]["ms_per_step"] == pytest.approx(20, rel=0.1)


def test_a_version_1_recording_keeps_its_events_and_its_verdict(tmp_path):
    assert kvscope("merge", RECORDED_V1, cwd=tmp_path).stderr == ""
    assert census(tmp_path / "timeline.json") == sum(map(census, RECORDED_V1.iterdir()), Counter())
    found = report(RECORDED_V1)
    assert (found["steps"], blamed(found)[0], found["findings"][0]["phase"]) == (
        11,
        ("slow_worker", "worker1"),
        "data",
    )
