"""Imports the frameworks that the manual's scripts use, and fine-tunes distilgpt2."""

import accelerate  # noqa: F401
import lightning  # noqa: F401
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel, Trainer  # noqa: F401

from .common import groups, rank

MODEL = "distilbert/distilgpt2"
TEXTS = ["A parameter server sums the gradients.", "The report names the slowest worker."]


def fine_tune() -> dict[str, list[float]]:
    """This rank's loss before each of two steps, and after them."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXTS[rank()], return_tensors="pt").input_ids
    losses: dict[str, list[float]] = {}
    with groups(seconds=90) as both:
        for name, group in zip(["kvscope", "gloo"], both, strict=True):
            # It comes with dropout off.
            network = GPT2LMHeadModel.from_pretrained(MODEL)
            model = torch.nn.parallel.DistributedDataParallel(
                network, process_group=group, init_sync=False, gradient_as_bucket_view=True
            )
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
            losses[name] = []
            for _ in range(2):
                optimizer.zero_grad()
                loss = model(tokens, labels=tokens).loss
                loss.backward()
                optimizer.step()
                losses[name].append(loss.item())
            with torch.no_grad():
                losses[name].append(network(tokens, labels=tokens).loss.item())
    return losses
