"""`kvscope dashboard` as Chromium and Prometheus use it. The tests follow one job, in order, to its end."""

import contextlib
import json
import re
import select
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import api, build
from support.browser import Browser
from support.cluster import DEADLINE_SECONDS, LOOPBACK, reserved_ports, wait_until
from support.command import kvscope, report
from support.dashboard import Dashboard
from support.synthetic_ranks import Job, Ranks
from support.tables import Table

TOKEN = "a-token"
KEY = "</td><script>document.title='run'</script>"
PHASE = '"><img src=x> &lt;'
TABLE = 'a "table"} 1\\<b>'


def train(kv):
    kv.init(KEY, np.zeros(1000, "f"))
    kv.init("stop", np.zeros(1, "f"))
    Table(kv, TABLE, 4, ("sgd", {})).train([1, 2, 3])
    while not kv.pushpull("stop", np.array([Path("enough").exists()], "f"))[0]:
        api.call("KVScopeMarkStep")
        api.call("KVScopeMarkPhase", PHASE)
        time.sleep(0.1 if kv.rank == 1 and Path("slow").exists() else 0.02)
        api.call("KVScopeMarkPhase", None)
        wait_until(lambda: kv.rank != 2 or not Path("held").exists())
        kv.pushpull(KEY, np.ones(1000, "f"))


@pytest.fixture(scope="module")
def job(module_cluster):
    return module_cluster.start(train, workers=3, servers=3, env={"KVSCOPE_REPLICAS": "2"})


@pytest.fixture(scope="module")
def dashboard(job):
    scheduler = f"{LOOPBACK}:{job['scheduler'].port}"
    with Dashboard("--scheduler", scheduler, env={"KVSCOPE_DASHBOARD_TOKEN": TOKEN}) as dashboard:
        yield dashboard


@pytest.fixture(scope="module")
def prometheus(dashboard, tmp_path_factory):
    """A function that gives the result of a query. The rules are the shipped ones, with shorter waits."""
    directory = tmp_path_factory.mktemp("prometheus")
    rules = kvscope("dashboard", "--alert-rules").stdout
    (directory / "rules.yml").write_text(re.sub(r"for: \w+", "for: 1s", rules))
    targets = [{"targets": [f"{LOOPBACK}:{dashboard.port}"]}]
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [
            {"job_name": "kvscope", "authorization": {"credentials": TOKEN}, "static_configs": targets}
        ],
    }
    (directory / "prometheus.yml").write_text(json.dumps(settings))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        assert server.poll() is None
        url = f"http://{LOOPBACK}:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        # It takes a moment to start.
        with contextlib.suppress(OSError), opener.open(url) as reply:
            return [(row["metric"], float(row["value"][1])) for row in json.load(reply)["data"]["result"]]
        return []

    with reserved_ports(1) as (port,):
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={LOOPBACK}:{port}",
        ]
        with subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=directory) as server:
            yield query
            server.kill()


@pytest.fixture(scope="module")
def trickled(dashboard):
    """The answer to a request that keeps coming, a byte at a time, while the other clients are served."""

    def trickle():
        with socket.create_connection((LOOPBACK, dashboard.port), DEADLINE_SECONDS) as client:
            for byte in b"GET /" + b"a" * 600:
                if select.select([client], [], [], 0.1)[0]:
                    return client.recv(12)
                client.sendall(bytes([byte]))

    with ThreadPoolExecutor() as threads:
        yield threads.submit(trickle)


@pytest.fixture(scope="module")
def page(dashboard, prometheus, trickled, tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        browser.open(dashboard.url.replace("//", f"//anyone:{TOKEN}@"))
        yield browser


def until(condition, **limit):
    """Each look costs Chromium or Prometheus some work, so it looks less often than `wait_until`."""
    wait_until(lambda: condition() or time.sleep(0.1), **limit)


def rows(page, title):
    """The cells of the table with this title."""
    cells = "[...it.querySelectorAll('tr')].map(row => row.innerText.split('\\t'))"
    return dict(page.each("details", f"[it.querySelector('h2').textContent, {cells}]")).get(title, [])[1:]


def test_a_worker_that_becomes_slow_is_shown_within_ten_seconds(job, dashboard, page):
    until(lambda: dashboard.metrics().get("kvscope_steps_total", 0) >= 150)
    until(lambda: page.texts("#heat-map .node") and "worker1" not in page.texts("#heat-map .blamed"))
    assert page.texts("#state") == ["running"]
    assert page.texts("#headline")[0].startswith("3 workers and 3 servers (sync), ")
    assert page.texts("#heat-map .node") == ["worker0", "worker1", "worker2"]
    (job.directory / "slow").touch()
    until(lambda: page.texts("#heat-map .blamed") == ["worker1"], seconds=10)
    assert any(text.startswith("worker1 ") for text in page.texts(".finding .message"))
    latest_heat = "parseFloat(it.style.getPropertyValue('--heat'))"
    until(
        lambda: [heat > 50 for heat in page.each(".cells i:last-child", latest_heat)] == [False, True, False]
    )
    means = [float(re.search(r"\n(\S+) ms", tip)[1]) for tip in page.each(".column", "it.dataset.tip")]
    assert min(means) < 100 < max(means[-10:])
    page.point_at(".cells:nth-of-type(2) i:last-child")
    assert re.match(r"worker1: \d+ ms its own\nThe others: \d", page.texts("#tip")[0])


def test_the_button_downloads_a_timeline_that_perfetto_loads(page, perfetto):
    page.evaluate("document.getElementById('seconds').value = 1")
    page.point_at("#capture", click=True)
    path = page.downloads / "timeline.json"
    until(lambda: path.exists() or page.texts("#outcome.failed"))
    assert page.texts("#outcome") == ["Downloaded timeline.json. Open it at ui.perfetto.dev."]
    steps = "select count(*) from slice where category = 'kvscope.step'"
    assert perfetto.load(path).column(steps)[0] > 0
    assert [worker["node"] for worker in report(path)["workers"]] == ["worker0", "worker1", "worker2"]


def test_one_capture_runs_at_a_time_and_ends_when_its_client_leaves(dashboard, perfetto, tmp_path):
    def short_capture():
        return dashboard.ask("/timeline.pftrace?seconds=0.2", "POST")

    with dashboard.start("/timeline.json?seconds=60", "POST"):
        assert short_capture().status == 409
        assert dashboard.ask("/").status == 200
    replies = []
    until(lambda: replies.append(short_capture()) or replies[-1].status != 409, seconds=40)
    (tmp_path / "timeline.pftrace").write_bytes(replies[-1].body)
    assert perfetto.load(tmp_path / "timeline.pftrace").column("select count(*) from slice")[0] > 0


def test_prometheus_scrapes_it_and_the_straggler_alert_fires(prometheus):
    firing = 'ALERTS{alertname="KvscopeStraggler", alertstate="firing", node="worker1"}'
    until(lambda: prometheus(firing))
    [(_, step_seconds)] = prometheus("kvscope_step_seconds")
    assert 0.02 < step_seconds < 1
    assert [(labels["table"], value) for labels, value in prometheus("kvscope_table_rows")] == [(TABLE, 3)]
    assert PHASE in [labels["phase"] for labels, _ in prometheus("kvscope_phase_seconds")]


def test_promtool_accepts_the_rules_and_their_metrics_are_served(dashboard, tmp_path):
    metrics, rules = dashboard.ask("/metrics").body, kvscope("dashboard", "--alert-rules").stdout
    (tmp_path / "rules.yml").write_text(rules)
    (tmp_path / "cases.yml").write_bytes((build.ROOT / "tests/samples/alert_cases.yml").read_bytes())
    subprocess.run(["promtool", "check", "rules", "--lint-fatal", "rules.yml"], cwd=tmp_path, check=True)
    subprocess.run(["promtool", "test", "rules", "cases.yml"], cwd=tmp_path, check=True)
    assert [name for name in re.findall(r"kvscope_\w+", rules) if f"\n{name}".encode() not in metrics] == []


def test_a_request_that_trickles_in_runs_out_of_time(trickled):
    assert trickled.result() == b"HTTP/1.1 408"


def test_it_shows_open_rounds_and_tables_and_names_stay_text(job, page):
    (job.directory / "held").touch()
    until(lambda: [KEY, "worker2"] in [[row[0], row[-1]] for row in rows(page, "Open rounds")])
    (job.directory / "held").unlink()
    assert rows(page, "Tables (ids since the job began)")[0][:2] == [TABLE, "3"]
    assert any(text.startswith(f"{PHASE}: ") for text in page.texts(".legend span"))
    assert page.texts("main script, main img, main b") == []


def test_it_shows_a_recovery_and_keeps_a_table_as_the_reader_left_it(job, dashboard, page):
    assert len(rows(page, "Servers")) == 3
    page.point_at("summary", click=True)
    job.remove("server2")
    until(lambda: any("took over" in row[0] for row in rows(page, "Losses and recoveries")))
    until(lambda: len(rows(page, "Servers")) == 2)
    assert any("lost server2" in tip for tip in page.each("#step-time .event", "it.dataset.tip"))
    assert dashboard.metrics()["kvscope_recovery_events_total"] >= 2
    assert page.each("details", "it.open")[:2] == [False, True]


def test_it_says_when_the_job_has_ended_and_keeps_its_figures(job, dashboard, page):
    (job.directory / "enough").touch()
    job.wait()
    until(lambda: page.texts("#state") == ["ended"])
    assert page.texts("#notices p")[0].startswith("The job has ended")
    assert page.texts("#heat-map .node") == ["worker0", "worker1", "worker2"]
    assert page.each("#capture", "it.disabled") == [True]
    assert dashboard.metrics() == {"kvscope_job_running": 0}


def test_the_page_has_loaded_nothing_from_elsewhere_and_had_no_error(dashboard, page):
    asked = [
        urllib.parse.urlsplit(each["request"]["url"]) for each in page.reported("Network.requestWillBeSent")
    ]
    assert {(url.hostname, url.port) for url in asked if url.scheme != "data"} == {(LOOPBACK, dashboard.port)}
    assert page.reported("Runtime.exceptionThrown") + page.reported("Log.entryAdded") == []


def test_the_page_says_when_the_dashboard_has_gone(dashboard, page):
    dashboard.process.terminate()
    assert dashboard.process.wait() == 0
    until(lambda: page.each("#offline", "it.hidden") == [False])


def test_256_workers_fit_on_a_page_and_in_a_bounded_number_of_series(page, tmp_path):
    slow = {"data": lambda rank, _: 30.0 * (rank == 137)}
    with Dashboard(
        "--recording", Ranks(Job(workers=256, steps=12, extra=slow)).write(tmp_path / "traces")
    ) as large:
        until(lambda: "kvscope_step_seconds" in large.metrics())
        page.open(large.url)
        assert page.texts("#tiles i") == [str(rank) for rank in range(256)]
        assert page.texts("#tiles .blamed") == ["137"]
        assert page.texts("#heat-map .node")[0] == "worker137"
        assert page.each("#tiles i", "it.scrollWidth <= it.clientWidth") == [True] * 256
        assert page.evaluate("document.documentElement.scrollHeight") < 1800
        workers = [series for series in large.metrics() if series.startswith("kvscope_worker_own_seconds")]
        assert len(workers) == 32
        assert 'kvscope_worker_own_seconds{node="worker137"}' in workers
