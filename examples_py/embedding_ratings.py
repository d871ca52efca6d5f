"""Factorises a made-up matrix of ratings. The servers hold and update the two tables of factors.

It computes on GPUs if there are any.

torchrun --nproc-per-node 2 examples_py/embedding_ratings.py
"""

import torch

import kvscope
import kvscope.torch

USERS, ITEMS, FACTORS, BATCH = 2000, 500, 4, 2048


def train(store: kvscope.kv.KVStore, device: str = "cpu", steps: int = 300) -> tuple[float, float]:
    """Returns the mean squared error on the first batch and on the last."""
    torch.manual_seed(0)
    tastes, traits = torch.randn(USERS, FACTORS).to(device), torch.randn(ITEMS, FACTORS).to(device)

    store.set_optimizer(kvscope.optimizer.Adam(learning_rate=0.05))
    users = kvscope.torch.Embedding(store, "users", USERS, 2 * FACTORS)
    items = kvscope.torch.Embedding(store, "items", ITEMS, 2 * FACTORS)

    torch.manual_seed(1 + store.rank)
    losses = []
    for _ in range(steps):
        user, item = torch.randint(USERS, [BATCH]).to(device), torch.randint(ITEMS, [BATCH]).to(device)
        ratings = (tastes[user] * traits[item]).sum(1)
        loss = torch.nn.functional.mse_loss((users(user) * items(item)).sum(1), ratings)
        loss.backward()
        users.step()
        items.step()
        losses.append(loss.item())
    return losses[0], losses[-1]


if __name__ == "__main__":
    with kvscope.kv.create("dist_sync") as store:
        gpus = torch.cuda.device_count()
        first, last = train(store, f"cuda:{store.rank % gpus}" if gpus else "cpu")
        if store.rank == 0:
            print(f"mean squared error: {first:.3f} at first, {last:.3f} at last")
