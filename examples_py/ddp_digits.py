"""Trains a digit classifier with DistributedDataParallel, whose gradients go through kvscope.

It uses GPUs if there are any.

torchrun --nproc-per-node 2 examples_py/ddp_digits.py
kvscope launch -n 2 -- python examples_py/ddp_digits.py
"""

import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

# This registers the backend. Where the package is installed with pip, PyTorch finds it by itself.
import kvscope.torch  # noqa: F401

DIGITS = Path(__file__).parents[1] / "examples_c" / "digits" / "digits.csv"
BATCH = 64


def train(device: str = "cpu", epochs: int = 15) -> float:
    """Returns the accuracy on every fifth image, which it does not train on."""
    table = torch.from_numpy(np.loadtxt(DIGITS, delimiter=",", dtype=np.float32)).to(device)
    pixels, labels = table[:, :64] / 16, table[:, 64].long()
    held_out = torch.arange(len(table)) % 5 == 0

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    model = torch.nn.parallel.DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

    rows = torch.nonzero(~held_out).flatten()
    for _ in range(epochs):
        order = rows[torch.randperm(len(rows))]
        for batch in order[: len(order) // BATCH * BATCH].view(-1, BATCH):
            share = batch[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(pixels[share]), labels[share]).backward()
            optimizer.step()
    return float((network(pixels[held_out]).argmax(1) == labels[held_out]).float().mean())


if __name__ == "__main__":
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("kvscope")
    accuracy = train("cuda" if gpus else "cpu")
    if dist.get_rank() == 0:
        print(f"held-out accuracy: {accuracy:.3f}")
    dist.destroy_process_group()
