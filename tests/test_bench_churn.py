"""The arithmetic of the churn benchmark, on a log whose answers are known."""

from churn import progress

# Step 2 is repeated after a restart, and step 3 has one worker.
LOG = """\
1.0 0 0 100
1.0 0 1 100
2.0 1 0 101
2.0 1 1 101
3.0 2 1 555
7.0 2 0 102
7.0 2 1 102
8.0 3 0 103
9.0 4 0 104
9.0 4 1 999
9.5 5"""


def test_a_repeated_step_counts_once_and_a_missing_worker_costs_samples(tmp_path):
    (tmp_path / "steps.log").write_text(LOG)
    records = progress.read(tmp_path / "steps.log")
    assert progress.steady_speed(records, 0.5, 2.9) == (1, 2)
    assert progress.speed(records, 2, 10) == (3 / 8, 5 / 8)
    assert progress.longest_step(records, 3.5, 10) == 5
    assert progress.longest_step(records, 8.5, 20) == 11
    assert progress.disagreements(records) == [4]
