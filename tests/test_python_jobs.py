"""Python workers in real jobs: borrowed memory, the profiler, checkpoints, and every way to end."""

import json
import os
import signal
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from support import traces
from support.cluster import wait_until
from support.package import SETTINGS, mx, run

pytestmark = [pytest.mark.both_transports, pytest.mark.quick]

BIG = 2_000_000


def use_everything():
    kv, seen = mx.kv.create("dist_sync"), {}
    values = np.zeros(BIG, "f")
    kv.init("big", values)

    # Each array is overwritten as soon as its call returns.
    for step in range(1, 6):
        values[:] = step
        kv.push("big", values)
        values[:] = np.nan
        kv.pull("big", values)
        seen.setdefault("sums", []).append((values.min(), values.max()))

    tracemalloc.start()
    with mx.profiler.capture(f"memory{kv.rank}.json"):
        kv.pushpull("big", values)
    seen["allocated"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    # Rank 0 could not reach the barrier if its call waited for the round.
    values[:] = 1 + kv.rank
    shared = mx.nd.from_numpy(values)
    if kv.rank == 0:
        kv.pushpull("big", shared)
    kv.barrier()
    if kv.rank == 1:
        kv.pushpull("big", shared)
    shared.wait_to_read()
    seen["shared"] = np.unique(values).tolist()
    # Here only the library still has the memory.
    kv.push("big", mx.nd.from_numpy(np.full(BIG, 4, "f")))
    litter = [np.full(BIG, np.nan, "f") for _ in range(2)]
    kv.pull("big", litter[0])
    seen["dropped"] = np.unique(litter[0]).tolist()

    if child := os.fork():
        os.waitpid(child, 0)
    else:
        sys.exit()

    kv.set_optimizer(mx.optimizer.create("sgd", learning_rate=1, momentum=0.5))
    kv.init("w", mx.nd.zeros(1))

    def step():
        weight = mx.nd.zeros(1)
        kv.pushpull("w", mx.nd.ones(1), weight)
        return weight.asscalar()

    step()
    if kv.rank == 0:
        kv.save_optimizer_states(Path("states"))
    seen["unbroken"] = [step(), step()]
    kv.barrier()
    if kv.rank == 0:
        kv.load_optimizer_states("states")
    kv.barrier()
    seen["count"], seen["resumed"] = kv.update_count("w"), [step(), step()]

    # A local store must not take the place of the one that has servers.
    mx.kv.create("local")
    kv.barrier()
    if kv.rank == 1:
        kv.set_server_profiler_config(filename="a:b.json", aggregate_stats=True)
        kv.set_server_profiler_state("run")
    kv.barrier()
    kv.pushpull("big", values)
    if kv.rank == 1:
        kv.set_server_profiler_state("stop")
        seen["statistics"] = json.loads(mx.profiler.dumps(format="json", profile_process="server"))
    kv.barrier()

    domain = mx.profiler.Domain("mine")
    with mx.profiler.capture(f"own{kv.rank}.json", profile_servers=True, aggregate_stats=True):
        with mx.profiler.span("step"), domain.new_frame("frame"), mx.profiler.Event("event"):
            mx.profiler.span("called", "mine")(step)()
        counter = domain.new_counter("items", 2**40)
        counter -= 1
        domain.new_marker("here").mark()
        mx.profiler.pause()
        with domain.new_task("paused"):
            mx.profiler.resume()
    seen["table"] = mx.profiler.dumps(sort_by="count")
    kv.barrier()
    if kv.rank == 0:
        kv.collect_profile("timeline.json")
    kv.barrier()
    return seen


@pytest.fixture(scope="module")
def job(module_cluster):
    return module_cluster.run(use_everything, store=None, env=SETTINGS)


def test_numpy_arrays_are_not_touched_after_a_call_returns(job):
    assert [seen["sums"] for seen in job.results] == [[(2 * step, 2 * step) for step in range(1, 6)]] * 2


def test_numpy_arrays_are_not_copied(job):
    assert all(seen["allocated"] < BIG for seen in job.results)
    calls = {event["name"] for event in traces.events(job.directory / "memory0.json")}
    assert "MXNDArrayFromDLPack" in calls
    assert not [name for name in calls if "Create" in name or "Copy" in name]


def test_a_shared_array_is_used_in_the_background(job):
    assert [(seen["shared"], seen["dropped"]) for seen in job.results] == [([3], [8])] * 2


def test_saved_states_resume_with_their_momentum(job):
    for seen in job.results:
        assert (seen["count"], seen["resumed"], seen["unbroken"]) == (1, [-5, -8.5], [-5, -8.5])


def test_one_worker_profiles_the_servers(job):
    assert sorted(job.results[1]["statistics"]) == ["server0", "server1"]
    assert all(traces.pushed_rounds(job.directory / f"rank{rank}_a:b.json") for rank in range(2))


def test_a_capture_holds_the_programs_own_events(job):
    events = {(event["cat"], event["name"]): event for event in traces.events(job.directory / "own0.json")}
    wanted = {
        ("python", "step"),
        ("mine", "called"),
        ("mine,frame", "frame"),
        ("event", "event"),
        ("mine", "here"),
    }
    assert wanted <= events.keys()
    assert ("mine", "paused") not in events
    assert list(events["mine", "items"]["args"].values()) == [2**40 - 1]
    assert "called" in job.results[0]["table"]
    assert len({event["pid"] for event in traces.events(job.directory / "timeline.json", "request")}) >= 3


def test_workers_and_their_forked_children_leave_in_silence(job):
    assert [node.output for node in job.nodes.values()] == [""] * 5


def start_script(cluster, source, **options):
    """Starts workers that run `source` as a program of its own, with `kv` in a job."""
    program = f"import kvscope as mx, numpy as np\nkv = mx.kv.create('dist_sync')\n{source}"

    def work():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [sys.executable, "-c", program])

    return cluster.start(work, store=None, servers=1, env=SETTINGS, **options)


@pytest.mark.parametrize("block", ["if True", "with kv"])
def test_an_uncaught_exception_ends_the_job_and_the_others_learn_why(cluster, block):
    source = f"""
kv.init(0, np.ones(4))
{block}:
    if kv.rank == 1:
        kv.push(0, mx.nd.ones(4, dtype="f8"))
        raise ValueError("bad batch")
    kv.barrier()
"""
    job = start_script(cluster, source).wait(check=False)
    assert [node.status for node in job.nodes.values()] == [1] * 4, job.report()
    for name in ("scheduler", "server0", "worker0"):
        assert "worker1" in job[name].output
        assert "ValueError: bad batch" in job[name].output
    assert job["worker1"].output.count("Traceback") == 1


@pytest.mark.parametrize("wait", ["kv.pushpull(0, np.ones(4))", "kv.barrier()"])
def test_ctrl_c_interrupts_a_wait(cluster, wait):
    # SIGUSR1 has a handler that returns, after which the wait must go on.
    source = f"""
import pathlib, signal, time
kv.init(0, np.ones(4))
while kv.rank == 1:
    kv.update_count(0), time.sleep(0.02)
times = 0
def note(*_):
    global times
    times += 1
    pathlib.Path(f"handled{{times}}").touch()
signal.signal(signal.SIGUSR1, note)
pathlib.Path("handled0").touch()
{wait}
"""
    job = start_script(cluster, source)
    for times in range(4):
        wait_until((job.directory / f"handled{times}").exists)
        job["worker0"].process.send_signal(signal.SIGUSR1 if times < 3 else signal.SIGINT)
    job.wait(check=False)
    assert job["worker0"].status == -signal.SIGINT, job.report()
    assert "KeyboardInterrupt" in job["worker0"].output
    assert "ignored" not in job["worker0"].output
    assert "worker0" in job["worker1"].output


def test_threads_share_a_store(cluster):
    def work():
        kv = mx.kv.create("dist_sync")
        kv.init([0, 1, 2], [np.zeros(1)] * 3)
        values = [np.ones(1) for _ in range(3)]

        def double(key):
            for _ in range(20):
                kv.pushpull(key, values[key])

        threads = [threading.Thread(target=double, args=[key]) for key in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [value[0] for value in values]

    assert cluster.run(work, store=None, env=SETTINGS).results == [[2**20] * 3] * 2


def test_one_script_can_be_every_node(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import kvscope as mx\nkv = mx.kv.create('dist_sync')\nkv.init(0, mx.nd.ones(1))\nprint('trained')"
    )
    done = run(
        ["kvscope", "launch", "-n", 1, "--server-cmd", "python job.py", "--", "python", script], tmp_path
    )
    assert done.stdout.count("trained") == 1
