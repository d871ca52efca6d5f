"""The Python package in the checkout, on the release build. `mx` is the package."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import build
from .cluster import DEADLINE_SECONDS, LOOPBACK, environment, reserved_ports

# What a process needs to import it.
SETTINGS = {
    "KVSCOPE_LIBRARY": str(build.LIBRARY),
    "PYTHONPATH": os.pathsep.join(str(build.ROOT / name) for name in ("python", "tests", "benches")),
}
os.environ["KVSCOPE_LIBRARY"] = SETTINGS["KVSCOPE_LIBRARY"]

import kvscope as mx  # noqa: E402

__all__ = ["SETTINGS", "mx", "run", "torch_python", "torchrun"]


def run(
    command: Sequence[object],
    cwd: Path,
    *,
    check: bool = True,
    seconds: float = DEADLINE_SECONDS,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a command that can import the package, and whose `python` and `kvscope` are those under test."""
    path = os.pathsep.join([str(build.RELEASE), str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["timeout", "--kill-after=40", str(seconds), *map(str, command)],
        cwd=cwd,
        env={**environment(), **SETTINGS, "PATH": path, "GLOO_SOCKET_IFNAME": "lo", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert not (check and done.returncode), f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def torch_python() -> Path:
    """The interpreter that has PyTorch."""
    python = Path(os.environ.get("KVSCOPE_TORCH") or build.RELEASE.parent / "torch").absolute() / "bin/python"
    assert python.exists(), f"{python} is missing; scripts/test installs PyTorch there"
    return python


def torchrun(
    arguments: Sequence[object],
    cwd: Path,
    *,
    seconds: float = DEADLINE_SECONDS,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs torchrun on loopback."""
    with reserved_ports(1) as (port,):
        meeting = ["--master-addr", LOOPBACK, "--master-port", port]
        return run(
            [torch_python(), "-m", "torch.distributed.run", *meeting, *arguments],
            cwd,
            seconds=seconds,
            env=env,
        )
