"""`kvscope merge` on the traces of stock MXNet and PyTorch."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from support.cluster import OURS, STOCK
from support.command import kvscope
from support.timeline import Timeline

# Written by PyTorch 2.13's profiler, around one forward and backward pass of a linear layer.
PYTORCH = Path(__file__).parent / "samples" / "pytorch.json"
SLICES = "select name from slice where dur >= 0"


@pytest.fixture(scope="module")
def mixed(module_cluster):
    """The directory in which a stock worker, a stock server and a server of ours left their traces."""

    def work(kv):
        import mxnet as mx

        kv.configure_server_profiler(filename="server.json", profile_all=True)
        mx.profiler.set_config(filename="worker.json", profile_all=True)
        kv.run_server_profiler(True)
        mx.profiler.set_state("run")
        for key in range(2):
            kv.init(key, np.zeros(100, "f"))
        epoch = mx.profiler.Task(mx.profiler.Domain("trainer"), "epoch")
        epoch.start()
        for step in range(20):
            kv.pushpull(step % 2, np.ones(100, "f"))
        epoch.stop()
        kv.wait()
        mx.profiler.dump(profile_process="server")
        mx.profiler.dump()

    return module_cluster.run(work, workers=[STOCK], servers=[STOCK, OURS]).directory


def begun(trace):
    """How many spans of each name a trace begins."""
    events = json.loads(trace.read_text())["traceEvents"]
    return Counter(event["name"] for event in events if event["ph"] in "BbX")


@pytest.mark.parametrize("name", ["worker", "rank0_server"])
def test_every_span_of_mxnets_reaches_perfetto(mixed, tmp_path, perfetto, name):
    assert kvscope("merge", mixed / f"{name}.json", cwd=tmp_path).stderr == ""
    assert Timeline(tmp_path / "timeline.json").nodes == [name]
    expected = begun(mixed / f"{name}.json")
    assert expected.total() >= 10
    assert Counter(perfetto.load(tmp_path / "timeline.json").column(SLICES)) == expected


def test_mxnets_spans_and_ours_share_one_clock(mixed, tmp_path, perfetto):
    kvscope("merge", mixed, cwd=tmp_path)
    perfetto.load(tmp_path / "timeline.json")
    assert Timeline(tmp_path / "timeline.json").nodes == ["server1", "worker", "rank0_server"]
    [epoch] = perfetto.query("select min(ts) start, max(ts + dur) stop from slice where name = 'epoch'")
    pushes = perfetto.column("select ts from slice where name like 'push%' and category = 'request'")
    assert len(pushes) == 10
    assert all(epoch["start"] < push < epoch["stop"] for push in pushes)


@pytest.mark.parametrize("share", [0.31, 0.5, 0.93])
def test_an_mxnet_trace_that_was_cut_short_is_repaired(mixed, tmp_path, perfetto, share):
    text = (mixed / "worker.json").read_text()
    kept = text[: int(share * len(text))]
    (tmp_path / "killed.json").write_text(kept)
    assert "killed.json was cut short" in kvscope("merge", "killed.json", cwd=tmp_path).stderr
    ended = kept.count('"ph": "E"') + kept.count('"ph": "e"')
    assert 0 < ended - 1 <= len(perfetto.load(tmp_path / "timeline.json").column(SLICES)) <= ended


@pytest.mark.parametrize("form", ["object", "array", "open array"])
def test_pytorchs_spans_and_arrows_survive(tmp_path, perfetto, form):
    events = json.loads(PYTORCH.read_text())["traceEvents"]
    texts = {
        "object": PYTORCH.read_text(),
        "array": json.dumps(events),
        "open array": json.dumps(events)[:-1],
    }
    (tmp_path / "torch.json").write_text(texts[form])
    kvscope("merge", "rank0=torch.json", "rank1=torch.json", cwd=tmp_path)
    assert Timeline(tmp_path / "timeline.json").nodes == ["rank0", "rank1"]
    perfetto.load(tmp_path / "timeline.json")
    assert Counter(perfetto.column("select name from slice where dur > 0")) == begun(PYTORCH) + begun(PYTORCH)
    arrows = sum(event["ph"] == "f" for event in events)
    assert arrows > 0
    assert perfetto.column("select count(*) from flow") == [2 * arrows]


def test_pytorchs_times_count_from_its_base_time(tmp_path):
    trace = json.loads(PYTORCH.read_text())
    step = next(event for event in trace["traceEvents"] if event["name"] == "step")
    later = trace["baseTimeNanoseconds"] // 1000 + round(step["ts"]) + 5000
    (tmp_path / "other.json").write_text(
        json.dumps([{"ph": "X", "name": "x", "ts": later, "pid": 1, "tid": 1}])
    )
    kvscope("merge", PYTORCH, "other.json", cwd=tmp_path)
    timeline = Timeline(tmp_path / "timeline.json")
    [step], [other] = timeline.of("pytorch", "user_annotation"), timeline.of("other")
    assert other["ts"] - step["ts"] == pytest.approx(5000, abs=1)


@pytest.mark.parametrize("output", ["timeline.json", "timeline.pftrace"])
@pytest.mark.parametrize("order", ["parents first", "children first"])
def test_spans_that_partly_overlap_all_load_with_their_arrows(tmp_path, perfetto, order, output):
    def event(kind, start, tid=1, **fields):
        return {"ph": kind, "cat": "op", "name": "arrow", "pid": 1, "tid": tid, "ts": start, **fields}

    times = {"step": (0, 100), "a": (10, 30), "b": (29, 50), "in b": (35, 40), "late": (90, 101)}
    spans = [event("X", start, name=name, dur=end - start) for name, (start, end) in times.items()]
    kernels = [event("X", start, tid=2, name=f"kernel {start}", dur=11) for start in (200, 210, 300, 310)]
    arrows = [
        *(event("s", start, id=number) for number, start in enumerate((10, 29, 36, 45))),
        *(event("f", start, tid=2, id=number, bp="e") for number, start in enumerate((200, 210, 300))),
        event("f", 305, tid=2, id=3),
    ]
    events = spans + kernels if order == "parents first" else (spans + kernels)[::-1]
    (tmp_path / "torch.json").write_text(json.dumps(events + arrows))
    kvscope("merge", "torch.json", "-o", output, cwd=tmp_path)
    loaded = perfetto.load(tmp_path / output).query(
        """select slice.name, ts / 1000 start, (ts + dur) / 1000 stop, thread.name thread
           from slice join thread_track on track_id = thread_track.id join thread using (utid)"""
    )
    assert {row["name"]: (row["start"], row["stop"]) for row in loaded if row["name"] in times} == times
    moved = {row["name"] for row in loaded if row["thread"].endswith("(2)")}
    assert moved == {"b", "late", "kernel 210", "kernel 310"}
    joined = perfetto.column(
        """select a.name || ' > ' || b.name from flow
           join slice a on a.id = slice_out join slice b on b.id = slice_in order by b.ts"""
    )
    assert joined == ["a > kernel 200", "b > kernel 210", "in b > kernel 300", "b > kernel 310"]


def test_a_name_that_pytorch_did_not_escape_costs_no_span(tmp_path, perfetto):
    text = PYTORCH.read_bytes()
    assert text.count(b'"name": "step"') == 1
    (tmp_path / "torch.json").write_bytes(text.replace(b'"name": "step"', b'"name": "the "best"\tstep\xff"'))
    warning = kvscope("merge", "torch.json", cwd=tmp_path).stderr
    assert "torch.json: some of its events are not valid JSON; repaired 1 and left out 0" in warning
    expected = begun(PYTORCH) - Counter(["step"]) + Counter(['the "best"\tstep\ufffd'])
    loaded = perfetto.load(tmp_path / "timeline.json").column("select name from slice where dur > 0")
    assert Counter(loaded) == expected
