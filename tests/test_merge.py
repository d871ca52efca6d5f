"""`kvscope merge` on kvscope's own traces: the timeline, the forms of its arguments, and its refusals."""

import gzip
import json
import os
import pty
import shutil
import subprocess
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from support import build
from support.command import kvscope
from support.synthetic import Model, Simulation
from support.timeline import Timeline
from support.training import SPLIT_EARLY

NODES = ["scheduler", "server0", "server1", "worker0", "worker1"]
ROUNDS = 6
ARROWS = """
    with span as (
        select slice.id, process.name node, extract_arg(slice.arg_set_id, 'args.peer') peer,
               extract_arg(slice.arg_set_id, 'args.id') request
        from slice join thread_track on track_id = thread_track.id join thread using (utid)
        join process using (upid)
    )
    select a.node source, b.node target, a.peer = b.node and b.peer = a.node and a.request = b.request same
    from flow join span a on a.id = slice_out join span b on b.id = slice_in
"""


@pytest.fixture(scope="module")
def traces(module_cluster, tmp_path_factory):
    """A folder with the trace of each node of a real job."""

    def work(kv):
        kv.init("weight", np.zeros(1000, "f"))
        for _ in range(ROUNDS):
            kv.pushpull("weight", np.ones(1000, "f"))

    directory = tmp_path_factory.mktemp("traces")
    module_cluster.run(work, env={**SPLIT_EARLY, "KVSCOPE_CAPTURE": str(directory)})
    return directory


@pytest.fixture
def merge(tmp_path):
    def run(*arguments):
        kvscope("merge", *arguments, "-o", tmp_path / "timeline.json")
        return Timeline(tmp_path / "timeline.json")

    return run


@pytest.mark.quick
def test_arrows_join_the_two_ends_of_each_request(traces, merge, tmp_path, perfetto):
    timeline = merge(traces)
    arrows = perfetto.load(tmp_path / "timeline.json").query(ARROWS)
    assert all(arrow["same"] for arrow in arrows)
    requests = Counter((w, r["args"]["peer"]) for w in NODES[3:] for r in timeline.of(w, "request"))
    assert min(requests.values()) >= ROUNDS
    replies = {(server, worker): count for (worker, server), count in requests.items()}
    assert Counter((arrow["source"], arrow["target"]) for arrow in arrows) == {**requests, **replies}
    assert np.min(timeline.delays()) >= 0


def test_counters_show_load_and_memory(traces, merge, tmp_path, perfetto):
    timeline = merge(traces)
    values = {
        (node, name): [e["args"]["value"] for e in timeline.of(node) if (e["ph"], e["name"]) == ("C", name)]
        for node in ("worker1", "server0")
        for name in ("bytes in flight", "queue depth")
    }
    assert all(min(series) == series[-1] == 0 for series in values.values())
    assert max(values["worker1", "bytes in flight"]) in (2000, 4000)
    assert max(values["server0", "bytes in flight"]) >= 4000
    assert max(values["server0", "queue depth"]) >= 2
    memory = "select count(distinct upid) from process_counter_track where name like 'resident memory%'"
    assert perfetto.load(tmp_path / "timeline.json").column(memory) == [len(NODES)]


def test_the_order_of_processes_is_by_role_and_rank(merge, tmp_path):
    files = sorted(Simulation(Model(workers=11, steps=1)).write(tmp_path / "traces").iterdir())
    expected = ["server0", "server1", *(f"worker{rank}" for rank in range(11))]
    assert merge(*files).nodes == merge(*reversed(files)).nodes == expected


def test_labels_and_paddles_spelling(traces, merge, tmp_path):
    assert merge(f"gpu box={traces}/worker0.json", traces / "server0.json").nodes == ["server0", "gpu box"]
    listed = f"trainer={traces}/worker0.json,ps={traces}/server0.json"
    kvscope("merge", "--profile_path", listed, "--timeline_path", tmp_path / "paddle.json")
    timeline = Timeline(tmp_path / "paddle.json")
    assert timeline.nodes == ["ps", "trainer"]
    assert sum(event["ph"] == "s" for event in timeline.events) >= 2 * ROUNDS


def test_a_name_with_an_equals_sign_or_a_comma_is_a_file(traces, merge, tmp_path):
    assert merge(shutil.copy(traces / "worker0.json", tmp_path / "lr=0.1,run 2.json")).nodes == ["worker0"]


@pytest.mark.parametrize(
    "save",
    [gzip.compress, lambda text: b"\xef\xbb\xbf" + text, lambda text: text.replace(b"\n", b"\r\n")],
    ids=["gzip", "BOM", "CRLF"],
)
def test_the_way_a_file_was_saved_changes_nothing(traces, merge, tmp_path, save):
    (tmp_path / "saved").mkdir()
    for trace in traces.iterdir():
        (tmp_path / "saved" / trace.name).write_bytes(save(trace.read_bytes()))
    assert merge(tmp_path / "saved").events == merge(traces).events


def test_merging_a_zipped_timeline_again_keeps_it_as_it_is(traces, merge, tmp_path):
    kvscope("merge", traces, "-o", tmp_path / "first.json.gz")
    first = json.loads(gzip.decompress((tmp_path / "first.json.gz").read_bytes()))["traceEvents"]
    again = merge(tmp_path / "first.json.gz")
    assert again.nodes == NODES

    def recorded(events):
        return [
            (e["pid"], e["name"], e["ts"], e.get("dur")) for e in events if e.get("cat", "merge") != "merge"
        ]

    assert recorded(again.events) == recorded(first)
    assert sum(e["ph"] == "s" for e in again.events) == sum(e["ph"] == "s" for e in first)


def test_a_folder_may_hold_its_own_timeline_and_other_json(traces, tmp_path):
    folder = shutil.copytree(traces, tmp_path / "folder")
    (folder / "settings.json").write_text('{"rate": 0.1}')
    texts = []
    for _ in range(2):
        assert "settings.json: it is JSON but not a trace" in kvscope("merge", ".", cwd=folder).stderr
        texts.append((folder / "timeline.json").read_text())
    assert texts[0] == texts[1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_file_that_was_cut_short_keeps_its_name_and_its_arrows(traces, tmp_path, perfetto, pack):
    folder = shutil.copytree(traces, tmp_path / "folder")
    text = pack((folder / "server1.json").read_bytes())
    (folder / "server1.json").write_bytes(text[: 2 * len(text) // 3])
    assert "server1.json was cut short" in kvscope("merge", folder, cwd=tmp_path).stderr
    assert Timeline(tmp_path / "timeline.json").nodes == NODES
    assert any(a["source"] == "server1" for a in perfetto.load(tmp_path / "timeline.json").query(ARROWS))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (b"step,loss\n1,0.5\n", "not a Chrome trace"),
        (b"\x89PNG\r\n\x1a\n", "not a Chrome trace"),
        (b'{"rate": 0.1}', "no traceEvents"),
        (b'[{"rate": 0.1}]', 'none of its objects has a "ph"'),
        (b'{"traceEvents": [{"ph": X}, {}]}', "at byte 17"),
        ("[]".encode("utf-16"), "save it as UTF-8"),
        (b'{"traceEvents": [], "kvscope": {"version": 2}}', "upgrade kvscope"),
    ],
)
def test_any_other_file_is_named_with_the_cause(traces, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "odd.json").write_bytes(content)
    (tmp_path / "timeline.json").write_text("earlier")
    message = kvscope("merge", traces, "odd.json", status=1, cwd=tmp_path).stderr
    assert message.startswith("kvscope: odd.json: ")
    assert cause in message
    assert (tmp_path / "timeline.json").read_text() == "earlier"


def test_events_without_a_time_are_counted(tmp_path):
    events = [{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": ts} for ts in (5, None, "n/a")]
    (tmp_path / "odd.json").write_text(json.dumps(events))
    assert "odd.json: left out 2 of its events" in kvscope("merge", "odd.json", cwd=tmp_path).stderr
    assert len(Timeline(tmp_path / "timeline.json").of("odd")) == 1


def test_an_empty_folder_and_a_bad_output_are_refused(traces, tmp_path):
    assert (
        f"{tmp_path}: the folder has no .json, .kvcap or .gz" in kvscope("merge", tmp_path, status=1).stderr
    )
    assert "not a regular file" in kvscope("merge", traces, "-o", tmp_path, status=1).stderr
    assert "being merged" in kvscope("merge", traces, "-o", traces / "worker0.json", status=1).stderr


def test_long_work_shows_progress_on_a_terminal(tmp_path):
    (tmp_path / "long.json").write_bytes(b"[" + b" " * (60 << 20) + b"]")
    screen, terminal = pty.openpty()
    command, shown = [build.COMMAND, "merge", "long.json"], b""
    with subprocess.Popen(command, cwd=tmp_path, env={"TERM": "xterm"}, stdout=terminal, stderr=terminal):
        os.close(terminal)
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert b"% (" in shown
    assert b"Wrote timeline.json" in shown
