"""A regression without DistributedDataParallel. Sleeps stand for work.

After the backward pass it all-reduces each gradient itself, and clips them.
"""

import torch
import torch.distributed

from ..faults import Faults
from ..worker import Worker

FEATURES = 128
HIDDEN = 256
BATCH = 16


class Measurements(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, faults: Faults, steps: int) -> None:
        self.faults = faults
        self.features = torch.randn(steps * BATCH, FEATURES)

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if index % BATCH == 0:
            self.faults.in_data(index // BATCH)
        return self.features[index], self.features[index].sin()


class Regressor(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.hidden = torch.nn.Linear(FEATURES, HIDDEN, bias=False)
        self.output = torch.nn.Linear(HIDDEN, FEATURES, bias=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        x = self.faults.before_last_gradient(self.hidden(features))
        self.faults.work(14)
        self.faults.in_forward()
        return self.faults.in_backward(self.faults.work_in_backward(self.output(x.tanh()), 22))


def _average_gradients(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        torch.distributed.all_reduce(parameter.grad)
        parameter.grad /= torch.distributed.get_world_size()


def train(worker: Worker) -> None:
    model = Regressor(worker.faults)
    for parameter in model.parameters():
        torch.distributed.broadcast(parameter.data, src=0)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    worker.faults.in_optimizer(optimizer)
    for features, targets in torch.utils.data.DataLoader(
        Measurements(worker.faults, worker.plan.steps), BATCH
    ):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), targets).backward()
        _average_gradients(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        worker.end_step(model)
