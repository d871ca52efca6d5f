"""A server checks what a member sends, and no member can make it grow. The test plays the worker."""

import pytest

from support import wire
from support.faults import await_output, expect_failure, ones, resident_bytes
from support.member import TABLE, VECTOR, ask, declared_push, member, reply
from support.wire import DENSE, ROWS


@pytest.fixture(scope="module")
def server(module_cluster):
    with member(module_cluster) as (_, link):
        yield link


ROW = ones(2).tobytes()
BAD_REQUESTS = {
    "pull past the last row": (wire.pull(ROWS, [TABLE, TABLE + 3]), "3"),
    "pull before the first row": (wire.pull(ROWS, [TABLE, TABLE - 1]), "-1"),
    "pull of a huge row": (wire.pull(ROWS, [TABLE, 1 << 63]), "row"),
    "push past the last row": (wire.push(ROWS, [TABLE, TABLE + 3], ROW), "3"),
    "push of a row twice": (wire.push(ROWS, [TABLE, TABLE, TABLE], 2 * ROW), "ascend"),
    "push of too few rows": (wire.push(ROWS, [TABLE, TABLE, TABLE + 1], ROW), "rows"),
    "push of a ragged row": (wire.push(ROWS, [TABLE, TABLE], ROW[:-1]), "row"),
    "short push": (wire.push(DENSE, [VECTOR], ROW), "has 2 elements"),
    "ragged push": (wire.push(DENSE, [VECTOR], 2 * ROW + b"x"), "4.25 elements"),
    "no keys": (wire.pull(DENSE, []), "0 keys"),
    "unknown kind": (wire.pull(1 << 30, [VECTOR]), str(1 << 30)),
    "unasked compression": (wire.push(3, [4, VECTOR], bytes(4)), "no compression"),
    "huge pickle": (wire.command(0, b"N" * (60 << 20)), "limit"),
    "deep pickle": (wire.command(0, b"(" * 100_000 + b"t" * 100_000 + b"."), "pickle"),
    "path outside": (wire.command(5, b"filename:../p.json0"), "KVSCOPE_PROFILE_DIR"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_gets_an_error_and_changes_nothing(server, name):
    request, cause = BAD_REQUESTS[name]
    [header] = ask(server, request)
    assert cause.encode() in header
    assert ask(server, wire.pull(DENSE, [VECTOR]))[2] == (7 * ones()).tobytes()
    assert ask(server, wire.pull(ROWS, [TABLE, *range(TABLE, TABLE + 3)]))[2] == (7 * ones(6)).tobytes()


@pytest.mark.parametrize(
    "start",
    [b"", wire.frame(b"", wire.MORE), wire.request_start(DENSE, [VECTOR], push=True)],
    ids=["header", "keys", "values"],
)
def test_a_length_past_the_limit_ends_the_job_before_its_bytes_come(cluster, start):
    with member(cluster) as (job, link):
        link.sendall(start + wire.prefix(0, 1 << 40))
        await_output(job["scheduler"], "the job has failed")
    expect_failure(job, ["scheduler", "server0"], "lost worker0", f"{1 << 40} bytes")


@pytest.mark.parametrize(
    "start",
    [wire.frame(b"", wire.MORE), wire.request_start(DENSE, [VECTOR], push=True)],
    ids=["keys", "values"],
)
def test_a_declared_length_alone_takes_no_memory(cluster, start):
    with member(cluster) as (job, link):
        # This is more than the sockets hold, so the server has read the length by the end.
        link.sendall(start + wire.prefix(wire.MORE, 1 << 30) + bytes(16 << 20))
        assert resident_bytes(job["server0"].process.pid) < 100 << 20


def test_requests_that_wait_for_one_key_slow_their_sender_down(cluster):
    value = ones(1 << 20)
    with member(cluster, workers=2) as (job, link):
        ask(link, declared_push(DENSE, [0], value))
        link.settimeout(1)
        push = wire.push(DENSE, [0], value.tobytes())
        # The other worker never pushes, so all but the first of these wait.
        for _ in range(64):
            link.sendall(push)
        # A server that holds back still reads one of them in about a second.
        link.settimeout(0.3)
        with pytest.raises(TimeoutError):
            [link.sendall(push) for _ in range(136)]
        assert resident_bytes(job["server0"].process.pid) < 400 << 20
        assert job["server0"].status is None


def test_a_slow_reader_meets_back_pressure(cluster):
    count, table = 1500, ones((1, 1 << 18))
    with member(cluster) as (job, link):
        ask(link, declared_push(ROWS, [0, 0], table))
        link.sendall(count * wire.pull(ROWS, [0, 0]))
        most = 0
        for _ in range(count):
            assert len(reply(link)[2]) == table.nbytes
            most = max(most, resident_bytes(job["server0"].process.pid))
    assert most < 500 << 20
