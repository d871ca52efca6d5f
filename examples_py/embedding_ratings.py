"""A recommender: matrix factorisation with biases, in tables that gain a row for each new user and item.

It saves as it goes. Run it again, on any number of workers and servers, and it resumes. It computes on GPUs
if there are any.

torchrun --nproc-per-node 2 examples_py/embedding_ratings.py ml-100k/u.data model
kvscope launch -n 2 -s 3 -- python examples_py/embedding_ratings.py ml-100k/u.data model

The settings suit MovieLens 100k, by GroupLens Research (Harper and Konstan, "The MovieLens Datasets: History
and Context", 2015).
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import kvscope
from kvscope.torch import EmbeddingBagCollection, Table

# The workers share a batch, so their number does not change the result.
FACTORS, BATCH, STEPS_PER_SAVE = 16, 3000, 20
# The weight in the loss of the factors' squares.
PENALTY = 0.1


def read_ratings(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives a user's and an item's id for each rating, and its stars. The first line may be a header."""
    lines = path.read_text().splitlines()
    lines = lines if lines[0][:1].isdigit() else lines[1:]
    ids = np.loadtxt(lines, np.uint64, usecols=(0, 1)).view(np.int64)
    return torch.from_numpy(ids), torch.from_numpy(np.loadtxt(lines, np.float32, usecols=2))


def create_tables(store: kvscope.kv.KVStore) -> EmbeddingBagCollection:
    adagrad = kvscope.optimizer.AdaGrad(learning_rate=0.1)
    # In evaluation, a user or an item that training has not seen has no factors.
    factors = Table(FACTORS, optimizer=adagrad, init=("normal", 0.0, 0.1), absent="zeros")
    # A user starts at a typical rating.
    user_bias, item_bias = (Table(1, optimizer=adagrad, init=first) for first in (3.5, 0.0))
    return EmbeddingBagCollection(
        store, {"user": factors, "item": factors, "user_bias": user_bias, "item_bias": item_bias}
    )


def predict(tables: EmbeddingBagCollection, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives each rating's stars, and the sum of its factors' squares."""
    users, items = ids.unbind(1)
    # This is one request to each server. Without offsets, each id is a bag of its own.
    rows = tables({"user": users, "item": items, "user_bias": users, "item_bias": items})
    stars = (rows["user"] * rows["item"]).sum(1) + (rows["user_bias"] + rows["item_bias"]).squeeze(1)
    return stars, (rows["user"].square() + rows["item"].square()).sum(1)


def evaluate(tables: EmbeddingBagCollection, ids: torch.Tensor, stars: torch.Tensor) -> float:
    """The root of the mean squared error. Without gradients, a lookup creates no rows."""
    with torch.no_grad():
        return float((predict(tables, ids)[0] - stars).square().mean().sqrt())


def train(store: kvscope.kv.KVStore, ratings: Path, directory: Path, epochs: int, device: str) -> None:
    ids, stars = (each.to(device) for each in read_ratings(ratings))
    held_out = torch.arange(len(ids), device=device) % 10 == 0
    training = torch.nonzero(~held_out).flatten()
    if len(training) < BATCH:
        raise SystemExit(f"{ratings} has too few ratings for a batch of {BATCH}")
    batches = training[: len(training) // BATCH * BATCH].view(-1, BATCH)

    tables = create_tables(store).to(device)
    checkpoint = directory / "checkpoint"
    if checkpoint.exists():
        tables.load(checkpoint)
    # The step alone decides the batch, so a checkpoint needs nothing but the tables.
    done = store.update_count("user")
    if done and store.rank == 0:
        print(f"resuming after step {done}", flush=True)

    for step in range(done + 1, epochs * len(batches) + 1):
        share = batches[(step - 1) % len(batches), store.rank :: store.num_workers]
        predicted, squares = predict(tables, ids[share])
        losses = (predicted - stars[share]).square() + PENALTY * squares
        # The servers divide by the number of workers, which makes this the mean of the batch.
        (losses.sum() * store.num_workers / BATCH).backward()
        tables.step()
        if step % STEPS_PER_SAVE == 0:
            tables.save(checkpoint, delta=True)
            # Or another worker's next lookup would get into the checkpoint.
            store.barrier()
        if step % len(batches) == 0 and store.rank == 0:
            error = evaluate(tables, ids[held_out], stars[held_out])
            print(f"epoch {step // len(batches)}: held-out RMSE {error:.4f}", flush=True)
    tables.export(directory / "tables.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ratings", type=Path, help="lines that begin with a user, an item and a rating")
    parser.add_argument("directory", type=Path, help="for the checkpoint and the export; all nodes share it")
    parser.add_argument("epochs", type=int, nargs="?", default=8)
    options = parser.parse_args()
    options.directory.mkdir(exist_ok=True)
    with kvscope.kv.create("dist_sync") as store:
        gpus = torch.cuda.device_count()
        device = f"cuda:{store.rank % gpus}" if gpus else "cpu"
        train(store, options.ratings, options.directory, options.epochs, device)


if __name__ == "__main__":
    main()
