"""Runs a plan as real processes, and traces them in the plan's way."""

import contextlib
import functools
import os
import shutil
import signal
import statistics
import subprocess
from pathlib import Path

from support import build
from support.cluster import DEADLINE_SECONDS, LOOPBACK, environment, reserved_ports

from ..network import narrow_loopback
from ..report import NoReport
from .fork_client import ForkClient, ForkedJob
from .plan import PLAN_FILE, TRACES_FOLDER, Plan, step_file

LOG_FILE = "output.log"
# Written last, so a job that was interrupted has none.
STEP_FILE = "step_ms"
SECONDS_TO_STOP = 10

Process = subprocess.Popen[bytes] | ForkedJob


def _torch_python() -> Path:
    python = Path(os.environ.get("KVSCOPE_TORCH") or build.RELEASE.parent / "torch").absolute() / "bin/python"
    if not python.exists():
        raise SystemExit(f"{python} is missing; scripts/evaluate installs PyTorch there")
    return python


def _environment(*folders: str) -> dict[str, str]:
    """For a process that can import this package, and those in these folders of the checkout."""
    path = os.pathsep.join(str(build.ROOT / folder) for folder in ("benches", *folders))
    return {**environment(), "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}


def _store_settings(plan: Plan, directory: Path) -> dict[str, str]:
    return {
        "KVSCOPE_LIBRARY": str(build.LIBRARY),
        "KVSCOPE_CAPTURE": str(directory / TRACES_FOLDER),
        "KVSCOPE_SHM": str(int(plan.shared_memory)),
    }


def _start_recorded(plan: Plan, directory: Path, port: int) -> Process:
    """Under `kvscope record`, in a new interpreter that lacks our Python package."""
    command: list[object] = [build.COMMAND, "record", "-o", directory / TRACES_FOLDER, "--", _torch_python()]
    if plan.torchrun:
        command += ["-m", "torch.distributed.run", "--master-addr", LOOPBACK, "--master-port", port]
        command += ["--nproc-per-node", plan.ranks, "-m", "evaluation.pytorch.worker", directory]
    else:
        command += ["-m", "evaluation.pytorch.launcher", directory]
    with (directory / LOG_FILE).open("wb") as log:
        return subprocess.Popen(
            list(map(str, command)),
            cwd=directory,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _stop(process: Process) -> None:
    """Ends what is left of a job. It asks first, because only torchrun can reach the ranks it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Jobs(contextlib.ExitStack):
    """Runs plans one after another."""

    @functools.cached_property
    def _forks(self) -> ForkClient:
        return self.enter_context(contextlib.closing(ForkClient(_torch_python(), _environment("python"))))

    def _start(self, plan: Plan, directory: Path, port: int) -> Process:
        if plan.way == "record":
            return _start_recorded(plan, directory, port)
        settings = _store_settings(plan, directory) if plan.uses_store else {}
        return self._forks.start(directory, settings, directory / LOG_FILE)

    def _run(self, plan: Plan, directory: Path) -> None:
        log = directory / LOG_FILE
        link = narrow_loopback(plan.network_mbit) if plan.network_mbit else contextlib.nullcontext()
        with link, reserved_ports(1) as (port,):
            process = self._start(plan, directory, port)
            try:
                status = process.wait(DEADLINE_SECONDS)
            except subprocess.TimeoutExpired:
                raise NoReport(f"the job hung; see {log}") from None
            finally:
                _stop(process)
        if status or not all((directory / step_file(rank)).exists() for rank in range(plan.ranks)):
            last_line = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
            raise NoReport(f"the job ended with status {status} ({last_line}); see {log}")

    def true_step_ms(self, plan: Plan, directory: Path) -> float:
        """The mean step by the workers' own clocks. Runs the job, unless this plan has finished there."""
        step, kept_plan = directory / STEP_FILE, directory / PLAN_FILE
        if not step.exists() or kept_plan.read_text() != plan.to_json():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            kept_plan.write_text(plan.to_json())
            self._run(plan, directory)
            steps = [float((directory / step_file(rank)).read_text()) for rank in range(plan.ranks)]
            step.write_text(str(statistics.mean(steps)))
        return float(step.read_text())
