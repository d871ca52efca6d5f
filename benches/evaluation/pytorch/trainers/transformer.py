"""A small causal language model that really computes.

It accumulates gradients under `no_sync`, clips them, and has AdamW with a warm-up. Uneven work is sequences
of different lengths.
"""

import contextlib

import torch
from torch.nn import functional

from ..faults import Faults
from ..worker import Worker

VOCABULARY = 128
WIDTH = 64
HEADS = 2
LAYERS = 2
LENGTH = 64
BATCH = 10
MICRO_BATCHES = 2
SHARE = 1 / MICRO_BATCHES


class Corpus(torch.utils.data.Dataset):  # type: ignore[misc]
    """Each item is a micro-batch of windows on one long text."""

    def __init__(self, faults: Faults, steps: int) -> None:
        self.faults = faults
        self.steps = steps
        self.tokens = torch.randint(1, 4, (100_000,)).cumsum(0) % VOCABULARY

    def __len__(self) -> int:
        return self.steps * MICRO_BATCHES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        step = index // MICRO_BATCHES
        self.faults.in_data(step, SHARE)
        length = round(LENGTH * self.faults.load(step))
        starts = torch.randint(len(self.tokens) - length - 1, (BATCH, 1))
        windows = self.tokens[starts + torch.arange(length + 1)]
        return windows[:, :-1], windows[:, 1:]


class Block(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.projection = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = torch.nn.Sequential(
            torch.nn.LayerNorm(WIDTH),
            torch.nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            torch.nn.GELU(),
            torch.nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.words = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.positions = torch.nn.Parameter(torch.zeros(2 * LENGTH, WIDTH))
        self.blocks = torch.nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.faults.before_last_gradient(self.words(tokens) + self.positions[: tokens.shape[1]], SHARE)
        for block in self.blocks:
            self.faults.in_forward(SHARE / LAYERS)
            x = self.faults.in_backward(block(x), SHARE / LAYERS)
        return functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def train(worker: Worker) -> None:
    model = worker.data_parallel(LanguageModel(worker.faults))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    worker.faults.in_optimizer(optimizer)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 10))
    batches = iter(torch.utils.data.DataLoader(Corpus(worker.faults, worker.plan.steps), batch_size=None))
    for _ in range(worker.plan.steps):
        for micro_batch in range(MICRO_BATCHES):
            tokens, targets = next(batches)
            with contextlib.nullcontext() if micro_batch == MICRO_BATCHES - 1 else model.no_sync():
                (model(tokens, targets) / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=True)
        worker.end_step(model)
