"""A generative adversarial network. Sleeps stand for work.

It has two DistributedDataParallel models. A step takes one batch, and has a backward pass and an optimizer
for each.
"""

import torch
from torch.nn import functional

from ..faults import Faults
from ..worker import Worker

NOISE = 64
WIDTH = 128
BATCH = 4


class Samples(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, faults: Faults, steps: int) -> None:
        self.faults = faults
        self.steps = steps

    def __len__(self) -> int:
        return self.steps * BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        self.faults.in_data(index // BATCH, share=1 / BATCH)
        return torch.randn(WIDTH) + 1


class Generator(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.first = torch.nn.Linear(NOISE, 2 * WIDTH)
        self.last = torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        self.faults.work(7)
        self.faults.in_forward()
        x = self.faults.before_last_gradient(self.first(noise))
        return self.faults.in_backward(self.faults.work_in_backward(self.last(x.relu()), 11))


class Discriminator(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self.faults = faults
        self.first = torch.nn.Linear(WIDTH, WIDTH)
        self.last = torch.nn.Linear(WIDTH, 1)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        self.faults.work(3.5)
        return self.last(self.faults.work_in_backward(functional.leaky_relu(self.first(samples)), 6))


def train(worker: Worker) -> None:
    generator = worker.data_parallel(Generator(worker.faults), "generator")
    discriminator = worker.data_parallel(Discriminator(worker.faults), "discriminator")
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999), fused=True)
    discriminator_optimizer = torch.optim.Adam(
        discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999), fused=True
    )
    worker.faults.in_optimizer(generator_optimizer)
    for real in torch.utils.data.DataLoader(Samples(worker.faults, worker.plan.steps), BATCH):
        fake = generator(torch.randn(BATCH, NOISE))

        discriminator_optimizer.zero_grad()
        on_real, on_fake = discriminator(torch.cat([real, fake.detach()])).chunk(2)
        (functional.softplus(-on_real) + functional.softplus(on_fake)).mean().backward()
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        functional.softplus(-discriminator(fake)).mean().backward()
        generator_optimizer.step()
        worker.end_step(generator)
