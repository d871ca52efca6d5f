"""`kvscope dashboard` as a server: who may use it, and what a bad client or a frozen job can do to it."""

import contextlib
import http.client
import select
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, LOOPBACK, environment, reserved_ports, wait_until
from support.command import kvscope
from support.dashboard import Dashboard
from support.hosts import Hosts

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def dashboard():
    """Its job never comes."""
    with (
        reserved_ports(1) as (port,),
        Dashboard("--scheduler", f"{LOOPBACK}:{port}", "--allow-host", "proxy.test") as dashboard,
    ):
        yield dashboard


def connect(dashboard):
    return socket.create_connection((LOOPBACK, dashboard.port), DEADLINE_SECONDS)


def test_it_waits_for_its_job_and_says_why(dashboard):
    wait_until(lambda: b"Waiting for the job: cannot reach a scheduler" in dashboard.ask("/").body)
    assert dashboard.metrics() == {"kvscope_job_running": 0}
    refusal = dashboard.ask("/timeline.json", "POST")
    assert (refusal.status, refusal.body[:24]) == (503, b"cannot reach a scheduler")


def test_another_name_or_origin_is_refused(dashboard):
    assert dashboard.ask("/", Host="proxy.test").status == 200
    for headers in ({"Host": "other.test"}, {"Origin": "http://other.test"}):
        refusal = dashboard.ask("/metrics", **headers)
        assert (refusal.status, b"other.test" in refusal.body) == (403, True)


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01\x02\x00", b"400"),
        (b"GET /" + b"a" * 30_000, b"431"),
        (
            b"POST /timeline.json HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\nabc",
            b"413",
        ),
        (b"HEAD / HTTP/1.0\r\nHost: localhost\r\n\r\n", b"200"),
    ],
    ids=["not HTTP", "long head", "body", "HEAD"],
)
def test_the_answer_arrives_whole_and_the_connection_ends(dashboard, request_bytes, status):
    with connect(dashboard) as client:
        client.sendall(request_bytes)
        head, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.split()[1] == status
    assert bool(body) == (status != b"200")


def test_idle_connections_are_bounded_and_keep_nobody_out(dashboard):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(dashboard)) for _ in range(100)]
        assert dashboard.ask("/metrics").status == 200
        assert len(select.select(idle, [], [], 0)[0]) >= 100 - 64


def test_a_request_may_come_in_pieces(dashboard):
    with connect(dashboard) as client:
        for piece in (b"GET /met", b"rics HTTP/1.1\r\nHost: loc", b"alhost\r\n\r", b"\n"):
            # The dashboard has read the piece before by the time it has served another client.
            dashboard.ask("/metrics")
            client.sendall(piece)
        assert client.recv(12) == b"HTTP/1.1 200"


def test_it_names_a_frozen_node_and_follows_the_next_job_at_the_address(cluster):
    def work(kv):
        wait_until(Path("never").exists)

    job = cluster.start(work, workers=1, servers=1)
    with Dashboard("--scheduler", f"{LOOPBACK}:{job['scheduler'].port}", "--interval", "50ms") as dashboard:
        wait_until(lambda: dashboard.metrics().get('kvscope_server_bytes{node="server0"}') == 0)
        job["server0"].process.send_signal(signal.SIGSTOP)
        wait_until(lambda: b"server0 does not answer" in dashboard.ask("/").body, 15)
        assert dashboard.metrics()["kvscope_unreachable_nodes"] == 1
        for name in list(job.nodes):
            job.remove(name)
        wait_until(lambda: b"The job has ended" in dashboard.ask("/").body)
        job.add("scheduler")
        wait_until(lambda: b"it is waiting for 2 more nodes" in dashboard.ask("/").body)


@pytest.fixture(scope="module")
def hosts():
    with Hosts(["scheduler", "viewer"]) as hosts:
        yield hosts


def test_off_loopback_it_needs_the_token(hosts, tmp_path):
    address, make_socket = hosts.addresses["scheduler"], hosts.socket_maker("viewer")

    def status(dashboard, token):
        with contextlib.closing(http.client.HTTPConnection(address, dashboard.port)) as connection:
            connection.sock = socket.socket(fileno=make_socket())
            connection.sock.connect((address, dashboard.port))
            connection.request(
                "GET", "/metrics", headers={"Authorization": f"Bearer {token}"} if token else {}
            )
            return connection.getresponse().status

    for own_token, expected in (("", [401, 200, 401]), ("viewers", [401, 401, 200])):
        env = {**hosts.settings("scheduler"), "KVSCOPE_TOKEN": "job", "KVSCOPE_DASHBOARD_TOKEN": own_token}
        with Dashboard(
            "--recording", tmp_path, host=address, env=env, wrapper=hosts.options["wrapper"]
        ) as public:
            assert [status(public, token) for token in (None, "job", "viewers")] == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({}, "it needs a token"), ({"KVSCOPE_TOKEN": "x" * 64, "KVSCOPE_TLS": "1"}, "in the clear")],
    ids=["none", "that of TLS"],
)
def test_off_loopback_it_does_not_start_without_a_token_that_it_may_use(hosts, tmp_path, settings, cause):
    command = [
        *hosts.options["wrapper"],
        build.COMMAND,
        "dashboard",
        "--recording",
        tmp_path,
        "--listen",
        "0.0.0.0:0",
    ]
    env = {**environment(), **hosts.settings("scheduler"), **settings}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


def test_a_bad_argument_is_named(dashboard, tmp_path):
    for arguments, cause in [
        (["--scheduler", "nowhere"], '"nowhere" is not HOST:PORT'),
        (["--recording", __file__], "is a file"),
        (["--recording", tmp_path, "--listen", "8642"], "cannot listen at 8642"),
        (["--recording", tmp_path, "--listen", f"{LOOPBACK}:{dashboard.port}"], "in use"),
    ]:
        assert cause in kvscope("dashboard", *arguments, status=1).stderr
