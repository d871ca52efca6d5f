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
