"""What trace files hold, as the real Perfetto engine reads them."""

import json
import socket
import threading
import time
from collections import Counter
from ctypes import c_int64, c_void_p

import numpy as np
import pytest

from support import api
from support.arrays import Rows
from support.traces import events
from support.training import SPLIT_EARLY

pytestmark = pytest.mark.both_transports

AWKWARD_NAMES = ['say "hi"\n\x01', "back\\slash", "line\nbreak\ttab", "bell\x07\x1f\x7f", "größe 😀", "}]},"]
ROUNDS = 3
CONCURRENT_KEYS = 400
SPANS = """
    select name, ts, dur, parent_id, extract_arg(arg_set_id, 'args.op') op,
           extract_arg(arg_set_id, 'args.key') key, extract_arg(arg_set_id, 'args.round') round,
           extract_arg(arg_set_id, 'args.bytes') bytes, extract_arg(arg_set_id, 'args.peer') peer,
           extract_arg(arg_set_id, 'args.id') request
    from slice where category = '{}' order by ts, id
"""


def profiled(cluster, work, **options):
    """Runs a job in which every worker and server writes a trace under its default name."""

    def recorded(kv):
        kv.run_server_profiler(True)
        api.call("MXSetProfilerState", 1)
        kv.barrier()
        work(kv)
        kv.wait()
        kv.barrier()
        api.call("MXSetProfilerState", 0)
        kv.run_server_profiler(False)

    return cluster.run(recorded, **options).directory


def domain():
    return api.fetch(c_void_p, "MXProfileCreateDomain", "user")


@pytest.fixture(scope="module")
def training(module_cluster):
    def work(kv):
        kv.set_optimizer("adam", {})
        kv.init("weight", np.zeros(300, "f"))
        kv.init("table", Rows.of(np.zeros((40, 5), "f")))
        for _ in range(ROUNDS):
            kv.push("weight", np.ones(300, "f"))
            kv.wait()
            kv.pull("weight")
            kv.push("table", Rows((40, 5), [0, 1, 39], np.ones((3, 5), "f")))
            kv.pull_rows("table", [0, 39])

    return profiled(module_cluster, work, env=SPLIT_EARLY)


def test_nodes_that_share_a_directory_get_a_file_each(training):
    names = {f"{node}_profile.json" for node in ("rank0", "rank1", "worker0", "worker1")}
    assert {path.name for path in training.iterdir()} == names


@pytest.mark.parametrize("server", [0, 1])
def test_a_server_shows_each_phase_of_each_push(training, perfetto, server):
    phases = perfetto.load(training / f"rank{server}_profile.json").query(SPANS.format("phase"))
    assert all(phase["parent_id"] is not None for phase in phases)
    for key, size in (("weight", 600), ("table", 20 if server else 40)):
        for number in range(1, ROUNDS + 1):
            for peer in ("worker0", "worker1"):
                wanted = {"op": "push", "key": key, "round": number, "bytes": size, "peer": peer}
                names = [p["name"] for p in phases if wanted.items() <= p.items() and p["name"] != "queue"]
                assert names == ["receive", "sum", "wait", "update", "reply"], wanted


def test_a_request_has_one_id_on_its_worker_and_its_server(training, perfetto):
    def requests(node, peer):
        spans = perfetto.load(training / f"{node}_profile.json").query(SPANS.format("request"))
        fields = ("request", "op", "key", "round", "bytes")
        return sorted(tuple(span[field] for field in fields) for span in spans if span["peer"] == peer)

    sent = requests("worker1", "server0")
    assert Counter(op for _, op, *_ in sent) == {"push": 2 * ROUNDS, "pull": 2 * ROUNDS}
    assert sent == requests("rank0", "worker1")


def test_a_file_says_where_it_comes_from(training, perfetto):
    jobs = set()
    for prefix, role in (("rank", "server"), ("worker", "worker")):
        for rank in (0, 1):
            trace = training / f"{prefix}{rank}_profile.json"
            about = json.loads(trace.read_text())["kvscope"]
            expected = {"version": 1, "role": role, "rank": rank, "host": socket.gethostname(), "dropped": 0}
            assert {name: about[name] for name in expected} == expected
            first, last = about["clock"]
            assert all(first["monotonic_us"] <= e["ts"] <= last["monotonic_us"] + 1 for e in events(trace))
            offset = (first["unix_us"] - first["monotonic_us"]) / 1e6
            assert offset == pytest.approx(time.time() - time.monotonic(), abs=60)
            assert perfetto.load(trace).column("select name from process where pid > 0") == [f"{role}{rank}"]
            jobs.add(int(about["job"], 16))
    assert len(jobs) == 1


def test_partly_overlapping_spans_are_all_kept(cluster, perfetto):
    def work(_):
        tasks = [api.fetch(c_void_p, "MXProfileCreateTask", domain(), f"task{n}") for n in range(6)]
        random = np.random.default_rng(0)
        for _ in range(50):
            for action in ("MXProfileDurationStart", "MXProfileDurationStop"):
                for at in random.permutation(6):
                    api.call(action, tasks[at])
            # A span may begin before a flush and end after it.
            api.call("MXProfileDurationStart", tasks[0])
            api.call("MXProfileDurationStart", tasks[1])
            api.call("MXProfileDurationStop", tasks[0])
            api.call("MXDumpProfile", 0)
            api.call("MXProfileDurationStop", tasks[1])

    perfetto.load(profiled(cluster, work, workers=1, servers=1) / "worker0_profile.json")
    names = perfetto.column("select name from slice where category = 'user' and dur >= 0")
    assert Counter(names) == {f"task{n}": 100 if n < 2 else 50 for n in range(6)}


def test_many_threads_each_get_a_track(cluster, perfetto):
    def work(_):
        counter = api.fetch(c_void_p, "MXProfileCreateCounter", domain(), "done")
        together = threading.Barrier(48)

        def record(number):
            frame = api.fetch(c_void_p, "MXProfileCreateFrame", domain(), f"frame{number}")
            for _ in range(20):
                api.call("MXProfileDurationStart", frame)
                together.wait()
                api.call("MXProfileAdjustCounter", counter, c_int64(1))
                api.call("MXProfileDurationStop", frame)

        threads = [threading.Thread(target=record, args=[number]) for number in range(48)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    perfetto.load(profiled(cluster, work, workers=1, servers=1) / "worker0_profile.json")
    assert (
        perfetto.column("select count(*) from slice where category = 'user,frame' group by track_id")
        == [20] * 48
    )
    counts = "select value from counter c join counter_track t on t.id = track_id where t.name like 'done%'"
    assert sorted(perfetto.column(counts)) == list(range(1, 48 * 20 + 1))


def test_hundreds_of_concurrent_requests_are_all_kept(cluster, perfetto):
    def work(kv):
        for key in range(CONCURRENT_KEYS + 1):
            kv.init(key, np.zeros(8, "f"))
        # All of rank 0's pushes are open on the server before any of rank 1's arrives.
        for rank in (0, 1):
            if rank == kv.rank:
                for key in range(CONCURRENT_KEYS):
                    kv.push(key, np.ones(8, "f"))
                kv.pull(CONCURRENT_KEYS)
            kv.barrier()

    directory = profiled(cluster, work, servers=1)
    for node, peer in (("rank0", "worker0"), ("worker0", "server0")):
        spans = perfetto.load(directory / f"{node}_profile.json").query(SPANS.format("request"))
        pushes = [span for span in spans if (span["op"], span["peer"]) == ("push", peer)]
        assert sorted(int(span["key"]) for span in pushes) == list(range(CONCURRENT_KEYS))
        assert max(span["ts"] for span in pushes) < min(span["ts"] + span["dur"] for span in pushes)
        assert {span["parent_id"] for span in pushes} == {None}


def test_names_survive_quotes_and_control_characters(cluster, perfetto):
    def work(kv):
        for name in AWKWARD_NAMES:
            kv.init(name, np.zeros(1, "f"))
            category = api.fetch(c_void_p, "MXProfileCreateDomain", name)
            task = api.fetch(c_void_p, "MXProfileCreateTask", category, name)
            api.call("MXProfileDurationStart", task)
            api.call("MXProfileSetMarker", category, name, "thread")
            api.call("MXProfileDurationStop", task)

    directory = profiled(cluster, work, workers=1, servers=1)
    worker, server = directory / "worker0_profile.json", directory / "rank0_profile.json"
    assert Counter(e["name"] for e in events(worker) if e["name"] == e["cat"]) == Counter(AWKWARD_NAMES * 2)
    assert [request["args"]["key"] for request in events(server, "request")] == AWKWARD_NAMES
    # Perfetto's own reader leaves the escapes in a string unless one of them is a quote.
    shown = [name if '"' in name else json.dumps(name, ensure_ascii=False)[1:-1] for name in AWKWARD_NAMES]
    user_spans = perfetto.load(worker).column("select name from slice where name = category")
    assert Counter(user_spans) == Counter(shown * 2)
    assert [span["key"] for span in perfetto.load(server).query(SPANS.format("request"))] == shown
