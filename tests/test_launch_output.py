"""How `kvscope launch` prints lines that its workers have not finished."""

import contextlib
import os
import pty
import select
import subprocess
import sys
import tty

import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, environment

# It copies a named pipe for each of its streams, so the test decides what is written when.
PUPPET = 'cat "$DMLC_WORKER_ID.err" >&2 & cat "$DMLC_WORKER_ID.out"; wait; exit 7'


class Screen:
    """The launcher's two streams, on one file."""

    def __init__(self, reader, pipes):
        self.reader, self.pipes = reader, pipes

    def expect(self, source, written, shown):
        """Has a worker's stream write something, and checks all that appears as a result."""
        self.pipes[source].write(written)
        got = b""
        while len(got) < len(shown):
            assert select.select([self.reader], [], [], DEADLINE_SECONDS)[0], got
            got += os.read(self.reader, 1 << 16)
        assert got == shown


@pytest.fixture
def screen(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(terminal=False):
            reader, writer = pty.openpty() if terminal else os.pipe()
            if terminal:
                tty.setraw(writer)
            stack.callback(os.close, reader)
            names = ["0.out", "0.err", "1.out", "1.err"]
            for name in names:
                os.mkfifo(tmp_path / name)
            command = [build.COMMAND, "launch", "-n2", "-s1", "sh", "-c", PUPPET]
            launcher = subprocess.Popen(
                command, cwd=tmp_path, env=environment(), stdout=writer, stderr=writer
            )
            stack.enter_context(launcher)
            stack.callback(launcher.terminate)
            os.close(writer)
            pipes = {name: stack.enter_context((tmp_path / name).open("r+b", 0)) for name in names}
            return Screen(reader, pipes)

        yield start


@pytest.mark.parametrize("terminal", [False, True])
def test_a_bar_shows_as_it_is_redrawn(screen, terminal):
    expect = screen(terminal).expect
    expect("0.err", b"\r10%", b"[worker0] 10%")
    expect("0.err", b"\r20%\r30%", b"\r[worker0] 20%\r[worker0] 30%")
    expect("0.err", b" done\n", b" done\n")
    expect("0.out", b"1/2\r", b"[worker0] 1/2")
    expect("0.out", b"2/2\r", b"\r[worker0] 2/2")
    expect("0.out", b"\n", b"\r\n")
    expect("1.out", b"|\b/", b"[worker1] |\b/")
    expect("1.out", b"\b-", b"\b-")


def test_in_a_log_each_writer_starts_a_line_of_its_own(screen):
    expect = screen().expect
    expect("0.err", b"\r10%", b"[worker0] 10%")
    expect("1.err", b"\r15%", b"\n[worker1] 15%")
    expect("0.out", b"loss 1\n", b"\n[worker0] loss 1\n")
    expect("0.err", b"\nsaved\n", b"[worker0] saved\n")
    expect("1.err", b" done\n", b"[worker1] 15% done\n")


def test_on_a_terminal_bars_share_a_line(screen):
    expect = screen(terminal=True).expect
    expect("0.err", b"\r100%", b"[worker0] 100%")
    expect("1.err", b"\r15%", b"\r\x1b[K[worker1] 15%")
    expect("0.err", b"\n", b"\n[worker0] 100%\n")


def test_any_other_line_waits_until_it_is_whole(screen):
    expect = screen().expect
    expect("0.out", b"one\r\n\ntw", b"[worker0] one\r\n[worker0] \n")
    expect("1.out", b"other\n", b"[worker1] other\n")
    expect("0.out", b"o\n", b"[worker0] two\n")


def test_a_line_without_end_is_passed_on_in_pieces(tmp_path):
    command = [
        build.COMMAND,
        "launch",
        "-n1",
        sys.executable,
        "-c",
        "print('x' * 3_000_000, end=''); exit(7)",
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, timeout=DEADLINE_SECONDS
    )
    pieces = [line.removeprefix(b"[worker0] ") for line in done.stdout.splitlines()]
    assert (len(pieces), b"".join(pieces)) == (3, b"x" * 3_000_000)
