"""Plants causes of slowness in real jobs, and scores the report on them and on healthy ones.

The store suite has 24 planted jobs and 16 healthy ones. It fails unless the top finding has the right kind
and node, and a cost within 20%, in 95% of the planted jobs, and no healthy job has a finding that names a
node.

The PyTorch suite has 60 planted jobs and 20 healthy ones. It fails unless the top finding is right in 95% of
the planted jobs, no finding names an innocent node, and the predicted step is within 3% of a fixed twin's at
the median and 10% at the 90th percentile.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from . import network
from .pytorch import scenarios as pytorch_scenarios
from .pytorch import score as pytorch_score
from .store import scenarios as store_scenarios
from .store import score as store_score


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/evaluate", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--suite", choices=["store", "pytorch"], help="run only this suite (default: both)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the jobs with this in their name, and their twins"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the traces here, or score them again")
    parser.add_argument(
        "--held-out", action="store_true", help="add the PyTorch trainer that the report is not tuned on"
    )
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    store_jobs = [
        (number, scenario)
        for number, scenario in enumerate(store_scenarios.scenarios(options.seed))
        if options.suite != "pytorch" and options.only in scenario.name
    ]
    pytorch_jobs = [
        scenario
        for scenario in pytorch_scenarios.scenarios(options.seed, held_out=options.held_out)
        if options.suite != "store" and options.only in scenario.name
    ]
    if not store_jobs and not pytorch_jobs:
        parser.error(f"no job has {options.only!r} in its name")
    network.become_router()
    passed = []
    with tempfile.TemporaryDirectory() as scratch:
        directory = (options.keep or Path(scratch)).resolve()
        if store_jobs:
            passed.append(store_score.evaluate(store_jobs, directory, options.seed))
        if store_jobs and pytorch_jobs:
            print()
        if pytorch_jobs:
            passed.append(pytorch_score.evaluate(pytorch_jobs, directory, options.seed))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
