"""Two ranks that train until the file `enough` is there. Rank 1 loads slowly while the file `slow` is."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist


class Data(torch.utils.data.IterableDataset):  # type: ignore[misc]
    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            time.sleep(0.08 if dist.get_rank() == 1 and Path("slow").exists() else 0.02)
            yield torch.randn(4, 8)


def train(rank: int) -> None:
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for batch in torch.utils.data.DataLoader(Data(), batch_size=None):
        model(batch).sum().backward()
        optimizer.step()
        is_enough = torch.tensor(float(Path("enough").exists()))
        dist.all_reduce(is_enough)
        if is_enough:
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    # An optimizer imports this, which would take each rank seconds.
    import torch._dynamo

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
