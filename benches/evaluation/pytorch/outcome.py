"""One job's report, judged against what was planted and against the true steps."""

import math
from dataclasses import dataclass

from ..report import Finding, Report
from .causes import Answer
from .scenarios import Scenario

FROM_STEP_TOLERANCE = 2


def _matches(finding: Finding, answer: Answer) -> bool:
    if (finding["kind"], finding["node"]) != (answer.kind, answer.node):
        return False
    if answer.phase is not None and finding.get("phase") != answer.phase:
        return False
    if answer.from_step is None:
        return True
    from_step = finding.get("from_step")
    return from_step is not None and abs(from_step - answer.from_step) <= FROM_STEP_TOLERANCE


@dataclass(frozen=True)
class Outcome:
    scenario: Scenario
    # By the workers' own clocks. None if that job failed, or if there is no twin.
    step_ms: float | None
    twin_step_ms: float | None
    report: Report | None
    # Why there is no report.
    failure: str = ""

    @property
    def findings(self) -> list[Finding]:
        return self.report["findings"] if self.report else []

    @property
    def is_graded(self) -> bool:
        """Whether it counts as right or wrong. A healthy job does only by having no report."""
        return bool(self.scenario.answers) or self.report is None

    @property
    def is_right(self) -> bool:
        answers = self.scenario.answers
        return bool(answers and self.findings) and _matches(self.findings[0], answers[0])

    @property
    def blames_innocent(self) -> bool:
        guilty = {answer.node for answer in self.scenario.answers}
        return any(finding["node"] and finding["node"] not in guilty for finding in self.findings)

    @property
    def planted_share(self) -> float | None:
        """The share of the true step that the costliest cause takes."""
        return 1 - self.twin_step_ms / self.step_ms if self.step_ms and self.twin_step_ms else None

    @property
    def fixed_step_error(self) -> float | None:
        """The relative error of a right top finding's prediction, which is infinite if it makes none."""
        if not self.is_right or not self.twin_step_ms:
            return None
        predicted = self.findings[0].get("fixed_step_ms")
        return math.inf if predicted is None else predicted / self.twin_step_ms - 1

    @property
    def step_error(self) -> float | None:
        """The relative error of the headline."""
        return self.report["step_ms"] / self.step_ms - 1 if self.report and self.step_ms else None
