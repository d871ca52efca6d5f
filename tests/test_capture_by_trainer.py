"""Capturing from one trainer: the setting `profile_servers`, and KVScopeCollectProfile."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from support import api
from support.cluster import OURS, STOCK
from support.timeline import Timeline
from support.traces import pushed_rounds
from support.training import SPLIT_EARLY

# It is split over both servers under SPLIT_EARLY, and otherwise lies on server 0 alone.
VALUE = np.ones(200, "f")


def train(kv, steps):
    for _ in range(steps):
        kv.pushpull(0, VALUE)
    kv.barrier()


@contextlib.contextmanager
def leading(kv, ranks):
    """Profiles the block on these ranks, which take the servers along."""
    if kv.rank in ranks:
        api.call("MXSetProfilerConfig", *api.pairs({"filename": f"own{kv.rank}.json", "profile_servers": 1}))
        api.call("MXSetProfilerState", 1)
    kv.barrier()
    yield
    if kv.rank in ranks:
        api.call("MXSetProfilerState", 0)
    kv.barrier()


def server_files(directory):
    return sorted(path.name for path in directory.glob("profile_ps_*"))


@pytest.mark.parametrize("ranks", [{0}, {1}, {0, 1}], ids=str)
def test_the_servers_follow_and_a_second_capture_has_its_own_files(cluster, ranks):
    def work(kv):
        kv.init(0, VALUE)
        train(kv, 2)
        for _ in range(2):
            with leading(kv, ranks):
                train(kv, 3)
            train(kv, 1)

    directory = cluster.run(work, env=SPLIT_EARLY).directory
    assert server_files(directory) == [f"profile_ps_{n}.json" for n in ("0.2", "0", "1.2", "1")]
    for rank in range(2):
        assert pushed_rounds(directory / f"profile_ps_{rank}.json") == [3, 4, 5]
        assert pushed_rounds(directory / f"profile_ps_{rank}.2.json") == [7, 8, 9]


def test_the_files_are_whole_when_the_stop_returns_even_on_a_server_with_no_keys(cluster):
    def work(kv):
        kv.init(0, VALUE)
        with leading(kv, {0}):
            train(kv, 2)
        return [pushed_rounds(Path(f"profile_ps_{rank}.json")) for rank in range(2)]

    assert cluster.run(work, workers=1).results == [[[1, 2], []]]


def test_without_the_setting_the_servers_record_nothing(cluster):
    def work(kv):
        kv.init(0, VALUE)
        api.call("MXSetProfilerState", 1)
        train(kv, 1)
        api.call("MXSetProfilerState", 0)

    assert [path.name for path in cluster.run(work, workers=1).directory.iterdir()] == [
        "worker0_profile.json"
    ]


@pytest.mark.parametrize(
    ("scheduler", "servers", "collected"),
    [
        (OURS, [OURS, OURS], ["server0", "server1"]),
        (STOCK, [OURS, OURS], ["server0", "server1"]),
        (OURS, [STOCK, OURS], ["server1"]),
    ],
    ids=["native", "stock scheduler", "stock server"],
)
def test_one_call_collects_from_nodes_that_share_no_directory(
    cluster, tmp_path, perfetto, scheduler, servers, collected
):
    homes = {name: tmp_path / name for name in ("scheduler", "server0", "server1", "worker0", "worker1")}
    for home in homes.values():
        home.mkdir()

    def work(kv):
        kv.init(0, VALUE)
        with leading(kv, {0, 1}):
            train(kv, 3)
        if kv.rank == 1:
            kv.call("KVScopeCollectProfile", "all/timeline.json")
        kv.barrier()

    cluster.run(work, scheduler=scheduler, servers=servers, env=SPLIT_EARLY, node_cwd=homes)
    assert [path.name for path in (homes["worker1"] / "all").iterdir()] == ["timeline.json"]
    timeline = Timeline(homes["worker1"] / "all/timeline.json")
    assert timeline.nodes == [*collected, "worker0", "worker1"]
    assert all(timeline.rounds(node) == [1, 2, 3] for node in timeline.nodes)
    assert all(server_files(homes[server]) == [f"profile_ps_{server[-1]}.json"] for server in collected)
    assert np.min(timeline.delays()) >= 0
    arrows = perfetto.load(homes["worker1"] / "all/timeline.json").column("select count(*) from flow")
    assert arrows == [2 * 2 * 3 * len(collected)]


def test_collecting_leaves_a_running_capture_running(cluster):
    def work(kv):
        kv.init(0, VALUE)
        with leading(kv, {0}):
            train(kv, 2)
            kv.call("KVScopeCollectProfile", "early.json")
            train(kv, 2)

    directory = cluster.run(work, workers=1, servers=1).directory
    assert Timeline(directory / "early.json").rounds("server0") == [1, 2]
    assert pushed_rounds(directory / "profile_ps_0.json") == [1, 2, 3, 4]


def test_a_failed_collection_says_why_and_the_job_goes_on(cluster):
    def work(kv):
        kv.init(0, VALUE)
        too_early = api.refusal(kv.call, "KVScopeCollectProfile", "timeline.json")
        with leading(kv, {0}):
            train(kv, 1)
        bad_path = api.refusal(kv.call, "KVScopeCollectProfile", "own0.json/timeline.json")
        return too_early, bad_path, kv.pushpull(0, 3 * VALUE)[0]

    [(too_early, bad_path, value)] = cluster.run(work, workers=1, servers=1).results
    assert "start the profiler first" in too_early
    assert "cannot write own0.json/timeline.json" in bad_path
    assert value == 3
