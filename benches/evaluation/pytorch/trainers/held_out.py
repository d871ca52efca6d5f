"""The trainer that the report is not tuned on. Whoever works on the report should not read further."""

import copy
from collections.abc import Iterator

import torch
import torch.distributed
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..faults import Faults
from ..worker import Worker

WIDTH = 128
BATCH = 8
SOURCES = 500
STEPS_PER_EPOCH = 8
MOMENTUM = 0.99

Views = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Stream(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Two noisy views of each sample, and where the sample is from."""

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.epoch = 0

    def __iter__(self) -> Iterator[Views]:
        for step in range(self.epoch * STEPS_PER_EPOCH, (self.epoch + 1) * STEPS_PER_EPOCH):
            self.faults.in_data(step)
            samples = torch.randn(BATCH, WIDTH)
            first, second = samples + 0.1 * torch.randn(2, BATCH, WIDTH)
            yield first, second, torch.randint(SOURCES, (BATCH,))


class Student(torch.nn.Module):  # type: ignore[misc]
    """Its trunk runs again in the backward pass, to save memory."""

    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    def _trunk(self, x: torch.Tensor) -> torch.Tensor:
        self.faults.work(7)
        return self.layers[2](self.layers[1](x).relu()).relu()

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        x = self.faults.before_last_gradient(self.layers[0](views))
        self.faults.in_forward()
        x = self.faults.in_backward(checkpoint(self._trunk, x, use_reentrant=False))
        return functional.normalize(self.layers[3](self.faults.work_in_backward(x, 16)))


class Teacher(torch.nn.Module):  # type: ignore[misc]
    """A moving average of the student, which has no gradients."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.faults = student.faults
        self.layers = copy.deepcopy(student.layers).requires_grad_(False)

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        self.faults.work(6)
        return functional.normalize(self.layers(views))

    def follow(self, student: Student) -> None:
        for mine, theirs in zip(self.parameters(), student.parameters(), strict=True):
            mine.lerp_(theirs.detach(), 1 - MOMENTUM)


def _contrastive_loss(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """The other ranks' keys are negatives too."""
    gathered = [torch.empty_like(keys) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(gathered, keys)
    positives = torch.arange(BATCH) + BATCH * torch.distributed.get_rank()
    return functional.cross_entropy(queries @ torch.cat(gathered).T / 0.2, positives)


def train(worker: Worker) -> None:
    student = Student(worker.faults)
    model = worker.data_parallel(student, gradient_as_bucket_view=True, find_unused_parameters=True)
    teacher = Teacher(student)
    optimizer = torch.optim.NAdam(model.parameters(), lr=1e-3)
    worker.faults.in_optimizer(optimizer)
    table = worker.table(SOURCES, WIDTH)
    stream = Stream(worker.faults)
    loader = torch.utils.data.DataLoader(stream, batch_size=None)
    for epoch in range(worker.plan.steps // STEPS_PER_EPOCH):
        stream.epoch = epoch
        torch.distributed.barrier()
        for first, second, sources in loader:
            with torch.no_grad():
                keys = teacher(second)
            queries = model(first + table(sources) if table else first)
            torch.autograd.backward(_contrastive_loss(queries, keys))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            teacher.follow(student)
            if table:
                table.step()
            worker.end_step(model)
