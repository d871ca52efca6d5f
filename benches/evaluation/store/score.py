"""Runs the scenarios, and compares each report with what was planted."""

import shutil
from pathlib import Path

from .. import report
from ..report import LEAST_RIGHT, Finding, NoReport
from . import job
from .scenarios import HEALTHY, Plan, Scenario

COST_TOLERANCE = 0.2


def observe(plan: Plan, directory: Path) -> tuple[float, list[Finding]]:
    """The job's true step and the report's findings. A job that has finished there is not run again."""
    step, traces = directory / "step_ms", directory / "traces"
    if not step.exists():
        shutil.rmtree(traces, ignore_errors=True)
        step.write_text(str(job.run(plan, traces)))
    return float(step.read_text()), report.read(traces)["findings"]


class Score:
    def __init__(self) -> None:
        self.named: list[bool] = []
        self.errors: list[float] = []
        self.blamed: list[bool] = []

    def add(self, scenario: Scenario, directory: Path) -> None:
        try:
            self._add_reported(scenario, directory)
        except NoReport as error:
            self.named.append(False)
            _print_row(scenario.name, scenario.plan, "", [], f"NO REPORT: {error}")

    def _add_reported(self, scenario: Scenario, directory: Path) -> None:
        step_ms, findings = observe(scenario.plan, directory / "job")
        if scenario.kind == HEALTHY:
            self._add_healthy(scenario.name, scenario.plan, findings)
            return
        truth = scenario.planted_ms or 0.0
        if scenario.twin:
            twin_ms, twin_findings = observe(scenario.twin, directory / "twin")
            self._add_healthy(f"twin of {scenario.name}", scenario.twin, twin_findings)
            truth = step_ms - twin_ms
        named = bool(findings) and (findings[0]["kind"], findings[0]["node"]) == (
            scenario.kind,
            scenario.node,
        )
        self.named.append(named)
        verdict = "WRONG"
        if named:
            error = findings[0]["ms_per_step"] / truth - 1
            self.errors.append(abs(error))
            verdict = f"{error:+.0%}" + " OFF" * (abs(error) > COST_TOLERANCE)
        _print_row(scenario.name, scenario.plan, f"{scenario.node or ''} {truth:.1f}", findings, verdict)

    def _add_healthy(self, name: str, plan: Plan, findings: list[Finding]) -> None:
        self.blamed.append(any(finding["node"] for finding in findings))
        _print_row(name, plan, "", findings, "BLAMED" if self.blamed[-1] else "clear")

    def conclude(self) -> bool:
        right, errors = sum(error <= COST_TOLERANCE for error in self.errors), sorted(self.errors)
        print(f"\nCause and node named first: {sum(self.named)} of {len(self.named)}")
        print(f"And the cost within {COST_TOLERANCE:.0%}: {right} of {len(self.named)}")
        if errors:
            print(f"Error of the cost: median {errors[len(errors) // 2]:.1%}, worst {errors[-1]:.1%}")
        print(f"Healthy jobs that blame a node: {sum(self.blamed)} of {len(self.blamed)}")
        return right >= LEAST_RIGHT * len(self.named) and not any(self.blamed)


def _print_row(name: str, plan: Plan, truth: str, findings: list[Finding], verdict: str) -> None:
    shape = f"{plan.workers}x{plan.servers} {plan.store[5:]}{' stock' * plan.stock}"
    found = "; ".join(f"{f['kind']} {f['node'] or ''} {f['ms_per_step']:.1f}" for f in findings)
    print(f"{name:<24}{shape:<17}{truth:<16}{verdict:<10}{found}", flush=True)


def evaluate(scenarios: list[tuple[int, Scenario]], directory: Path, seed: int) -> bool:
    """Prints a row for each numbered scenario and then the scores. Returns whether they pass."""
    print(f"{'job':<24}{'workers x servers':<17} {'true ms a step':<15}{'verdict':<10}findings")
    score = Score()
    for number, scenario in scenarios:
        score.add(scenario, directory / f"seed{seed}-{number}")
    return score.conclude()
