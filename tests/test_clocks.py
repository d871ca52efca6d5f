"""Nodes whose clocks are seconds apart and drifting. `pytest -s` prints the measured errors."""

import json
import select
import time

import numpy as np
import pytest

from support import build
from support.command import kvscope
from support.synthetic import Model, Simulation
from support.timeline import Timeline

pytestmark = pytest.mark.both_transports

# Seconds ahead, and parts per million gained.
CLOCKS = {
    "scheduler": (4, 20),
    "server0": (0, -200),
    "server1": (9, 150),
    "worker0": (2, 300),
    "worker1": (7, -80),
}
STEPS = 300


@pytest.fixture(scope="module")
def skewed(module_cluster, tmp_path_factory):
    """The directory of the traces, the timeline, and when the drift began."""
    directory, epoch_ns = tmp_path_factory.mktemp("clocks"), time.monotonic_ns()
    shim = build.preload("skewed_clock", directory)

    def work(kv):
        kv.init(0, np.zeros(100, "f"))
        kv.init(1, np.zeros(100, "f"))
        for step in range(STEPS):
            # Unlike time.sleep, this has no absolute deadline.
            select.select([], [], [], 0.01)
            kv.pushpull(step % 2, np.ones(100, "f"))

    module_cluster.run(
        work,
        env={"LD_PRELOAD": str(shim), "SKEW_EPOCH_NS": str(epoch_ns), "KVSCOPE_CAPTURE": str(directory)},
        node_env={n: {"SKEW_NS": str(s * 10**9), "SKEW_PPM": str(ppm)} for n, (s, ppm) in CLOCKS.items()},
    )
    kvscope("merge", directory, "-o", directory / "timeline.json")
    return directory, Timeline(directory / "timeline.json"), epoch_ns / 1000


def test_every_event_is_placed_within_the_stated_bound(skewed):
    directory, timeline, epoch = skewed

    def displacements(node):
        """Each event's time in the timeline, less what the scheduler's clock truly showed then."""
        own = [
            e["ts"] for e in json.loads((directory / f"{node}.json").read_text())["traceEvents"] if "ts" in e
        ]
        merged = [event["ts"] for event in timeline.of(node) if event["cat"] != "merge"]
        seconds, ppm = CLOCKS[node]
        true = (np.array(own) - epoch - 1e6 * seconds) / (1 + ppm / 1e6)
        return np.array(merged) - true * (1 + CLOCKS["scheduler"][1] / 1e6)

    origin = displacements("scheduler")[0]
    for node in timeline.nodes[1:]:
        error, bound = (
            np.abs(displacements(node) - origin).max(),
            timeline.descriptions[node]["clock_error_us"],
        )
        print(f"{node}: at most {error:.1f} us off, with a stated bound of {bound:.1f} us")
        assert error <= bound < 500_000


def test_no_reply_comes_before_its_request(skewed, perfetto):
    directory, timeline, _ = skewed
    assert len(timeline.delays()) >= 2 * STEPS
    assert np.min(timeline.delays()) >= 0
    assert perfetto.load(directory / "timeline.json").column("select count(*) from flow") == [
        2 * len(timeline.delays())
    ]


@pytest.mark.parametrize("error_us", [-3_000_000, 700, 3_000_000])
def test_without_round_trips_the_requests_correct_a_wrong_wall_clock(tmp_path, error_us):
    traces = Simulation(Model(steps=3)).write(tmp_path / "traces")
    trace = json.loads((traces / "server1.json").read_text())
    trace["kvscope"]["host"] = "elsewhere"
    trace["kvscope"]["clock"][0]["unix_us"] += error_us
    (traces / "server1.json").write_text(json.dumps(trace))
    kvscope("merge", traces, "-o", tmp_path / "timeline.json")
    assert np.min(Timeline(tmp_path / "timeline.json").delays()) >= 0


def test_a_clock_that_wanders_further_than_a_message_takes_is_followed(tmp_path):
    traces = Simulation(Model(steps=40)).write(tmp_path / "traces")
    trace = json.loads((traces / "server1.json").read_text())
    timed = [event for event in trace["traceEvents"] if "ts" in event]
    middle = np.mean([event["ts"] for event in timed])
    for event in timed:
        event["ts"] += (event["ts"] - middle) * 0.002
        event["dur"] = event.get("dur", 0) * 1.002
    (traces / "server1.json").write_text(json.dumps(trace))
    kvscope("merge", traces, "-o", tmp_path / "timeline.json")
    assert np.min(Timeline(tmp_path / "timeline.json").delays()) >= 0
