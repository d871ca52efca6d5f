"""The plainest DistributedDataParallel loop, with a bucket for each layer. Sleeps stand for work."""

import torch

from ..faults import Faults
from ..worker import Worker

WIDTH = 128
BATCH = 8
TABLE_ROWS = 1000


class Batches(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, faults: Faults, count: int) -> None:
        self.faults = faults
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        self.faults.in_data(index)
        return torch.randn(BATCH, WIDTH)


class Net(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.faults.work(11)
        self.faults.in_forward()
        x = self.faults.before_last_gradient(self.layers[0](x))
        for layer in self.layers[1:]:
            x = self.faults.work_in_backward(layer(x.relu()), 7)
            x = self.faults.in_backward(x, share=1 / 3)
        return x


def train(worker: Worker) -> None:
    model = worker.data_parallel(Net(worker.faults), bucket_cap_mb=0.06)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    worker.faults.in_optimizer(optimizer)
    table = worker.table(TABLE_ROWS, WIDTH)
    for x in torch.utils.data.DataLoader(Batches(worker.faults, worker.plan.steps), batch_size=None):
        if table:
            x = x + table(torch.randint(TABLE_ROWS, (BATCH,)))
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if table:
            table.step()
        worker.end_step(model)
