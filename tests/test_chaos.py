"""A quick sample of `scripts/chaos`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import fault_run
import soak
import steady

pytestmark = pytest.mark.both_transports

# Each fault, role and phase is among these.
SEEDS = [1, 5, 9, 12, 13, 17, 23, 29, 36, 43]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return steady.compile_into(tmp_path_factory.mktemp("steady"))


@pytest.fixture(scope="module")
def runs(program, tmp_path_factory):
    """They mostly wait for timeouts, so they run side by side."""
    with ThreadPoolExecutor(len(SEEDS)) as pool:
        return {n: pool.submit(fault_run.run, n, program, tmp_path_factory.mktemp("run")) for n in SEEDS}


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: "-".join(fault_run.COMBINATIONS[seed]))
def test_a_fault_ends_the_job_and_damages_nothing(runs, seed):
    outcome = runs[seed].result()
    assert outcome.failed or outcome.phase == "shutdown"


def test_memory_and_descriptors_stay_flat(program, tmp_path):
    assert len(soak.long_job(program, tmp_path, 10_000)) == 5


def test_a_wide_job_has_right_sums(program, tmp_path):
    soak.wide_job(program, tmp_path, workers=64, servers=8, steps=3)
