"""With KVSCOPE_TOKEN, only those who prove that they know it get in."""

import contextlib
import json
import select
import socket
import threading
from pathlib import Path

import pytest

from support import wire
from support.cluster import LOOPBACK, STOCK, wait_until
from support.faults import (
    HOLD,
    await_output,
    expect_failure,
    finish_training,
    observe,
    one_round,
    start_training,
)

pytestmark = pytest.mark.both_transports

TOKEN = "correct horse battery staple"
GUARDED = {"KVSCOPE_TOKEN": TOKEN}
SMALL = {"workers": 1, "servers": 1}


@pytest.mark.parametrize(
    ("jobs", "own", "cause"),
    [
        (TOKEN, "guess", "does not accept the KVSCOPE_TOKEN"),
        (TOKEN, "", "KVSCOPE_TOKEN is not set here"),
        ("", TOKEN, "KVSCOPE_TOKEN is set here but not there"),
    ],
)
def test_a_node_with_another_token_is_told_so(cluster, jobs, own, cause):
    job = cluster.start(
        one_round, env={"KVSCOPE_TOKEN": jobs}, node_env={"worker": {"KVSCOPE_TOKEN": own}}, **SMALL
    )
    expect_failure(job, ["worker0"], cause)
    await_output(job["scheduler"], "refused a connection")
    assert job["scheduler"].status is None


def test_a_stock_node_is_refused_clearly(cluster):
    job = cluster.start(one_round, workers=1, servers=[STOCK], env=GUARDED)
    await_output(job["scheduler"], "a stock MXNet node cannot prove that it knows a token")


def test_a_stock_scheduler_is_refused_clearly(cluster):
    job = cluster.start(one_round, scheduler=STOCK, env=GUARDED, **SMALL)
    expect_failure(job, ["server0", "worker0"], "a stock MXNet node cannot prove")


@pytest.fixture(scope="module")
def guarded(module_cluster):
    job = start_training(module_cluster, {**GUARDED, "KVSCOPE_LOG": "debug"}, **SMALL)
    yield job
    finish_training(job)
    assert not any(TOKEN in node.output for node in job.nodes.values())


@pytest.mark.parametrize("token", ["", "guess"])
@pytest.mark.parametrize("command", ["status", "profile"])
def test_an_observer_without_the_token_is_refused(guarded, command, token):
    done = observe(guarded, command, token=token)
    assert (done.returncode, done.stdout) == (1, "")
    assert "KVSCOPE_TOKEN" in done.stderr


def test_an_observer_with_the_token_sees_every_node(guarded):
    status = observe(guarded, "status", "--json", "--interval", "50ms", token=TOKEN)
    assert [node["node"] for node in json.loads(status.stdout)["nodes"]] == list(guarded.nodes)
    assert observe(guarded, "profile", "--duration", "50ms", token=TOKEN).returncode == 0
    timeline = (guarded.directory / "timeline.json").read_text()
    assert all(name in timeline for name in guarded.nodes)
    assert TOKEN not in timeline


@pytest.mark.parametrize("name", ["scheduler", "server0", "worker0"])
@pytest.mark.parametrize(
    "proof", [b"", wire.frame(b"\x05PROOF" + bytes(32), wire.COMMAND)], ids=["none", "wrong"]
)
def test_without_a_proof_nothing_is_obeyed_or_proved(guarded, name, proof):
    with wire.Link(guarded[name].port, wire.hello(nonce=bytes(16)) + proof + wire.command(2)) as link:
        assert b"PROOF" not in link.until_closed()


def relay(listener, port, heard):
    """Carries one connection to `port`, and keeps what each end sent."""
    with listener.accept()[0] as near, wire.Link(port) as far, contextlib.suppress(ConnectionError):
        while True:
            for end in select.select([near, far], [], [])[0]:
                if not (piece := end.recv(1 << 16)):
                    return
                heard[end is far] += piece
                (near if end is far else far).sendall(piece)


def test_the_token_is_not_on_the_wire_and_a_replay_fails(cluster):
    def work(kv):
        Path("joined").touch()
        wait_until(Path("replayed").exists)
        return one_round(kv)

    with socket.create_server((LOOPBACK, 0)) as listener:
        detour = {"DMLC_PS_ROOT_PORT": str(listener.getsockname()[1]), "HELD_BY": "listening"}
        env = {**GUARDED, "KVSCOPE_LOG": "info"}
        job = cluster.start(work, env=env, node_env={"worker": detour}, wrapper=HOLD, **SMALL)
        port, heard = job["scheduler"].port, [b"", b""]
        thread = threading.Thread(target=relay, args=(listener, port, heard), daemon=True)
        thread.start()
        await_output(job["scheduler"], "listens at")
        (job.directory / "listening").touch()
        wait_until((job.directory / "joined").exists)
        with wire.Link(port, heard[0]) as replay:
            assert b"PROOF" not in replay.until_closed()
        (job.directory / "replayed").touch()
        assert job.wait().results == [[1] * 4]
        thread.join()
    for stream in heard:
        assert b"PROOF" in stream
        assert not any(word in stream for word in TOKEN.encode().split())
