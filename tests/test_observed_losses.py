"""What `status`, `drain`, `profile`, the timeline and the report say of a job that survives losses."""

import json
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, LOOPBACK, Node, environment, wait_until
from support.command import blamed, kvscope, report
from support.faults import HEARTBEAT_SECONDS, QUICK_HEARTBEAT, finish_training, start_training
from support.timeline import Timeline
from support.training import SPLIT_EARLY

STEP_SECONDS = 0.02


def train(kv):
    """A worker that joins late is slow."""
    is_late = kv.is_late()
    kv.init("weight", np.zeros(3000, "f"))
    kv.init("stop", np.zeros(1, "f"))
    # So rounds are ahead of steps, which a late worker cannot know.
    for _ in range(0 if is_late else 5):
        kv.pushpull("weight", np.ones(3000, "f"))
        kv.pushpull("stop", np.zeros(1, "f"))
    while True:
        kv.next_step()
        time.sleep(STEP_SECONDS * (3 if is_late else 1))
        kv.pushpull("weight", np.ones(3000, "f"))
        if kv.pushpull("stop", np.array([Path("enough").exists()], "f"))[0]:
            return
        if kv.rank == 0:
            with Path("steps").open("a") as steps:
                steps.write(".")


def steps_made(job):
    return (job.directory / "steps").stat().st_size if (job.directory / "steps").exists() else 0


def make_steps(job, count):
    goal = steps_made(job) + count
    wait_until(lambda: steps_made(job) >= goal or job["worker0"].status is not None)
    assert steps_made(job) >= goal, job.report()


def at(job):
    return ["--scheduler", f"{LOOPBACK}:{job['scheduler'].port}"]


def status(job):
    return json.loads(kvscope("status", *at(job), "--interval", "1ms", "--json").stdout)


def await_status(job, condition):
    """Returns the first status whose `resilience` meets the condition."""
    seen = []
    wait_until(
        lambda: seen.append(status(job)) or ("resilience" in seen[-1] and condition(seen[-1]["resilience"]))
    )
    return seen[-1]


def event(events, kind, node):
    return next((each for each in events if (each["kind"], each["node"]) == (kind, node)), {})


def has_pause(kind, node):
    return lambda job: event(job["events"], kind, node).get("pause_ms") is not None


def is_whole(job):
    return all(len(shard["copies"]) == 2 and not shard["building"] for shard in job["shards"])


def settings_of(node):
    entries = Path(f"/proc/{node.process.pid}/environ").read_text().split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


def replace(cluster, job, name, settings):
    """Starts a node that has exited again."""
    old = job[name]
    with old.log.open("ab") as log:
        process = subprocess.Popen(
            old.process.args, env=settings, cwd=job.directory, stdout=log, stderr=log, start_new_session=True
        )
    job.nodes[name] = Node(name, old.port, process, old.log)
    cluster.callback(job[name].kill)


@pytest.fixture(scope="module")
def story(module_cluster):
    """A server freezes, a worker and the scheduler are killed, all are replaced, and a server is drained."""
    env = {"KVSCOPE_REPLICAS": "2", "KVSCOPE_MIN_WORKERS": "1", **QUICK_HEARTBEAT, **SPLIT_EARLY}
    captures = {
        "KVSCOPE_CAPTURE": "json",
        "KVSCOPE_CAPTURE_BINARY": "binary",
        "KVSCOPE_PROFILE_DIR": "binary",
    }
    job = module_cluster.start(train, workers=2, servers=3, env={**env, **captures})
    seen = SimpleNamespace(directory=job.directory)
    make_steps(job, 3)
    settings = {name: settings_of(node) for name, node in job.nodes.items()}
    seen.healthy = status(job)
    command = [build.COMMAND, "profile", *at(job), "--duration", "100s", "-o", job.directory / "outside.json"]
    observer = subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    module_cluster.callback(observer.kill)
    assert "Recording" in observer.stderr.readline()
    make_steps(job, 15)

    marks = [0, steps_made(job)]
    job["server0"].process.send_signal(signal.SIGSTOP)
    seen.frozen = status(job)
    seen.recovered = await_status(job, lambda now: has_pause("lost", "server0")(now) and is_whole(now))
    make_steps(job, 3)
    seen.later = status(job)
    job["server0"].process.send_signal(signal.SIGCONT)
    assert job["server0"].process.wait(DEADLINE_SECONDS) == 1
    replace(module_cluster, job, "server0", settings["server0"])
    await_status(job, lambda now: is_whole(now) and len({shard["owner"] for shard in now["shards"]}) == 3)

    marks.append(steps_made(job))
    job["worker1"].kill()
    await_status(job, has_pause("lost", "worker1"))
    replace(module_cluster, job, "worker1", settings["worker1"])
    await_status(job, has_pause("admitted", "worker1"))

    marks.append(steps_made(job))
    job["scheduler"].kill()
    replace(module_cluster, job, "scheduler", settings["scheduler"])
    wait_until(
        lambda: (
            subprocess.run(
                [build.COMMAND, "status", *at(job), "--interval", "1ms"],
                env=environment(),
                capture_output=True,
            ).returncode
            == 0
        )
    )
    await_status(job, has_pause("restarted", "scheduler"))

    seen.drain = kvscope("drain", "server1", *at(job))
    assert job["server1"].process.wait(DEADLINE_SECONDS) == 0
    # The last stretch is to have the most steps.
    make_steps(job, max(25, *np.diff([*marks, steps_made(job)])) + 10)
    seen.last = status(job)
    seen.text = kvscope("status", *at(job), "--interval", "1ms").stdout
    observer.send_signal(signal.SIGINT)
    seen.profile_output, _ = observer.communicate(timeout=DEADLINE_SECONDS)
    assert observer.returncode == 0
    finish_training(job)
    return seen


@pytest.fixture(scope="module")
def timeline(story):
    kvscope("merge", story.directory / "binary", "-o", story.directory / "timeline.json")
    return story.directory / "timeline.json"


def test_status_shows_the_shards_of_a_healthy_job(story):
    job = story.healthy["resilience"]
    assert [node.get("state") for node in story.healthy["nodes"]] == [None, *["active"] * 5]
    assert (job["replicas"], job["min_workers"], job["below_minimum"], job["events"]) == (2, 1, False, [])
    assert job["shards"][2] == {
        "shard": 2,
        "owner": "server2",
        "copies": ["server2", "server0"],
        "building": [],
    }


def test_status_goes_on_without_a_frozen_member(story):
    assert [node["node"] for node in story.frozen["nodes"] if node["error"]] == ["server0"]


def test_the_pause_for_a_frozen_server_includes_the_time_to_notice_it(story):
    job = story.recovered["resilience"]
    loss = event(job["events"], "lost", "server0")
    assert "silent" in loss["text"]
    # Its last heartbeat may have come a quarter of the timeout before it froze.
    assert loss["pause_ms"] >= 750 * HEARTBEAT_SECONDS
    assert event(job["events"], "took_over", "server1")["shard"] == 0
    assert [shard["owner"] for shard in job["shards"]] == ["server1", "server1", "server2"]
    assert [each["rebuild_ms"] > 0 for each in job["events"] if each["kind"] == "copied"] == [True, True]


def test_costs_make_no_views(story):
    job = story.later["resilience"]
    assert job["epoch"] == story.recovered["resilience"]["epoch"] == job["events"][-1]["epoch"]


def test_costs_and_ages_outlast_the_scheduler(story):
    before, after = (
        event(seen["resilience"]["events"], "lost", "server0") for seen in (story.later, story.last)
    )
    assert after["pause_ms"] == before["pause_ms"]
    assert after["seconds_ago"] > before["seconds_ago"]
    ages = [each["seconds_ago"] for each in story.last["resilience"]["events"]]
    assert ages == sorted(ages, reverse=True)
    text = " ".join(story.text.split())
    assert "s ago the job lost worker1: " in text
    assert "; training paused for " in text


def test_a_drained_server_leaves_its_shards_whole(story):
    assert (story.drain.stdout, story.drain.stderr) == ("server1 has left the job.\n", "")
    assert [sorted(shard["copies"]) for shard in story.last["resilience"]["shards"]] == [
        ["server0", "server2"]
    ] * 3


def test_drain_says_what_it_cannot_do(cluster):
    job = start_training(cluster, {"KVSCOPE_REPLICAS": "2"}, workers=1, servers=2)
    assert "the job has no server7" in kvscope("drain", "server7", *at(job), status=1).stderr
    assert "only servers are drained" in kvscope("drain", "worker0", *at(job), status=2).stderr
    assert "shards 0, 1 have fewer than 2 copies" in kvscope("drain", "server0", *at(job)).stderr
    assert "no other server could take" in kvscope("drain", "server1", *at(job), status=1).stderr
    finish_training(job)


def test_an_ordinary_job_cannot_be_drained_and_has_no_new_status(cluster):
    job = start_training(cluster, workers=1, servers=2)
    assert "KVSCOPE_REPLICAS" in kvscope("drain", "server1", *at(job), status=1).stderr
    assert "resilience" not in status(job)
    finish_training(job)


@pytest.mark.parametrize(("folder", "suffix"), [("json", "json"), ("binary", "pftrace")])
def test_perfetto_shows_every_event_with_its_pause_or_rebuild(story, perfetto, tmp_path, folder, suffix):
    output = tmp_path / f"timeline.{suffix}"
    assert "aligned" not in kvscope("merge", story.directory / folder, "-o", output).stderr
    perfetto.load(output)

    def numbered(category):
        rows = perfetto.query(
            f"select name, max(dur) / 1e6 as ms from slice where category = '{category}' group by name"
        )
        return {int(row["name"].split()[-1][:-1]): row for row in rows}

    markers, pauses, rebuilds = map(numbered, ["kvscope.event", "kvscope.pause", "kvscope.rebuild"])
    events = story.last["resilience"]["events"]
    kinds = {"lost", "took_over", "copied", "joined", "admitted", "restarted", "drained"}
    assert {each["kind"] for each in events} == kinds
    for each in events:
        assert markers[each["number"]]["name"].startswith(f"{each['node']} {each['kind'].replace('_', ' ')}")
        assert (each["number"] in rebuilds) == (each["kind"] == "copied")
    loss = event(events, "lost", "server0")
    assert pauses[loss["number"]]["ms"] == pytest.approx(loss["pause_ms"], rel=0.01)
    replaced = {"scheduler (2)", "server0 (2)", "worker1 (2)"}
    assert replaced <= set(perfetto.column("select name from process"))


def test_a_restarted_scheduler_keeps_the_job_s_number(timeline):
    nodes = json.loads(timeline.read_text())["kvscope"]["nodes"]
    assert (len(nodes), len({node["job"] for node in nodes})) == (9, 1)


def test_arrows_lead_to_the_process_that_answered(timeline):
    merged = Timeline(timeline)
    starts = {each["id"] for each in merged.of("worker1 (2)", "merge") if each["ph"] == "s"}
    ends = {
        node: sum(each["ph"] == "f" and each["id"] in starts for each in merged.of(node, "merge"))
        for node in merged.nodes
    }
    assert {node for node, count in ends.items() if count} >= {"server0 (2)", "server2"}
    assert ends["server0"] == 0
    # One of the two that are left owns two shards, and each of its answers has an arrow.
    pushes = [each["args"] for each in merged.of("worker1 (2)", "request") if each["args"]["key"] == "weight"]
    assert sorted({push["peer"] for push in pushes[-3:]}) == ["server0", "server2"]
    assert len(starts) == len(merged.of("worker1 (2)", "request"))


def test_the_report_prices_the_losses_and_blames_only_the_slow_newcomer(story, timeline, tmp_path):
    found = report(timeline)
    assert [pair for pair in blamed(found) if pair[1] or pair[0] == "failure"] == [("slow_worker", "worker1")]
    losses = next(finding for finding in found["findings"] if finding["kind"] == "losses")
    assert "3 losses (server0, worker1 and scheduler)" in losses["message"]
    pause_ms = event(story.last["resilience"]["events"], "lost", "server0")["pause_ms"]
    assert losses["evidence"][0]["ms"] == pytest.approx(pause_ms, rel=0.01)
    assert event(found["events"], "lost", "server0")["pause_ms"] == pytest.approx(pause_ms, rel=0.01)
    assert losses["ms_per_step"] > 0
    assert found["steps"] >= 25
    assert [row["node"] for row in found["servers"]] == ["server0", "server2"]
    assert [(row["key"], row["bytes"]) for row in found["keys"]] == [("weight", 12000), ("stop", 4)]
    assert not [note for note in found["notes"] if "a trace here" in note or "more than one job" in note]
    text = kvscope(
        "report", timeline, "--html", tmp_path / "page.html", "--fail-on", "losses", status=3
    ).stdout
    for shown in (text, (tmp_path / "page.html").read_text()):
        assert "Training paused for" in " ".join(shown.split())
        assert "server1 took over shard 0" in shown


def test_the_servers_traces_are_enough_to_list_the_losses(story):
    found = report(*sorted((story.directory / "binary").glob("server*")))
    assert ("slow_worker", "worker1") in blamed(found)
    assert (
        "No worker's trace" in next(each for each in found["findings"] if each["kind"] == "losses")["message"]
    )


def test_a_removed_node_s_flight_recorder_says_why_it_stopped(story):
    (finding,) = report(story.directory / "binary" / "flight_server0.json")["findings"]
    assert (finding["kind"], finding["node"]) == ("failure", "server0")
    assert "gone on without server0" in finding["message"]


def test_profile_follows_the_replacements(story):
    outside = Timeline(story.directory / "outside.json")
    assert {"scheduler (2)", "server0 (2)", "worker1 (2)"} <= set(outside.nodes)
    assert outside.of("worker1 (2)", "request")
    assert "The job had 3 losses" in story.profile_output
