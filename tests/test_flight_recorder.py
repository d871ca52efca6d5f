"""The survivors of a failed job write out their last requests, and the report reads them."""

import os
import signal
from pathlib import Path

import pytest

from support import traces
from support.cluster import wait_until
from support.command import kvscope, report
from support.faults import await_files, expect_failure, one_round, ones

pytestmark = [pytest.mark.both_transports, pytest.mark.quick]

ROUNDS = 300


def failure_in(directory):
    [finding] = [found for found in report(directory)["findings"] if found["kind"] == "failure"]
    return finding


def die_between_two_keys(kv):
    kv.init("first", ones())
    kv.init("second", ones())
    for step in range(1, ROUNDS + 1):
        kv.pushpull("first", ones())
        if step == ROUNDS:
            if kv.rank == 0:
                kv.push("second", ones())
                kv.pull("first")
            kv.barrier()
            if kv.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        kv.pushpull("second", ones())


@pytest.fixture(scope="module")
def flights(module_cluster):
    job = module_cluster.run(die_between_two_keys, servers=1, check=False, env={"KVSCOPE_PROFILE_DIR": "out"})
    expect_failure(job, ["scheduler", "server0", "worker0"], "lost worker1")
    return job.directory / "out"


def test_the_report_says_who_stopped_at_which_key_and_round(flights):
    finding = failure_in(flights)
    assert (finding["node"], finding["key"]) == ("worker1", "second")
    assert f'last push was round {ROUNDS} of key "first"' in finding["message"]
    assert f'Round {ROUNDS} of key "second" was waiting for worker1' in finding["message"]
    assert "worker1 stopped" in kvscope("report", flights).stdout


def test_each_survivor_keeps_only_its_latest_requests(flights):
    assert {path.stem for path in flights.iterdir()} == {
        "flight_scheduler",
        "flight_server0",
        "flight_worker0",
    }
    for node in ("server0", "worker0"):
        events = traces.events(flights / f"flight_{node}.json", "flight")
        rounds = [event["args"]["round"] for event in events if "round" in event["args"]]
        assert len(rounds) == 256
        assert max(rounds) >= ROUNDS


def test_a_lost_server_is_named_with_what_waited_for_it(cluster):
    def work(kv):
        kv.init("w", ones())
        kv.pushpull("w", ones())
        Path("ready").touch()
        wait_until(Path("stopped").exists)
        kv.push("w", ones())
        Path("pushed").touch()
        kv.wait()

    job = cluster.start(work, workers=1, servers=1)
    await_files(job, "ready")
    job["server0"].process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, job["server0"].process.pid, os.WSTOPPED)
    (job.directory / "stopped").touch()
    await_files(job, "pushed")
    job["server0"].kill()
    expect_failure(job, ["scheduler", "worker0"], "lost server0")
    finding = failure_in(job.directory)
    assert finding["node"] == "server0"
    assert 'Round 2 of key "w" was waiting for server0' in finding["message"]


def test_a_job_that_succeeds_writes_nothing(cluster):
    assert list(cluster.run(one_round).directory.iterdir()) == []


def test_an_earlier_failure_in_the_same_directory_is_not_blamed(cluster, tmp_path):
    def die_at(rank):
        return lambda kv: (one_round(kv), kv.barrier(), kv.rank == rank and os._exit(3), kv.barrier())

    env = {"KVSCOPE_PROFILE_DIR": str(tmp_path / "out")}
    cluster.run(die_at(3), workers=5, env=env, check=False)
    cluster.run(die_at(0), workers=1, servers=1, env=env, check=False)
    assert failure_in(tmp_path / "out")["node"] == "worker0"
