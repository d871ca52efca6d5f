"""Runs every snippet and command in the README and the manual, as taken from the Markdown.

A page's snippets run in order in one directory, on the head of a small cluster. Fuzzing needs cargo-fuzz and
minutes to build, so unless KVSCOPE_TEST_FUZZING is set only its target and seeds are looked for.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from support import build, reader
from support.cluster import DEADLINE_SECONDS, wait_until
from support.datacenter import Datacenter, child_of
from support.manual import COMMAND, TUTORIALS, check_session, snippets, strict_script

# The tutorials, and the pages on the Python package and on Kubernetes, have tests of their own.
TESTED_ELSEWHERE = {*TUTORIALS, *build.ROOT.glob("docs/pyt*.md"), build.ROOT / "docs/kubernetes.md"}
PAGES = [
    build.ROOT / "README.md",
    *sorted(set(build.ROOT.glob("docs/*.md")) - TESTED_ELSEWHERE),
]

# These are the test suite or parts of it, which cannot run inside itself, or its slow part.
SUITE = re.compile(
    r"(\w+=\S+ )*(\.ci/run|scripts/(test|packaging|wheel|churn)|cargo test|(\S+/)?pytest"
    r"|ctest --test-dir target/cmake$)"
)
# What is added to a long command to make it short.
TINY = {
    r" --seed N\b": "",
    r"scripts/bench([^#\n]*)": r'scripts/bench latency\1 --quick -r 1 --only tcp --json "$READER/bench.json" '
    r'--plot "$READER/bench.svg" ',
    r"target/bench.json": '"$READER/bench.json"',
    r"scripts/chaos[^#\n]*": r"\g<0> --runs 1 --only faults ",
    # On a busy machine a healthy job may be blamed, so only the verdict's presence counts.
    r"scripts/evaluate[^#\n]*": r'grep "blame a node" <(\g<0> --suite store --only healthy --seed 1 '
    r'--keep "$READER/evaluated") ',
    r"scripts/scale[^#\n]*": r"\g<0> --events 1 ",
    r"(?m)^scripts/demo(?= *#|$)": r"\g<0> --epochs 1 --min-accuracy 0",
    r"cmake --build build": r"\g<0> --target kvscope_mpi",
    r"cmake --build target/cmake": r"\g<0> --target manual_example",
    r"ctest .*": r"\g<0> --no-tests=error -R manual.example",
    r"--duration \S+": "--duration 50ms",
    r"kvscope status --scheduler": "kvscope status --interval 50ms --scheduler",
    r"--watch": "--watch | head -n 30",
    r"kvscope dashboard (?!--help|--alert-rules)": r"until_it_serves \g<0>",
    r"-max_total_time=\d+": "-runs=100",
}
# Round 42 of a key waits for worker 1, which waits for a file that tells it to die.
STALLED = """
import os, numpy as np
from support import api
from support.cluster import wait_until
kv, value = api.Store("dist_sync"), np.ones(1000, "f")
for key in ("fc1", "fc2"):
    kv.init(key, value)
for key in ["fc1", "fc2"] * 41:
    kv.pushpull(key, value)
kv.pushpull("fc1", value) if kv.rank == 0 else wait_until(lambda: os.path.exists("die"))
os._exit(9)
"""
# What a fragment of C may assume. It ignores the calls' results, so the last error is checked instead.
FRAGMENT = """
#include <kvscope/c_api.h>
#include <stdio.h>

int main(void) {
  KVStoreHandle store;
  NDArrayHandle weights[1];
  const char *keys[] = {"fc1_weight"};
  int rank, count = 1;
  MXKVStoreCreate("dist_sync", &store);
  MXKVStoreGetRank(store, &rank);
  MXNDArrayCreate((uint32_t[]){2}, 1, 1, 0, 0, weights);
  MXKVStoreInitEx(store, count, keys, weights);
  KVScopeSetOptimizer(store, "sgd", 0, NULL, NULL);
  {
%s
  }
  MXNDArrayWaitAll();
  MXKVStoreFree(store);
  return fputs(MXGetLastError(), stderr) < 0 || *MXGetLastError();
}
"""
LINK = "-Wall -Werror -Iinclude -Ltarget/release -lkvscope -Wl,-rpath,$PWD/target/release"


def shorten(script):
    for pattern, tiny in TINY.items():
        script = re.sub(pattern, tiny, script)
    return script


class Reader:
    """Does what the pages say. Each kind of snippet has the method `run_<kind>`."""

    def __init__(self, center):
        self.center, self.directory = center, center.shared
        self.options = {"env": reader.environment(self.directory)}
        self.done = set()

    def follow(self, snippet):
        run = getattr(self, f"run_{snippet.kind}", None)
        assert run, f"a block marked {snippet.kind!r} cannot be run"
        run(snippet.text)

    def shell(self, script):
        script = strict_script(shorten(script))
        with contextlib.ExitStack() as stack:
            if "--scheduler" in script or "flight_" in script:
                stack.enter_context(self.stalled_job(dies="flight_" in script, drains="drain" in script))
            return self.center.run("bash", "-c", script, **self.options).stdout

    @contextlib.contextmanager
    def stalled_job(self, dies, drains):
        replicas = ["--replicas=1"] if drains else []
        command = ["kvscope", "launch", "-n2", *replicas, "--port=9091", sys.executable, "-c", STALLED]
        status = "kvscope status --scheduler 127.0.0.1:9091 --interval 1ms --json || true"
        with self.center.start(*command) as job:
            try:
                wait_until(lambda: '"round":42' in self.center.run("sh", "-c", status).stdout or job.poll())
                if dies:
                    (self.directory / "die").touch()
                    job.communicate(timeout=DEADLINE_SECONDS)
                yield
            finally:
                if job.poll() is None:
                    os.kill(child_of(job.pid), signal.SIGTERM)

    def is_the_suite(self, command):
        for path in re.findall(r"(?:tests|scripts|\.ci)/[\w./]+", command) if SUITE.match(command) else []:
            assert (build.ROOT / path).exists()
        return SUITE.match(command)

    def run_sh(self, script):
        if "salloc" in script:
            self.center.wait_for_slurm()
        if fuzzing := re.search(r"cargo fuzz run -s none (\w+) \S+ (\S+)", script):
            assert (build.ROOT / f"fuzz/targets/{fuzzing[1]}.rs").exists()
            assert (build.ROOT / fuzzing[2]).exists()
            if os.environ.get("KVSCOPE_TEST_FUZZING"):
                subprocess.run(["bash", "-c", strict_script(shorten(script))], cwd=build.ROOT, check=True)
            return
        self.shell("\n".join(line for line in script.splitlines() if not self.is_the_suite(line)))

    def run_console(self, session):
        check_session(session, self.shell)

    def run_inline(self, command):
        words = command.split()
        if words[0] == "kvscope" and "--" not in words:
            # This only speaks of a subcommand and its options, or is one of the handshake's labels.
            if words[1] not in ("dealer", "router"):
                usage = self.shell(f"kvscope {words[1]} --help")
                assert [
                    word for word in words if word[0] == "-" and not re.search(rf" {word}\b", usage)
                ] == []
        elif not self.is_the_suite(command) and shorten(command) not in self.done:
            self.shell(command)
            self.done.add(shorten(command))

    def run_c(self, code):
        if "int main(" not in code:
            (self.directory / "fragment.c").write_text(FRAGMENT % code)
            self.shell(f"cc fragment.c {LINK} -o fragment; kvscope launch -n1 ./fragment")
            return
        # The page goes on to use the program, and to run it as a worker.
        (self.directory / "program.c").write_text(code)
        (self.directory / "worker.c").write_text(code.replace('"local"', '"dist_sync"'))
        self.shell(f"cc program.c {LINK}; ./a.out; cc worker.c {LINK} -o program")

    def run_cpp(self, code):
        (self.directory / "program.cpp").write_text(code)
        self.shell(f"c++ -std=c++17 program.cpp {LINK}; ./a.out")

    def run_python(self, code):
        self.center.run(sys.executable, "-c", code, **self.options)

    def run_json(self, trace):
        (self.directory / "example.json").write_text(trace)
        assert not self.center.run("kvscope", "merge", "example.json").stderr

    def run_text(self, text):
        """A formula or a drawing has nothing to run."""
        assert not any(COMMAND.match(line.lstrip("$ ")) for line in text.splitlines())

    def run_rust(self, code):
        """It quotes the crate, whose own tests run it."""
        assert any(code in source.read_text() for source in build.ROOT.glob("src/**/*.rs"))


@pytest.fixture(scope="module")
def module_reader(tmp_path_factory):
    with Datacenter(tmp_path_factory.mktemp("manual")) as center:
        yield Reader(center)


@pytest.fixture
def fresh_reader(module_reader):
    reader.furnish(module_reader.directory)
    return module_reader


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_works_as_written(fresh_reader, page):
    for snippet in snippets(page):
        try:
            fresh_reader.follow(snippet)
        except AssertionError as failure:
            failure.add_note(f"{page.name}, line {snippet.line}:\n{snippet.text}")
            raise


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("", "true"),
        ("text", "$ kvscope serve"),
        ("toml", "a = 1"),
        ("sh", "false\ntrue"),
        ("sh", "true &\nfalse &\nwait"),
        ("console", "$ echo worker1\nworker2"),
        ("inline", "kvscope launch --profil"),
        ("inline", "pytest tests/test_nothing.py"),
        ("c", 'KVScopeLoadCheckpoint(store, "missing");\nMXKVStoreBarrier(store);'),
        ("cpp", "int main() { return 1; }"),
        ("rust", "fn nowhere() {}"),
    ],
)
def test_a_wrong_snippet_is_caught(fresh_reader, tmp_path, kind, text):
    (tmp_path / "page.md").write_text(
        f"# Page\n\n`{text}`\n" if kind == "inline" else f"# Page\n\n```{kind}\n{text}\n```\n"
    )
    [snippet] = snippets(tmp_path / "page.md")
    with pytest.raises(AssertionError):
        fresh_reader.follow(snippet)
