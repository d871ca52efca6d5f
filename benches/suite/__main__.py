"""Measures kvscope beside stock MXNet, Open MPI, gloo, TorchRec and bare TCP, and prints Markdown tables."""

import argparse
import functools
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from support import build

from . import plot
from .host_sections import HOST_SECTIONS
from .measure import measure, unavailable
from .results import Results
from .runs import CONTENDERS, Run
from .sections import SECTIONS, WORKLOADS, steps

Section = Callable[[Results], str]


def parse() -> argparse.Namespace:
    names = [*HOST_SECTIONS, *WORKLOADS, *SECTIONS]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)} (default: all)")
    add("-n", "--workers", type=int, default=2)
    add("-s", "--servers", type=int, default=2)
    add("-r", "--repeats", type=int, help="default: 3, or 1 with --quick")
    add("--only", metavar="A,B", default=",".join(CONTENDERS), help=f"any of {', '.join(CONTENDERS)}")
    add("--set", metavar="NAME=VALUE", action="append", default=[], help="for every node, except in torch")
    add("--quick", action="store_true", help="a smoke test, with too few steps to mean anything")
    add("--json", metavar="FILE", type=Path, help="where to save the figures (default: target/bench.json)")
    add("--load", metavar="FILE", type=Path, help="measure nothing, and use the figures saved there")
    add("--plot", metavar="FILE.svg", type=Path, help="draw the main table")
    options = parser.parse_args()

    options.names, options.only = options.names or names, options.only.split(",")
    if options.repeats is None:
        options.repeats = 1 if options.quick else 3
    if unknown := set(options.names) - set(names) | set(options.only) - set(CONTENDERS):
        parser.error(f"there is no {unknown.pop()!r}")
    if min(options.workers, options.servers, options.repeats) < 1:
        parser.error("the counts must be positive")
    if not all("=" in setting for setting in options.set):
        parser.error("--set takes NAME=VALUE")
    if options.plot and options.plot.suffix != ".svg":
        parser.error("the plot's name must end in .svg")
    return options


def chosen_sections(names: list[str]) -> list[Section]:
    leading = [section for name, section in HOST_SECTIONS.items() if name in names]
    workloads = [name for name in WORKLOADS if name in names]
    others = [section for name, section in SECTIONS.items() if name in names]
    return [*leading, functools.partial(steps, workloads=workloads), *others]


def needed_runs(section: Section, options: argparse.Namespace) -> list[Run]:
    """What the section asks for when nothing has been measured."""
    empty = Results(options.workers, options.servers, options.quick)
    section(empty)
    return [run for run in empty.wanted if run.contender in options.only]


def measure_group(runs: list[Run], results: Results, options: argparse.Namespace) -> bool:
    """Returns whether every run succeeded. One that fails is reported, and left out of the results."""
    settings = dict(setting.split("=", 1) for setting in options.set)
    results.samples.update({run: [] for run in runs})
    for repeat in range(options.repeats):
        # Whoever runs later may find the machine warmer or busier, so the order alternates.
        for run in reversed(runs) if repeat % 2 else runs:
            if run not in results.samples or repeat >= run.most_repeats:
                continue
            started = time.monotonic()
            try:
                figures = measure(run, options.quick, settings)
                results.samples[run].append({**figures, "run_seconds": round(time.monotonic() - started, 2)})
            except (AssertionError, OSError, RuntimeError, subprocess.SubprocessError) as error:
                print(f"{run} failed: {error}", file=sys.stderr)
                del results.samples[run]
    return all(run in results.samples for run in runs)


def measure_sections(sections: list[Section], results: Results, options: argparse.Namespace) -> bool:
    """Prints each section once it is whole. Sections share their runs, and a group is measured once."""
    needs = [needed_runs(section, options) for section in sections]
    pending = list(dict.fromkeys(run for runs in needs for run in runs))
    for reason in filter(None, set(map(unavailable, pending))):
        print(f"leaving out {reason}", file=sys.stderr)
    pending = [run for run in pending if not unavailable(run)]

    succeeded = True
    for section, runs in zip(sections, needs, strict=True):
        for group in dict.fromkeys(run.group for run in runs if run in pending):
            started = time.monotonic()
            succeeded &= measure_group([run for run in pending if run.group == group], results, options)
            pending = [run for run in pending if run.group != group]
            results.save(options.json or build.RELEASE.parent / "bench.json")
            print(f"{group}: {time.monotonic() - started:.0f} s", file=sys.stderr)
        print(section(results), end="", flush=True)
    return succeeded


def main() -> None:
    options = parse()
    sections = chosen_sections(options.names)
    if options.load:
        results, succeeded = Results.load(options.load), True
        print("".join(section(results) for section in sections), end="")
    else:
        results = Results(options.workers, options.servers, options.quick)
        succeeded = measure_sections(sections, results, options)
    if options.plot:
        options.plot.write_text(plot.draw(results))
    if not succeeded:
        sys.exit("some runs failed")


if __name__ == "__main__":
    main()
