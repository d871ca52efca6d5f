"""Runs a plan as real processes, and traces them in the plan's way."""

import contextlib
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
from .plan import PLAN_FILE, TRACES_FOLDER, Plan, step_file

LOG_FILE = "output.log"
# Written last, so a job that was interrupted has none.
STEP_FILE = "step_ms"
SECONDS_TO_STOP = 10


def _torch_python() -> Path:
    python = Path(os.environ.get("KVSCOPE_TORCH") or build.RELEASE.parent / "torch").absolute() / "bin/python"
    if not python.exists():
        raise SystemExit(f"{python} is missing; scripts/evaluate installs PyTorch there")
    return python


def _command(plan: Plan, directory: Path, port: int) -> list[str]:
    command: list[object] = [_torch_python(), "-m"]
    if plan.torchrun:
        command += ["torch.distributed.run", "--master-addr", LOOPBACK, "--master-port", port]
        command += ["--nproc-per-node", plan.ranks, "-m", "evaluation.pytorch.worker", directory]
    else:
        command += ["evaluation.pytorch.launcher", directory]
    if plan.way == "record":
        command = [build.COMMAND, "record", "-o", directory / TRACES_FOLDER, "--", *command]
    return list(map(str, command))


def _environment(plan: Plan, directory: Path) -> dict[str, str]:
    """Only a job that uses the store can import kvscope."""
    env = {**environment(), "PYTHONPATH": str(build.ROOT / "benches"), "GLOO_SOCKET_IFNAME": "lo"}
    if plan.way in ("hook", "table"):
        env["PYTHONPATH"] += os.pathsep + str(build.ROOT / "python")
        env["KVSCOPE_LIBRARY"] = str(build.LIBRARY)
        env["KVSCOPE_CAPTURE"] = str(directory / TRACES_FOLDER)
        env["KVSCOPE_SHM"] = str(int(plan.shared_memory))
    return env


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends what is left of a job. It asks first, because only torchrun can reach the ranks it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _run(plan: Plan, directory: Path) -> None:
    log = directory / LOG_FILE
    with contextlib.ExitStack() as stack:
        if plan.network_mbit:
            stack.enter_context(narrow_loopback(plan.network_mbit))
        (port,) = stack.enter_context(reserved_ports(1))
        process = subprocess.Popen(
            _command(plan, directory, port),
            cwd=directory,
            env=_environment(plan, directory),
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(_stop, process)
        try:
            status = process.wait(DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            raise NoReport(f"the job hung; see {log}") from None
    if status or not all((directory / step_file(rank)).exists() for rank in range(plan.ranks)):
        last_line = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
        raise NoReport(f"the job ended with status {status} ({last_line}); see {log}")


def true_step_ms(plan: Plan, directory: Path) -> float:
    """The mean step by the workers' own clocks. Runs the job, unless this plan has finished there."""
    step, kept_plan = directory / STEP_FILE, directory / PLAN_FILE
    if not step.exists() or kept_plan.read_text() != plan.to_json():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        kept_plan.write_text(plan.to_json())
        _run(plan, directory)
        steps = [float((directory / step_file(rank)).read_text()) for rank in range(plan.ranks)]
        step.write_text(str(statistics.mean(steps)))
    return float(step.read_text())
