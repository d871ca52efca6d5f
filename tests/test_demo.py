"""`scripts/demo` on a machine that has only Rust and a C compiler."""

import os
import re
import subprocess
from pathlib import Path

from support import reader
from support.cluster import DEADLINE_SECONDS, environment

ABSENT = re.compile(r"cmake|ctest|g?make|ninja|sudo|apt(-get)?|micromamba|pip.*|.*\+\+.*")


def demo(checkout, absent):
    """Runs it with a PATH that has every program of ours but the absent ones."""
    reader.furnish(checkout)
    env = environment() | reader.environment(checkout)
    programs = checkout / "programs"
    programs.mkdir()
    for folder in filter(Path.is_dir, map(Path, env["PATH"].split(":"))):
        for program in folder.iterdir():
            if not absent.fullmatch(program.name) and not os.path.lexists(programs / program.name):
                (programs / program.name).symlink_to(program.absolute())
    # The checkout's own target directory has links to the build.
    env.pop("CARGO_TARGET_DIR", None)
    return subprocess.run(
        [checkout / "scripts/demo"],
        env=env | {"PATH": str(programs)},
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )


def test_it_trains_and_reports_without_cmake_or_make(tmp_path):
    checkout = tmp_path / 'a "checkout", with a\\hard name'
    checkout.mkdir()
    done = demo(checkout, ABSENT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(re.findall(r"held-out accuracy\D*([\d.]+)", done.stdout)[-1]) >= 0.95
    assert "of 2 workers and 2 servers" in done.stdout
    assert (checkout / "target/demo/report.html").exists()


def test_a_missing_compiler_is_named(tmp_path):
    done = demo(tmp_path, re.compile("cc"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "cc is not installed" in done.stderr
