"""Timelines in Perfetto's own format. Its engine must find in them what it finds in their JSON."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from support.command import kvscope

SAMPLES = Path(__file__).parent / "samples"
# Perfetto files a JSON event's arguments under `args`, and a protobuf one's under `debug`.
SPANS = """
    with span as (
        select slice.id, slice.ts, dur, category, slice.name, slice.arg_set_id, thread.name thread,
               coalesce(of_thread.name, process.name) process
        from slice
        left join thread_track on track_id = thread_track.id left join thread using (utid)
        left join process of_thread on of_thread.upid = thread.upid
        left join process_track on track_id = process_track.id
        left join process on process.upid = process_track.upid
    )
"""
QUERIES = {
    "threads": "select pid, process.name process, tid, thread.name from thread join process using (upid)"
    " where tid > 100000",
    "spans": SPANS + "select process, thread, ts, dur, category, name from span",
    "arguments": SPANS
    + """select process, ts, name, substr(key, instr(key, '.')) argument, display_value
         from span join args using (arg_set_id) where key like 'args.%' or key like 'debug.%'""",
    # In JSON an arrow may attach to a phase of no length. Here it takes the span that begins with that.
    "arrows": SPANS
    + """select a.process, a.thread, a.ts, a.name, b.process p, b.thread t, b.ts s
         from flow join span a on a.id = slice_out join span b on b.id = slice_in""",
    "counters": """select process.name process, track.name, ts, value from counter
         join process_counter_track track on track_id = track.id join process using (upid)""",
}
TRAINER = """
import numpy as np
from support import api
kv, value = api.Store("dist_sync"), np.ones(100, "f")
for key in range(10):
    kv.init(key, value)
for step in range(200):
    kv.pushpull(step % 10, value)
kv.close()
"""


@pytest.fixture
def contents(perfetto, tmp_path):
    """Merges the inputs into both formats, checks that they agree, and counts what they hold."""

    def read(timeline):
        perfetto.load(timeline)
        return {
            name: Counter(tuple(row.values()) for row in perfetto.query(sql)) for name, sql in QUERIES.items()
        }

    def compare(*inputs):
        for name in ("timeline.json", "timeline.pftrace"):
            kvscope("merge", *inputs, "-o", tmp_path / name)
        found, expected = read(tmp_path / "timeline.pftrace"), read(tmp_path / "timeline.json")
        for name in QUERIES:
            assert found[name] == expected[name], name
        return {name: rows.total() for name, rows in found.items()}

    return compare


@pytest.mark.quick
def test_a_jobs_timeline_is_the_same_in_a_fifth_of_the_size(contents, tmp_path):
    assert min(contents(SAMPLES / "binary_v1").values()) >= 5
    assert 5 * (tmp_path / "timeline.pftrace").stat().st_size < (tmp_path / "timeline.json").stat().st_size


def test_pytorchs_trace_is_the_same(contents):
    counts = contents(SAMPLES / "pytorch.json")
    assert min(counts["spans"], counts["arguments"], counts["arrows"]) > 0


def test_every_kind_of_event_is_the_same_in_any_order(contents, tmp_path):
    def event(kind, name, ts, tid=1, **rest):
        return {"ph": kind, "cat": "c", "name": name, "pid": 1, "tid": tid, "ts": ts, **rest}

    nested = {"text": 'é"\n' + "x" * 300, "list": [1, [2.5, True]], "object": {"a": -3}, "empty": ""}
    events = [
        # These begin or end together, and the outer or the earlier comes last.
        event("X", "next", 20, dur=5),
        event("X", "inner", 10, dur=3, args=nested),
        event("X", "last", 15, dur=5),
        event("X", "outer", 10, dur=10),
        event("X", "empty", 30, dur=0),
        event("B", "begun", 10, 2, args={"from": 1}),
        event("X", "inside", 11, 2, dur=2),
        event("E", "begun", 14, 2, args={"to": 2}),
        event("B", "endless", 15, 2),
        *[event("i", f"instant {scope}", 16, s=scope) for scope in "gpt"],
        event("b", "async", 11, id=7),
        event("n", "moment", 12, id=7),
        event("e", "async", 19, id=7),
        event("C", "counter", 12, args={"a": 1, "b": 2.5}),
        event("s", "arrow", 11, 2, id=1),
        event("t", "arrow", 15, id=1),
        event("f", "arrow", 20, id=1, bp="e"),
        event("X", "from", 40, dur=1, bind_id=3, flow_out=True),
        event("X", "to", 42, 3, dur=1, bind_id=3, flow_in=True),
    ]
    (tmp_path / "odd.json").write_text(json.dumps(events))
    counts = contents(tmp_path / "odd.json")
    assert counts == {"threads": 3, "spans": 15, "arguments": 8, "arrows": 3, "counters": 2}


def test_the_launcher_writes_one_and_prints_the_report(tmp_path, perfetto):
    command = ["launch", "-n2", "--profile", "job.pftrace", "--", sys.executable, "-c", TRAINER]
    assert "Where a step goes" in kvscope(*command, cwd=tmp_path).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["job.pftrace"]
    pushes = "select count(*) from slice where category = 'request' and name like 'pushpull %'"
    assert perfetto.load(tmp_path / "job.pftrace").column(pushes) == [2 * 2 * 200]


def test_one_is_refused_as_input_unless_it_is_json_by_another_name(tmp_path):
    kvscope("merge", SAMPLES / "v1/worker1.json", "-o", "real.pftrace", cwd=tmp_path)
    refusal = kvscope("report", "real.pftrace", status=1, cwd=tmp_path).stderr
    assert "real.pftrace: it is in Perfetto's format, which kvscope writes but does not read" in refusal
    kvscope("report", shutil.copy(SAMPLES / "v1/timeline.json", tmp_path / "named.pftrace"))
