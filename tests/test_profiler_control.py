"""Starting, pausing and stopping profilers: who may, when it takes effect, and where the files go."""

import json
import signal
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path

import numpy as np
import pytest

from support import api
from support.api import refusal
from support.cluster import OURS, STOCK, wait_until
from support.traces import pushed_rounds


def init(kv):
    kv.init(0, np.zeros(4, "f"))


def step(kv):
    """One round, with every rank's profiler commands clearly before or after it."""
    kv.barrier()
    kv.pushpull(0, np.ones(4, "f"))
    kv.barrier()


def capture(kv, filename):
    kv.configure_server_profiler(filename=filename)
    kv.run_server_profiler(True)


def files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_a_stop_leaves_every_file_complete_with_no_dump(cluster):
    def work(kv):
        api.call("MXSetProfilerConfig", *api.pairs({"filename": "mine.json", "continuous_dump": False}))
        api.call("MXSetProfilerState", 1)
        kv.configure_server_profiler(filename="p.json", continuous_dump=False)
        kv.run_server_profiler(True)
        init(kv)
        for _ in range(3):
            kv.push(0, np.ones(4, "f"))
        api.call("MXSetProfilerState", 0)
        kv.run_server_profiler(False)
        return [pushed_rounds(Path(name)) for name in ("mine.json", "rank0_p.json")]

    assert cluster.run(work, workers=1, servers=1).results == [[[1, 2, 3]] * 2]


def test_any_one_rank_can_profile_the_servers(cluster):
    def work(kv):
        init(kv)
        for owner in (2, 0, 1):
            if kv.rank == owner:
                capture(kv, f"by{owner}.json")
            step(kv)
            if kv.rank == owner:
                kv.run_server_profiler(False)
            step(kv)

    directory = cluster.run(work, workers=3, servers=1).directory
    assert [pushed_rounds(directory / f"rank0_by{owner}.json") for owner in (2, 0, 1)] == [[1], [3], [5]]


def test_only_the_lowest_rank_ends_a_shared_capture(cluster):
    def work(kv):
        init(kv)
        for rank in (2, 1):
            if kv.rank == rank:
                capture(kv, "p.json")
            kv.barrier()
        step(kv)
        flushed = None
        if kv.rank == 2:
            kv.run_server_profiler(False)
            flushed = pushed_rounds(Path("rank0_p.json"))
            kv.configure_server_profiler(filename="intruder.json")
        step(kv)
        if kv.rank == 1:
            kv.run_server_profiler(False)
        step(kv)
        return flushed

    job = cluster.run(work, workers=3, servers=1)
    assert job.results[2] == [1]
    assert files(job.directory) == {"rank0_p.json"}
    assert pushed_rounds(job.directory / "rank0_p.json") == [1, 2]


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_ranks_copies_neither_restart_nor_erase_a_capture(cluster, slow):
    def work(kv):
        init(kv)
        for late in (False, True):
            acts = (kv.rank == slow) == late
            if acts:
                capture(kv, "p.json")
            step(kv)
            if acts:
                kv.run_server_profiler(False)
            kv.barrier()

    assert pushed_rounds(cluster.run(work, servers=1).directory / "rank0_p.json") == [1]


def test_a_pause_leaves_a_gap(cluster):
    def work(kv):
        init(kv)
        kv.call("MXKVStoreSetServerProfilerCommand", 0, "filename:p.json,continuous_dump:0")
        kv.call("MXKVStoreSetServerProfilerCommand", 1, "1")
        api.call("MXSetProfilerState", 1)
        for paused in (0, 1, 1, 0, 1):
            kv.call("MXKVStoreSetServerProfilerPause", paused)
            api.call("MXProfilePause", paused)
            step(kv)
        return [pushed_rounds(Path(f"{name}.json")) for name in ("rank0_p", f"worker{kv.rank}_profile")]

    assert cluster.run(work, servers=1).results == [[[1, 4]] * 2] * 2


def test_autostart_profiles_a_job_that_never_asks(cluster, perfetto):
    def work(kv):
        init(kv)
        step(kv)

    modes = {node: {"MXNET_PROFILER_MODE": "1"} for node in ("server0", "worker0")}
    job = cluster.run(work, servers=1, env={"MXNET_PROFILER_AUTOSTART": "1"}, node_env=modes)
    assert files(job.directory) == {f"{n}_profile.json" for n in ("scheduler", "rank0", "worker0", "worker1")}
    perfetto.load(job.directory / "scheduler_profile.json")
    for node, everything in (("rank0", False), ("worker0", False), ("worker1", True)):
        trace = job.directory / f"{node}_profile.json"
        assert pushed_rounds(trace) == [1]
        assert ("MXKVStorePushPull" in perfetto.load(trace).column("select name from slice")) == everything
        # What a node measures of its sockets is recorded in any mode.
        counters = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "C"]
        assert any(counter["cat"] != "node" for counter in counters) == everything


def test_statistics_come_from_every_server(cluster):
    def work(kv):
        def statistics(reset, as_json, sort_by=0):
            text = c_char_p()
            kv.call("KVScopeGetServerProfileStats", byref(text), reset, as_json, sort_by, 0)
            return text.value.decode()

        kv.configure_server_profiler(aggregate_stats=True)
        kv.run_server_profiler(True)
        for key, rounds in ((0, 3), (1, 5)):
            kv.init(key, np.zeros(4, "f"))
            for _ in range(rounds):
                kv.pushpull(key, np.ones(4, "f"))
        kv.run_server_profiler(False)
        return statistics(0, 0), statistics(1, 1, sort_by=4), statistics(0, 1)

    [(table, counted, after_reset)] = cluster.run(work, workers=1).results
    rows = [line.split()[:2] for line in table.splitlines() if line.startswith(("server", "update"))]
    assert rows == [["server0"], ["update", "3"], ["server1"], ["update", "5"]]
    for server, rounds in (("server0", 3), ("server1", 5)):
        phases = json.loads(counted)[server]["Time"]["KVStore"]
        counts = [phase["Count"] for phase in phases.values()]
        assert counts == sorted(counts, reverse=True)
        assert (phases["pushpull"]["Count"], phases["init"]["Count"]) == (rounds, 1)
        assert json.loads(after_reset)[server]["Time"] == {}


@pytest.mark.parametrize("kind", [OURS, STOCK])
def test_file_names_may_have_colons_commas_and_directories(cluster, kind):
    written = {
        "run-12:30.json": "rank0_run-12:30.json",
        "a,b.json": "rank0_a,b.json",
        "sub/p.json": "sub/rank0_p.json",
    }

    def work(kv):
        init(kv)
        for name in written:
            capture(kv, name)
            step(kv)
            kv.run_server_profiler(False)

    directory = cluster.run(work, workers=[kind], servers=1).directory
    assert files(directory) == set(written.values())
    assert [pushed_rounds(directory / name) for name in written.values()] == [[1], [2], [3]]


def test_a_server_writes_only_under_its_output_directory(cluster, tmp_path):
    allowed, outside = tmp_path / "allowed", tmp_path / "outside"
    allowed.mkdir()
    outside.mkdir()
    (allowed / "door").symlink_to(outside)

    def work(kv):
        init(kv)
        names = ["../outside/p.json", str(outside / "p.json"), "door/p.json"]
        errors = [refusal(capture, kv, name) for name in names]
        capture(kv, str(allowed / "p.json"))
        step(kv)
        return errors

    job = cluster.run(work, workers=1, servers=1, node_env={"server": {"KVSCOPE_PROFILE_DIR": str(allowed)}})
    assert all("server0" in error and "KVSCOPE_PROFILE_DIR" in error for error in job.results[0])
    assert files(outside) == files(job.directory) == set()
    assert pushed_rounds(allowed / "rank0_p.json") == [1]


def test_a_stock_workers_bad_profiler_command_is_reported_and_the_job_goes_on(cluster, tmp_path):
    home = tmp_path / "home"
    home.mkdir()

    def work(kv):
        init(kv)
        kv.configure_server_profiler(filename="../p.json")
        return kv.pushpull(0, np.ones(4, "f")).tolist()

    job = cluster.run(work, workers=[STOCK], servers=1, node_cwd={"server0": home})
    assert job.results == [[1] * 4]
    assert "KVSCOPE_PROFILE_DIR" in job["worker0"].output
    assert not list(tmp_path.rglob("*p.json"))


def test_a_killed_nodes_trace_loads_up_to_its_last_flush(cluster, perfetto):
    def work(kv):
        api.call("MXSetProfilerConfig", *api.pairs({"dump_period": 0.01}))
        api.call("MXSetProfilerState", 1)
        kv.configure_server_profiler(dump_period=0.01)
        kv.run_server_profiler(True)
        init(kv)
        for _ in range(20):
            step(kv)
        wait_until(lambda: False)

    def has_every_round(trace):
        return trace.exists() and pushed_rounds(trace) == list(range(1, 21))

    job = cluster.start(work, workers=1, servers=1)
    traces = [job.directory / f"{node}_profile.json" for node in ("rank0", "worker0")]
    wait_until(lambda: all(map(has_every_round, traces)))
    # A node that saw the other die could flush on its way out.
    for name in ("server0", "worker0"):
        job[name].process.send_signal(signal.SIGSTOP)
    for name in ("server0", "worker0"):
        job[name].kill()
    for trace in traces:
        assert perfetto.load(trace).column("select count(*) from slice where name = 'pushpull 0'") == [20]


def test_a_long_capture_goes_to_the_file_without_being_asked(cluster):
    markers = 800_000

    def work(_):
        settings = {"filename": "long.json", "continuous_dump": False, "profile_api": False}
        api.call("MXSetProfilerConfig", *api.pairs(settings))
        api.call("MXSetProfilerState", 1)
        domain, mark = api.fetch(c_void_p, "MXProfileCreateDomain", "user"), api.library().MXProfileSetMarker
        for _ in range(markers):
            mark(domain, b"tick", b"thread")
        wait_until(lambda: Path("long.json").stat().st_size > 1 << 20, 30)
        api.call("MXSetProfilerState", 0)

    trace = cluster.run(work, workers=1, servers=1).directory / "long.json"
    text = trace.read_text()
    about = json.loads("{" + text[text.rindex('"kvscope"') :])["kvscope"]
    assert text.count('"tick"') + about["dropped"] == markers
