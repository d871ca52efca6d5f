"""Follows the tutorials, with real PyTorch and stock MXNet.

A block of Python is saved under the name in its first line. A page's commands run in one directory.
"""

import re
import shlex

import pytest

from support import build
from support.cluster import LOOPBACK, reserved_ports
from support.manual import TUTORIALS, check_session, snippets, strict_script
from support.package import run, torch_python

# The checkout is built, and its package is on PYTHONPATH. tests/test_python_packaging.py runs pip.
SET_UP = re.compile(r"(?m)^(pip install \.|cargo build --release)$")


@pytest.fixture
def shell(tmp_path):
    """Runs a script in what looks like a checkout, on free ports, and returns its output."""
    for name in ("examples_c", "include"):
        (tmp_path / name).symlink_to(build.ROOT / name)
    (tmp_path / "target").symlink_to(build.RELEASE.parent)
    with reserved_ports(2) as (master, scheduler):
        # This torchrun forks its workers, so that they need not import PyTorch again.
        torchrun = [torch_python(), "-m", "torch.distributed.run", "--start-method=fork", "--run-path"]
        torchrun += ["--master-addr", LOOPBACK, "--master-port", master]
        (tmp_path / "torchrun").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, torchrun))} "$@"\n')
        (tmp_path / "torchrun").chmod(0o755)

        def run_script(script):
            script = SET_UP.sub("", script).replace("ROOT_PORT=9000", f"ROOT_PORT={scheduler}")
            return run(["bash", "-c", strict_script(f"PATH=$PWD:$PATH\n{script}")], tmp_path).stdout

        yield run_script


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_works_as_written(page, shell, tmp_path):
    blocks = [snippet for snippet in snippets(page) if snippet.kind != "inline"]
    assert {block.kind for block in blocks} == {"python", "sh", "console"}
    for block in blocks:
        if block.kind == "python":
            (tmp_path / block.text.splitlines()[0].removeprefix("# ")).write_text(block.text)
        elif block.kind == "sh":
            shell(block.text)
        else:
            check_session(block.text, shell)
