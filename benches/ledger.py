"""A worker whose pushes can be told apart in every sum, and the checker of what such workers saw.

Each worker process has a column of its own in two dense keys, a row-sparse key and a table, and adds a known
amount to it in every step. It writes down each step before it pushes, and each answer when that comes. The
checker knows nothing of servers or views: from those records alone it decides whether every answered push
counted exactly once.
"""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from support import api
from support.arrays import Dense, Rows
from support.tables import Table

# The most worker processes that one job may have, replacements included.
COLUMNS = 16
# How many rows each has. The large key's shards are cut into chunks, or lent.
ROWS = {"large": 15_001, "small": 3, "sparse": 50, "table": 24}
SETTINGS = {"MXNET_KVSTORE_BIGARRAY_BOUND": "500"}
# The value grows by each push.
ADDITION = "sgd", {"learning_rate": 1, "rescale_grad": -1}
# Workers rest between steps, so that many jobs can run at once, except for a while after `hurry`.
REST_SECONDS, HURRY_SECONDS = 0.04, 0.1


def amount(step: int) -> int:
    """A push that is lost and one that counts twice cannot cancel. Up to four workers divide it evenly."""
    return 12 * (1 + step % 7)


def hurry(directory: Path) -> None:
    """Has a job's workers make one step after another, so that a fault finds requests under way."""
    (directory / "hurry").touch()


def _rest() -> None:
    end, sign = time.monotonic() + REST_SECONDS, Path("hurry")
    while time.monotonic() < end and not (
        sign.exists() and time.time() - sign.stat().st_mtime < HURRY_SECONDS
    ):
        time.sleep(REST_SECONDS / 4)


def _runs(values: Dense) -> list[Any]:
    """Each row that differs from the one before, with its number."""
    starts = np.flatnonzero(np.r_[True, (values[1:] != values[:-1]).any(1)])
    return [starts.tolist(), values[starts].tolist()]


def work(kv: api.Store) -> None:
    """Trains until a worker finds a file named `enough`. The variable COLUMN says which column is its own."""
    column = int(os.environ["COLUMN"])
    with open(f"column{column}.ledger", "w", buffering=1) as ledger:
        kv.set_optimizer(*ADDITION)
        arrays = {key: api.Array([ROWS[key], COLUMNS]) for key in ("large", "small")}
        for key, array in arrays.items():
            kv.init(key, array)
        kv.init("sparse", Rows.of(np.zeros((ROWS["sparse"], COLUMNS), "f")))
        kv.init("votes", np.zeros(1, "f"))
        table = Table(kv, "table", COLUMNS, ADDITION, init="constant")
        kv.barrier()
        while True:
            step = kv.next_step().number
            row = np.zeros(COLUMNS, "f")
            row[column] = amount(step)
            ledger.write(json.dumps([step]) + "\n")
            table.train(range(ROWS["table"]), row)
            kv.push("sparse", Rows.of(np.tile(row, (ROWS["sparse"], 1))))
            for key, array in arrays.items():
                array.view()[:] = row
                kv.pushpull_into(key, array, array)
            for key, read in (
                *((key, array.view) for key, array in arrays.items()),
                ("sparse", lambda: kv.pull_rows("sparse", range(ROWS["sparse"]))),
                ("table", lambda: table.read(range(ROWS["table"]))),
            ):
                ledger.write(json.dumps([step, key, _runs(read())]) + "\n")
            if kv.pushpull("votes", np.full(1, Path("enough").exists(), "f"))[0]:
                return
            _rest()


@dataclass
class Ledger:
    """What one worker process wrote down."""

    begun: list[int] = field(default_factory=list)
    # By step and key, the value after that step.
    answers: dict[tuple[int, str], list[Any]] = field(default_factory=dict)


def read(directory: Path) -> dict[int, Ledger]:
    """Each column's. A line that was being written is left out."""
    ledgers = {}
    for path in directory.glob("column*.ledger"):
        ledger = ledgers[int(path.stem.removeprefix("column"))] = Ledger()
        for step, *answer in map(json.loads, path.read_text().split("\n")[:-1]):
            if answer:
                ledger.answers[step, answer[0]] = answer[1]
            else:
                ledger.begun.append(step)
    return ledgers


def _gains(before: list[Any], after: list[Any]) -> Dense:
    """Every distinct way in which a row has changed."""
    starts = np.union1d(before[0], after[0])
    old, new = (np.array(rows)[np.searchsorted(own, starts, "right") - 1] for own, rows in (before, after))
    return np.asarray(np.unique(new - old, axis=0))


def _check_step(ledgers: Mapping[int, Ledger], key: str, step: int, before: list[Any]) -> list[Any]:
    """Returns the key's value after the step."""
    seen = {n: ledger.answers[step, key] for n, ledger in ledgers.items() if (step, key) in ledger.answers}
    assert seen, f"no worker saw {key} after step {step}"
    after = next(iter(seen.values()))
    assert all(value == after for value in seen.values()), f"workers differ on {key} in step {step}: {seen}"
    # A push that was never answered may have counted, in some shards or in all.
    pushers = {column for column, ledger in ledgers.items() if step in ledger.begun}
    for gain in _gains(before, after):
        counted = set(np.flatnonzero(gain).tolist())
        where = f"in step {step}, {key} gained {gain.tolist()} from pushes of {amount(step)}"
        assert counted >= seen.keys(), f"an answered push of {sorted(seen)} was lost: {where}"
        assert counted <= pushers, f"only {sorted(pushers)} pushed, but {where}"
        # A table's average is rounded.
        share, slack = (amount(step) / len(counted), 0.1) if key == "table" else (amount(step), 0)
        assert all(abs(gain[n] - share) <= slack for n in counted), f"a push did not count once: {where}"
    return after


def check(ledgers: Mapping[int, Ledger], is_finished: bool) -> int:
    """Returns how many pushes were answered. In a job that failed, the last step may have had no answers."""
    for column, ledger in ledgers.items():
        first = min(ledger.begun, default=0)
        in_order = list(range(first, first + len(ledger.begun)))
        assert ledger.begun == in_order, f"column {column} skipped or repeated a step: {ledger.begun}"
    steps = max((ledger.begun[-1] + 1 for ledger in ledgers.values() if ledger.begun), default=0)
    for key in ROWS:
        value: list[Any] = [[0], [[0] * COLUMNS]]
        for step in range(steps):
            if (
                is_finished
                or step < steps - 1
                or any((step, key) in each.answers for each in ledgers.values())
            ):
                value = _check_step(ledgers, key, step, value)
    return sum(len(ledger.answers) for ledger in ledgers.values())
