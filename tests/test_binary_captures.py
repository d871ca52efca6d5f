"""Binary captures: they merge as JSON ones do, and a damaged one says what is wrong."""

import gzip
import json
import os
import shutil
import socketserver
import sys
import threading
from ctypes import c_void_p

import numpy as np
import pytest

from support import api, wire
from support.cluster import LOOPBACK
from support.command import kvscope, report
from support.timeline import Timeline
from support.training import SPLIT_EARLY

pytestmark = pytest.mark.quick

NODES = ["scheduler", "server0", "server1", "worker0", "worker1"]
ROUNDS = 6
# Rank 0 reads only the variable that older libraries know. Rank 1 is killed just after a flush.
TRAINER = """
import os, signal, numpy as np
if os.environ["DMLC_WORKER_ID"] == "0":
    del os.environ["KVSCOPE_CAPTURE_BINARY"]
from support import api
kv, value = api.Store("dist_sync"), np.ones(100, "f")
kv.init(0, value)
for _ in range(3):
    kv.pushpull(0, value)
api.call("MXDumpProfile", 0)
kv.barrier()
if kv.rank == 1:
    print(*sorted(name for name in os.listdir(os.environ["KVSCOPE_CAPTURE"]) if name[0] != "."), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
kv.close()
"""


@pytest.fixture(scope="module")
def captures(module_cluster, tmp_path_factory):
    """The folders `json` and `binary`, each with a capture of the same job."""

    def work(kv):
        domain = api.fetch(c_void_p, "MXProfileCreateDomain", "own")
        kv.init("weight", np.zeros(1000, "f"))
        for step in range(ROUNDS):
            task = api.fetch(c_void_p, "MXProfileCreateTask", domain, f"step {step}")
            api.call("MXProfileDurationStart", task)
            kv.pushpull("weight", np.ones(1000, "f"))
            api.call("MXProfileDurationStop", task)
            api.call("MXProfileDestroyHandle", task)
            # The flush frees the task's name, and the next task gets its number.
            api.call("MXDumpProfile", 0)

    both = tmp_path_factory.mktemp("captures")
    folders = {"KVSCOPE_CAPTURE": str(both / "json"), "KVSCOPE_CAPTURE_BINARY": str(both / "binary")}
    module_cluster.run(work, env=SPLIT_EARLY | folders)
    return both


def test_a_binary_capture_gives_the_timeline_and_the_report_of_a_json_one(captures, tmp_path):
    def merged(form):
        assert kvscope("merge", captures / form, "-o", tmp_path / f"{form}.json").stderr == ""
        return Timeline(tmp_path / f"{form}.json")

    def spans(timeline):
        """With their threads' names, since only JSON numbers a thread that has no spans."""
        named = [event for event in timeline.events if event["name"] == "thread_name"]
        names = {(event["pid"], event["tid"]): event["args"]["name"] for event in named}
        found = [event for event in timeline.events if event["ph"] == "X"]
        return [{**span, "tid": names[span["pid"], span["tid"]]} for span in found]

    assert sorted(path.name for path in (captures / "json").iterdir()) == [f"{n}.json" for n in NODES]
    assert sorted(path.name for path in (captures / "binary").iterdir()) == [f"{n}.kvcap" for n in NODES]
    binary, text = merged("binary"), merged("json")
    assert [span["name"] for span in binary.of("worker1", "own")] == [f"step {n}" for n in range(ROUNDS)]
    assert binary.descriptions == text.descriptions
    assert binary.descriptions["worker1"]["clock_error_us"] > 0
    # The timelines' starts may differ, if they come from each file's own reading of the wall clock.
    assert [{**span, "ts": 0} for span in spans(binary)] == [{**span, "ts": 0} for span in spans(text)]
    shifts = [a["ts"] - b["ts"] for a, b in zip(spans(binary), spans(text), strict=True)]
    assert max(shifts) - min(shifts) < 0.01
    assert report(captures / "binary")["workers"] == report(captures / "json")["workers"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "the file ends inside it"),
        (lambda data: gzip.compress(data[:-1]), "the file ends inside it"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "its checksum is wrong"),
    ],
    ids=["cut", "cut and zipped", "changed"],
)
def test_a_damaged_capture_keeps_its_earlier_flushes(captures, tmp_path, damage, cause):
    folder = shutil.copytree(captures / "binary", tmp_path / "folder")
    (folder / "worker1.kvcap").write_bytes(damage((folder / "worker1.kvcap").read_bytes()))
    warning = kvscope("merge", folder, cwd=tmp_path).stderr
    assert "worker1.kvcap: the block at byte" in warning
    assert cause in warning
    timeline = Timeline(tmp_path / "timeline.json")
    assert timeline.nodes == NODES
    assert len(timeline.rounds("worker1")) >= ROUNDS - 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:12], "ends inside its header"),
        (lambda data: data[:40], "the block at byte 16 cannot be read"),
        (lambda data: data[:8] + b"\2" + data[9:], "version 2, and this kvscope reads up to 1"),
    ],
    ids=["header", "first block", "version"],
)
def test_a_capture_that_cannot_be_read_is_named_with_the_cause(captures, tmp_path, damage, cause):
    (tmp_path / "odd.kvcap").write_bytes(damage((captures / "binary/worker1.kvcap").read_bytes()))
    message = kvscope("report", "odd.kvcap", status=1, cwd=tmp_path).stderr
    assert message.startswith("kvscope: odd.kvcap: ")
    assert cause in message


def test_the_launcher_merges_an_older_librarys_json_and_a_killed_workers_capture(tmp_path):
    command = ["launch", "-n2", "-s1", "--profile", "out", "--", sys.executable, "-c", TRAINER]
    printed = kvscope(*command, status=137, cwd=tmp_path).stdout
    assert "[worker1] scheduler.kvcap server0.kvcap worker0.json worker1.kvcap\n" in printed
    timeline = Timeline(tmp_path / "out/timeline.json")
    assert timeline.rounds("worker0") == timeline.rounds("worker1") == [1, 2, 3]


class OlderScheduler(socketserver.StreamRequestHandler):
    """Answers an observer as a node does that has no binary captures. Its one member is a stock node."""

    def handle(self):
        self.wfile.write(wire.hello(1).replace(b"DEALER", b"ROUTER"))
        self.rfile.read(len(wire.GREETING))
        while prefix := self.rfile.read(2):
            header = self.rfile.read(prefix[1])
            if prefix[0] != wire.COMMAND:
                self.wfile.write(wire.frame(self.answer(header[1] if header[0] == 1 << 3 else 0)))

    def answer(self, inquiry):
        self.server.asked.append(inquiry)
        member = {"node": "worker0", "address": {"host": LOOPBACK, "port": 0}, "stock": True}
        status = json.dumps({"members": [member]}).encode()
        trace = b'[{"ph":"i","name":"from an older node","pid":1,"tid":1,"ts":1}]'
        more = {4: {12: trace}, 5: {2: b"this node does not know inquiry 5"}}.get(inquiry, {})
        return wire.protobuf({2: b"" if inquiry else status, 100: wire.protobuf({1: 7} | more)})


def test_an_observer_asks_an_older_node_for_json(tmp_path):
    with socketserver.ThreadingTCPServer((LOOPBACK, 0), OlderScheduler) as node:
        node.asked = []
        threading.Thread(target=node.serve_forever, args=[0.01]).start()
        try:
            address = f"{LOOPBACK}:{node.server_address[1]}"
            kvscope("profile", "--scheduler", address, "--duration", "1ms", cwd=tmp_path)
        finally:
            node.shutdown()
    assert node.asked[:4] == [0, 0, 5, 1]
    assert "from an older node" in (tmp_path / "timeline.json").read_text()


def test_a_node_gives_an_older_observer_json(cluster):
    def work(kv):
        with wire.Link(int(os.environ["DMLC_PS_ROOT_PORT"]), wire.hello()) as observer:
            observer.handshake()
            for inquiry in (1, 4):
                observer.sendall(wire.frame(wire.protobuf({1: inquiry, 4: 1, 100: wire.protobuf({1: 7})})))
                [answer] = observer.message()
        return b'{"traceEvents":[' in answer

    assert cluster.run(work).results == [True, True]
