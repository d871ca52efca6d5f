"""`kvscope profile` on a job that hangs says who waits for whom."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.cluster import LOOPBACK, wait_until
from support.command import kvscope, report

ONES = np.ones(4, "f")


def start(kv):
    for key in ("a", "b", "rare"):
        kv.init(key, ONES)
    for key in "ab" * 6:
        kv.pushpull(key, ONES)
    kv.barrier()


def sleep_for_ever():
    wait_until(lambda: time.sleep(1))


def one_is_stuck(kv):
    kv.pushpull("a", ONES)
    [lambda: kv.pushpull("b", ONES), sleep_for_ever, kv.barrier][kv.rank]()


def one_misses_a_barrier(kv):
    [sleep_for_ever, kv.barrier][kv.rank]()


def each_waits_for_the_other(kv):
    kv.pushpull("ab"[kv.rank], ONES)


def one_is_always_late(kv):
    """A round is open at nearly every moment, and for longer than the capture."""
    while True:
        time.sleep(0.8 * kv.rank)
        kv.pushpull("a", ONES)


def one_round_stays_open(kv):
    if kv.rank == 0:
        kv.push("rare", ONES)
    while True:
        time.sleep(0.01)
        kv.pushpull("a", ONES)


@pytest.fixture(scope="module")
def profiles(module_cluster):
    """What the command printed for each job, and its timeline. They are watched together, to save time."""

    def profile(job, work):
        scheduler = ["--scheduler", f"{LOOPBACK}:{job['scheduler'].port}"]
        wait_until(lambda: len(list(job.directory.glob("begun*"))) == len(job.nodes) - 2)

        def is_waiting():
            status = json.loads(kvscope("status", *scheduler, "--json", "--interval", "20ms").stdout)
            waits = sum(len(node["open_rounds"]) for node in status["nodes"]) + bool(
                status["barrier_waits_for"]
            )
            return waits >= (2 if work in (one_is_stuck, each_waits_for_the_other) else 1)

        wait_until(is_waiting)
        printed = kvscope("profile", *scheduler, "--duration", "100ms", cwd=job.directory).stdout
        for node in job.nodes.values():
            node.kill()
        return " ".join(printed.split()), job.directory / "timeline.json"

    def begin(work):
        def run(kv):
            start(kv)
            Path(f"begun{kv.rank}").touch()
            work(kv)

        workers = 3 if work is one_is_stuck else 2
        return module_cluster.start(run, workers=workers, servers=1, env={"KVSCOPE_DEADLOCK_TIMEOUT": "0"})

    works = [
        one_is_stuck,
        one_misses_a_barrier,
        each_waits_for_the_other,
        one_is_always_late,
        one_round_stays_open,
    ]
    with ThreadPoolExecutor(len(works)) as pool:
        return dict(zip(works, pool.map(profile, map(begin, works), works), strict=True))


def hang_in(timeline):
    [finding] = report(timeline)["findings"]
    assert finding["kind"] == "hang"
    return finding["node"], finding["key"]


def test_the_worker_that_every_wait_lacks_is_named(profiles, perfetto):
    printed, timeline = profiles[one_is_stuck]
    assert "A job that hangs" in printed
    assert (
        'Round 7 of key "b" waits for worker1 and worker2. A barrier waits for worker0 and worker1.'
        in printed
    )
    assert hang_in(timeline) == ("worker1", "b")
    assert perfetto.load(timeline).column("select name from slice where category = 'hang'") == [
        "the job hangs"
    ]


def test_a_barrier_has_no_key(profiles):
    assert hang_in(profiles[one_misses_a_barrier][1]) == ("worker0", None)


def test_a_deadlock_blames_nobody(profiles):
    printed, timeline = profiles[each_waits_for_the_other]
    assert "wait for each other" in printed
    assert hang_in(timeline) == (None, "a")


@pytest.mark.parametrize("work", [one_is_always_late, one_round_stays_open])
def test_a_job_that_moves_does_not_hang(profiles, work):
    printed, timeline = profiles[work]
    assert "Nothing moved" not in printed
    assert '"hang"' not in timeline.read_text()


@pytest.mark.parametrize(
    ("waiting", "silent", "blamed"),
    [(["worker0", "worker1"], ["server1"], ("server1", None)), (["worker0"], ["server1"], ("worker1", "w"))],
)
def test_a_silent_server_is_blamed_if_the_missing_worker_waits_too(tmp_path, waiting, silent, blamed):
    """The command gives a stopped node 20 s to answer, so this starts from what it would write."""
    rounds = [{"key": "w", "round": 3, "waiting_for": ["worker1"]}]
    hang = {"seconds": 5, "open_rounds": rounds, "waiting": waiting, "silent": silent}
    (tmp_path / "observer.json").write_text(json.dumps({"traceEvents": [], "kvscope": {"hang": hang}}))
    assert hang_in(tmp_path) == blamed
