"""A click model: embeddings in a kvscope table, under a dense tower that gloo averages.

Sleeps stand for work, and its DataLoader has worker processes. Without a store, the embeddings are a small
table inside the model.
"""

import torch
from torch.nn import functional

from ..faults import Faults
from ..worker import Worker

ITEMS = 50_000
LOCAL_ITEMS = 256
WIDTH = 16
FIELDS = 8
BATCH = 32
LOADER_WORKERS = 2


class Clicks(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, faults: Faults, steps: int, items: int) -> None:
        self.faults = faults
        self.steps = steps
        self.items = items

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> dict[str, torch.Tensor]:
        self.faults.in_data(step)
        # A few items get most of the clicks.
        ids = (torch.rand(BATCH, FIELDS) ** 4 * self.items).long()
        return {"ids": ids, "clicked": (ids[:, 0] % 2).float()}


class ClickModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, faults: Faults, embeddings: torch.nn.Module) -> None:
        super().__init__()
        self.faults = faults
        self.embeddings = embeddings
        self.bottom = torch.nn.Linear(FIELDS * WIDTH, 256)
        self.middle = torch.nn.Linear(256, 128)
        self.top = torch.nn.Linear(128, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.faults.before_last_gradient(self.bottom(self.embeddings(ids).flatten(1)))
        self.faults.work(13)
        self.faults.in_forward()
        x = self.faults.in_backward(self.middle(x.relu()))
        return self.top(self.faults.work_in_backward(x.relu(), 21)).squeeze(1)


def train(worker: Worker) -> None:
    table = worker.table(ITEMS, WIDTH)
    model = worker.data_parallel(ClickModel(worker.faults, table or torch.nn.Embedding(LOCAL_ITEMS, WIDTH)))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01)
    worker.faults.in_optimizer(optimizer)
    clicks = Clicks(worker.faults, worker.plan.steps, ITEMS if table else LOCAL_ITEMS)
    for batch in torch.utils.data.DataLoader(clicks, batch_size=None, num_workers=LOADER_WORKERS):
        loss = functional.binary_cross_entropy_with_logits(model(batch["ids"]), batch["clicked"])
        loss.backward()
        if table:
            table.step()
        optimizer.step()
        model.zero_grad()
        worker.end_step(model)
