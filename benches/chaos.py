"""Runs seeded faults, jobs that survive losses, a long job and a wide job, and prints what happened."""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import fault_run
import loss_run
import soak
import steady

PARTS = ["faults", "losses", "long", "wide"]
RUNS = {"faults": 225, "losses": 300}

Outcome = TypeVar("Outcome")


def run_seeds(
    run: Callable[[int, Path], Outcome], directory: Path, seeds: range, at_once: int
) -> list[Outcome]:
    """The outcomes of the runs that did not go wrong."""

    def attempt(seed: int) -> Outcome | None:
        own = directory / f"seed{seed}"
        own.mkdir()
        try:
            outcome = run(seed, own)
        except Exception as error:
            print(
                f"seed {seed} went wrong; its files are in {own}\n{type(error).__name__}: {error}", flush=True
            )
            return None
        shutil.rmtree(own)
        return outcome

    with ThreadPoolExecutor(at_once) as pool:
        return [outcome for outcome in pool.map(attempt, seeds) if outcome]


def run_losses(directory: Path, seeds: range, at_once: int, timeout: float) -> bool:
    began = time.monotonic()
    outcomes = run_seeds(lambda seed, own: loss_run.run(seed, own, timeout), directory, seeds, at_once)
    faults = Counter(fault for outcome in outcomes for fault in outcome.faults)
    print("| Fault | In a whole job | During a recovery |\n" + "|---" * 3 + "|")
    for fault in loss_run.FAULTS:
        print(f"| {fault} | {faults[fault, False]} | {faults[fault, True]} |")
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    for failure in failures:
        print(f"too many losses: {failure}")
    print(
        f"of {len(seeds)} loss runs, {len(outcomes) - len(failures)} finished and were right,",
        f"{len(failures)} lost every copy of a shard and said so,",
        f"and {len(seeds) - len(outcomes)} went wrong;",
        f"{sum(outcome.answered_pushes for outcome in outcomes):,} answered pushes were checked",
        f"in {time.monotonic() - began:.0f} s",
    )
    return len(outcomes) == len(seeds)


def run_faults(program: Path, directory: Path, seeds: range, at_once: int) -> bool:
    outcomes = run_seeds(lambda seed, own: fault_run.run(seed, program, own), directory, seeds, at_once)
    print("| Fault | Phase | Right runs | Jobs failed | Slowest end | Traces merged |\n" + "|---" * 6 + "|")
    for fault, phase in sorted({(outcome.fault, outcome.phase) for outcome in outcomes}):
        runs = [outcome for outcome in outcomes if (outcome.fault, outcome.phase) == (fault, phase)]
        failed, traces = sum(run.failed for run in runs), sum(run.traces for run in runs)
        slowest = max(run.seconds_to_end for run in runs)
        print(f"| {fault} | {phase} | {len(runs)} | {failed} | {slowest:.2f} s | {traces} |")
    print(f"{len(outcomes)} of {len(seeds)} fault runs were right")
    return len(outcomes) == len(seeds)


def run_long_job(program: Path, directory: Path, steps: int) -> None:
    print(f"| Node | KiB, step {steps // 10} | KiB, step {steps} | Descriptors |\n" + "|---" * 4 + "|")
    for name, (early, late) in soak.long_job(program, Path(tempfile.mkdtemp(dir=directory)), steps).items():
        print(f"| {name} | {early.resident_bytes >> 10} | {late.resident_bytes >> 10} | {late.descriptors} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--runs", type=int, help="how many seeded runs (default: 225 faults and 300 losses)")
    parser.add_argument("--first-seed", type=int, default=0, help="with --runs 1, this repeats a run")
    parser.add_argument("--at-once", type=int, default=4, help="seeded runs at a time (default %(default)s)")
    parser.add_argument("--timeout", type=float, default=1, help="in loss runs (default %(default)s s)")
    parser.add_argument("--steps", type=int, default=100_000, help="of the long job (default %(default)s)")
    options = parser.parse_args()
    parts, directory = options.only or PARTS, Path(tempfile.mkdtemp(prefix="kvscope-chaos-"))
    program = steady.compile_into(directory)
    first = options.first_seed
    seeds = {part: range(first, first + (options.runs or runs)) for part, runs in RUNS.items()}
    if "faults" in parts and not run_faults(program, directory, seeds["faults"], options.at_once):
        return 1
    if "losses" in parts and not run_losses(directory, seeds["losses"], options.at_once, options.timeout):
        return 1
    if "long" in parts:
        run_long_job(program, directory, options.steps)
    if "wide" in parts:
        began = time.monotonic()
        soak.wide_job(program, directory, workers=64, servers=8, steps=100)
        print(f"64 workers and 8 servers ran 100 steps with right sums in {time.monotonic() - began:.1f} s")
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
