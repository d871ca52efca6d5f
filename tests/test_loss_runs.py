"""A quick sample of `scripts/chaos --only losses`, and proof that its checker can fail."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ledger
import loss_run

SEEDS = [0, 3, 5, 8]
# A busy machine must not pass for a frozen node.
TIMEOUT = 2


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """They mostly wait for timeouts, so they run side by side."""
    directories = {seed: tmp_path_factory.mktemp("run") for seed in SEEDS}
    with ThreadPoolExecutor(len(SEEDS)) as pool:
        return {n: (pool.submit(loss_run.run, n, own, TIMEOUT, 1), own) for n, own in directories.items()}


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: loss_run.FAULTS[seed])
def test_a_job_survives_its_faults_and_counts_each_push_once(runs, seed):
    outcome = runs[seed][0].result()
    assert outcome.faults[0][0] == loss_run.FAULTS[seed]
    assert outcome.answered_pushes > 0
    assert outcome.failure is None


@pytest.mark.parametrize("key", ["large", "table"])
@pytest.mark.parametrize(
    ("column", "times", "witnesses", "complaint"),
    [
        (0, 1, 3, "did not count once"),
        (0, -1, 3, "was lost"),
        (9, 1, 3, "only .* pushed"),
        (0, 1, 1, "workers differ"),
    ],
    ids=["twice", "lost", "from nobody", "two histories"],
)
def test_the_checker_notices_a_wrong_first_step(runs, key, column, times, witnesses, complaint):
    future, directory = runs[SEEDS[0]]
    future.result()
    ledgers = ledger.read(directory / "job1")
    [row] = ledgers[0].answers[0, key][1]
    wrong = list(row)
    wrong[column] += times * row[0]
    for witness in range(witnesses):
        # Only the last rows are wrong, as if one shard were.
        ledgers[witness].answers[0, key] = [[0, ledger.ROWS[key] - 2], [row, wrong]]
    with pytest.raises(AssertionError, match=complaint):
        ledger.check(ledgers, is_finished=True)
