"""An elastic job whose ranks start its scheduler and servers."""

import numpy as np

import kvscope

from .common import wait_for_file


def leave_in_turn() -> list[float]:
    """Rank 0 leaves after one round, and the other makes one more. Returns the sums."""
    with kvscope.kv.create("dist_sync") as store:
        store.init("w", np.zeros(1, "f"))
        values = [np.ones(1, "f") for _ in range(1 + store.rank)]
        store.pushpull("w", values[0])
        if store.rank == 1:
            wait_for_file("left")
            store.pushpull("w", values[1])
    return [float(value[0]) for value in values]
