"""An image classifier that never sleeps: its work and its planted delays are all real.

It has BatchNorm, whose buffers are broadcast before each forward pass. It all-reduces the loss for its log,
and evaluates every ten steps. Uneven work is batches of different sizes.
"""

import torch
import torch.distributed
from torch.utils.data import DataLoader, Dataset, TensorDataset

from ..faults import Faults
from ..worker import Worker

SIDE = 32
CLASSES = 10
BATCH = 16
EVALUATE_EVERY = 10


class Images(Dataset):  # type: ignore[misc]
    """Each item is a batch, drawn from images in memory and flipped."""

    def __init__(self, faults: Faults, steps: int) -> None:
        self.faults = faults
        self.steps = steps
        self.images = torch.randn(4 * BATCH, 3, SIDE, SIDE)
        self.labels = torch.randint(CLASSES, (4 * BATCH,))

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.faults.in_data(step)
        chosen = torch.randint(len(self.images), (round(BATCH * self.faults.load(step)),))
        return self.images[chosen].flip(3), self.labels[chosen]


def _stage(inputs: int, outputs: int, stride: int) -> torch.nn.Module:
    convolution = torch.nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return torch.nn.Sequential(convolution, torch.nn.BatchNorm2d(outputs), torch.nn.ReLU())


class Classifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.stem = _stage(3, 16, 1)
        self.lower = _stage(16, 32, 2)
        self.upper = torch.nn.Sequential(_stage(32, 64, 1), _stage(64, 64, 2))
        self.head = torch.nn.Linear(64, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.faults.before_last_gradient(self.stem(images))
        if self.training:
            self.faults.in_forward()
        x = self.faults.in_backward(self.lower(x))
        return self.head(self.upper(x).mean((2, 3)))


def _mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    torch.distributed.all_reduce(total)
    return float(total / torch.distributed.get_world_size())


def _accuracy(model: torch.nn.Module, loader: DataLoader) -> float:
    model.eval()
    with torch.no_grad():
        hits = torch.cat([model(images).argmax(1) == labels for images, labels in loader])
    model.train()
    return _mean_over_ranks(hits.float().mean())


def train(worker: Worker) -> None:
    model = worker.data_parallel(Classifier(worker.faults))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    worker.faults.in_optimizer(optimizer)
    criterion = torch.nn.CrossEntropyLoss()
    images = Images(worker.faults, worker.plan.steps)
    validation = DataLoader(TensorDataset(images.images[:BATCH], images.labels[:BATCH]), BATCH // 2)
    for step, (inputs, labels) in enumerate(DataLoader(images, batch_size=None)):
        optimizer.zero_grad()
        loss = criterion(model(inputs), labels)
        loss.backward()
        optimizer.step()
        line = f"step {step}: loss {_mean_over_ranks(loss):.3f}"
        if step % EVALUATE_EVERY == EVALUATE_EVERY // 2:
            line += f", accuracy {_accuracy(model, validation):.2f}"
        if worker.rank == 0:
            print(line)
        worker.end_step(model)
