"""What the scripts install on a machine that lacks things. The installers only note their arguments."""

import shutil
import subprocess

import pytest

from support import build
from support.datacenter import AS_USER

pytestmark = pytest.mark.quick


def need(directory, names, installers):
    """Runs `need` as a user who is not root, with almost nothing on PATH."""
    programs = directory / "bin"
    programs.mkdir()
    for name in ("bash", "ln", "mkdir", "realpath", "rm", "unshare"):
        (programs / name).symlink_to(shutil.which(name))
    for name, status in installers.items():
        (programs / name).write_text(f'#!/bin/sh\necho "ran {name} $*" >&3\nexit {status}\n')
        (programs / name).chmod(0o755)
    script = f'set -euo pipefail; exec 3>&1; source "$0"; need {names}'
    command = [*AS_USER, "bash", "-c", script, build.ROOT / "scripts/install.sh"]
    env = {"PATH": str(programs)}
    return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)


def test_only_what_is_lacking_is_installed_and_it_is_announced_first(tmp_path):
    done = need(tmp_path, "unshare sshd node valgrind", {"apt-get": 1, "micromamba": 0, "sudo": 0})
    assert done.returncode == 0, done.stderr
    local, conda, system, *as_root = done.stdout.splitlines()
    assert local == f"Installing nodejs from conda-forge into {tmp_path}/target/tools/node"
    assert f"--prefix {tmp_path}/target/tools/node " in conda
    assert (tmp_path / "target/tools/bin/node").is_symlink()
    assert system.startswith("Installing")
    assert system.endswith(": openssh-server valgrind")
    [install] = [line for line in as_root if "apt-get install" in line]
    assert install.startswith("ran sudo ")
    assert install.endswith(" openssh-server valgrind")


@pytest.mark.parametrize("micromamba", [{}, {"micromamba": 1}], ids=["absent", "failing"])
def test_debian_stands_in_for_conda_forge(tmp_path, micromamba):
    done = need(tmp_path, "node", {"apt-get": 1, "sudo": 0, **micromamba})
    assert done.returncode == 0, done.stderr
    assert any("apt-get install" in line and line.endswith(" nodejs") for line in done.stdout.splitlines())


@pytest.mark.parametrize("installers", [{"sudo": 0}, {"apt-get": 0}], ids=["no apt", "no root"])
def test_what_cannot_be_installed_is_listed(tmp_path, installers):
    done = need(tmp_path, "sshd valgrind", installers)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith(" openssh-server valgrind\n")


def test_a_failed_install_stops_the_script(tmp_path):
    assert need(tmp_path, "valgrind; exit 0", {"apt-get": 0, "sudo": 100}).returncode == 100
