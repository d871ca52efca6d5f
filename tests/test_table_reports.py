"""Growing tables in `kvscope status`, traces and the report."""

import itertools
import json
import os
import signal
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from support import api
from support.cluster import LOOPBACK, wait_until
from support.command import blamed, kvscope, report
from support.tables import Bags, Lookup, Table, load, save, step
from support.timeline import Timeline

SGD = ("sgd", {"learning_rate": 1})
STEPS = 12
# A double would round it, and an int64 tensor holds it as a negative number.
HOT_ID = 2**63 + 1
SIGNED_HOT_ID = str(HOT_ID - 2**64)
CAPPED = '<b>"a": \x1b[31m+1'


def create(kv):
    return Table(kv, "user", 4, SGD), Table(kv, CAPPED, 2, SGD, max_rows=100)


def train(kv, tables, steps, dense=False, slow_seconds=0.0):
    """A worker's step has 30 new users, 10 uses of the hot id, and 100 new ids for the capped table."""
    user, capped = tables
    for number in steps:
        time.sleep(slow_seconds * kv.rank)
        first = 1000 * (2 * number + kv.rank)
        users = [*range(first, first + 30), *[HOT_ID] * 10]
        lookup = Lookup(Bags(user, users), Bags(capped, range(first, first + 100)))
        lookup.backward(*lookup.finish())
        step(*tables)
        if dense:
            kv.pushpull("weight", np.ones(100, "f"))
    return [table.stats() for table in tables]


def capture(cluster, work, variable="KVSCOPE_CAPTURE", env=None, **options):
    job = cluster.run(work, env={variable: "out", **(env or {})}, **options)
    return job.directory / "out", job.results[0]


def by_name(found):
    return {row["table"]: row for row in found["tables"]}


@pytest.fixture(scope="module")
def only_tables(module_cluster):
    def work(kv):
        return train(kv, create(kv), range(STEPS), slow_seconds=0.06)

    return capture(module_cluster, work, "KVSCOPE_CAPTURE_BINARY")


@pytest.fixture(scope="module")
def with_a_key(module_cluster):
    def work(kv):
        kv.init("weight", np.zeros(100, "f"))
        return train(kv, create(kv), range(STEPS), dense=True, slow_seconds=0.06)

    return capture(module_cluster, work)


@pytest.fixture(params=["only_tables", "with_a_key"])
def recorded(request):
    return request.getfixturevalue(request.param)


def test_the_report_has_each_tables_size_and_turnover(recorded):
    traces, stats = recorded
    found = report(traces)
    user, capped = (by_name(found)[name] for name in ("user", CAPPED))
    for row, truth in zip((user, capped), stats, strict=True):
        assert all(row[figure] == truth[figure] for figure in ("rows", "bytes", "created", "evicted"))
    rates = [f"{figure}_per_step" for figure in ("created", "evicted", "expired", "fetched")]
    assert [user[rate] for rate in rates] == pytest.approx([60, 0, 0, 62])
    assert [capped[rate] for rate in rates] == pytest.approx([200, 200, 0, 200], abs=1)
    assert user["hot_id"] == {"id": SIGNED_HOT_ID, "unsigned_id": str(HOT_ID), "share": 0.25}
    assert [capped["hot_id"], capped["hot_server"], user["hot_server"]] == [None] * 3
    remarks = [(remark["kind"], remark["tables"]) for remark in found["remarks"]]
    assert remarks == [("hot_id", ["user"]), ("full_table", [CAPPED])]


def test_a_slow_worker_is_blamed_and_the_servers_work_shows(recorded):
    traces, _ = recorded
    found = report(traces)
    assert ("slow_worker", "worker1") in blamed(found)
    assert ("slow_worker", "worker1") in blamed(report(*traces.glob("server*")))
    # A step runs from pull to pull, and only the dense key is pulled after the last push.
    assert found["steps"] == STEPS - 3 + len(found["keys"])
    assert all(server["lookup_ms"] > 0 < server["update_ms"] for server in found["servers"])
    assert next(key for key in found["keys"] if key["key"] == "user+1")["wait_ms"] > 0


def test_a_tables_name_stays_text(only_tables, tmp_path):
    text = kvscope("report", only_tables[0], "--html", tmp_path / "page.html").stdout
    assert "\x1b" not in text
    assert r'<b>"a": \u{1b}[31m+1' in text
    assert f"{SIGNED_HOT_ID} (25%)" in text
    page = (tmp_path / "page.html").read_text()
    assert "<b>&" not in page
    assert '<b>"' not in page
    assert page.count("[31m+1") == 2
    assert f"The id {SIGNED_HOT_ID} ({HOT_ID} unsigned)" in page


def test_the_timeline_has_counters_phases_and_arrows(only_tables, tmp_path, perfetto):
    traces, stats = only_tables
    for name in ("timeline.pftrace", "timeline.json"):
        kvscope("merge", traces, "-o", tmp_path / name)
        counters = "select max(value) from counter join counter_track t on track_id = t.id where name glob"
        rows = perfetto.load(tmp_path / name).column(f"{counters} 'user: rows*' group by t.id")
        assert (len(rows), sum(rows)) == (2, stats[0]["rows"])
        assert perfetto.column(f"{counters} 'user: uses of id {SIGNED_HOT_ID}*'") == [20 * STEPS]
        # A lookup and a step, there and back, between two workers and two servers.
        assert perfetto.column("select count(*) from flow") == [16 * STEPS]
    phases = Timeline(tmp_path / "timeline.json").of("server0", "phase")
    drawn = {(phase["args"]["op"], phase["name"]) for phase in phases if phase["dur"] > 0}
    assert drawn >= {("pull", "lookup"), ("push", "wait"), ("push", "update")}
    for lookup, reply in itertools.pairwise(phases):
        if lookup["name"] == "lookup":
            assert lookup["ts"] + lookup["dur"] == pytest.approx(reply["ts"], abs=0.01)
    assert report(tmp_path / "timeline.json")["tables"] == report(traces)["tables"]


def test_a_diff_counts_lookups_as_the_servers_work(only_tables, with_a_key):
    diff = json.loads(kvscope("diff", "--json", only_tables[0], with_a_key[0]).stdout)
    assert ([key["name"] for key in diff["keys"]], diff["added"]["keys"]) == (["user+1"], ["weight"])
    server = report(only_tables[0])["servers"][0]
    work = sum(server[part] for part in ("sum_ms", "update_ms", "lookup_ms"))
    assert diff["servers"][0]["before_ms"] == pytest.approx(work)


def test_a_window_has_the_figures_of_its_own_steps(cluster):
    def work(kv):
        table = Table(kv, "t", 1, SGD)
        for number in range(1, 13):
            table.train(range(1000 * number, 1000 * number + (50 if 4 <= number <= 9 else 500)))

    traces, _ = capture(cluster, work, env={"KVSCOPE_CAPTURE_STEPS": "4:9"}, workers=1)
    found = report(traces)
    assert (found["steps"], found["tables"][0]["created_per_step"]) == (5, pytest.approx(50))


def test_a_table_that_is_only_read_is_reported_with_its_hot_server(cluster):
    def work(kv):
        kv.init("weight", np.zeros(1, "f"))
        table = Table(kv, "frozen", 1)
        table.set_rows([5], [[1]])
        for _ in range(5):
            for _ in range(50):
                table.read([5])
            kv.pushpull("weight", np.ones(1, "f"))

    found = report(capture(cluster, work, "KVSCOPE_CAPTURE_BINARY", workers=1)[0])
    [table], [remark] = found["tables"], found["remarks"]
    assert (table["rows"], table["created_per_step"]) == (1, None)
    assert f"{table['hot_server']['node']} has 100% of the rows fetched" in remark["message"]


def test_a_local_store_has_counters_too_and_loaded_rows_are_not_new(tmp_path):
    with closing(api.Store("local")) as kv:
        train(kv, create(kv), range(5))
        save(kv, tmp_path / "saved")
    api.call("MXSetProfilerConfig", *api.pairs({"filename": tmp_path / "trace.json"}))
    with closing(api.Store("local")) as kv:
        tables = create(kv)
        api.call("MXSetProfilerState", 1)
        try:
            for number in range(8):
                api.call("KVScopeMarkStep")
                if number == 2:
                    load(kv, tmp_path / "saved")
                train(kv, tables, [100 + number])
        finally:
            api.call("MXSetProfilerState", 0)
    user = by_name(report(tmp_path / "trace.json"))["user"]
    assert (user["rows"], user["created_per_step"]) == (1 + 30 * 11, 30)


def test_status_shows_the_tables_and_a_hang_and_a_failure_name_their_step(cluster):
    def work(kv):
        kv.init("weight", np.zeros(100, "f"))
        tables = create(kv)
        stats = train(kv, tables, range(STEPS))
        # Every lookup of this table goes to one server.
        lopsided = Table(kv, "lopsided", 1)
        for _ in range(500 * kv.rank):
            lopsided.read([5])
        kv.barrier()
        if kv.rank == 0:
            Path("stats").write_text(json.dumps(stats))
            step(*tables)
            tables[0].stats()
        wait_until(Path("die").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    job = cluster.start(work, env={"KVSCOPE_PROFILE_DIR": "out"})
    where = ["--scheduler", f"{LOOPBACK}:{job['scheduler'].port}"]

    def status(*options):
        return kvscope("status", *where, "--interval", "1ms", *options).stdout

    wait_until((job.directory / "stats").exists)
    wait_until(lambda: status("--json").count(f'"round":{STEPS + 1}') == 2)
    found, stats = json.loads(status("--json")), json.loads((job.directory / "stats").read_text())
    tables, servers = by_name(found), found["nodes"][1:3]
    for name, truth in zip(("user", CAPPED), stats, strict=True):
        assert all(tables[name][figure] == truth[figure] for figure in truth if figure != "steps")
    assert tables["user"]["hot_id"]["id"] == SIGNED_HOT_ID
    assert [name for name, table in tables.items() if table["hot_server"]] == ["lopsided"]
    assert (tables["lopsided"]["hot_server"]["share"], tables["lopsided"]["hot_server"]["of"]) == (
        1,
        "fetched",
    )
    assert sum(server["bytes"] for server in servers) == 400
    assert sum(server["table_bytes"] for server in servers) == sum(each["bytes"] for each in tables.values())
    text = status()
    [row] = [line.split() for line in text.splitlines() if line.split()[:1] == ["user"]]
    assert row[1:2] + row[4:] == ["721", "721", "0", "0", SIGNED_HOT_ID, "(25%)"]
    assert "\x1b" not in text

    kvscope("profile", *where, "--duration", "10ms", "-o", job.directory / "hang.json")
    [hang] = report(job.directory / "hang.json")["findings"]
    assert (hang["kind"], hang["node"], hang["key"]) == ("hang", "worker1", "user+1")

    (job.directory / "die").touch()
    job.wait(check=False)
    [failure] = report(job.directory / "out")["findings"]
    assert f'Its last push was round {STEPS} of key "user+1"' in failure["message"]
    assert f'Round {STEPS + 1} of key "user+1" was waiting for worker1' in failure["message"]
    flight = json.loads((job.directory / "out/flight_worker0.json").read_text())["traceEvents"]
    assert (flight[-2]["name"], flight[-2]["args"]["round"]) == ("push user+1", STEPS + 1)
