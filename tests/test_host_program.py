"""The log and the profiler inside a C program: their settings, and writes that fail without killing it."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest

from support import build
from support.cluster import DEADLINE_SECONDS, environment

pytestmark = pytest.mark.quick

# This makes the library log a warning as it starts.
WARNS = {"MXNET_PROFILER_AUTOSTART": "perhaps"}
UNTOUCHED = "SIGPIPE: default\nSIGXFSZ: default\n"


def link(directory, library):
    program, source = directory / library.stem, build.ROOT / "tests/support/host_program.c"
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{build.ROOT}/include", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", source, library, *flags, "-o", program], check=True)
    return program


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return link(tmp_path_factory.mktemp("ours"), build.LIBRARY)


@pytest.fixture(scope="module")
def stock_program(tmp_path_factory):
    [mxnet] = importlib.util.find_spec("mxnet").submodule_search_locations
    return link(tmp_path_factory.mktemp("stock"), Path(mxnet, "libmxnet.so"))


def run(directory, *command, env=None, stderr=subprocess.PIPE):
    done = subprocess.run(
        command,
        cwd=directory,
        env=environment() | (env or {}),
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert done.returncode == 0, done
    return done


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("log", ["warn", "debug", "loud", "kvscope=loud", "a/b/c"])
def test_logging_to_a_closed_pipe_does_no_harm(program, tmp_path, closed_pipe, log):
    env = WARNS | {"KVSCOPE_LOG": log}
    assert run(tmp_path, program, "array", env=env).stderr
    done = run(tmp_path, program, "array", "mistake", "signals", env=env, stderr=closed_pipe)
    assert done.stdout.endswith(UNTOUCHED)


def test_the_programs_own_pending_signal_is_kept(program, tmp_path, closed_pipe):
    done = run(tmp_path, program, "pending", "array", "signals", env=WARNS, stderr=closed_pipe)
    assert "SIGPIPE: default, blocked, pending\n" in done.stdout


def test_a_log_at_the_file_size_limit_does_no_harm(program, tmp_path):
    with (tmp_path / "log").open("w") as log:
        done = run(tmp_path, "prlimit", "--fsize=10", program, "array", "signals", env=WARNS, stderr=log)
    assert done.stdout.endswith(UNTOUCHED)
    assert (tmp_path / "log").stat().st_size == 10


# A small trace is replaced as a whole, and a large one is extended.
@pytest.mark.parametrize(("spans", "limit"), [(10, 5_000), (60_000, 7_000_000)])
def test_a_trace_at_the_file_size_limit_is_an_error_and_stays_whole(program, tmp_path, spans, limit):
    steps = ["start", f"spans={spans}", "dump", *["spans=60000", "dump"] * 2, "signals"]
    lines = run(tmp_path, "prlimit", f"--fsize={limit}", program, *steps).stdout.splitlines(keepends=True)
    assert lines[2] == "dump: ok\n"
    assert any("profile.json: File too large" in line for line in lines)
    assert "".join(lines[-2:]) == UNTOUCHED
    assert len(json.loads((tmp_path / "profile.json").read_text())["traceEvents"]) >= spans


def test_a_flight_recorder_and_a_capture_at_the_file_size_limit_are_errors(program, tmp_path):
    # The pipe keeps the limit away from the output. The launcher must not end the survivor early.
    shell = ["sh", "-c", 'trap "" TERM; "$@" 2>&1 | cat >out$DMLC_WORKER_ID.txt', "-"]
    worker = [*shell, "env", "KVSCOPE_CAPTURE=.", "prlimit", "--fsize=100", program, "job", "signals"]
    done = subprocess.run(
        [build.COMMAND, "launch", "-n2", "--", *worker],
        cwd=tmp_path,
        env=environment() | {"KVSCOPE_SHM": "0"},
        capture_output=True,
        timeout=DEADLINE_SECONDS,
    )
    output = (tmp_path / "out0.txt").read_text()
    assert "/worker0.json: File too large" in output, done
    assert "/flight_worker0.json: File too large" in output
    assert "lost worker1" in output
    assert output.endswith(UNTOUCHED)


@pytest.mark.parametrize(
    ("setting", "shown"),
    [
        *[(quiet, "") for quiet in ("off", "error", "kvscope=off", "warn/no such text")],
        *[(usual, "WARN") for usual in ("", "warn", "WARNING", "0", "1", "info", "kvscope=warning")],
        *[(loud, "WARN DEBUG") for loud in ("debug", "verbose", "2", "kvscope", "warn, kvscope::ffi=debug")],
        ("kvscope::net=trace", "WARN"),
        ("off,kvscope::ffi=debug", "DEBUG"),
        ("debug/call failed", "DEBUG"),
        *[(wrong, "KVSCOPE_LOG WARN") for wrong in ("loud", "kvscope=loud", "9", "warn/a/b")],
        ("off,loud", "KVSCOPE_LOG"),
    ],
)
def test_a_log_setting_is_understood_or_named(program, tmp_path, setting, shown):
    log = run(tmp_path, program, "array", "mistake", env=WARNS | {"KVSCOPE_LOG": setting}).stderr
    assert [word for word in ("KVSCOPE_LOG", "WARN", "DEBUG") if word in log] == shown.split()


@pytest.mark.parametrize("flush", [[], ["dump"]])
def test_an_exit_handlers_spans_are_recorded_on_its_threads_track(program, tmp_path, flush):
    assert "at exit: ok" in run(tmp_path, program, "start", "spans=2", *flush, "spans-at-exit").stdout
    trace = json.loads((tmp_path / "profile.json").read_text())
    tracks = [event["tid"] for event in trace["traceEvents"] if event["name"] == "span"]
    assert (trace["kvscope"]["dropped"], len(tracks), len(set(tracks))) == (0, 5, 1)


def recorded(program, directory, steps, env):
    """Whether the trace has API calls, and whether it has memory."""
    run(directory, program, *steps, "array", "dump", env=env)
    trace = (directory / "profile.json").read_text()
    (directory / "profile.json").unlink()
    return "MXNET_C_API" in trace, "Device Storage" in trace


@pytest.mark.parametrize("autostart", "01")
@pytest.mark.parametrize(
    ("mode", "api", "memory"),
    [("", 1, 1), ("0", 0, 0), ("1", 0, 0), ("4", 1, 0), ("11", 0, 1), ("15", 1, 1), ("-1", 1, 1)],
)
def test_the_profiler_mode_is_mxnets_bit_mask(program, stock_program, tmp_path, autostart, mode, api, memory):
    env = {"MXNET_PROFILER_AUTOSTART": autostart} | ({"MXNET_PROFILER_MODE": mode} if mode else {})
    steps = ["start"] if autostart == "0" else []
    for each in (stock_program, program):
        assert recorded(each, tmp_path, steps, env) == (api, memory), each.name


def test_a_malformed_profiler_mode_is_named_and_everything_is_recorded(program, tmp_path):
    env = {"MXNET_PROFILER_AUTOSTART": "1", "MXNET_PROFILER_MODE": "all"}
    assert 'MXNET_PROFILER_MODE is "all"' in run(tmp_path, program, "array", env=env).stderr
    assert recorded(program, tmp_path, [], env) == (True, True)
