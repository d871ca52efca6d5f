"""The example recommender, and the same model with PyTorch's own tables."""

import itertools
import os
import runpy
import signal
import sys
from typing import Any

import numpy as np
import torch

from kvscope.torch import EmbeddingBagCollection

from ..build import ROOT


def example(*arguments: str) -> None:
    """With FATAL_STEP, rank 1 is killed in place of that step."""
    if os.environ["RANK"] == "1" and "FATAL_STEP" in os.environ:
        steps, step = itertools.count(1), EmbeddingBagCollection.step

        def step_or_die(self: Any) -> None:
            if next(steps) == int(os.environ["FATAL_STEP"]):
                signal.raise_signal(signal.SIGKILL)
            step(self)

        EmbeddingBagCollection.step = step_or_die  # type: ignore[method-assign]
    sys.argv[1:] = arguments
    runpy.run_path(str(ROOT / "examples_py/embedding_ratings.py"), run_name="__main__")


def with_own_tables(path: str, epochs: int) -> dict[str, list[list[float]]]:
    """Gives the trained weights. The file has the ratings to train on, and each table's first weights."""
    given = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    ratings = given.pop("ratings")
    tables = {name: torch.nn.Embedding.from_pretrained(first, freeze=False) for name, first in given.items()}
    weights = [table.weight for table in tables.values()]
    # Our Adagrad has its epsilon under the root.
    optimizer = torch.optim.Adagrad(weights, lr=0.1, initial_accumulator_value=1e-7, eps=0)
    for batch in ratings.split(3000) * epochs:
        users, items, stars = batch.unbind(1)
        user, item = tables["user"](users), tables["item"](items)
        biases = tables["user_bias"](users) + tables["item_bias"](items)
        errors = (user * item).sum(1) + biases.squeeze(1) - stars
        optimizer.zero_grad()
        (errors.square() + 0.1 * (user.square() + item.square()).sum(1)).mean().backward()
        optimizer.step()
    return {name: table.weight.tolist() for name, table in tables.items()}
