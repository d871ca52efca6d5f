"""With KVSCOPE_TLS the network shows nothing of a job, and whoever lacks its keys is told so."""

import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading

import numpy as np
import pytest

from support import build, packets, wire
from support.cluster import DEADLINE_SECONDS, LOOPBACK, STOCK, environment, reserved_ports, wait_until
from support.command import kvscope
from support.dashboard import Dashboard
from support.datacenter import Datacenter
from support.faults import (
    HOLD,
    QUICK_HEARTBEAT,
    await_files,
    await_output,
    expect_failure,
    finish_training,
    observe,
    one_round,
    start_training,
)
from support.relay import carry, train_through_relay
from support.timeline import Timeline

TOKEN = "32-characters-are-just-enough-ok"
TLS = {"KVSCOPE_TLS": "1", "KVSCOPE_TOKEN": TOKEN, "KVSCOPE_SHM": "0"}
SMALL = {"workers": 1, "servers": 1}

TELLTALE = """
import os, numpy as np
from support import api, tables
kv, value = api.Store("dist_sync"), np.full(500, 1234.5678, "f")
kv.init("secret" + "_key", value)
assert (kv.pushpull("secret" + "_key", value) == 2 * value).all()
tables.Table(kv, "secret" + "_table", 4).read([1, 2])
print("secret" + "_line", os.environ["KVSCOPE_TOKEN"] == os.environ["A_COPY"])
kv.close()
"""
SECRETS = {
    "key": b"secret_key",
    "value": np.full(2, 1234.5678, "f").tobytes(),
    "table": b"secret_table",
    "output": b"secret_line",
    # The launcher writes a variable as a list of numbers.
    "token in the plan": ",".join(map(str, TOKEN.encode())).encode(),
    "token": TOKEN.encode(),
}


@pytest.fixture(scope="module")
def center(tmp_path_factory):
    with Datacenter(tmp_path_factory.mktemp("center")) as center:
        (center.shared / "hosts").write_text("node1\nnode2\nnode3\n")
        yield center


@pytest.mark.parametrize(
    ("launcher", "tls", "seen"),
    [("slurm", "0", list(SECRETS)), ("slurm", "1", []), ("mpi", "1", []), ("ssh", "1", [])],
)
def test_a_capture_of_the_network_shows_a_job_only_without_tls(center, launcher, tls, seen):
    center.wait_for_slurm()
    profile = center.home / f"{launcher}{tls}"
    command = ["kvscope", "launch", "-n2", "-s1", "-H", "hosts", "--launcher", launcher, "--profile", profile]
    command += ["--env", "PYTHONPATH", *(["--env", "A_COPY"] if launcher == "ssh" else [])]
    with packets.capture(center) as captured:
        env = TLS | {"KVSCOPE_TLS": tls, "A_COPY": TOKEN}
        done = center.run(*command, sys.executable, "-c", TELLTALE, env=env)
    assert len(captured) > 20_000
    assert [name for name, secret in SECRETS.items() if secret in captured] == seen
    assert done.stdout.count("] secret_line True\n") == 2
    assert "kvscope-agent" not in done.stderr
    assert Timeline(profile / "timeline.json").nodes == ["scheduler", "server0", "worker0", "worker1"]


def test_large_values_cross_with_io_threads_and_forks(cluster):
    def work(kv):
        values = np.arange(6_000_011, dtype="f") % 1000
        kv.init(0, values)
        for step in range(3):
            if (child := os.fork()) == 0:
                sys.exit()
            assert (kv.pushpull(0, values * (step + kv.rank)) == values * (2 * step + 1)).all()
            os.waitpid(child, 0)

    cluster.run(work, env=TLS | {"KVSCOPE_IO_THREADS": "2"})


@pytest.mark.parametrize("settings", [{"KVSCOPE_SHM": "1"}, {"DMLC_LOCAL": "1"}], ids=["shm", "unix"])
def test_shared_memory_and_unix_sockets_are_still_used(cluster, settings):
    job = cluster.run(one_round, env=TLS | settings | {"KVSCOPE_LOG": "debug"}, **SMALL)
    assert job.results == [[1] * 4]
    assert ("runs through shared memory" in job["worker0"].output) == ("KVSCOPE_SHM" in settings)


def test_a_frozen_server_is_noticed(cluster):
    job = start_training(cluster, TLS | QUICK_HEARTBEAT, **SMALL)
    job["server0"].process.send_signal(signal.SIGSTOP)
    expect_failure(job, ["scheduler", "worker0"], "the job lost server0", "silent")


@pytest.mark.parametrize(
    ("jobs", "own", "told", "logged"),
    [
        (
            {},
            {"KVSCOPE_TOKEN": TOKEN.upper()},
            "KVSCOPE_TOKEN differs from the one set here",
            "does not accept the KVSCOPE_TOKEN",
        ),
        (
            {},
            {"KVSCOPE_TLS": ""},
            "it uses TLS, and KVSCOPE_TLS is not set",
            "KVSCOPE_TLS is set here but not",
        ),
        (
            {"KVSCOPE_TLS": ""},
            TLS,
            "KVSCOPE_TLS is set here but not",
            "it uses TLS, and KVSCOPE_TLS is not set",
        ),
    ],
    ids=["wrong token", "plaintext node", "plaintext job"],
)
def test_both_ends_of_a_refusal_say_why(cluster, jobs, own, told, logged):
    job = cluster.start(one_round, env=TLS | jobs, node_env={"worker": own}, **SMALL)
    expect_failure(job, ["worker0"], told)
    await_output(job["scheduler"], logged)
    assert job["scheduler"].status is None


def test_stock_nodes_are_refused_by_name(cluster):
    with_server = cluster.start(one_round, workers=1, servers=[STOCK], env=TLS)
    with_scheduler = cluster.start(
        one_round, scheduler=STOCK, env=TLS, node_env={"worker": {"HELD_BY": "never"}}, wrapper=HOLD, **SMALL
    )
    await_output(with_server["scheduler"], "a stock MXNet node cannot use TLS")
    expect_failure(with_scheduler, ["server0"], "a stock MXNet node cannot use TLS")


def test_an_altered_byte_ends_the_job(cluster):
    alter = threading.Event()
    with train_through_relay(cluster, TLS) as (job, near, far):
        threading.Thread(target=carry, args=(near, far, alter), daemon=True).start()
        await_files(job, "training0")
        alter.set()
        expect_failure(job, ["worker0", "server0", "scheduler"], "a TLS record", "was altered on the way")


@pytest.fixture(scope="module")
def issue(tmp_path_factory):
    """Makes a certificate, and returns the settings that use it under the authority `ca`."""
    folder = tmp_path_factory.mktemp("certificates")

    def make(name, *options):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", *files, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    def issue(name, authority="ca", usage="serverAuth,clientAuth"):
        extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", f"extendedKeyUsage={usage}"]
        make(name, "-CA", f"{authority}.pem", "-CAkey", f"{authority}.key", *extensions)
        files = {"CERT": f"{name}.pem", "KEY": f"{name}.key", "CA": "ca.pem"}
        paths = {f"KVSCOPE_TLS_{kind}": str(folder / file) for kind, file in files.items()}
        return TLS | paths | {"KVSCOPE_TOKEN": ""}

    make("ca")
    make("other")
    return issue


def openssl(protocol, files, has_certificate=True):
    context = ssl.SSLContext(protocol)
    context.check_hostname = False
    context.load_verify_locations(files["KVSCOPE_TLS_CA"])
    if has_certificate:
        context.load_cert_chain(files["KVSCOPE_TLS_CERT"], files["KVSCOPE_TLS_KEY"])
    return context


@pytest.fixture(scope="module")
def certified(module_cluster, issue):
    job = start_training(module_cluster, issue("node"), node_env={"worker": issue("worker")}, **SMALL)
    yield job
    finish_training(job)


def test_an_observer_with_a_certificate_of_its_own_sees_every_node(certified, issue):
    env = issue("observer", usage="clientAuth")
    nodes = json.loads(observe(certified, "status", "--json", "--interval=10ms", env=env).stdout)["nodes"]
    assert [(node["node"], node.get("error")) for node in nodes] == [(name, None) for name in certified.nodes]
    assert observe(certified, "profile", "--duration=20ms", env=env).returncode == 0
    assert Timeline(certified.directory / "timeline.json").nodes == list(certified.nodes)


def test_an_observer_without_the_right_certificate_is_refused(certified, issue):
    foreign, own = issue("foreign", "other"), issue("own")
    other_authority = own["KVSCOPE_TLS_CA"].replace("ca.pem", "other.pem")
    for env, cause in [
        (foreign, "does not accept the certificate in KVSCOPE_TLS_CERT"),
        (issue("listener", usage="serverAuth"), "does not accept the certificate in KVSCOPE_TLS_CERT"),
        (own | {"KVSCOPE_TLS_CA": other_authority}, "its certificate is not valid under KVSCOPE_TLS_CA"),
        (own | {"KVSCOPE_TOKEN": "more"}, "KVSCOPE_TOKEN is set here but not there"),
        (TLS, "or it uses KVSCOPE_TLS_CERT"),
        ({}, "it uses TLS, and KVSCOPE_TLS is not set here"),
        (own | {"KVSCOPE_TLS_KEY": foreign["KVSCOPE_TLS_KEY"]}, "cannot be used with KVSCOPE_TLS_CERT"),
        (own | {"KVSCOPE_TLS_KEY": own["KVSCOPE_TLS_CA"]}, "cannot read an unencrypted PEM key"),
        (own | {"KVSCOPE_TLS_CERT": own["KVSCOPE_TLS_KEY"]}, "holds no certificate"),
        (own | {"KVSCOPE_TLS_CA": "missing"}, "No such file"),
        (own | {"KVSCOPE_TLS_CA": ""}, "KVSCOPE_TLS_CERT is set, but KVSCOPE_TLS_CA is not"),
        (own | {"KVSCOPE_TLS": ""}, "KVSCOPE_TLS_CERT is set, but KVSCOPE_TLS is not"),
        (TLS | {"KVSCOPE_TOKEN": TOKEN[1:]}, "at least 32 characters, and it has 31"),
    ]:
        done = observe(certified, "status", env=env)
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in done.stderr


def test_someone_on_the_path_who_has_a_certificate_cannot_relay_the_proof(cluster, issue):
    env = issue("member") | {"KVSCOPE_TOKEN": "short"}
    job = start_training(cluster, env, **SMALL)
    assert observe(job, "status", "--interval=1ms", env=env).returncode == 0
    files = issue("intruder")

    def intercept(listener):
        with (
            openssl(ssl.PROTOCOL_TLS_SERVER, files).wrap_socket(listener.accept()[0], True) as near,
            openssl(ssl.PROTOCOL_TLS_CLIENT, files).wrap_socket(wire.Link(job["scheduler"].port)) as far,
        ):
            carry(near, far)

    with socket.create_server((LOOPBACK, 0)) as listener:
        threading.Thread(target=intercept, args=(listener,), daemon=True).start()
        address = f"--scheduler={LOOPBACK}:{listener.getsockname()[1]}"
        done = subprocess.run(
            [build.COMMAND, "status", address], env=environment() | env, capture_output=True
        )
    assert (done.returncode, b"does not accept the KVSCOPE_TOKEN" in done.stderr) == (1, True), done.stderr
    finish_training(job)


@pytest.mark.parametrize("name", ["scheduler", "server0", "worker0"])
def test_openssl_is_greeted_only_with_version_1_3_and_a_certificate(certified, issue, name):
    files = issue("openssl")

    def greeting(version, has_certificate):
        context = openssl(ssl.PROTOCOL_TLS_CLIENT, files, has_certificate)
        context.maximum_version = version
        with context.wrap_socket(wire.Link(certified[name].port)) as link:
            return link.recv(len(wire.GREETING))

    assert greeting(ssl.TLSVersion.TLSv1_3, True) == wire.GREETING
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        greeting(ssl.TLSVersion.TLSv1_2, True)
    with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        greeting(ssl.TLSVersion.TLSv1_3, False)


WAITER = """
import os, pathlib
from support import api
from support.cluster import wait_until
kv = api.Store("dist_sync")
pathlib.Path("given").write_text(os.environ["KVSCOPE_TOKEN"])
pathlib.Path("ready").touch()
wait_until(lambda: os.path.exists("enough"))
kv.close()
"""


@pytest.mark.parametrize("options", [[], ["--token-file", "token"]], ids=["unsaved", "saved"])
def test_status_gets_a_token_that_the_launcher_has_made_and_no_log_does(tmp_path, options):
    def status(*arguments, **env):
        command = [build.COMMAND, "status", "--interval=1ms", *arguments]
        return subprocess.run(command, env=environment() | env, capture_output=True, text=True)

    with reserved_ports(1) as (port,):
        command = [
            build.COMMAND,
            "launch",
            "-n1",
            "--tls",
            f"--port={port}",
            *options,
            sys.executable,
            "-c",
            WAITER,
        ]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env = environment() | {"KVSCOPE_LOG": "debug"}
        with subprocess.Popen(command, cwd=tmp_path, env=env, **output) as launcher:
            try:
                wait_until(lambda: (tmp_path / "ready").exists() or launcher.poll() is not None)
                token, address = (tmp_path / "given").read_text(), f"--scheduler={LOOPBACK}:{port}"
                # The port tells this job from those of other tests.
                assert "worker0" in status(DMLC_PS_ROOT_PORT=str(port)).stdout
                assert "worker0" in status(address, KVSCOPE_TLS="1", KVSCOPE_TOKEN=token).stdout
                assert "KVSCOPE_TLS is not set here" in status(address).stderr
            finally:
                (tmp_path / "enough").touch()
            log = launcher.communicate(timeout=DEADLINE_SECONDS)[0]
    assert (launcher.returncode, len(token)) == (0, 64), log
    assert token not in log
    if options:
        assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600
        again = kvscope(
            "launch",
            "-n1",
            "--tls",
            *options,
            "sh",
            "-c",
            "echo $KVSCOPE_TOKEN; exit 7",
            cwd=tmp_path,
            status=7,
        )
        assert again.stdout == f"[worker0] {token}\n"


def test_the_dashboard_finds_each_jobs_token_and_never_has_its_clients_send_it(tmp_path):
    @contextlib.contextmanager
    def running(name):
        (folder := tmp_path / name).mkdir()
        command = [build.COMMAND, "launch", "-n1", "--tls", f"--port={port}", sys.executable, "-c", WAITER]
        with subprocess.Popen(command, cwd=folder, env=environment()) as launcher:
            try:
                wait_until(lambda: (folder / "ready").exists() or launcher.poll() is not None)
                yield
            finally:
                (folder / "enough").touch()

    def await_state(is_running):
        wait_until(lambda: dashboard.metrics()["kvscope_job_running"] == is_running)

    with reserved_ports(1) as (port,), contextlib.ExitStack() as stack:
        env = {"DMLC_PS_ROOT_PORT": str(port)}
        with running("first"):
            # The address belongs to no host, so the dashboard could not listen there in any case.
            public = [build.COMMAND, "dashboard", "--listen=192.0.2.1:0"]
            refusal = subprocess.run(public, env=environment() | env, capture_output=True).stderr
            assert b"in the clear" in refusal
            dashboard = stack.enter_context(Dashboard("--interval=50ms", env=env))
            await_state(True)
        await_state(False)
        with running("second"):
            await_state(True)


@pytest.mark.parametrize(
    "keys", ["--tls", "--env KVSCOPE_TOKEN=short", f"--env KVSCOPE_TLS=1 --env KVSCOPE_TOKEN={TOKEN}"]
)
def test_the_launcher_can_ask_its_scheduler_whether_the_job_has_begun(keys):
    """Without an answer it would wait for the lost servers' places to be taken."""
    done = kvscope(
        "launch",
        "-n1",
        "-s2",
        "--replicas=2",
        *keys.split(),
        "--server-cmd=sleep 0.2; exit 7",
        "sleep",
        "1000",
        status=7,
    )
    assert "refused" not in done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--tls --env KVSCOPE_TOKEN=short", "at least 32 characters, and it has 5"),
        ("--env-worker KVSCOPE_TLS=1", "KVSCOPE_TLS must be the same on every node"),
        ("--token-file token", "--token-file needs --tls"),
        ("--tls --token-file nowhere/token", "cannot use nowhere/token for the token"),
    ],
)
def test_the_launcher_names_a_bad_setting_before_it_starts_a_node(tmp_path, options, cause):
    [line] = kvscope("launch", "-n1", *options.split(), "true", cwd=tmp_path, status=1).stderr.splitlines()
    assert cause in line


def test_the_nodes_that_pytorchs_ranks_start_use_tls(forks, tmp_path):
    with reserved_ports(1) as (port,):
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, **TLS}
        envs = [{**job, "RANK": rank, "GROUP_RANK": rank} for rank in range(2)]
        with forks.start("encrypted:sum_and_look", tmp_path, envs) as ranks:
            for rank in ranks:
                total, held, refusal = rank.wait()
                assert (total, held > 0) == (2, True)
                assert "it uses TLS" in refusal
