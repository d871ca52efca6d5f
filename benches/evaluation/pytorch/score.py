"""Runs the scenarios, and prints each outcome and the scores."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from .. import report
from ..report import LEAST_RIGHT, Finding, NoReport
from .job import Jobs
from .outcome import Outcome
from .plan import TRACES_FOLDER
from .scenarios import Scenario

# The most that the predicted step may be off.
MEDIAN_TOLERANCE = 0.03
P90_TOLERANCE = 0.10
# What every cause is meant to take of the step. One that takes less on some machine is pointed out.
LEAST_PLANTED_SHARE = 0.25

JOB_ROW = "{:<52}{:>6}{:>9}{:>9}{:>10}{:>11}  {:<14}{}"
SCORE_ROW = "{:<13}{:>10}{:>10}{:>19}{:>19}{:>20}"


class Runner:
    """Runs each job at most once, however many others it is the twin of."""

    def __init__(self, jobs: Jobs, directory: Path) -> None:
        self._jobs = jobs
        self._directory = directory
        self._steps_ms: dict[str, float | None] = {}
        self._failures: dict[str, str] = {}

    def _folder(self, scenario: Scenario) -> Path:
        return self._directory / scenario.name.replace(" ", "-")

    def _step_ms(self, scenario: Scenario) -> float | None:
        if scenario.name not in self._steps_ms:
            try:
                self._steps_ms[scenario.name] = self._jobs.true_step_ms(scenario.plan, self._folder(scenario))
            except NoReport as error:
                self._steps_ms[scenario.name] = None
                self._failures[scenario.name] = str(error)
        return self._steps_ms[scenario.name]

    def observe(self, scenario: Scenario) -> Outcome:
        step_ms = self._step_ms(scenario)
        twin_ms = self._step_ms(scenario.twin) if scenario.twin else None
        if step_ms is None:
            return Outcome(scenario, step_ms, twin_ms, None, self._failures[scenario.name])
        try:
            return Outcome(scenario, step_ms, twin_ms, report.read(self._folder(scenario) / TRACES_FOLDER))
        except NoReport as error:
            return Outcome(scenario, step_ms, twin_ms, None, str(error))


class Errors:
    """The sizes of some relative errors."""

    def __init__(self, errors: Iterable[float | None]) -> None:
        self._sizes = sorted(abs(error) for error in errors if error is not None)

    @property
    def median(self) -> float:
        return statistics.median(self._sizes) if self._sizes else 0.0

    @property
    def p90(self) -> float:
        return self._sizes[math.ceil(0.9 * len(self._sizes)) - 1] if self._sizes else 0.0

    def __str__(self) -> str:
        return f"{self.median:.1%} / {self.p90:.1%}" if self._sizes else "-"


class Score:
    def __init__(self, outcomes: list[Outcome]) -> None:
        self.jobs = len(outcomes)
        self.graded = sum(outcome.is_graded for outcome in outcomes)
        self.right = sum(outcome.is_right for outcome in outcomes)
        self.blaming = sum(outcome.blames_innocent for outcome in outcomes)
        self.fixed_step = Errors(outcome.fixed_step_error for outcome in outcomes)
        self.headline = Errors(outcome.step_error for outcome in outcomes)
        healthy = [outcome for outcome in outcomes if not outcome.scenario.answers]
        self.healthy = len(healthy)
        self.healthy_with_findings = sum(bool(outcome.findings) for outcome in healthy)

    def row(self, title: str) -> str:
        return SCORE_ROW.format(
            title,
            f"{self.right} of {self.graded}",
            f"{self.blaming} of {self.jobs}",
            str(self.fixed_step),
            str(self.headline),
            f"{self.healthy_with_findings} of {self.healthy}",
        )

    def targets(self) -> dict[str, bool]:
        """Each target, and whether it is met."""
        return {
            f"The top finding is right in {LEAST_RIGHT:.0%}": self.right >= LEAST_RIGHT * self.graded,
            "No finding names an innocent node": not self.blaming,
            f"The fixed step is within {MEDIAN_TOLERANCE:.0%} at the median": (
                self.fixed_step.median <= MEDIAN_TOLERANCE
            ),
            f"And within {P90_TOLERANCE:.0%} at the 90th percentile": self.fixed_step.p90 <= P90_TOLERANCE,
        }


def _describe(finding: Finding) -> str:
    words = [finding["kind"], finding["node"], finding.get("phase")]
    if finding.get("from_step") is not None:
        words.append(f"from {finding['from_step']}")
    return " ".join(filter(None, words))


def _verdict(outcome: Outcome) -> str:
    if outcome.report is None:
        return "NO REPORT"
    words = []
    if outcome.is_graded:
        words.append("right" if outcome.is_right else "WRONG")
    if outcome.blames_innocent:
        words.append("BLAMED")
    return " ".join(words) or ("not clear" if outcome.findings else "clear")


def _job_row(outcome: Outcome) -> str:
    def cell(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    scenario = outcome.scenario
    found = outcome.failure or "; ".join(f"{_describe(f)} {f['ms_per_step']:.1f}" for f in outcome.findings)
    if scenario.answers and not outcome.is_right:
        found += f" (planted: {_describe(asdict(scenario.answers[0]))})"
    return JOB_ROW.format(
        scenario.name,
        scenario.plan.ranks,
        cell(outcome.step_ms, ".1f"),
        cell(outcome.twin_step_ms, ".1f"),
        cell(outcome.step_error, "+.1%"),
        cell(outcome.fixed_step_error, "+.1%"),
        _verdict(outcome),
        found.strip(),
    ).rstrip()


def _print_scores(outcomes: list[Outcome]) -> None:
    print(
        SCORE_ROW.format("", "top is", "blame an", "fixed step's error", "headline's error", "healthy jobs")
    )
    print(SCORE_ROW.format("", "right", "innocent", "median / 90th", "median / 90th", "with a finding"))
    for attribute in ("trainer", "way"):
        groups: dict[str, list[Outcome]] = {}
        for outcome in outcomes:
            groups.setdefault(getattr(outcome.scenario.plan, attribute), []).append(outcome)
        for title, group in groups.items():
            print(Score(group).row(title))
        print()
    print(Score(outcomes).row("all"))


def evaluate(scenarios: list[Scenario], directory: Path, seed: int) -> bool:
    """Prints a row for each scenario and then the scores. Returns whether they pass."""
    print(
        JOB_ROW.format("job", "ranks", "true ms", "twin ms", "headline", "fixed step", "verdict", "findings")
    )
    outcomes = []
    with Jobs() as jobs:
        runner = Runner(jobs, directory / f"seed{seed}-pytorch")
        for scenario in scenarios:
            outcomes.append(runner.observe(scenario))
            print(_job_row(outcomes[-1]), flush=True)
    print()
    _print_scores(outcomes)
    print()
    for outcome in outcomes:
        if (share := outcome.planted_share) is not None and share < LEAST_PLANTED_SHARE:
            print(f"The cause took only {share:.0%} of the step in {outcome.scenario.name}")
    targets = Score(outcomes).targets()
    for target, is_met in targets.items():
        print(f"{target}: {'met' if is_met else 'MISSED'}")
    return all(targets.values())
