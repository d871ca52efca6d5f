"""What a worker records of itself: its steps, its phases, and when it is blocked on the store."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import traces
from support.cluster import wait_until
from support.command import kvscope
from support.package import SETTINGS, mx
from support.timeline import Timeline

pytestmark = pytest.mark.quick

LATE_US = 50_000


def holds(outer, inner):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 0.002


def wait_in_the_background(kv, value):
    mx._library.call("KVScopeMarkBackgroundThread")
    time.sleep(kv.rank * LATE_US / 1e6)
    kv.pushpull("w", value)
    value.wait_to_read()


def wait_in_each_way():
    kv, value = mx.kv.create("dist_sync"), mx.nd.from_numpy(np.ones(4, "f"))
    kv.init("w", value)
    for name, wait in [
        ("round", lambda: (kv.pushpull("w", value), value.wait_to_read())),
        ("met", kv.barrier),
    ]:
        if kv.rank == 0:
            Path(name).touch()
        else:
            wait_until(Path(name).exists)
            # On a busy machine rank 0 may be slow to begin its wait.
            time.sleep(10 * LATE_US / 1e6)
        with mx.profiler.phase(name):
            wait()
    with mx.profiler.phase("satisfied"), ThreadPoolExecutor() as threads:
        threads.submit(wait_in_the_background, kv, value).result()
        value.wait_to_read()
        mx.nd.waitall()
    kv.close()


@pytest.mark.parametrize("variable", ["KVSCOPE_CAPTURE", "KVSCOPE_CAPTURE_BINARY"])
def test_only_a_wait_that_blocks_is_recorded(cluster, variable):
    job = cluster.run(wait_in_each_way, servers=1, store=None, env={**SETTINGS, variable: "out"})
    kvscope("merge", "out", cwd=job.directory)
    timeline = Timeline(job.directory / "timeline.json")
    phases = {phase["name"]: phase for phase in timeline.of("worker0", "kvscope.phase")}
    blocked = timeline.of("worker0", "kvscope.blocked")
    assert {span["name"] for span in blocked} == {"store"}
    [in_round], [in_barrier], satisfied = (
        [span for span in blocked if holds(phases[name], span)] for name in ("round", "met", "satisfied")
    )
    assert in_round["dur"] > LATE_US
    assert in_barrier["dur"] > LATE_US
    assert satisfied == []
    [barrier] = timeline.of("worker0", "kvscope.collective")
    assert barrier["name"] == "barrier"
    assert holds(barrier, in_barrier)


def test_python_phases_nest_and_outlast_a_step_or_an_error(tmp_path):
    @mx.profiler.phase("inner")
    def inner(fails):
        if fails:
            raise KeyError

    with mx.profiler.capture(tmp_path / "trace.json"):
        mx.profiler.step()
        with mx.profiler.phase("outer"):
            inner(False)
            with pytest.raises(KeyError):
                inner(True)
            other = threading.Thread(target=mx.profiler.phase("elsewhere")(lambda: None))
            other.start()
            other.join()
            with pytest.raises(ValueError, match="null"), mx.profiler.phase("\0"):
                pass
            mx.profiler.step()
        mx.profiler.step()
    phases = traces.events(tmp_path / "trace.json", "kvscope.phase")
    assert [phase["name"] for phase in phases] == [
        "outer",
        "inner",
        "outer",
        "inner",
        "outer",
        "elsewhere",
        "outer",
    ]
    first, second = traces.events(tmp_path / "trace.json", "kvscope.step")
    assert [holds(first, phase) for phase in phases] == [True] * 6 + [False]
    assert holds(second, phases[-1])


def test_a_window_holds_only_whole_steps(tmp_path):
    trainer = """
import numpy as np, kvscope as mx
kv, value = mx.kv.create("dist_sync"), np.ones(4, "f")
kv.init("w", value)
mx.profiler.step()
for _ in range(12):
    kv.pushpull("w", value)
    mx.profiler.step()
"""
    settings = [f"--env={name}={value}" for name, value in SETTINGS.items()]
    options = ["-n1", "--profile", tmp_path, "--profile-steps", "5:8", *settings]
    kvscope("launch", *options, "--", sys.executable, "-c", trainer)
    steps = Timeline(tmp_path / "timeline.json").of("worker0", "kvscope.step")
    assert [step["name"] for step in steps] == ["step 6", "step 7", "step 8"]
